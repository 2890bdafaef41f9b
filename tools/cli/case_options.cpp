#include "case_options.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

bool has_setting(const Op& op, const std::string& name) {
  return name == "layout" || std::ranges::count(setting_specs(op), name, &SettingSpec::name) > 0;
}

// With several ops, each takes the settings that it has.
Narrowing narrowing_of(const CaseOptions& flags, const Op& op) {
  Narrowing asked;
  for (const std::string& assignment : flags.assignments) {
    const auto [name, value] = parse_assignment(assignment);
    if (has_setting(op, name)) asked[name].push_back(value);
  }
  if (flags.model.empty() || !op.preset) return asked;
  Narrowing preset = op.preset(find_model(flags.model, flags.tensor_parallel.value_or(1)), flags.tokens.value_or(3296));
  std::erase_if(preset, [&](const auto& setting) { return !has_setting(op, setting.first); });
  asked.merge(preset);
  return asked;
}

Shard parse_shard(const std::string& text) {
  if (text.empty()) return {};
  const std::size_t slash = text.find('/');
  if (slash != std::string::npos) {
    Shard shard{parse_integer(text.substr(0, slash), "K of --shard"),
                parse_integer(text.substr(slash + 1), "N of --shard")};
    if (shard.index >= 1 && shard.index <= shard.count && shard.count <= 1 << 20) return shard;
  }
  throw InputError(fmt::format("--shard is K/N with K from 1 to N, such as 1/4, not '{}'", text));
}

}  // namespace

std::optional<double> parse_timeout(const std::string& text) {
  if (text.empty()) return std::nullopt;
  const double seconds = parse_real(text, "--timeout");
  if (seconds <= 0) throw InputError("--timeout must be more than 0 seconds");
  return seconds;
}

void CaseOptions::declare(const Command& command) {
  command.option("--cases", cases, "Cases per kernel (default 100; 3 with --model)", 1);
  command.option("--seed", seed, "Selects another series of cases");
  command.option("--case", line, "Run this one case line");
  command.option("--set", assignments,
                 "NAME=VALUE: keep generated cases to this value. Repeat a name to allow several");
  command.option("--model", model, "Use the shapes and pitches of " + join(model_names(), ", "));
  command.option("--tp", tensor_parallel, "The model's tensor-parallel size (default 1)", 1);
  command.option("--tokens", tokens, "The length of the model's prefill (default 3296)", 1);
  command.option("--shard", shard, "K/N: run every Nth case, from the Kth. `merge` joins the JSON reports");
  command.option("--workers", workers,
                 "Worker processes (default one per core). 0 runs kernels in this process, for a debugger");
  command.option("--timeout", timeout,
                 "Seconds after which a small launch counts as hung (default 2 on the emulator, else 20)");
  command.option("--max-failures", failure_limit, "Leave a kernel after this many failing cases (default 3)", 1);
  command.flag("--no-shrink", skips_shrinking, "Neither shrink nor diagnose failures");
}

void CaseOptions::check(const std::vector<Kernel>& kernels) const {
  if (model.empty() && (tensor_parallel || tokens)) throw InputError("--tp and --tokens go with --model");
  if (!line.empty() && (!assignments.empty() || !model.empty() || !shard.empty()))
    throw InputError("a case line settles everything, so --case does not go with --set, --model or --shard");
  for (const std::string& assignment : assignments) {
    const auto [name, value] = parse_assignment(assignment);
    const bool is_known = std::ranges::any_of(
        kernels, [&, &key = name](const Kernel& kernel) { return has_setting(find_op(kernel.op), key); });
    if (!is_known) checked_value(find_op(kernels.front().op), name, value);
  }
}

KernelRun CaseOptions::run_of(const Kernel& kernel, const JudgeOptions& judge, const std::string& command) const {
  const Op& op = find_op(kernel.op);
  KernelRun run{kernel};
  RunOptions& options = run.options;
  options.cases = cases.value_or(model.empty() ? options.cases : 3);
  options.seed = static_cast<std::uint64_t>(seed.value_or(0));
  options.shard = parse_shard(shard);
  options.generate.narrowing = narrowing_of(*this, op);
  options.judge = judge;
  options.failure_limit = failure_limit.value_or(options.failure_limit);
  options.shrink = !skips_shrinking;
  options.rerun_command = command + (timeout.empty() ? "" : " --timeout " + shell_word(timeout));
  options.isolation = {workers, parse_timeout(timeout), was_interrupted};
  if (!line.empty()) run.only = parse_case(op, line);
  return run;
}

bool was_interrupted() { return interrupted != 0; }

Report run_interruptibly(std::vector<KernelRun> runs, Device& device) {
  Index total = 0;
  for (KernelRun& run : runs) {
    const Index count =
        run.only ? 1 : ceil_div(run.options.cases - run.options.shard.index + 1, run.options.shard.count);
    run.options.on_result = [done = total, &total](const Result&) mutable { show_progress(++done, total); };
    total += count;
  }
  // A second Ctrl-C ends the program at once.
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
  Report report = run_kernels(runs, device);
  std::signal(SIGINT, SIG_DFL);
  show_progress(total, total);
  return report;
}

int deliver_run(const ReportOptions& reports, const Report& report) {
  if (!was_interrupted()) return reports.deliver(report);
  fmt::print(stderr, "{}interrupted, so no report file was written\n", to_text(report));
  return 128 + SIGINT;
}

}  // namespace radiance::cli
