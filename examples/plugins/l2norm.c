/* A host kernel in C, bound through the plain ABI. */
#include <math.h>
#include <radiance/plugin.h>

static void l2norm_f32(const float* x, float* out, int64_t rows, int64_t channels, int64_t x_pitch, int64_t out_pitch,
                       float eps) {
  for (int64_t row = 0; row < rows; ++row, x += x_pitch, out += out_pitch) {
    float squares = 0;
    for (int64_t i = 0; i < channels; ++i) squares += x[i] * x[i];
    for (int64_t i = 0; i < channels; ++i) out[i] = x[i] / sqrtf(squares + eps);
  }
}

static int launch(const radiance_call* call) {
  const radiance_buffer* x = radiance_find_buffer(call, "x");
  const radiance_buffer* out = radiance_find_buffer(call, "out");
  if (x->strides[1] != 1 || out->strides[1] != 1) return radiance_stop(call, RADIANCE_DECLINED, "contiguous rows only");
  l2norm_f32(x->data, out->data, x->shape[0], x->shape[1], x->strides[0], out->strides[0],
             (float)radiance_find_scalar(call, "eps")->number);
  return RADIANCE_DONE;
}

RADIANCE_KERNELS({.name = "c_l2norm", .op = "l2norm", .backend = "host", .launch = launch, .serves = "dtype=f32"})
