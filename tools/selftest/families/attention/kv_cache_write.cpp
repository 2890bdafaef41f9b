#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  bool takes_reciprocal = false;
  // Faults.
  bool saturates = true;
  bool wraps_negative_slots = false;
  bool scales_v_as_k = false;
  bool narrows_quotient = false;
  bool masks_page_row = false;
};

void write(const Host& host, const Knobs& knobs) {
  for (const std::string name : {"k", "v"}) {
    const View rows = host[name], cache = host[name + "_cache"];
    const std::string scale_name = knobs.scales_v_as_k ? "k_scale" : name + "_scale";
    const float scale = host.has(scale_name) ? host[scale_name]() : 1;
    const auto largest = static_cast<float>(largest_finite(cache.format()));
    const bool clamps = knobs.saturates && domain_of(cache.format()) == Domain::code;
    const Index page = cache.size(1);
    for (Index token = 0; token < rows.size(0); ++token) {
      Index slot = host["slot"].integer(token);
      if (slot < 0 && knobs.wraps_negative_slots) slot += cache.size(0) * page;
      for (Index head = 0; slot >= 0 && head < rows.size(1); ++head) {
        std::vector<float> values = rows.row({token, head});
        for (float& value : values) {
          value = knobs.takes_reciprocal ? value * (1 / scale) : value / scale;
          value = host.narrowed_if(knobs.narrows_quotient, value, rows.format());
          if (clamps) value = std::clamp(value, -largest, largest);
        }
        cache.set_row({slot / page, knobs.masks_page_row ? slot & (page - 1) : slot % page, head}, values);
      }
    }
  }
}

}  // namespace

namespace files {

void kv_cache_write(OpFile& file) {
  const Variants<Knobs> op(file, write);
  op.legal("by-reciprocal", {.takes_reciprocal = true});

  op.fault(Kind::range, "no-saturation", {.saturates = false});
  op.fault(Kind::slot, "negative-slot-written", {.wraps_negative_slots = true});
  op.fault(Kind::scale, "k-scale-for-v", {.scales_v_as_k = true});
  op.fault(Kind::rounding, "rounded-twice", {.narrows_quotient = true});
  op.fault(Kind::rounding, "truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::tail, "page-size-a-power-of-two", {.masks_page_row = true});
  op.fault(Kind::layout, "cache-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "k_cache"); }});
  op.fault(Kind::stride, "v-with-the-pitch-of-k", {}, {.launcher = [](Launch& l) { borrow_pitch(l, "v", "k"); }});
  op.fault(Kind::offset32, "offsets-in-i32", {}, {.address = elements_in_i32});
}

}  // namespace files
}  // namespace radiance::selftest
