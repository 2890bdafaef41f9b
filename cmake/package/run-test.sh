#!/bin/sh
# run-test.sh RADIANCE_DIFF PLUGIN BACKEND COMMAND [ARGUMENT...]: one test of radiance_add_kernel_tests.
program=$1 plugin=$2 backend=$3
shift 3
skipped=77

# ctest hands out a GPU as "id:1,slots:1". The id counts among the devices that are visible already.
pick() {
  if [ -n "$1" ]; then echo "$1," | cut -d, -f"$((id + 1))"; else echo "$id"; fi
}
if [ -n "$CTEST_RESOURCE_GROUP_0_GPUS" ]; then
  id=${CTEST_RESOURCE_GROUP_0_GPUS#id:}
  id=${id%%,*}
  case $id in *[!0-9]*) echo "The ids of gpus in the resource file must be device numbers, not '$id'." && exit 2 ;; esac
  if [ "$backend" = cuda ]; then
    CUDA_VISIBLE_DEVICES=$(pick "$CUDA_VISIBLE_DEVICES") && export CUDA_VISIBLE_DEVICES
  else
    HIP_VISIBLE_DEVICES=$(pick "${HIP_VISIBLE_DEVICES:-$CUDA_VISIBLE_DEVICES}") && export HIP_VISIBLE_DEVICES
  fi
fi

"$program" "$@" --plugin "$plugin" --backend "$backend"
status=$?
[ $status -eq 3 ] || exit $status

# Something was not checked. Listing the kernels tells a missing device from the other causes.
if ! "$program" kernels --plugin "$plugin" --backend "$backend" >/dev/null 2>&1; then
  [ "${RADIANCE_REQUIRE_GPU:-0}" = 0 ] && exit $skipped
  echo "RADIANCE_REQUIRE_GPU is set, so a missing device fails the test."
fi
exit $status
