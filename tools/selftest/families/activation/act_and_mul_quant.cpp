#include "act_and_mul.hpp"

namespace radiance::selftest::files {

void act_and_mul_quant(OpFile& file) {
  using Knobs = FusedKnobs<GateKnobs>;
  const Variants<Knobs> op(file, [](const Host& host, const Knobs& knobs) {
    write_fused(host, gated_rows(host, knobs.rows), host["up"].format(), knobs.narrows, knobs.quant);
  });
  op.legal("vllm", {{.math = fast_math(), .narrows_activation = true},
                    {.least_amax = 1e-10F, .multiplies_by_reciprocal = true, .takes_logarithm = true},
                    true});

  op.fault(Kind::precision, "sigmoid-through-bf16", {{.narrows_sigmoid = true}});

  op.step("narrow-activation", {{.narrows_activation = true}}, {});
  add_fusion_subjects(op);
}

}  // namespace radiance::selftest::files
