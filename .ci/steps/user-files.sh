#!/usr/bin/env bash
# Judges files that h5py, NumPy, torch and safetensors wrote: every accepted spelling, and broken ones.
set -euo pipefail
"$RADIANCE_VENV/bin/python" -m pytest -q tests/golden
