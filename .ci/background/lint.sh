#!/usr/bin/env bash
# Formatting and static checks of all code. Needs the default build configured, and $RADIANCE_VENV.
set -euo pipefail

git ls-files -z '*.cpp' '*.hpp' '*.c' '*.h' '*.cu' '*.hip' | xargs -0 clang-format-19 --dry-run --Werror
"$RADIANCE_VENV/bin/ruff" check .
"$RADIANCE_VENV/bin/ruff" format --check .
"$RADIANCE_VENV/bin/mypy"

# Some sources are built several ways and some only by other projects, so each is checked once, with one set of flags.
includes=(-Itests -Itools/selftest)
for folder in $(git ls-files '*/include/*' | sed 's#/include/.*#/include#' | sort -u); do includes+=("-I$folder"); done
python=("$RADIANCE_VENV/bin/python" -c)
for folder in /usr/include/eigen3 /usr/include/hdf5/serial \
  "$("${python[@]}" 'import nanobind; print(nanobind.include_dir())')" \
  "$("${python[@]}" 'import sysconfig; print(sysconfig.get_path("include"))')"; do
  includes+=(-isystem "$folder")
done
definitions=(-DOP_FILES=)
for name in RADIANCE_VERSION RADIANCE_ORACLE_VERSION RADIANCE_DIFF RADIANCE_SOURCE_DIR PLUGIN_DIR; do
  definitions+=("-D$name=\"text\"")
done
# Most of the time goes to the standard headers, so sources that the build unites are checked together.
mapfile -t units < <(grep -o '[^" ]*/Unity/unity_[^" ]*[.]cxx"' build/compile_commands.json | grep ^/ | tr -d '"' | sort -u)
united=$(sed -n "s|^#include \"$PWD/\(.*\)\"|\1|p" /dev/null "${units[@]}")
printf '%s\n' "${units[@]}" $(git ls-files '*.cpp' ':!device/gpu/module' | grep -v -x -F "$united") |
  xargs -P "$(nproc)" -I {} clang-tidy-19 --quiet {} -- -std=c++20 -fopenmp "${includes[@]}" "${definitions[@]}"
