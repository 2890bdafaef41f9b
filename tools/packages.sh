# shellcheck shell=bash
# Sourced by the other scripts.

# Installs those of the named Debian packages that are missing, and says so first.
install_packages() {
  local package missing=() sudo=()
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt-get. The build needs its equivalents of: $*" >&2
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing with apt-get: ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

install_build_packages() {
  install_packages g++ cmake ninja-build libeigen3-dev libhdf5-dev libcli11-dev libfmt-dev nlohmann-json3-dev \
    libboost-context-dev libgtest-dev libgmock-dev librapidcheck-dev zlib1g-dev
}

# Builds the named targets, or all, for this machine unless the build is configured already.
# Progress goes to standard error, which leaves standard output to the program.
build() {
  local root
  root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
  install_build_packages
  [[ -e $root/build/build.ninja ]] || cmake -S "$root" --preset default -DRADIANCE_THIS_MACHINE=ON >&2
  cmake --build "$root/build" --parallel "$(nproc)" --target "${@:-all}" >&2
}
