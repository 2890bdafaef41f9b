#!/usr/bin/env bash
# Installs missing packages, builds, and runs radiance-diff with the given arguments (default: run).
set -euo pipefail
tools=$(dirname "$0")
source "$tools/packages.sh"
build radiance-diff
exec "$tools/../build/bin/radiance-diff" "${@:-run}"
