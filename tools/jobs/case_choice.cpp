#include "radiance/jobs/case_choice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "model_config.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/constraint.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

bool has_setting(const Op& op, const std::string& name) {
  return name == "layout" || name == constraints_name ||
         std::ranges::count(setting_specs(op), name, &SettingSpec::name) > 0;
}

Shard parse_shard(const std::string& text) {
  if (text.empty()) return {};
  const std::size_t slash = text.find('/');
  if (slash != std::string::npos) {
    Shard shard{parse_integer(text.substr(0, slash), "K of the shard"),
                parse_integer(text.substr(slash + 1), "N of the shard")};
    if (shard.index >= 1 && shard.index <= shard.count && shard.count <= 1 << 20) return shard;
  }
  throw InputError(fmt::format("a shard is K/N with K from 1 to N, such as 1/4, not '{}'", text));
}

Index at_least_one(const char* name, std::optional<Index> number, Index fallback) {
  if (number && *number < 1) throw InputError(fmt::format("{} must be at least 1, not {}", name, *number));
  return number.value_or(fallback);
}

Model rank_of(const CaseChoice& choice) {
  return on_one_rank(load_model(choice.model), at_least_one("tp", choice.tensor_parallel, 1));
}

}  // namespace

double parse_seconds(const std::string& text) {
  const std::size_t unit = std::string_view("smh").find(text.empty() ? ' ' : text.back());
  const bool has_unit = unit != std::string_view::npos;
  try {
    const double number = parse_real(std::string_view(text).substr(0, text.size() - (has_unit ? 1 : 0)), "");
    if (number > 0) return number * std::pow(60, has_unit ? unit : 0);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the message below says it better.
  }
  throw InputError(fmt::format("a budget is a time above 0, such as 90s, 10m or 2h, not '{}'", text));
}

Narrowing CaseChoice::with_preset(const Op& op) const {
  Narrowing asked = narrowing(op);
  if (!model.empty()) asked.merge(preset_of(op, rank_of(*this), tokens.value_or(GenerateOptions().prefill_tokens)));
  std::erase_if(asked, [&](const auto& setting) { return !has_setting(op, setting.first); });
  return asked;
}

Narrowing CaseChoice::narrowing(const Op& op) const {
  Narrowing asked;
  for (const std::string& assignment : assignments) {
    const auto [name, value] = parse_assignment(assignment);
    if (has_setting(op, name)) asked[name].push_back(value);
  }
  return asked;
}

void CaseChoice::check_assignments(const std::vector<std::string>& ops) const {
  for (const std::string& assignment : assignments) {
    const std::string name = parse_assignment(assignment).first;
    if (std::ranges::any_of(ops, [&](const std::string& op) { return has_setting(find_op(op), name); })) continue;
    std::vector<std::string> names;
    for (const SettingSpec& spec : setting_specs(find_op(ops.front()))) names.push_back(spec.name);
    throw InputError(fmt::format("--set {}: {} has no setting '{}'{}; it has {}", assignment, ops.front(), name,
                                 ops.size() > 1 ? ", nor has any other selected op" : "", join(names, ", ")));
  }
}

KernelRun CaseChoice::plan(const Kernel& kernel) const {
  if (model.empty() && (tensor_parallel || tokens))
    throw InputError(fmt::format("{0} goes with model, as --{0} does with --model", tokens ? "tokens" : "tp"));
  const Op& op = find_op(kernel.op);
  KernelRun run{kernel};
  RunOptions& options = run.options;
  options.seed = static_cast<std::uint64_t>(seed.value_or(0));
  options.shard = parse_shard(shard);
  options.failure_limit = at_least_one("the failure limit", failure_limit, options.failure_limit);
  options.shrink = !skips_shrinking;
  options.generate.reaches_far = !skips_far_offsets;
  options.generate.narrowing = narrowing(op);
  if (is_on_gpu) options.generate.served_scale = gpu_served_scale;
  if (!model.empty()) {
    options.generate.model = rank_of(*this);
    options.generate.prefill_tokens = at_least_one("tokens", tokens, options.generate.prefill_tokens);
    GenerateOptions served = options.generate;
    served.narrowing = intersect(op, served.narrowing, kernel.serves);
    if (const Index count = Series(op, 0, served).model_cases(); count > 0) options.cases = count;
  }
  if (!budget.empty()) {
    if (!lines.empty()) throw InputError("a budget is for generated cases, so it does not go with a case line");
    options.seconds = parse_seconds(budget);
    options.cases = Index{1} << 40;
  }
  options.cases = at_least_one("cases", cases, options.cases);
  options.meets_every_pair = !cases;
  for (const std::string& line : lines) run.only.push_back(parse_case(op, line));
  return run;
}

}  // namespace radiance
