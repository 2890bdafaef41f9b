# shellcheck shell=bash
# Sourced by the steps. What they fetch is kept between runs.
source tools/packages.sh
cache=${XDG_CACHE_HOME:-$HOME/.cache}/radiance-oracle

# conda_prefix NAME ARGUMENT...: makes $cache/NAME from conda-forge's packages, unless it has been made.
conda_prefix() {
  local prefix=$cache/$1
  shift
  [[ -e $prefix/complete && $(<"$prefix/complete") == "$*" ]] && return
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
  echo "$*" >"$prefix/complete"
}

# Those of Ubuntu 22.04.
use_oldest_tools() {
  export CC=gcc-11 CXX=g++-11 CMAKE_EXECUTABLE=$cache/cmake/bin/cmake
}
