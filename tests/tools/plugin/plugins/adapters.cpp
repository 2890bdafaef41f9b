// Adapters of l2norm that use, or misuse, each part of the C++ layer.
#include <csignal>
#include <radiance/plugin.hpp>

namespace {

using radiance::plugin::Call;

// The sums of squares go to scratch, and a second pass reads them from there.
void two_passes(const Call& call, int64_t x_pitch) {
  const auto x = call["x"], out = call["out"];
  auto* const sums = call.scratch<float>();
  for (int64_t row = 0; row < x.size(0); ++row) {
    sums[row] = 0;
    for (int64_t i = 0; i < x.size(1); ++i)
      sums[row] += std::pow(x.data<float>()[row * x_pitch + i * x.stride(1)], 2.0F);
  }
  for (int64_t row = 0; row < x.size(0); ++row) {
    const float root = std::sqrt(sums[row] + static_cast<float>(call.real("eps")));
    for (int64_t i = 0; i < x.size(1); ++i)
      out.data<float>()[row * out.stride(0) + i] = x.data<float>()[row * x_pitch + i * x.stride(1)] / root;
  }
}

void right(const Call& call) { two_passes(call, call["x"].stride(0)); }

}  // namespace

RADIANCE_PLUGIN(plugin) {
  const auto add = [&](const char* name, const std::function<void(const Call&)>& launch, const char* dtype = "f32") {
    plugin.add(name, "l2norm", "host", launch).serves(std::string("dtype=") + dtype).scratch([](const Call& call) {
      return call["x"].size(0) * 4;
    });
  };
  add("right", right);
  add("ignores_pitch", [](const Call& call) { two_passes(call, call["x"].size(1)); });
  add("aligned_only", [](const Call& call) {
    radiance::plugin::require(call["x"].rows_aligned(16), "16-byte rows only");
    right(call);
  });
  add("declines", [](const Call&) { throw radiance::plugin::Decline("not today"); });
  add("throws", [](const Call&) { throw std::runtime_error("out of workspace"); });
  add("throws_number", [](const Call&) { throw 7; });
  add("misspells", [](const Call& call) { call["input"]; });
  add("wrong_width", right, "bf16");
  add("crashes", [](const Call&) { std::raise(SIGSEGV); });
}
