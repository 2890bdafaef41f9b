#!/usr/bin/env bash
# Installs the Python package from a wheel and from a git URL, runs the main job in each, then runs its tests.
set -euo pipefail
source tools/packages.sh
install_packages ccache git

root=$PWD
python=$RADIANCE_VENV/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# pip clones into TMPDIR. With both source trees directly below it, the second build finds the first in the cache.
export TMPDIR=$work CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 CMAKE_CXX_COMPILER_LAUNCHER=ccache SKBUILD_BUILD_DIR=build
mkdir "$work/source"
git ls-files -z --cached --others --exclude-standard | tar --create --null --files-from - | tar --extract -C "$work/source"
cd "$work"
git -C source init --quiet
git -C source add --all
git -C source -c user.name=ci -c user.email=ci@example.invalid commit --quiet --message "The tree under test"
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./source
"$python" -m pip install --quiet --force-reinstall --no-deps wheels/*.whl

site_of() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }

# Without torch, the program runs. With the main environment's torch lent to it, so do Python kernels.
try_install() {
  [[ -d $1 ]] || "$python" -m venv "$1"
  "$1/bin/pip" install --quiet "$2"
  rm -rf source/build
  "$1/bin/radiance-diff" run --op l2norm --cases 20
  site_of "$python" >"$(site_of "$1/bin/python")/torch.pth"
  "$1/bin/python" -m radiance_oracle run torch --device cpu --cases 20
}
try_install from-wheel wheels/*.whl
try_install from-git "git+file://$work/source"

# Conda's packages need its own libstdc++, which is newer than the system's. ICU is a small one that does.
micromamba create --yes --quiet --prefix "$work/conda" --channel conda-forge pip icu \
  "python=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')"
try_install conda wheels/*.whl
conda/bin/python -c "import radiance_oracle, torch, ctypes, ssl; ctypes.CDLL('$work/conda/lib/libicui18n.so')"
conda/bin/python -c "import torch, radiance_oracle"

cd "$root"
"$python" -m pytest --quiet -p no:cacheprovider --ignore-glob '*/test_capture*' tests/python
