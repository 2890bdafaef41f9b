"""Turns a plain torch function into a graph. It only translates: all arithmetic is the C++ evaluator's."""
