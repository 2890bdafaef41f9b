// Rotary position embedding, alone and after a norm of each head.
#include <fmt/format.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "../either.hpp"
#include "../norm/rmsnorm.hpp"
#include "radiance/core/error.hpp"

namespace radiance::ops {
namespace {

constexpr const char* rope_formula =
    "(a, b) = (a cos - b sin, b cos + a sin), for each pair i of the first `rotary` channels of a head\n"
    "pair i is channels i and i + rotary / 2 for neox, and 2 i and 2 i + 1 for interleaved\n"
    "cos = cos_sin[p, i];  sin = cos_sin[p, i + rotary / 2];  p = positions[r, token], or positions[token]\n"
    "without a table, they are those of the angle p * frequencies[i]\n"
    "in runs, r is the section that i lies in;  cyclic, r = i % n if i < n * sections[i % n], else 0, for n sections";

Shape sections_of(const std::string& text) {
  Shape sections;
  for (const std::string& word : split(text == "none" ? "" : text, ", []()")) {
    sections.push_back(parse_integer(word, "an entry of the parameter sections"));
    if (sections.back() < 0 || sections.back() > 1 << 20)
      throw InputError(fmt::format("the parameter sections holds counts of pairs, not {}", sections.back()));
  }
  return sections;
}

std::string parse_sections(const std::string& text) {
  std::vector<std::string> words;
  for (const Index section : sections_of(text)) words.push_back(std::to_string(section));
  return words.empty() ? "none" : join(words, ",");
}

// 0 if there are no sections.
Index section_channels(const Sizes& s) {
  const Shape sections = sections_of(s.params.at("sections"));
  return 2 * std::reduce(sections.begin(), sections.end());
}

// Every row differs from its neighbours at every frequency, so that a wrong position shows everywhere.
void fill_table(Draw& draw, std::span<double> row) {
  const std::size_t pairs = row.size() / 2;
  const bool is_exact = fills::regime(draw) == fills::Regime::exact;
  for (std::size_t i = 0; i < pairs; ++i) {
    const double angle = draw.random.uniform(0, 2 * std::numbers::pi);
    row[i] = is_exact ? std::round(16 * std::cos(angle)) / 16 : std::cos(angle);
    row[pairs + i] = is_exact ? std::round(16 * std::sin(angle)) / 16 : std::sin(angle);
  }
}

// A geometric series from 1 down, as a base gives it. The ratio comes from arithmetic that is the same everywhere.
void fill_frequencies(Draw& draw, std::span<double> row) {
  const double ratio = 1 / (1 + draw.random.uniform(9, 16) / static_cast<double>(row.size()));
  double frequency = 1;
  for (double& element : row) element = std::exchange(frequency, frequency * ratio);
}

class Rotary {
 public:
  explicit Rotary(OpBuilder& op) {
    declare_dtype(op);
    op.choice({"table_dtype", "The format of cos_sin", {"dtype", "f32"}});
    declare_axes(op);
    q = op.in_place("q", "The queries", {tokens, query_heads, head_size}, "dtype", fills::activation());
    k = op.optional(op.in_place("k", "The keys", {tokens, kv_heads_, head_size}, "dtype", fills::activation()));
    op->choices.back().values = {"no", "yes", "yes"};
    positions_ = op.index("positions", "Each token's row of cos_sin, for each section", {tokens}, "i64", table_rows_);
    op[positions_].forms = {{{tokens}, {"sections", {"none"}}}, {{sections_count_, tokens}}, {{tokens}}};
    table_ = op.input("cos_sin", "The cosines, then the sines", {table_rows_, rotary_}, "table_dtype", fill_table);
    frequencies_ = op.optional(op.input("frequencies", "Radians per position, for a kernel that has no table", {pairs_},
                                        "f32", fill_frequencies));
    op[frequencies_].opt_in = op[table_].optional = true;
    op[table_].present = {"frequencies", {"no"}};
    style_ = op.param({"style", "Which channels are a pair", ParamType::word, {"neox", "interleaved"}});
    sections_ = op.param({.name = "sections",
                          .doc = "How many pairs take each row of positions",
                          .values = {"none", "none", "none", "none", "11,11,10", "16,24,24", "24,20,20", "2,1,1"},
                          .parse = parse_sections});
    order_ = op.param({"section_order", "Which pairs those are", ParamType::word, {"runs", "cyclic"}});
    op.step({"narrow-table", "cos_sin is rounded to the format of q, and counts as having it",
             [*this](const Call& call) { return table_format(call) != call.input(q)->format; }});
    op.step({"round-products", "pairs and sums are rounded to the format of cos_sin, and any product may be"});
    op.step({"computed-frequencies",
             "the kernel makes the frequencies from their base in f32, as in FlashInfer and ggml",
             [*this](const Call& call) { return call.input(frequencies_) != nullptr; }});
    op->validate = [*this](const Call& call) { validate(call); };
  }

  static Narrowing preset(const Model& model, Index length, Settings words) {
    const char* const sections = model.contains("key_heads") ? "11,11,10" : "none";
    words.insert({{"k", "yes"}, {"style", "neox"}, {"sections", sections}, {"section_order", "cyclic"}});
    return pinned({{"tokens", length},
                   {"query_heads", model.at("query_heads")},
                   {"kv_heads", model.at("kv_heads")},
                   {"head_size", model.at("attention_head_size")},
                   {"rotary", model.at("rotary_size")},
                   {"table_rows", 32768}},
                  words);
  }

  /// The output holds `heads`, rotated.
  void expect(Equations& e, Operand output, Expression heads) const {
    const Frame& f = e.frame;
    const Index pairs = f[rotary_] / 2;
    const bool is_neox = f.word(style_) == "neox";
    const Format format = f.uses("narrow-table") ? f.format(q) : table_format(f.call());
    const auto narrow = [&](Expression x) {
      return x.node().holds == format ? x : e.narrow_if("round-products", x, format);
    };
    const auto [cos, sin] = angles(e);
    const Expression a = narrow(slice(heads, -1, 0, pairs, is_neox ? 1 : 2));
    const Expression b = narrow(slice(heads, -1, is_neox ? pairs : 1, pairs, is_neox ? 1 : 2));
    // A compiler fuses one product of a sum or the other, and not always the same one in q as in k.
    const auto term = [&](Expression product) {
      const Expression rounded = narrow(product);
      return rounded.id == product.id ? product : either(product, rounded);
    };
    const auto finish = [&](Expression sum) { return format == f.format(output) ? sum : narrow(sum); };
    const Expression first = finish(term(a * cos) - term(b * sin));
    const Expression second = finish(term(b * cos) + term(a * sin));
    if (is_neox) {
      e.expect(output, first);
      e.expect(output, second, {0, 0, pairs});
    } else {
      const Shape column{f[tokens], heads.extent(1), pairs, 1};
      e.expect(output, reshape(concatenate({reshape(first, column), reshape(second, column)}, -1),
                               {f[tokens], heads.extent(1), -1}));
    }
    if (2 * pairs < f[head_size])
      e.expect(output, slice(heads, -1, 2 * pairs, f[head_size] - 2 * pairs), {0, 0, 2 * pairs});
  }

  Axis tokens, query_heads, head_size;
  Operand q, k;

 private:
  void declare_axes(OpBuilder& op) {
    tokens = op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 70000, .edges = {4, 16, 128, 1024}});
    query_heads = op.axis({.name = "query_heads", .item = "head", .doc = "HQ", .max = 64, .edges = {4, 8, 24, 32}});
    kv_heads_ = op.axis({.name = "kv_heads", .item = "head", .doc = "HKV", .max = 8, .edges = {1, 2, 4, 8}});
    op->axes[kv_heads_.id].infer = [](const Sizes&) { return 1; };
    head_size = op.axis({.name = "head_size",
                         .item = "channel",
                         .doc = "D",
                         .min = 2,
                         .max = 512,
                         .edges = {64, 80, 96, 128, 128, 192, 256},
                         .on_edge = 0.8});
    op->axes[head_size.id].rule = {"at least twice the sum of sections", [size = head_size](const Sizes& s) {
                                     return std::max(s[size], section_channels(s));
                                   }};
    rotary_ = op.axis({.name = "rotary",
                       .item = "column",
                       .doc = "the channels of a head that turn",
                       .min = 2,
                       .max = 512,
                       .multiple = 2,
                       .edges = {32, 64, 96, 128, 192, 256},
                       .on_edge = 0.8});
    op->axes[rotary_.id].rule = {"at most head_size, and twice the sum of sections if there are any",
                                 [size = head_size, rotary = rotary_](const Sizes& s) {
                                   const Index given = section_channels(s);
                                   return given > 0 ? given : std::min(s[rotary], s[size] / 2 * 2);
                                 }};
    table_rows_ =
        op.axis({.name = "table_rows", .item = "position", .doc = "P", .max = 262144, .edges = {256, 4096, 65536}});
    // Without a table, a position may be any that f32 holds.
    op->axes[table_rows_.id].infer = [](const Sizes&) { return 1 << 24; };
    pairs_ = op.derived("pairs", "pair", "rotary / 2", [rotary = rotary_](const Sizes& s) { return s[rotary] / 2; });
    op->axes[rotary_.id].infer = [pairs = pairs_](const Sizes& s) {
      if (s[pairs] == unknown_size) throw InputError("the operand inputs/cos_sin is missing");
      return 2 * s[pairs];
    };
    sections_count_ = op.derived("position_rows", "section", "one for each of sections, or 1", [](const Sizes& s) {
      return std::max<Index>(std::ssize(sections_of(s.params.at("sections"))), 1);
    });
  }

  Format table_format(const Call& call) const {
    return call.input(table_) != nullptr ? call.input(table_)->format : Format::f32;
  }

  void validate(const Call& call) const {
    if (call.input(table_) != nullptr && call.input(frequencies_) != nullptr)
      throw InputError("inputs/frequencies takes the place of inputs/cos_sin, but the call has both");
    if (call.input(k) != nullptr && call.input(k)->format != call.input(q)->format)
      throw InputError(
          fmt::format("inputs/q is {}, but inputs/k is {}", name(call.input(q)->format), name(call.input(k)->format)));
  }

  // The row of positions that each pair takes.
  Expression rows_of_pairs(Equations& e) const {
    const Shape sections = sections_of(e.frame.word(sections_));
    const Expression pair = e.positions(e.frame[rotary_] / 2);
    const Expression count = pair.integer(std::ssize(sections));
    const Expression turn = pair / count;
    Expression row = pair * pair.integer(0);
    for (Index r = 1, begin = 0; r < std::ssize(sections); ++r) {
      const Expression is_its_turn = elementwise(Kind::equal, {pair - turn * count, pair.integer(r)});
      row = select(e.frame.word(order_) == "runs" ? pair.integer(begin += sections[r - 1]) <= pair
                                                  : minimum(is_its_turn, turn < pair.integer(sections[r])),
                   pair.integer(r), row);
    }
    return reshape(row, {1, -1});
  }

  // A fast power errs by 4 u, and by 9 u of its logarithm. Repeated multiplication by the first ratio errs by 3 u for
  // each pair. The given frequency is itself such a power, off by 4 u and by u of the logarithm.
  Expression frequencies(Equations& e) const {
    const Expression given = e[frequencies_];
    if (!e.frame.uses("computed-frequencies")) return given;
    const Expression within_u = convert(Kind::may_round, given.real(1), Format::f32, 0x1p-24) + -1;
    const Expression units =
        abs(log(maximum(abs(given), given.real(1e-30)))) * 10 + e.positions(given.extent(0)) * 3 + 8;
    return given + given * units * within_u;
  }

  // Each is [tokens, 1, pairs].
  std::pair<Expression, Expression> angles(Equations& e) const {
    const Frame& f = e.frame;
    const Index pairs = f[rotary_] / 2;
    const Expression given = e[positions_];
    const Expression at =
        given.rank() == 1 ? reshape(given, {-1, 1}) : gather(transpose(given), {1}, {rows_of_pairs(e)});
    const auto half = [&](Kind wave, Index first) {
      const Expression values = f.has(table_) ? gather(slice(e[table_], 1, first, pairs), {0}, {at})
                                              : elementwise(wave, {at * frequencies(e)});
      return reshape(e.narrow_if("narrow-table", values, f.format(q)), {f[tokens], 1, pairs});
    };
    return {half(Kind::cos, 0), half(Kind::sin, pairs)};
  }

  Axis kv_heads_, rotary_, pairs_, table_rows_, sections_count_;
  Operand positions_, table_, frequencies_;
  Param style_, sections_, order_;
};

}  // namespace

Op rope() {
  OpBuilder op("rope", "Rotates queries and keys by their positions, in place.", rope_formula);
  const Rotary rotary(op);
  op->recipes = {"plain", "round-products", "narrow-table", "narrow-table+round-products", "computed-frequencies"};
  op->preset = [](const Model& model, Index length) { return Rotary::preset(model, length, {}); };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    for (const Operand heads : {rotary.q, rotary.k}) {
      if (f.has(heads)) rotary.expect(e, heads, e[heads]);
    }
  }));
}

Op qk_norm_rope() {
  OpBuilder op("qk_norm_rope", "rmsnorm of each head of the queries and keys, then rope, in place.",
               "q = rope(rmsnorm(q, q_weight));  k = rope(rmsnorm(k, k_weight));  gate_out = gate");
  const Rotary rotary(op);
  const RmsNorm norm(op);
  const Operand q_weight = RmsNorm::declare_weight(op, "q_weight", rotary.head_size);
  const Operand k_weight = RmsNorm::declare_weight(op, "k_weight", rotary.head_size);
  const std::vector gates{rotary.tokens, rotary.query_heads, rotary.head_size};
  const Operand gate = op.optional(op.input("gate", "Of attention's output", gates, "dtype", fills::activation()));
  const Operand gate_out = op.output("gate_out", "A copy of gate", gates, "dtype");
  op[k_weight].optional = op[gate_out].optional = true;
  op[k_weight].present = op[rotary.k].present;
  op[gate_out].present = op[gate].present;
  op->validate = [=, earlier = op->validate](const Call& call) {
    earlier(call);
    if ((call.input(rotary.k) == nullptr) != (call.input(k_weight) == nullptr))
      throw InputError("the operands k and k_weight come together, but one is missing");
    if ((call.input(gate) == nullptr) != (call.output(gate_out) == nullptr))
      throw InputError("the operands gate and gate_out come together, but one is missing");
  };
  op.step({"narrow-before-rope", "the norm's result is rounded to the format of q"});
  op->recipes = {"narrow-before-rope", "plain", "narrow-normalized+narrow-before-rope"};
  for (const char* rounded : {"round-products", "narrow-table+round-products"}) {
    op->recipes.push_back(fmt::format("narrow-before-rope+{}", rounded));
    op->recipes.push_back(fmt::format("narrow-normalized+narrow-before-rope+{}", rounded));
  }
  op->recipes.insert(op->recipes.end(), {"computed-frequencies", "narrow-before-rope+computed-frequencies"});
  op->preset = [](const Model& model, Index length) {
    Settings words = RmsNorm::preset(model);
    words["gate"] = model.at("attention_gates") != 0 ? "yes" : "no";
    return Rotary::preset(model, length, words);
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    for (const auto& [heads, weight] : {std::pair{rotary.q, q_weight}, {rotary.k, k_weight}}) {
      if (!f.has(heads)) continue;
      const Format format = f.format(heads);
      rotary.expect(e, heads, e.narrow_if("narrow-before-rope", norm(e, e[heads], weight, format), format));
    }
    if (f.has(gate)) e.expect(gate_out, e[gate]);
  }));
}

}  // namespace radiance::ops
