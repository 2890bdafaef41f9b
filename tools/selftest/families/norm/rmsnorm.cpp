#include "rmsnorm.hpp"

namespace radiance::selftest {

std::vector<float> rms_normalized(const Host& host, std::vector<float> row, const std::vector<float>& weight,
                                  Format format, const NormKnobs& knobs) {
  const float mean = knobs.dot({row.data(), row.data(), std::ssize(row)}, 0) /
                     static_cast<float>(round_up(std::ssize(row), knobs.mean_tile));
  const float eps = host.real("eps"), offset = host.real("weight_offset");
  const float factor = knobs.adds_eps_outside ? 1 / (std::sqrt(mean) + eps) : knobs.math.rsqrt(mean + eps);
  for (std::size_t i = 0; i < row.size(); ++i) {
    row[i] = host.narrowed_if(knobs.narrows_normalized, row[i] * factor, format) *
             host.narrowed_if(knobs.narrows_gain, offset + weight[i], format);
  }
  return row;
}

Rows rms_normalized_rows(const Host& host, const NormKnobs& knobs) {
  const View x = host["x"];
  const std::vector<float> weight = host["weight"].row();
  Rows rows;
  const Index heads = host.find("x")->rank() == 3 ? x.size(1) : 1;
  for (Index i = 0; i < x.size(0) * heads; ++i) {
    const View::Place place{i / heads, i % heads};
    std::vector<float> row = x.row(place);
    if (host.has("residual")) {
      std::ranges::transform(row, host["residual"].row(place), row.begin(), std::plus());
      if (knobs.stores_residual) host["residual"].set_row(place, row);
      for (float& value : row) value = host.narrowed_if(knobs.narrows_residual, value, x.format());
    }
    rows.push_back(rms_normalized(host, std::move(row), weight, x.format(), knobs));
  }
  return rows;
}

namespace files {

void rmsnorm(OpFile& file) {
  const Variants<NormKnobs> op(file, [](const Host& host, const NormKnobs& knobs) {
    const Rows rows = rms_normalized_rows(host, knobs);
    const View out = host["out"];
    const Index heads = std::ssize(rows) / out.size(0);
    for (Index i = 0; i < std::ssize(rows); ++i) out.set_row({i / heads, i % heads}, rows[i]);
  });
  op.legal("llama", {.dot = in_order, .narrows_residual = true, .narrows_normalized = true});
  op.legal("qwen-and-ties-away", {.math = fast_math(), .narrows_residual = true}, {.rounding = Rounding::ties_away});

  op.fault(Kind::precision, "offset-added-in-16-bits", {.narrows_gain = true});
  op.fault(Kind::precision, "squares-summed-in-16-bits", {.dot = [](const Terms& terms, float start) {
             return accumulate_in_16_bits({terms.left, terms.right, terms.count, Format::bf16}, start);
           }});
  op.fault(Kind::rounding, "output-truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::contract, "residual-not-stored", {.stores_residual = false});
  op.fault(Kind::contract, "eps-is-fixed", {}, {.launcher = [](Launch& launch) { set_param(launch, "eps", 1e-6); }});
  op.fault(Kind::zero, "eps-outside-the-root", {.adds_eps_outside = true});
  op.fault(Kind::tail, "mean-over-whole-tiles", {.mean_tile = 256});
  op.fault(Kind::stride, "x-assumed-dense", {}, {.launcher = [](Launch& launch) { assume_dense(launch, "x"); }});
  op.fault(Kind::offset32, "offsets-in-i32", {}, {.address = elements_in_i32});

  const Narrowing heads{{"heads", {"2", "5"}}};
  op.legal("per-head", {.narrows_normalized = true}).kernel.serves = heads;
  op.fault(Kind::stride, "heads-taken-as-tokens", {},
           {.launcher =
                [](Launch& launch) {
                  Tensor& x = launch.operands["x"];
                  x.strides[0] = x.shape[1] * x.strides[1];
                }})
      .kernel.serves = heads;

  op.step("narrow-residual", {.narrows_residual = true}, {});
  op.step("narrow-normalized", {.narrows_normalized = true}, {.narrows_normalized = true, .narrows_gain = true});
}

}  // namespace files
}  // namespace radiance::selftest
