// Kernels for the double, which runs host functions on its stream.
#include <cmath>
#include <radiance/plugin.hpp>

namespace {

#ifdef AS_CUDA
extern "C" int cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument);
constexpr const char* backend = "cuda";
#else
extern "C" int hipLaunchHostFunc(void* stream, void (*function)(void*), void* argument);
extern "C" int hipGetLastError();
constexpr const char* backend = "hip";
#endif

enum class Slip { none, signed_read, unsigned_write, drops_a_read, writes_far_past, reads_null };

struct Arguments {
  Slip slip;
  const float* x;
  float* out;
  int64_t rows, channels, x_pitch, out_pitch, x_step, out_step;
  float eps;
};

void l2norm(void* arguments) {
  const auto [slip, x, out, rows, channels, x_pitch, out_pitch, x_step, out_step, eps] =
      *static_cast<const Arguments*>(arguments);
  for (int64_t row = 0; row < rows; ++row) {
    const float* const from = x + (slip == Slip::signed_read ? static_cast<int32_t>(row * x_pitch) : row * x_pitch);
    float* const to =
        out + (slip == Slip::unsigned_write ? static_cast<uint32_t>(4 * row * out_pitch) / 4 : row * out_pitch);
    double squares = 0;
    for (int64_t i = 0; i < channels; ++i) squares += static_cast<double>(from[i * x_step]) * from[i * x_step];
    const float scale = 1 / std::sqrt(static_cast<float>(squares) + eps);
    for (int64_t i = 0; i < channels; ++i) to[i * out_step] = from[i * x_step] * scale;
    if (slip == Slip::drops_a_read) squares = *static_cast<const volatile float*>(from + channels * x_step + 8);
    if (slip == Slip::writes_far_past && row + 1 == rows) to[channels * out_step + 5000] = 1;
    if (slip == Slip::reads_null) squares = *reinterpret_cast<const volatile float*>(row + 16);
  }
}

void launch(const radiance::plugin::Call& call, Slip slip) {
  const auto x = call["x"];
  const auto out = call["out"];
  // A graph may use them at any later time.
  static std::deque<Arguments> kept;
  kept.push_back({slip, x.data<float>(), out.data<float>(), x.size(0), x.size(1), x.stride(0), out.stride(0),
                  x.stride(1), out.stride(1), static_cast<float>(call.real("eps"))});
#ifdef AS_CUDA
  const int status = cuLaunchHostFunc(call.stream<void*>(), l2norm, &kept.back());
#else
  hipLaunchHostFunc(call.stream<void*>(), l2norm, &kept.back());
  const int status = hipGetLastError();
#endif
  if (status != 0) throw std::runtime_error("the launch met error " + std::to_string(status));
}

}  // namespace

RADIANCE_PLUGIN(plugin) {
  for (const auto& [name, slip] : {std::pair{"right", Slip::none},
                                   {"signed-read", Slip::signed_read},
                                   {"unsigned-write", Slip::unsigned_write},
                                   {"drops-a-read", Slip::drops_a_read},
                                   {"writes-far-past", Slip::writes_far_past},
                                   {"reads-null", Slip::reads_null}}) {
    plugin.add(name, "l2norm", backend, [slip = slip](const radiance::plugin::Call& call) { launch(call, slip); })
        .serves("dtype=f32");
  }
}
