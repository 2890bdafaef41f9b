#!/usr/bin/env bash
# The capture hook's tests, and the live-server walk-through on the CPU.
set -euo pipefail
export RADIANCE_DIFF=$PWD/build/bin/radiance-diff PYTHON=$RADIANCE_VENV/bin/python

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
"$PYTHON" -m pytest -q -rs tests/python/test_capture*.py
examples/server/walkthrough.sh "$folder" --cpu
