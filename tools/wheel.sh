#!/usr/bin/env bash
# Installs missing packages, and builds a wheel in dist/ that holds its libraries. PYTHON names the interpreter.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
source "$root/tools/packages.sh"
install_build_packages
install_packages python3-dev python3-venv

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/tools"
export PATH=$work/tools/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet auditwheel patchelf
pip wheel --no-deps --wheel-dir "$work" "$root"
auditwheel repair --wheel-dir "$root/dist" "$work"/*.whl
