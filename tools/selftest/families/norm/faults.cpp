#include <bit>

#include "../../subjects/table.hpp"

namespace radiance::selftest {
namespace {

using enum Kind;

// The hardware's tanh is good to 11 bits.
float through_rough_tanh(float x) { return 0.5F * narrowed(std::tanh(0.5F * x), Format::f16) + 0.5F; }

void add_gating(const Table& table) {
  table.fault(range, "softplus-without-threshold",
              {.math = {.softplus = [](float x) { return std::log1p(std::exp(x)); }}});
  table.fault(range, "sigmoid-through-exp-of-x",
              {.math = {.sigmoid = [](float x) { return std::exp(x) / (1 + std::exp(x)); }}});
  table.fault(precision, "softplus-threshold-at-10",
              {.math = {.softplus = [](float x) { return x > 10 ? x : accurate::softplus(x); }}});
  table.fault(precision, "sigmoid-through-rough-tanh", {.math = {.sigmoid = through_rough_tanh}});
  table.fault(precision, "bias-added-in-16-bits", {.gate_input = to_dtype});
  table.fault(precision, "a-log-through-bf16", {.operand = {.name = "A_log", .read = read_as_bf16}});
  table.fault(stride, "a-assumed-dense", {.launcher = [](Launch& l) { assume_dense(l, "a"); }});
  table.fault(abi, "f32-bias-read-as-16-bits",
              {.launcher = [](Launch& l) { l.operands["dt_bias"].format = l["a"].format; }});
}

// The launcher passes a double, and the kernel takes its first four bytes for a float.
void pass_eps_as_double(Launch& launch) {
  const auto low_half = static_cast<std::uint32_t>(std::bit_cast<std::uint64_t>(launch.real("eps")));
  set_param(launch, "eps", std::bit_cast<float>(low_half));
}

float square_in_f16(const Terms& terms, float start) {
  return with_rounded_products(
      {terms.left, terms.right, terms.count, terms.format == Format::f16 ? Format::f16 : Format::f32}, start);
}

void add_l2norm(const Table& table) {
  table.fault(contract, "eps-outside-the-root",
              {.inverse_norm = [](float squares, float, float eps) { return 1 / (std::sqrt(squares) + eps); }});
  table.fault(contract, "eps-as-a-floor", {.inverse_norm = [](float squares, float, float eps) {
                return accurate::rsqrt(std::max(squares, eps));
              }});
  table.fault(abi, "eps-passed-as-a-double", {.launcher = pass_eps_as_double});
  table.fault(range, "f16-squares", {.dot = square_in_f16});
  table.fault(precision, "factor-through-f16",
              {.math = {.rsqrt = [](float x) { return narrowed(accurate::rsqrt(x), Format::f16); }}});
  table.fault(tail, "channels-beyond-1024-not-summed",
              {.dot = [](const Terms& terms, float start) { return in_lanes(terms.part(0, 1024), start); }});
  table.fault(stride, "out-takes-the-pitch-of-x", {.launcher = [](Launch& l) { borrow_pitch(l, "out", "x"); }});
  table.fault(offset32, "row-offset-in-i32", {.operand = {.name = "out", .address = elements_in_i32}});
}

float over_padded_width(float squares, float count, float eps) {
  return accurate::rsqrt(squares / (std::ceil(count / 8) * 8) + eps);
}

// Takes the mean off, as a layer norm does.
void centre(Matrix& rows, const Task& /*task*/) {
  const Matrix means =
      product(rows, mapped(Matrix(1, rows.columns), [&](float) { return 1 / static_cast<float>(rows.columns); }));
  rows = tabulate(rows.rows, rows.columns, [&](Index i, Index j) { return rows(i, j) - means[i]; });
}

void add_rmsnorm(const Table& table) {
  table.fault(tail, "mean-over-the-padded-width", {.inverse_norm = over_padded_width});
  table.fault(contract, "eps-added-to-the-sum", {.inverse_norm = [](float squares, float count, float eps) {
                return accurate::rsqrt((squares + eps) / count);
              }});
  table.fault(contract, "mean-subtracted", {.norm_input = centre});
  table.fault(contract, "gate-always-silu", {.launcher = [](Launch& l) { l.params["activation"] = "silu"; }});
  table.fault(abi, "eps-passed-as-bf16", {.launcher = [](Launch& l) { pass_as_bf16(l, "eps"); }});
  table.fault(stride, "z-takes-the-pitch-of-x", {.launcher = [](Launch& l) { borrow_pitch(l, "z", "x"); }});
  table.fault(precision, "output-truncated", {.rounding = Rounding::toward_zero});
  table.fault(align, "stores-8-bytes-aligned", {.operand = {.name = "out", .address = aligned_down<8>}});
}

}  // namespace

void add_norms_and_gates_faults(Subjects& subjects) {
  add_gating({subjects, "gdn_gating"});
  add_l2norm({subjects, "l2norm"});
  add_rmsnorm({subjects, "gated_rmsnorm"});
}

}  // namespace radiance::selftest
