#include <numbers>

#include "../../kernels/scaled_matrix.hpp"
#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  Math math;
  Dot dot = in_lanes;
  bool narrows_steps = false;
  bool narrows_weights = false;
  bool narrows_sums = false;
  // Faults.
  bool swaps_halves = false;
  bool weighs_the_input = false;
  bool clamps_ids = false;
  bool maps_by_remainder = false;
  bool shares_scales = false;  ///< Every expert has those of the first that is used.
  Index capacity = 1 << 30;    ///< An expert drops its later tokens.
};

using Rows = std::vector<std::vector<float>>;

class Experts {
 public:
  Experts(const Host& host, const Knobs& knobs) : host_(host), knobs_(knobs) {}

  void run() const {
    const View x = host_["x"], out = host_["out"];
    const std::string& stage = host_.word("stage");
    const std::map<Index, std::vector<Pair>> work = pairs_by_expert();
    Rows sums(stage == "all" ? x.size(0) : 0, std::vector<float>(x.size(1)));
    for (const auto& [expert, pairs] : work) {
      const Index scaled_as = knobs_.shares_scales ? work.begin()->first : expert;
      const Rows w13 = load("w13", expert, scaled_as), w2 = load("w2", expert, scaled_as);
      for (const auto& [token, choice, weight] : pairs) {
        std::vector<float> row = stage == "down" ? x.row({token, choice}) : x.row({token});
        for (float& value : row) value *= knobs_.weighs_the_input ? weight : 1;
        if (stage != "down") row = linear(w13, row);
        if (stage != "up") row = linear(w2, stage == "all" ? hidden(row) : row);
        for (float& value : row) value = step(value * (knobs_.weighs_the_input || stage == "up" ? 1 : weight));
        if (stage != "all") out.set_row({token, choice}, row);
        for (std::size_t i = 0; stage == "all" && i < row.size(); ++i)
          sums[token][i] = host_.narrowed_if(knobs_.narrows_sums, sums[token][i] + row[i], format_);
      }
    }
    for (Index token = 0; token < std::ssize(sums); ++token) out.set_row({token}, sums[token]);
  }

 private:
  struct Pair {
    Index token, choice;
    float weight;
  };

  std::map<Index, std::vector<Pair>> pairs_by_expert() const {
    const View ids = host_["ids"], weights = host_["weights"];
    std::map<Index, std::vector<Pair>> work;
    for (Index pair = 0, k = ids.size(1); pair < ids.size(0) * k; ++pair) {
      Index id = ids.integer(pair / k, pair % k);
      if (id >= 0 && host_.has("expert_map"))
        id = knobs_.maps_by_remainder ? id % host_["w13"].size(0) : host_["expert_map"].integer(id);
      id = std::max<Index>(id, knobs_.clamps_ids ? 0 : -1);
      const float weight = host_.narrowed_if(knobs_.narrows_weights, weights(pair / k, pair % k), format_);
      if (id >= 0 && std::ssize(work[id]) < knobs_.capacity) work[id].push_back({pair / k, pair % k, weight});
    }
    return work;
  }

  float step(float value) const { return host_.narrowed_if(knobs_.narrows_steps, value, format_); }

  Rows load(const std::string& name, Index expert, Index scaled_as) const {
    const ScaledMatrix matrix(host_, name, expert);
    Rows rows;
    for (Index i = 0; i < matrix.rows(); ++i) {
      std::vector<float>& row = rows.emplace_back(matrix.codes(i));
      const std::vector<float> scales = ScaledMatrix(host_, name, scaled_as).per_column(name + "_scale", i, 1);
      for (std::size_t k = 0; k < row.size(); ++k)
        row[k] = step((row[k] - (matrix.format() == Format::u4x2 ? 8.0F : 0)) * scales[k]);
    }
    return rows;
  }

  std::vector<float> linear(const Rows& weights, std::vector<float> input) const {
    if (host_.word("activation_group") == "token") {
      double scale = 1e-10;
      for (const float value : input) scale = std::max(scale, std::abs(value) / 448.0);
      for (float& value : input) value = static_cast<float>(round_to(Format::e4m3fn, value / scale) * scale);
    }
    std::vector<float> result;
    for (const std::vector<float>& row : weights)
      result.push_back(step(knobs_.dot({row.data(), input.data(), std::ssize(input), format_}, 0)));
    return result;
  }

  std::vector<float> hidden(std::vector<float> both) const {
    const std::string& activation = host_.word("activation");
    const std::size_t width = both.size() / 2;
    for (std::size_t i = 0; i < width; ++i) {
      if (knobs_.swaps_halves) std::swap(both[i], both[i + width]);
      const float gate = both[i];
      const float curve = activation == "gelu" ? std::erf(gate / std::numbers::sqrt2_v<float>)
                                               : std::tanh(0.7978846F * (gate + 0.044715F * gate * gate * gate));
      both[i] = step(step(activation == "silu" ? knobs_.math.silu(gate) : gate / 2 * (1 + curve)) * both[i + width]);
    }
    both.resize(width);
    return both;
  }

  const Host& host_;
  const Knobs& knobs_;
  Format format_ = host_["x"].format();
};

void run(const Host& host, const Knobs& knobs) { Experts(host, knobs).run(); }

}  // namespace

namespace files {

void moe_experts(OpFile& file) {
  const Variants<Knobs> op(file, run);
  op.legal("vllm", {.math = fast_math(), .narrows_steps = true});
  op.legal("transformers", {.narrows_steps = true, .narrows_weights = true, .narrows_sums = true});
  op.legal("fp8-activations", {.narrows_steps = true}).kernel.serves = {{"activation_group", {"token"}}};

  op.fault(Kind::layout, "up-before-gate", {.swaps_halves = true});
  op.fault(Kind::contract, "weight-applied-to-the-input", {.weighs_the_input = true});
  op.fault(Kind::contract, "activation-always-silu", {},
           {.launcher = [](Launch& l) { l.params["activation"] = "silu"; }});
  op.fault(Kind::contract, "absent-expert-taken-as-the-first", {.clamps_ids = true});
  op.fault(Kind::scale, "one-experts-scales-for-all", {.shares_scales = true});
  op.fault(Kind::tail, "one-tile-of-16-tokens-each", {.capacity = 16});
  op.fault(Kind::precision, "16-bit-accumulator", {.dot = [](const Terms& terms, float sum) {
             for (Index i = 0; i < terms.count; ++i) sum = narrowed(sum + terms[i], terms.format);
             return sum;
           }});
  op.fault(Kind::stride, "weights-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "w2"); }});
  op.fault(Kind::offset32, "offsets-in-u32-bytes", {}, {.address = bytes_in_u32});

  const Narrowing mapped{{"expert_map", {"yes"}}};
  const Narrowing stages{{"stage", {"up", "down"}}};
  op.legal("expert-parallel", {.narrows_steps = true}).kernel.serves = mapped;
  op.legal("one-stage", {}).kernel.serves = {*stages.begin(), {"expert_map", {"no", "yes"}}};
  op.fault(Kind::contract, "map-taken-as-a-remainder", {.maps_by_remainder = true}).kernel.serves = mapped;
  op.fault(Kind::contract, "first-stage-weighted", {.weighs_the_input = true}).kernel.serves = stages;
  op.fault(Kind::rounding, "stage-truncated", {}, {.rounding = Rounding::toward_zero}).kernel.serves = stages;

  // Each is one rounding among the many that every recipe allows.
  op.step("narrow-weights", {.narrows_weights = true}, {.weighs_the_input = true}).is_needed = false;
  op.step("narrow-sums", {.narrows_sums = true}, {.weighs_the_input = true}).is_needed = false;
}

}  // namespace files
}  // namespace radiance::selftest
