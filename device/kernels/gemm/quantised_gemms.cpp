// Plain subjects for the oracle, and not tuned: a thread takes one output.
#include "../codes.hpp"
#include "../gdn/gates.hpp"
#include "../kernels.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

struct QuantisedGemm {
  static constexpr int threads = 64;

  ScaledMatrix tokens, weights;
  View bias, out;
  float alpha;
  int m, n;

  RADIANCE_DEVICE void operator()() const {
    const Index item = Index{block_index().x} * threads + thread_index();
    if (item >= Index{m} * n) return;
    const int row = static_cast<int>(item / n);
    const int feature = static_cast<int>(item % n);
    const float sum = weights.dot(
        0, feature, tokens.block_columns, [&](int k) { return tokens.element(tokens.codes, 0, row, k); },
        [&](int k) { return tokens.scales ? tokens.per_block(tokens.scales, 0, row, k) : 1; });
    out.store(multiply_add(sum, alpha, bias ? bias(feature) : 0), row, feature);
  }
};

void launch_gemm(const Launch& call, const ScaledMatrix& tokens, const ScaledMatrix& weights, double alpha) {
  launch(call.stream, {blocks_for(call["out"].size(), QuantisedGemm::threads)},
         QuantisedGemm{tokens, weights, View(call.find("bias")), View(call["out"]), static_cast<float>(alpha),
                       extent(call, "out", 0), extent(call, "out", 1)});
}

void launch_scaled(const Launch& call) {
  const std::string& layout = call.word("scale_layout");
  launch_gemm(call, {call["a"], &call["a_scale"], nullptr, layout}, {call["b"], &call["b_scale"], nullptr, layout},
              call.real("alpha"));
}

void launch_int4(const Launch& call) {
  launch_gemm(call, {call["x"], nullptr}, {call["codes"], &call["scale"], call.find("zero")}, 1);
}

}  // namespace

void add_quantised_gemms(std::vector<Kernel>& kernels) {
  const auto add = [&](const char* op, void (*launcher)(const Launch&), const Narrowing& serves) {
    kernels.push_back(
        {.name = op, .op = op, .launch = launcher, .recipe = "plain", .serves = serves, .laws = unsplit_laws()});
  };
  add("scaled_gemm", launch_scaled, {{"scale_layout", {"linear", "linear", "blocked", "aiter"}}});
  add("int4_gemm", launch_int4, {});
}

}  // namespace radiance::kernels
