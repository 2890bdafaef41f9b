#include "quantized.hpp"

namespace radiance::kernels {
namespace {

struct Maxima {
  static constexpr int threads = Teams::threads;
  using Shared = Teams::Shared;

  RowView x;
  float* maxima;
  Teams teams;
  int rows;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    float amax = 0;
    for (int row = teams.row(); row < rows; row += teams.rows) {
      for (int channel = teams.lane(); channel < x.channels; channel += teams.lanes)
        amax = fmaxf(amax, fabsf(x.view(row, channel)));
    }
    amax = teams.reduce(shared, amax, Largest());
    if (teams.lane() == 0 && teams.row() < teams.rows) maxima[teams.row()] = amax;
  }
};

Index scratch_bytes(const Launch& call, bool is_fused) {
  if (!Quantized::spans_tensor(call)) return 0;
  const Tensor& codes = call["codes"];
  return maxima_bytes + (is_fused ? Index{sizeof(float)} * codes.size() * (is_packed(codes.format) ? 2 : 1) : 0);
}

}  // namespace

void quantize_rows(const Launch& call, const Tensor& rows) {
  auto* const maxima = Quantized::spans_tensor(call) ? reinterpret_cast<float*>(call.scratch) : nullptr;
  const Quantized ending(call, maxima);
  if (maxima != nullptr) {
    const Teams teams(Quantized::tensor_parts, ceil_div(rows.shape[1], 32));
    gpu::launch(call.stream, {teams.blocks()}, Maxima{RowView(&rows), maxima, teams, static_cast<int>(rows.shape[0])});
  }
  launch_rows(call, rows, {"out"}, Copied{RowView(&rows)}, ending,
              Quantized::allows_vectors(call) && gpu::holds_packs(&rows, rows.format, pack_width));
}

Kernel quantizing_kernel(const char* op, void (*launch)(const Launch&), const char* recipe) {
  const bool is_fused = std::string_view(op) != "quantize";
  return {.name = op,
          .op = op,
          .launch = launch,
          .scratch_bytes = [=](const Launch& call) { return scratch_bytes(call, is_fused); },
          .recipe = recipe,
          .serves = {{"group", {"token", "token", "tensor", "16", "32", "64", "128"}}},
          .laws = unsplit_laws()};
}

void add_quantize(std::vector<Kernel>& kernels) {
  kernels.push_back(quantizing_kernel("quantize", [](const Launch& call) { quantize_rows(call, call["x"]); }, "plain"));
}

}  // namespace radiance::kernels
