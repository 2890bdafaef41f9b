#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

// All are faults.
struct Knobs {
  Index id_mask = -1;
  bool clamps_too_low = false;
  bool passes_through_bf16 = false;
};

void look_up(const Host& host, const Knobs& knobs) {
  const View ids = host["ids"], weight = host["weight"], out = host["out"];
  for (Index token = 0; token < ids.size(0); ++token) {
    Index id = ids.integer(token) & knobs.id_mask;
    if (knobs.clamps_too_low) id = std::min(id, std::max<Index>(weight.size(0) - 2, 0));
    std::vector<float> row = weight.row({id});
    for (float& value : row) value = host.narrowed_if(knobs.passes_through_bf16, value, Format::bf16);
    out.set_row({token}, row);
  }
}

}  // namespace

namespace files {

void embedding(OpFile& file) {
  const Variants<Knobs> op(file, look_up);
  op.fault(Kind::offset32, "ids-in-16-bits", {.id_mask = 0xFFFF});
  op.fault(Kind::tail, "last-entry-unreachable", {.clamps_too_low = true});
  op.fault(Kind::format, "copied-through-bf16", {.passes_through_bf16 = true});
  op.fault(Kind::stride, "table-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "weight"); }});
}

}  // namespace files
}  // namespace radiance::selftest
