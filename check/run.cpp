#include "radiance/check/run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

bool has_finding_like(const Verdict& verdict, const Finding& wanted) {
  return std::ranges::any_of(verdict.findings, [&](const Finding& found) {
    return found.kind == wanted.kind && found.operand == wanted.operand;
  });
}

Shrunk shrink_failure(const Case& failing, const Finding& finding, const Kernel& kernel, Device& device,
                      const RunOptions& options) {
  JudgeOptions quick = options.judge;
  quick.explain = false;
  const auto still_fails = [&](const Case& candidate) {
    return has_finding_like(try_kernel(make_fixture(candidate), kernel, device, quick), finding);
  };
  const Case smallest = shrink(failing, still_fails, intersect(*failing.op, kernel.serves, {}));
  return {smallest.text(), try_kernel(make_fixture(smallest), kernel, device, options.judge)};
}

Result run_once(const Case& generated, const Kernel& kernel, Device& device, const RunOptions& options,
                std::set<std::string>& kinds_shrunk) {
  Result result{generated.op->name, kernel.name, generated.text(), false,
                try_kernel(make_fixture(generated), kernel, device, options.judge)};
  if (result.verdict.is_wrong()) {
    const Finding& finding = result.verdict.findings.front();
    if (options.shrink && kinds_shrunk.insert(finding.kind + " " + finding.operand).second) {
      result.shrunk = shrink_failure(generated, finding, kernel, device, options);
    }
    if (!options.rerun_command.empty()) {
      result.rerun = fmt::format("{} --case {}", options.rerun_command,
                                 shell_word(result.shrunk ? result.shrunk->line : result.subject));
    }
  }
  if (options.on_result) options.on_result(result);
  return result;
}

}  // namespace

Narrowing intersect(const Op& op, const Narrowing& left, const Narrowing& right) {
  Narrowing both;
  for (const Narrowing* narrowing : {&left, &right}) {
    for (auto [name, values] : *narrowing) {
      if (name != "layout")
        std::ranges::transform(values, values.begin(),
                               [&, &key = name](const std::string& value) { return checked_value(op, key, value); });
      const auto [kept, is_new] = both.emplace(name, values);
      if (is_new) continue;
      const std::string earlier = join(kept->second, ", ");
      std::erase_if(kept->second, [&allowed = values](const std::string& value) { return !contains(allowed, value); });
      if (kept->second.empty())
        throw InputError(fmt::format("{} cannot be both one of {} and one of {}", name, earlier, join(values, ", ")));
    }
  }
  return both;
}

Result run_case(const Case& generated, const Kernel& kernel, Device& device, const RunOptions& options) {
  std::set<std::string> kinds_shrunk;
  return run_once(generated, kernel, device, options, kinds_shrunk);
}

Report run_kernel(const Kernel& kernel, Device& device, const RunOptions& options) {
  const Op& op = find_op(kernel.op);
  GenerateOptions generate = options.generate;
  generate.narrowing = intersect(op, generate.narrowing, kernel.serves);
  Report report{.device = device.description(), .shard = options.shard};
  std::set<std::string> kinds_shrunk;
  for (Index index = options.shard.index - 1, failures = 0; index < options.cases && failures < options.failure_limit;
       index += options.shard.count) {
    report.results.push_back(
        run_once(generate_case(op, options.seed, index, generate), kernel, device, options, kinds_shrunk));
    if (report.results.back().verdict.is_wrong()) ++failures;
  }
  return report;
}

}  // namespace radiance
