#include <cmath>
#include <numbers>

#include "../common.hpp"
#include "fills.hpp"

namespace radiance::ops {
namespace {

// The first token's first part is never empty, so that some output always tells right from wrong.
bool is_empty(const Draw& draw, Index part, Index token) {
  Random random = draw.shared.fork("empty").fork(token);
  if (draw.settings.at("empty_lse") == "none" || part + token == 0) return false;
  return (token > 0 && random.chance(0.15)) || random.fork(part).chance(0.3);
}

void fill_outs(Draw& draw, std::span<double> row) {
  fills::moderate()(draw, row);
  if (draw.settings.at("empty_outs") == "any" && is_empty(draw, draw.index[0], draw.index[1]))
    std::ranges::fill(row, draw.settings.at("poison") == "nan" ? NAN : HUGE_VAL);
}

// Hostile ones lie past the range of exp on either side, and some parts far below the others.
void fill_lses(Draw& draw, std::span<double> row) {
  const bool is_hostile = fills::regime(draw) == fills::Regime::hostile;
  for (Index token = 0; token < std::ssize(row); ++token) {
    const double level = is_hostile ? 200 * draw.shared.fork("level").fork(token).normal() : 5;
    row[token] = level + draw.random.normal() * (is_hostile && draw.random.chance(0.2) ? 60 : 1.5);
    if (is_empty(draw, draw.index[0], token))
      row[token] = draw.settings.at("empty_lse") == "inf" ? HUGE_VAL : -HUGE_VAL;
  }
}

}  // namespace

Op merge_attention_states() {
  OpBuilder op("merge_attention_states", "Joins the attention over several parts of the keys.",
               "lse = log of the sum of exp(lses);  out = sum of exp(lses - lse) * outs\n"
               "a part whose lse is infinite is empty;  if all are, out = 0 and lse = -inf");
  declare_dtype(op);
  op.choice({"empty_lse", "What marks the empty parts, if there are any", {"none", "none", "-inf", "-inf", "inf"}});
  const Axis tokens =
      op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 70000, .edges = {4, 16, 32, 128, 1024}});
  const Axis parts =
      op.axis({.name = "parts", .item = "part", .doc = "splits", .max = 64, .edges = {2, 2, 2, 3, 8}, .on_edge = 0.8});
  const Axis heads = op.axis({.name = "query_heads", .item = "head", .doc = "HQ", .max = 64, .edges = {2, 6, 8, 24}});
  const Axis head_size = attention_fills::declare_head_size(op);
  const Operand outs = op.input("outs", "Each part's output", {parts, tokens, heads, head_size}, "dtype", fill_outs);
  const Operand lses = op.input("lses", "The log of each part's denominator", {parts, heads, tokens}, "f32", fill_lses);
  const Operand out = op.output("out", "The output over all keys", {tokens, heads, head_size}, "dtype");
  const Operand lse = op.optional(op.output("lse", "The log of the whole denominator", {heads, tokens}, "f32"));
  const Param base = attention_fills::declare_lse_base(op);
  const Param empty_outs =
      op.param({"empty_outs",
                "What an empty part's outs may hold. If finite, a kernel may multiply them by zero",
                ParamType::word,
                {"finite", "any"}});
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length},
                   {"parts", 2},
                   {"query_heads", model.at("query_heads")},
                   {"head_size", model.at("attention_head_size")}});
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const double unit = f.word(base) == "2" ? std::numbers::ln2 : 1;
    const Expression given = permute(e[lses], {0, 2, 1});
    const Expression none = given.real(-HUGE_VAL);
    const Expression is_empty = elementwise(Kind::equal, {abs(given), given.real(HUGE_VAL)});
    const Expression logs = select(is_empty, none, unit == 1 ? given : given * unit);
    const auto by_channel = [&](Expression x) { return reshape(x, {f[parts], f[tokens], f[heads], 1}); };
    const Expression weights = by_channel(select(is_empty, given.real(0), softmax(logs, 0)));
    const Expression values =
        f.word(empty_outs) == "any" ? select(by_channel(is_empty), given.real(0), e[outs]) : e[outs];
    const auto by_head = [&](Expression x) { return reshape(x, {f[tokens], f[heads], -1}); };
    const auto term = [&](Index part) {
      return by_head(slice(weights, 0, part, 1)) * by_head(slice(values, 0, part, 1));
    };
    // Two terms have one order only, and an addition is far quicker to judge than many short sums.
    e.expect(out, f[parts] == 2 ? term(0) + term(1) : by_head(sum(weights * values, 0)));
    if (f.call().output(lse) != nullptr)
      e.expect(lse, transpose(reshape(log_sum_exp(logs, 0) * (1 / unit), {f[tokens], -1})));
  }));
}

}  // namespace radiance::ops
