// Each recipe step of each op has a kernel that it must admit, and one that it must not.
#include <algorithm>

#include "families/gdn/merging.hpp"
#include "kernels.hpp"
#include "radiance/check/execute.hpp"
#include "radiance/core/recipe.hpp"
#include "radiance/fixtures/generate.hpp"
#include "radiance/reference/catalog.hpp"
#include "subjects/op_file.hpp"
#include "support.hpp"

namespace radiance::selftest {
namespace {

constexpr Rounding truncated = Rounding::toward_zero;

struct StepKernels {
  std::string step;
  std::vector<std::string> ops;  ///< Empty: every op that has the step.
  Design admitted;
  Design refused;
  std::string others;     ///< The recipe's other steps.
  bool is_needed = true;  ///< Whether the admitted kernel fails without the step.
  Narrowing narrowing;
};

float narrowed_sum(const Terms& terms, float start) { return narrowed(in_order(terms, start), terms.format); }
float narrowed_twice(const Terms& terms, float start) {
  return narrowed(with_rounded_products(terms, start), terms.format);
}
float with_cut_products(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; ++i) start += narrowed(terms[i], terms.format, truncated);
  return start;
}
float with_partials(const Terms& terms, float start) { return split_in_eight(terms, start, terms.format); }
float without_last_tenth(const Terms& terms, float start) {
  return in_lanes(terms.part(0, terms.count - terms.count / 10), start);
}

// Of two terms of opposite signs, RDNA3 takes one more unit from the negative one.
float on_rdna3(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; ++i)
    start += terms[i] < 0 && start > 0 ? std::nextafter(terms[i], -HUGE_VALF) : terms[i];
  return start;
}

float through_tanh(float x) { return 0.5F * std::tanh(0.5F * x) + 0.5F; }
float silu_through_tanh(float x) { return x * through_tanh(x); }

float with_newest_rounded(const Terms& terms, float start) {
  return with_rounded_products(terms.part(terms.count - 1, 1), in_order(terms.part(0, terms.count - 1), start));
}

Matrix read_flushed(Array array) {
  const float least = array.format == Format::f16 ? 0x1p-14F : 0;
  return mapped(array.load(), [=](float value) { return std::abs(value) < least ? 0 : value; });
}
void write_too_large(Array array, const Matrix& values) { array.store(values.scaled(1.02F)); }

void to_pool_format(Matrix& state, const Task& task) {
  (task["state"].format == Format::f32 ? to_bf16 : to_dtype)(state, task);
}

std::vector<StepKernels> own_steps() {
  const Narrowing one_format{{"weight_dtype", {"dtype"}}};
  const Access narrow_start{.name = "initial_state", .read = read_as_bf16};
  std::vector<StepKernels> table{
      {"round-products", {}, {.conv_dot = with_rounded_products}, {.conv_dot = in_order}},
      {"truncate-products", {}, {.conv_dot = with_cut_products}, {.conv_dot = with_rounded_products}},
      {.step = "round-newest-product",
       .admitted = {.conv_dot = with_newest_rounded},
       .refused = {.conv_dot = with_rounded_products},
       .narrowing = {{"conv_state_dtype", {"f32"}}, {"weight_dtype", {"dtype"}}}},
      {.step = "cast-to-state",
       .admitted = {.conv_dot = with_rounded_products, .casts_to_state = true},
       .refused = {.conv_dot = with_rounded_products},
       .others = "round-products",
       .narrowing = {{"conv_state_dtype", {"f32"}}, {"weight_dtype", {"dtype"}}}},
      {"narrow-before-activation", {}, {.conv_dot = narrowed_sum}, {.conv_dot = narrowed_twice}, "", true, one_format},
      {"narrow-conv", {}, {.activated = to_dtype}, {.conv_dot = narrowed_sum, .activated = to_dtype}},
      {"narrow-partials",
       {"skinny_gemm"},
       {.dot = with_partials},
       {.dot = accumulate_in_16_bits},
       "",
       true,
       {{"m", {"8"}}, {"n", {"64"}}, {"k", {"4096"}}}},
      {"narrow-partials",
       {"nvfp4_gemv"},
       {.dot = with_partials},
       {.dot = accumulate_in_16_bits},
       "",
       true,
       {{"m", {"512"}}, {"k", {"4096"}}}},
      {"narrow-accumulator",
       {},
       {.dot = accumulate_in_16_bits},
       {.dot = without_last_tenth},
       "",
       true,
       {{"k", {"32", "64", "512"}}}},
      {"narrow-before-bias", {}, {.dot = narrowed_sum}, {.dot = with_partials}, "", true, {{"bias", {"yes"}}}},
      {"narrow-normalized", {}, {.normalized = to_dtype, .weighted = to_dtype}, {.normalized = to_dtype}},
      {"narrow-beta", {}, {.beta = to_dtype}, {.gate_input = to_dtype, .beta = to_dtype}},
      {"narrow-qk", {}, {.normalized = to_dtype}, {.beta = to_dtype, .normalized = to_dtype}},
      {"narrow-state",
       {"gdn_decode", "gdn_fused_update"},
       {.token_state = to_pool_format},
       {.normalized = to_dtype, .token_state = to_pool_format}},
      {"narrow-keys", {"gdn_kkt"}, {.mixing_keys = to_dtype}, {.mixing_keys = to_dtype, .mixing = to_dtype}},
      {"narrow-keys", {"gdn_kkt_solve"}, {.mixing_keys = to_dtype}, {.mixing_keys = to_dtype, .mixing = to_dtype}},
      {"narrow-mixing", {}, {.mixing = to_dtype}, {.dispatch = merge_in_dtype<>, .mixing = to_dtype}},
      {"narrow-blocks", {}, {.dispatch = merge_in_dtype<>}, {.dispatch = merge_in_dtype<>, .mixing = to_dtype}},
      {"tf32-blocks", {}, {.solver = by_merging<Format::f32, false>}, {.solver = by_merging<Format::bf16, false>}},
      {"tf32-keys", {}, {.mixing_keys = to_tf32}, {.mixing_keys = to_bf16}},
      {"blocked",
       {},
       {.solver = by_blocks},
       {.operand = {.name = "A", .read = read_as_bf16}, .solver = by_blocks},
       "",
       false},
      {"narrow-operands", {"gdn_wu", "gdn_chunk_h"}, {.operands = to_dtype}, {.sums = to_bf16, .operands = to_dtype}},
      {"narrow-keys",
       {"gdn_wu"},
       {.written_keys = to_dtype, .operands = to_dtype},
       {.written_keys = to_dtype},
       "narrow-operands"},
      {"decay-keys", {}, {.operands = to_dtype, .decays_keys = true}, {.operands = to_dtype}, "narrow-operands"},
      {.step = "narrow-state",
       .ops = {"gdn_chunk_h"},
       .admitted = {.operand = narrow_start, .chunk_state = to_dtype},
       .refused = {.operand = narrow_start, .operands = to_dtype, .chunk_state = to_dtype},
       .narrowing = {{"dtype", {"bf16"}}}},
      {"narrow-scores", {}, {.scores = to_dtype}, {.scales_scores = true, .scores = to_dtype}},
      {"scale-scores", {}, {.scales_scores = true, .scores = to_dtype}, {.scores = to_dtype}, "narrow-scores"},
      {"any-chunks",
       {},
       narrowing_pipeline({.chunk = 48}),
       narrowing_pipeline({.chunk = 48, .sums = to_bf16}),
       "chunked",
       false},
      {.step = "tf32-merges",
       .admitted = narrowing_pipeline({.solver = by_merging<Format::f32, true>}),
       .refused = narrowing_pipeline({.sums = to_bf16}),
       .others = "chunked",
       .narrowing = {{"dtype", {"f16"}},
                     {"keys", {"repeated"}},
                     {"key_size", {"128"}},
                     {"value_size", {"64"}},
                     {"lengths", {"256"}},
                     {"key_heads", {"2"}},
                     {"ratio", {"2"}}}},
      {"chunked", {}, narrowing_pipeline({}), narrowing_pipeline({.sums = to_bf16})},
  };
  for (const Index size : {16, 32, 128}) {
    table.push_back({"chunks-of-" + std::to_string(size),
                     {},
                     narrowing_pipeline({.chunk = size}),
                     narrowing_pipeline({.chunk = size, .sums = to_bf16}),
                     "chunked",
                     false});
  }
  return table;
}

// These change nothing in some ops, so only the GEMM must need them.
std::vector<StepKernels> common_steps_of(const Op& op) {
  const auto& output = *std::ranges::find(op.operands, Direction::output, &OperandSpec::direction);
  const auto& input = *std::ranges::find_if(op.operands, [](const OperandSpec& spec) { return bool(spec.fill); });
  const Access too_large{.name = output.name, .write = write_too_large};
  const bool is_gemm = op.name == "skinny_gemm";
  const bool has_matrix_units =
      contains({"skinny_gemm", "nvfp4_gemv", "gdn_kkt", "gdn_wu", "gdn_chunk_h", "gdn_chunk_o"}, op.name);
  const bool rounds = output.format != "f32";
  const std::string others = op.name == "gdn_prefill" ? "chunked" : "";
  // The noise envelope sees truncation only as a gain.
  const Narrowing many_rows = others.empty() && op.name != "gdn_chunk_scan" ? Narrowing()
                                                                            : Narrowing{{"key_size", {"16"}},
                                                                                        {"value_size", {"16"}},
                                                                                        {"key_heads", {"3"}},
                                                                                        {"ratio", {"3"}},
                                                                                        {"lengths", {"300"}}};
  const Narrowing exact = is_gemm ? Narrowing{{"values", {"exact"}}} : Narrowing();
  const Narrowing tiny = is_gemm ? Narrowing{{"values", {"hostile"}}, {"dtype", {"f16"}}} : Narrowing();
  return {
      {"ties-away",
       {},
       {.rounding = Rounding::ties_away},
       is_gemm ? Design() : Design{.operand = too_large},
       others,
       is_gemm,
       exact},
      {"truncate",
       {},
       {.rounding = truncated},
       rounds ? Design() : Design{.operand = too_large},
       others,
       rounds,
       many_rows},
      {"flush-f16",
       {},
       {.operand = {.name = op.find_operand("weight") ? "weight" : std::string_view(input.name), .read = read_flushed}},
       {.operand = too_large},
       others,
       is_gemm,
       tiny},
      {"rdna3", {}, {.dot = has_matrix_units ? on_rdna3 : in_lanes}, {.operand = too_large}, others, is_gemm, exact},
      {"tanh-sigmoid",
       {},
       {.math = {.sigmoid = through_tanh, .silu = silu_through_tanh}},
       {.operand = too_large},
       others,
       op.name == "gdn_gating"},
  };
}

// The output of a host kernel may be an index or a code, so the one to refuse is far off.
std::vector<StepTrial> common_trials_of(const OpFile& file) {
  const auto trial = [&](const char* step, const Habits& habits) {
    return StepTrial{.step = step,
                     .admitted = host_kernel(file.op, "admitted", file.plain, habits),
                     .refused = host_kernel(file.op, "refused", file.plain, {.gain = 0.9F}),
                     .is_needed = false};
  };
  return {trial("ties-away", {.rounding = Rounding::ties_away}), trial("truncate", {.rounding = truncated}),
          trial("flush-f16", {.flushes_f16 = true}), trial("rdna3", {}), trial("tanh-sigmoid", {})};
}

// From the op's own self-test file, if it has one. The first trial of a step counts.
std::vector<StepTrial> trials_of(const Op& op) {
  for (OpFile& file : op_files()) {
    if (file.op != op.name) continue;
    std::ranges::move(common_trials_of(file), std::back_inserter(file.trials));
    return file.trials;
  }
  std::vector<StepTrial> trials;
  for (const std::vector<StepKernels>& table : {own_steps(), common_steps_of(op)}) {
    for (const StepKernels& row : table) {
      if (!row.ops.empty() && !contains(row.ops, op.name)) continue;
      trials.push_back({row.step, make_kernel(op.name, "admitted", row.admitted),
                        make_kernel(op.name, "refused", row.refused), row.others, row.is_needed, row.narrowing});
    }
  }
  return trials;
}

class Steps : public ::testing::TestWithParam<const Op*> {
 protected:
  const Op& op = *GetParam();

  Verdict judged(const StepTrial& trial, const Kernel& kernel, const std::string& recipe, Index index) const {
    GenerateOptions options{.narrowing = trial.narrowing, .budget = 1 << 14, .reaches_far = false};
    const Fixture fixture = make_fixture(generate_case(op, 1, index, options));
    const Call call = execute(fixture, kernel, *test::emulated().device).call;
    Verdict verdict = judge(call, {.recipe = recipe, .explain = false});
    verdict.notes = {generate_case(op, 1, index, options).text()};
    return verdict;
  }

  bool ever_fails(const StepTrial& trial, const Kernel& kernel, const std::string& recipe) const {
    for (Index index = 0; index < 100; ++index) {
      if (judged(trial, kernel, recipe, index).is_wrong()) return true;
    }
    return false;
  }

  void try_step(const StepTrial& trial) const {
    const std::string recipe = trial.others + "+" + trial.step;
    SCOPED_TRACE(recipe);
    Index passes = 0;
    for (Index index = 0; index < 12; ++index) {
      const Verdict verdict = judged(trial, trial.admitted, recipe, index);
      EXPECT_FALSE(verdict.is_wrong()) << verdict.notes[0] << "\n" << verdict.findings[0].summary;
      passes += verdict.status == Status::pass ? 1 : 0;
    }
    EXPECT_GE(passes, 6);
    EXPECT_TRUE(ever_fails(trial, trial.refused, recipe));
    EXPECT_TRUE(!trial.is_needed || ever_fails(trial, trial.admitted, trial.others + "+plain"));
  }

  void try_steps(const std::vector<StepSpec>& steps) const {
    const std::vector<StepTrial> trials = trials_of(op);
    for (const StepSpec& step : steps) {
      const auto found = std::ranges::find(trials, step.name, &StepTrial::step);
      ASSERT_NE(found, trials.end()) << "the step " << step.name << " has no kernels";
      try_step(*found);
    }
  }
};

TEST_P(Steps, OfItsOwnAdmitOneKernelAndRefuseAnother) { try_steps(op.steps); }
TEST_P(Steps, OfEveryOpAdmitOneKernelAndRefuseAnother) { try_steps(common_steps()); }

INSTANTIATE_TEST_SUITE_P(Catalogue, Steps, ::testing::ValuesIn(all_ops()),
                         [](const auto& test) { return test.param->name; });

}  // namespace
}  // namespace radiance::selftest
