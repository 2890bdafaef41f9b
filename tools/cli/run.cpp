#include "radiance/check/run.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"
#include "report_options.hpp"

namespace radiance::cli {
namespace {

struct RunCommand {
  KernelOptions kernels;
  JudgeFlags judge;
  ReportOptions reports;
  std::optional<Index> cases, seed, tensor_parallel, tokens;
  std::string line, model;
  std::vector<std::string> assignments;

  static bool has_setting(const Op& op, const std::string& name) {
    return name == "layout" || std::ranges::count(setting_specs(op), name, &SettingSpec::name) > 0;
  }

  // With several ops, each takes the settings that it has.
  Narrowing narrowing(const Op& op) const {
    Narrowing asked;
    for (const std::string& assignment : assignments) {
      const auto [name, value] = parse_assignment(assignment);
      if (has_setting(op, name)) asked[name].push_back(value);
    }
    if (model.empty() || !op.preset) return asked;
    Narrowing preset = op.preset(find_model(model, tensor_parallel.value_or(1)), tokens.value_or(3296));
    std::erase_if(preset, [&](const auto& setting) { return !has_setting(op, setting.first); });
    asked.merge(preset);
    return asked;
  }

  void check_usage(const Backend& backend) const {
    if (model.empty() && (tensor_parallel || tokens)) throw InputError("--tp and --tokens go with --model");
    for (const std::string& assignment : assignments) {
      const auto [name, value] = parse_assignment(assignment);
      const bool is_known = std::ranges::any_of(
          backend.kernels, [&, &key = name](const Kernel& kernel) { return has_setting(find_op(kernel.op), key); });
      if (!is_known) checked_value(find_op(backend.kernels.front().op), name, value);
    }
  }

  int operator()() {
    if (!line.empty() && kernels.op.empty()) kernels.op = case_op_name(line);
    const Backend backend = kernels.open();
    check_usage(backend);
    Report report{backend.device->description()};
    for (const Kernel& kernel : backend.kernels) {
      const Op& op = find_op(kernel.op);
      const RunOptions options{
          .cases = cases.value_or(model.empty() ? RunOptions().cases : 3),
          .seed = static_cast<std::uint64_t>(seed.value_or(0)),
          .generate = {narrowing(op)},
          .judge = judge.options(),
          .rerun_command = "radiance-diff run" + kernels.words(*backend.device, kernel) + judge.words()};
      if (line.empty()) {
        std::ranges::move(run_kernel(kernel, *backend.device, options).results, std::back_inserter(report.results));
      } else {
        report.results.push_back(run_case(parse_case(op, line), kernel, *backend.device, options));
      }
    }
    return reports.deliver(report);
  }
};

}  // namespace

void add_run(const Command& root) {
  const Command command = root.subcommand("run", "Generate cases, run kernels on them, judge, and shrink failures");
  const auto run = std::make_shared<RunCommand>();
  run->kernels.declare(command);
  command.option("--cases", run->cases, "Cases per kernel (default 100; 3 with --model)", 1);
  command.option("--seed", run->seed, "Selects another series of cases");
  command.option("--case", run->line, "Run this one case line");
  command.option("--set", run->assignments,
                 "NAME=VALUE: keep generated cases to this value. Repeat a name to allow several");
  command.option("--model", run->model, "Use the shapes and pitches of " + join(model_names(), ", "));
  command.option("--tp", run->tensor_parallel, "The model's tensor-parallel size (default 1)", 1);
  command.option("--tokens", run->tokens, "The length of the model's prefill (default 3296)", 1);
  run->judge.declare(command);
  run->reports.declare(command);
  command.action([run] { return (*run)(); });
}

}  // namespace radiance::cli
