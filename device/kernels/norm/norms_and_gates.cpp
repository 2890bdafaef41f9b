// The small kernels around the delta rule: its gates and its two norms.
#include "../gdn/gates.hpp"
#include "../kernels.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

struct Gating {
  static constexpr int threads = 256;

  Gates gates;
  View g, beta;
  int rows, heads;

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const Index item = Index{block_index().x} * threads + thread_index();
    if (item >= Index{rows} * heads) return;
    const int row = static_cast<int>(item / heads);
    const int head = static_cast<int>(item % heads);
    const Gate gate = gates(row, head);
    g.store(gate.log_decay, row, head);
    beta.store(gate.beta, row, head);
  }
};

void launch_gating(const Launch& call) {
  const Gating gating{Gates(call), View(call["g"]), View(call["beta"]), extent(call, "a", 0), extent(call, "a", 1)};
  launch(call.stream, {blocks_for(call["a"].size(), Gating::threads)}, gating);
}

// 16 lanes take a row. Its first 128 channels stay in registers, and any others are read twice. Both paths add in the
// same order. Without a gate this is l2norm. A row that one lane can hold gets no more.
template <class T, int Lanes = 16>
struct Norm {
  static constexpr int threads = 256;
  static constexpr int lanes = Lanes;
  static constexpr int width = 8;
  static constexpr int block_rows = threads / lanes;
  using Values = Pack<T, width>;

  View x, z, weight, out;
  int rows, channels;
  float share, eps;
  bool gate_is_silu;

  struct Piece {
    Values x, z, weight;
  };

  RADIANCE_DEVICE Run run(const View& view, int row, int channel) const {
    return {view, 1, view.offset(row, channel), channels - channel};
  }

  RADIANCE_DEVICE Piece load(int row, int channel) const {
    Piece piece{run(x, row, channel).template load<T, width>()};
    if (z) {
      piece.z = run(z, row, channel).template load<T, width>();
      piece.weight = Run(weight, 0, weight.offset(channel), channels - channel).load<T, width>();
    }
    return piece;
  }

  RADIANCE_DEVICE Floats<width> scaled(const Piece& piece, float scale) const {
    Floats<width> values;
    RADIANCE_UNROLL
    for (int i = 0; i < width; ++i) values[i] = piece.x[i] * scale;
    if (!z) return values;
    RADIANCE_UNROLL
    for (int i = 0; i < width; ++i)
      values[i] = values[i] * piece.weight[i] * fast_divide(gate_is_silu ? piece.z[i] : 1, 1 + fast_exp(-piece.z[i]));
    return values;
  }

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const int row = block_index().x * block_rows + thread_index() / lanes;
    const int first = thread_index() % lanes * width;
    const int end = row < rows ? channels : 0;
    Piece piece = first < end ? load(row, first) : Piece{};
    float squares = add_squares(0, piece.x, width);
    RADIANCE_NO_UNROLL
    for (int channel = first + lanes * width; channel < end; channel += lanes * width)
      squares = add_squares(squares, run(x, row, channel).template load<T, width>(), width);
    const float scale = fast_rsqrt(multiply_add(lane_sum<lanes>(squares), share, eps));
    RADIANCE_NO_UNROLL
    for (int channel = first; channel < end; channel += lanes * width) {
      if (channel != first) piece = load(row, channel);
      run(out, row, channel).template store<T>(scaled(piece, scale));
    }
  }
};

void launch_norm(const Launch& call) {
  const Format format = call["x"].format;
  bool is_typed = true;
  for (const auto& [name, tensor] : call.operands) is_typed &= holds_packs(&tensor, format, Norm<Any>::width);
  const int channels = extent(call, "x", 1);
  const auto launch_as = [&]<class Chosen>() {
    const Tensor* gate = call.find("z");
    const Chosen norm{View(call["x"]),
                      View(gate),
                      View(call.find("weight")),
                      View(call["out"]),
                      extent(call, "x", 0),
                      channels,
                      gate != nullptr ? 1 / static_cast<float>(channels) : 1,
                      static_cast<float>(call.real("eps")),
                      gate != nullptr && call.word("activation") == "silu"};
    launch(call.stream, {blocks_for(norm.rows, Chosen::block_rows)}, norm);
  };
  if (channels <= Norm<Any>::width) return launch_as.template operator()<Norm<Any, 1>>();
  with_element_type(format, is_typed, [&]<class T>(T) { launch_as.template operator()<Norm<T>>(); });
}

}  // namespace

void add_norms_and_gates(std::vector<Kernel>& kernels) {
  kernels.push_back(
      {.name = "gdn_gating", .op = "gdn_gating", .launch = launch_gating, .recipe = "plain", .laws = unsplit_laws()});
  for (const char* op : {"l2norm", "gated_rmsnorm"})
    kernels.push_back({.name = op, .op = op, .launch = launch_norm, .recipe = "plain", .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
