// What is done to the logits before a token is drawn.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "choices.hpp"
#include "radiance/core/error.hpp"

namespace radiance::ops {
namespace {

struct Logits {
  Axis tokens;
  Axis vocabulary;
  Param ties;
};

Logits declare_logits(OpBuilder& op) {
  op->preset = [](const Model& model, Index length) {
    // A prefill samples only its last token, so a long one stands for a usual batch.
    return Narrowing{{"tokens", {std::to_string(length <= 512 ? length : 8)}},
                     {"vocabulary", {std::to_string(model.at("vocabulary"))}}};
  };
  return {op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 2100, .edges = {8, 32, 256}}),
          op.axis({.name = "vocabulary",
                   .item = "entry",
                   .doc = "V",
                   .min = 2,
                   .max = 250000,
                   .edges = {256, 1024, 4096, 8192, 32000, 65536}}),
          op.param({"ties", "Which of equal logits may be chosen", ParamType::word, {"any", "lowest"}})};
}

// The first row's answer is not 0, so that an index which is never written fails.
void fill_greedy(Draw& draw, std::span<double> row) {
  fill_logits([](const Draw&) { return 1; })(draw, row);
  if (draw.index[0] == 0) row[0] = -2 * std::abs(row[1]) - 1;
}

// Of a row of a case, so that the logits can tie just there.
Index drawn_k(const Draw& draw, Index row, Index vocabulary) {
  Random random = draw.shared.fork("k").fork(row);
  return std::min(vocabulary, random.pick<Index>({1, 2, 20, 50, 64, 300, random.between(1, vocabulary), vocabulary}));
}

void fill_p(Draw& draw, std::span<double> row) {
  for (double& p : row) p = draw.random.pick<double>({0.5, 0.8, 0.9, 0.95, 1, draw.random.uniform(0.01, 1)});
}

// How far a kernel's idea of a mass can be from the true one, in a row whose masses add up to 1. An addition errs by at
// most u, and by at most its smaller operand, so in any order a sum errs by at most sum(min(mass, u)); there are two,
// the total and the prefix. An exp moves its mass by a share of (6 + 2.5 (|logit| + |top|)) u, which the masses average
// to at most (6 + 5 |top| + 2.5 ln V) u, again in both sums. The division and 1 - p add 8 u.
Expression mass_error(Expression masses, Expression top) {
  constexpr double u = 0x1p-24;
  const double length = static_cast<double>(masses.extent(-1));
  return sum(minimum(masses, masses.real(u))) * 2 + (abs(top) * 10 + (20 + 5 * std::log(length))) * u;
}

// The count nearest to `given` that top-p can keep of the survivors, which lead the sorted rows.
Expression nucleus_size(Expression sorted, Expression survivors, Expression p, Expression given) {
  const Expression masses =
      exactly(softmax(select(positions(*p.graph, sorted.extent(-1)) < survivors, sorted, p.real(-HUGE_VAL))));
  const Expression before = exactly(along(Kind::running_sum, masses, -1) - masses);
  const Expression error = mass_error(masses, slice(sorted, -1, 0, 1));
  const auto size_at = [&](Expression limit) { return maximum(sum(before < exactly(limit)), p.integer(1)); };
  return minimum(survivors, minimum(maximum(given, size_at(p - error)), size_at(p + error)));
}

// Where `count` of the largest logits lie. Of those that tie for the last place it takes the kernel's, if they may be.
Expression largest(Expression logits, Expression sorted, Expression count, std::optional<Expression> given) {
  const Expression last = gather(sorted, {-1}, {maximum(count - count.integer(1), count.integer(0))});
  const Expression above = last < logits;
  const Expression tied = elementwise(Kind::equal, {logits, last});
  const Expression places = count - sum(above);
  Expression chosen = minimum(tied, along(Kind::running_sum, tied, -1) <= places);
  if (given) {
    const Expression own = minimum(tied, *given);
    chosen = select(elementwise(Kind::equal, {sum(own), places}), own, chosen);
  }
  return maximum(above, chosen);
}

}  // namespace

Op argmax() {
  OpBuilder op("argmax", "Greedy sampling.", "index = the position of each row's largest logit");
  declare_dtype(op);
  const Logits axes = declare_logits(op);
  const Operand logits =
      op.input("logits", "One row for each token", {axes.tokens, axes.vocabulary}, "dtype", fill_greedy);
  const Operand index = op.output("index", "Always below vocabulary", {axes.tokens}, "i64");
  op[index].indexes = axes.vocabulary;
  const Param nan = op.param({"nan",
                              "Whether a NaN wins, loses as -inf does, or lets its row have any index",
                              ParamType::word,
                              {"any", "wins", "loses"}});
  return op.reference(equations([=](Equations& e, const Frame& f) {
    if (const std::optional<Tensor> largest = largest_of_rows(f, logits, index, f.word(axes.ties) == "lowest")) {
      e.graph.constants["largest"] = *largest;
      return e.expect(index, operand(e.graph, Kind::input, "largest", largest->format, largest->shape));
    }
    const Expression rows = e[logits];
    const Expression is_nan = elementwise(Kind::is_nan, {rows});
    const Expression keys = f.word(nan) == "loses"
                                ? select(is_nan, rows.real(-HUGE_VAL), rows)
                                : select(has_nan(rows), f.word(nan) == "wins" ? is_nan : rows.real(0), rows);
    const Expression chosen = selection(keys, reshape(e.given(index), {-1, 1}), false);
    Expression wanted = f.word(axes.ties) == "lowest" ? lowest_of_equals(equals_chosen(keys, chosen), chosen) : chosen;
    if (f.word(axes.ties) == "lowest" && f.word(nan) == "any") wanted = select(has_nan(rows), chosen, wanted);
    e.expect(index, reshape(wanted, {-1}));
  }));
}

Op top_k_top_p() {
  OpBuilder op("top_k_top_p", "Masks all but the likeliest logits, in place.",
               "of each row's k largest logits, keep the fewest largest whose softmax among those k adds up to p\n"
               "the others become -inf;  a row that holds a NaN may become anything");
  const Logits axes = declare_logits(op);
  const auto k_of = [=](const Draw& draw, Index row) { return drawn_k(draw, row, draw.sizes[axes.vocabulary]); };
  const Operand logits = op.in_place("logits", "One row for each token", {axes.tokens, axes.vocabulary}, "f32",
                                     fill_logits([=](const Draw& draw) { return k_of(draw, draw.index[0]); }));
  const Operand k =
      op.optional(op.input("k", "At least 1", {axes.tokens}, "i32", [=](Draw& draw, std::span<double> row) {
        for (Index i = 0; i < std::ssize(row); ++i) row[i] = static_cast<double>(k_of(draw, i));
      }));
  op->choices.back().values = {"yes", "yes", "no"};
  const Operand p = op.optional(op.input("p", "The largest logit is kept at any p", {axes.tokens}, "f32", fill_p));
  op->choices.back().values = {"yes", "yes", "no"};
  op.step({"keep-ties", "top-k keeps every logit that equals the k-th, as vLLM's torch path does",
           [=](const Call& call) { return call.input(k) != nullptr; }});
  op->recipes = {"plain", "keep-ties"};
  op->work = [=](const Sizes& s) { return 4 * s[axes.tokens] * s[axes.vocabulary]; };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const Expression rows = e[logits];
    const Expression masked = rows.real(-HUGE_VAL);
    const Expression is_kept = masked < e.given(logits);
    // No more than the largest k need sorting.
    Index length = f[axes.vocabulary];
    if (f.has(k)) {
      const auto [least, most] = std::ranges::minmax(f.input(k).values());
      if (least < 1) throw InputError(fmt::format("inputs/k holds {}, but must be at least 1", least));
      if (!f.uses("keep-ties")) length = std::min(length, static_cast<Index>(most));
    }
    const Expression sorted = top(rows, -1, length, true).first;
    Expression count = sum(masked < sorted);
    if (f.has(k)) {
      const Expression most = minimum(reshape(e[k], {-1, 1}), rows.integer(length));
      const Expression kth = gather(sorted, {-1}, {most - rows.integer(1)});
      count = minimum(count, f.uses("keep-ties") ? sum(kth <= sorted) : most);
    }
    if (f.has(p)) count = nucleus_size(sorted, count, reshape(e[p], {-1, 1}), sum(is_kept));
    const Expression keeps =
        largest(rows, sorted, count, f.word(axes.ties) == "any" ? std::optional(is_kept) : std::nullopt);
    e.expect(logits, select(has_nan(rows), e.given(logits), select(keeps, rows, masked)));
  }));
}

}  // namespace radiance::ops
