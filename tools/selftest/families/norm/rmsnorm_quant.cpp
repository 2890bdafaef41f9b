#include "rmsnorm.hpp"

namespace radiance::selftest::files {

void rmsnorm_quant(OpFile& file) {
  using Knobs = FusedKnobs<NormKnobs>;
  const Variants<Knobs> op(file, [](const Host& host, const Knobs& knobs) {
    write_fused(host, rms_normalized_rows(host, knobs.rows), host["x"].format(), knobs.narrows, knobs.quant);
  });
  op.legal("vllm", {{.narrows_residual = true, .narrows_normalized = true}, {.floors_scale = true}, true});

  op.fault(Kind::contract, "eps-is-fixed", {}, {.launcher = [](Launch& launch) { set_param(launch, "eps", 1e-6); }});
  op.fault(Kind::precision, "offset-added-in-16-bits", {{.narrows_gain = true}});

  op.step("narrow-residual", {{.narrows_residual = true}}, {});
  op.step("narrow-normalized", {{.narrows_normalized = true}}, {});
  add_fusion_subjects(op);
}

}  // namespace radiance::selftest::files
