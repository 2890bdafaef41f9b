#include "rope.hpp"

#include <numbers>

namespace radiance::selftest {
namespace {

// The row of positions that each pair takes.
std::vector<Index> rows_of_pairs(const Host& host, Index pairs) {
  std::vector<Index> rows(pairs);
  if (host.find("positions")->rank() == 1 || host.word("sections") == "none") return rows;
  const std::vector<std::string> sections = split(host.word("sections"), ",");
  const bool is_cyclic = host.word("section_order") == "cyclic";
  for (Index row = 0, begin = 0; row < std::ssize(sections); ++row) {
    for (Index i = 0, count = parse_integer(sections[row], "a section"); i < count; ++i, ++begin) {
      const Index pair = is_cyclic ? row + i * std::ssize(sections) : begin;
      if (pair < pairs) rows[pair] = row;
    }
  }
  return rows;
}

// As a fast sine has it, which counts in turns.
float wave(Index position, float frequency, Index pair, bool is_cosine, const RopeKnobs& knobs) {
  if (knobs.computes_frequencies) frequency *= 1 + static_cast<float>(2 + pair) * 0x1p-23F;
  const float angle = static_cast<float>(position) * frequency;
  const double turns = (knobs.narrows_angles ? narrowed(angle, Format::bf16) : angle) * 0.15915494F;
  return static_cast<float>(is_cosine ? std::cos(2 * std::numbers::pi * turns)
                                      : std::sin(2 * std::numbers::pi * turns));
}

void rotate(const Host& host, float& a, float& b, float cos, float sin, Format format, const RopeKnobs& knobs) {
  const auto narrow = [&](float value) { return host.narrowed_if(knobs.rounds_products, value, format); };
  const float a_cos = narrow(a) * cos;
  const float new_a = narrow((knobs.fuses_a ? a_cos : narrow(a_cos)) - narrow(narrow(b) * sin));
  const float a_sin = narrow(knobs.reuses_new_a ? new_a : a) * sin;
  b = narrow(narrow(narrow(b) * cos) + (knobs.fuses_a ? a_sin : narrow(a_sin)));
  a = new_a;
}

}  // namespace

void rotate_heads(const Host& host, const RopeKnobs& knobs, const Prepare& prepare) {
  const bool has_table = host.has("cos_sin");
  const View positions = host["positions"], table = host[has_table ? "cos_sin" : "frequencies"];
  const Index pairs = has_table ? table.size(1) / 2 : table.size(0);
  const std::vector<Index> rows = rows_of_pairs(host, pairs);
  const bool is_neox = host.word("style") == "neox";
  const bool has_rows = host.find("positions")->rank() == 2;
  for (const char* operand : {"q", "k"}) {
    if (!host.has(operand)) continue;
    const View heads = host[operand];
    const Format format = knobs.narrows_table ? heads.format() : table.format();
    const Index apart = !is_neox ? 1 : knobs.pairs_across_the_head ? heads.size(2) / 2 : pairs;
    for (Index item = 0; item < heads.size(0) * heads.size(1); ++item) {
      const View::Place place{item / heads.size(1), item % heads.size(1)};
      std::vector<float> head = prepare ? prepare(operand, heads.row(place)) : heads.row(place);
      for (Index i = 0; i < pairs; ++i) {
        const Index position = has_rows ? positions.integer(rows[i], place[0]) : positions.integer(place[0]);
        const auto entry = [&](Index column) {
          const Index row = position & knobs.position_mask;
          const float value = has_table ? table(row, column) : wave(row, table(i), i, column == i, knobs);
          return host.narrowed_if(knobs.narrows_table, value, format);
        };
        const Index first = is_neox ? i : 2 * i;
        rotate(host, head[first], head[first + apart], entry(i), entry(pairs + i), format, knobs);
      }
      heads.set_row(place, head);
    }
  }
}

namespace files {

void rope(OpFile& file) {
  const Variants<RopeKnobs> op(file, [](const Host& host, const RopeKnobs& knobs) { rotate_heads(host, knobs); });
  op.legal("transformers", {.narrows_table = true, .rounds_products = true});
  op.legal("triton", {.rounds_products = true, .fuses_a = true});

  op.fault(Kind::precision, "positions-in-16-bits", {.position_mask = 0xFFFF});
  op.fault(Kind::rounding, "output-truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::race, "new-value-read-back", {.reuses_new_a = true});
  op.fault(Kind::contract, "partial-rotary-pairs-across-the-head", {.pairs_across_the_head = true});
  op.fault(Kind::contract, "always-neox", {}, {.launcher = [](Launch& launch) { launch.params["style"] = "neox"; }});
  op.fault(Kind::layout, "sections-in-runs", {}, {.launcher = [](Launch& l) { l.params["section_order"] = "runs"; }});
  op.fault(Kind::layout, "first-row-of-positions", {}, {.launcher = [](Launch& l) { l.params["sections"] = "none"; }});
  op.fault(Kind::stride, "k-assumed-dense", {}, {.launcher = [](Launch& launch) { assume_dense(launch, "k"); }});
  op.fault(Kind::offset32, "offsets-in-i32", {}, {.address = elements_in_i32});

  op.legal("flashinfer", {.computes_frequencies = true}).kernel.serves = without_table();
  op.legal("angles-in-f32", {.narrows_table = true, .rounds_products = true}).kernel.serves = without_table();
  op.fault(Kind::precision, "angles-in-bf16", {.narrows_angles = true}).kernel.serves = without_table();

  StepTrial& computed = op.step("computed-frequencies", {.computes_frequencies = true}, {.narrows_angles = true});
  computed.narrowing = computed.admitted.serves = computed.refused.serves = without_table();
  op.step("narrow-table", {.narrows_table = true}, {});
  op.step("round-products", {.rounds_products = true}, {.narrows_table = true, .rounds_products = true});
}

}  // namespace files
}  // namespace radiance::selftest
