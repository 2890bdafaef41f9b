"""Scores the verdicts that come from torch functions: right kernels must pass, and planted faults must fail."""
