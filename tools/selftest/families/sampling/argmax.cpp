#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  bool prefers_high = false;  ///< Where the call leaves ties open.
  // Faults.
  bool starts_past_the_end = false;  ///< A row with nothing above -inf keeps the first guess.
  bool narrows = false;
  Index split = 1 << 30;  ///< Each split counts its positions from 0.
  Index tile = 1;         ///< Entries after the last whole tile are left out.
};

void find_largest(const Host& host, const Knobs& knobs) {
  const View logits = host["logits"], index = host["index"];
  const bool prefers_high = knobs.prefers_high && host.word("ties") == "any";
  const float for_nan = host.word("nan") == "wins" ? HUGE_VALF : -HUGE_VALF;
  for (Index token = 0; token < logits.size(0); ++token) {
    const std::vector<float> row = logits.row({token});
    Index best = knobs.starts_past_the_end ? std::ssize(row) : 0;
    float top = -HUGE_VALF;
    for (Index i = 0; i < std::ssize(row) / knobs.tile * knobs.tile; ++i) {
      const float logit = std::isnan(row[i]) ? for_nan : host.narrowed_if(knobs.narrows, row[i], Format::bf16);
      if (logit > top || (prefers_high && logit == top)) std::tie(best, top) = std::pair(i % knobs.split, logit);
    }
    index.set({token}, static_cast<double>(best));
  }
}

}  // namespace

namespace files {

void argmax(OpFile& file) {
  const Variants<Knobs> op(file, find_largest);
  op.legal("last-of-equals", {.prefers_high = true});

  op.fault(Kind::select, "empty-row-gives-vocabulary", {.starts_past_the_end = true});
  op.fault(Kind::precision, "compared-in-bf16", {.narrows = true});
  op.fault(Kind::split, "splits-restart-their-index", {.split = 4096});
  op.fault(Kind::tail, "whole-tiles-only", {.tile = 256});
  op.fault(Kind::contract, "ties-ignored", {.prefers_high = true},
           {.launcher = [](Launch& launch) { launch.params["ties"] = "any"; }});
  op.fault(Kind::contract, "nan-always-wins", {}, {.launcher = [](Launch& launch) { launch.params["nan"] = "wins"; }});
}

}  // namespace files
}  // namespace radiance::selftest
