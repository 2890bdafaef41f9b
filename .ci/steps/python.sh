#!/usr/bin/env bash
# Installs the Python package from a wheel and from a git URL, runs the main job in each, then runs its tests.
# It is built with the oldest compiler and CMake.
set -euo pipefail
source .ci/tools.sh
use_oldest_tools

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
PYTHON=$python source/tools/wheel.sh
mv source/dist wheels
rm -rf source/build
unset CC CXX

site_of() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }

# The package goes into new environments only, since pip writes through whatever links a kept one holds.
# Without torch, the program runs. With the kept environment's torch lent to it, so do Python kernels.
try_install() {
  "$python" -m venv "$1"
  "$1/bin/pip" install --quiet "$2"
  "$1/bin/radiance-diff" run --op l2norm --cases 20
  site_of "$python" >"$(site_of "$1/bin/python")/torch.pth"
  "$1/bin/python" -m radiance_oracle run torch --device cpu --cases 5
}
try_install from-wheel wheels/*.whl
# Of the system, the wheel may need only what every Linux has.
package=$(site_of from-wheel/bin/python)/radiance_oracle
ldd "$package"/{_native*.so,bin/radiance-diff} >needed
grep -F "libradiance_numerics.so => $package" needed
if grep '=>' needed | grep -v -F "=> $package" | grep -v -E '\slib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+)\.so'; then exit 1; fi
CC=gcc-11 CXX=g++-11 try_install from-git "git+file://$work/source"

"$python" -m pip install --quiet --no-deps --target lent wheels/*.whl
with_package() { PYTHONPATH=$work/lent "$@"; }
try_torch() {
  with_package "$1" -m radiance_oracle run torch --kernel "$2" --device cpu --cases 5
  with_package "$1" -m pytest --quiet -p no:cacheprovider "$root/tests/python/test_assert_close.py" "${@:3}"
}

oldest=$cache/torch-2.7
conda_prefix torch-2.7 "python=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')" \
  "pytorch=2.7=cpu_generic*" pip pytest cloudpickle safetensors numpy icu
# It has no scaled_mm on the CPU, and its own dot product in bf16 is coarse, as the oracle says.
try_torch "$oldest/bin/python" 'torch.[!s]*' \
  --deselect 'tests/python/test_assert_close.py::test_an_operator_means_what_it_does_in_torch[x.flatten() @ y.flatten()]'
# Conda's packages need its own libstdc++, which is newer than the system's. ICU is a small one that does.
with_package "$oldest/bin/python" -c "import radiance_oracle, torch, ctypes, ssl; ctypes.CDLL('$oldest/lib/libicui18n.so')"

newest=$cache/torch-newest
"$python" -m venv "$newest"
"$newest/bin/pip" install --quiet --disable-pip-version-check --no-compile torch==2.16.0 pytest cloudpickle safetensors numpy
try_torch "$newest/bin/python" 'torch.*'

cd "$root"
export PYTHON=$work/from-wheel/bin/python
"$PYTHON" -m pytest --quiet -rs -p no:cacheprovider tests/python
examples/server/walkthrough.sh "$work/calls" --cpu
