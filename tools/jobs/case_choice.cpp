#include "radiance/jobs/case_choice.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

bool has_setting(const Op& op, const std::string& name) {
  return name == "layout" || std::ranges::count(setting_specs(op), name, &SettingSpec::name) > 0;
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

}  // namespace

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
  options.cases = at_least_one("cases", cases, model.empty() ? options.cases : 3);
  options.seed = static_cast<std::uint64_t>(seed.value_or(0));
  options.shard = parse_shard(shard);
  options.failure_limit = at_least_one("the failure limit", failure_limit, options.failure_limit);
  options.shrink = !skips_shrinking;
  options.generate.reaches_far = !skips_far_offsets;
  options.generate.narrowing = narrowing(op);
  if (!model.empty()) {
    const Model shapes = find_model(model, at_least_one("tp", tensor_parallel, 1));
    Narrowing preset = preset_of(op, shapes, at_least_one("tokens", tokens, 3296));
    std::erase_if(preset, [&](const auto& setting) { return !has_setting(op, setting.first); });
    options.generate.narrowing.merge(preset);
  }
  for (const std::string& line : lines) run.only.push_back(parse_case(op, line));
  return run;
}

}  // namespace radiance
