#include "radiance/check/run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <set>

#include "explain.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/constraint.hpp"
#include "radiance/fixtures/coverage.hpp"
#include "radiance/reference/catalog.hpp"
#include "second_look.hpp"

namespace radiance {
namespace {

// How many further cases may be drawn in place of one that was declined.
constexpr Index most_redraws = 10;
constexpr Index further_rounds = 6;

// The cases of one kernel, or of one pair.
class Campaign {
 public:
  Campaign(const KernelRun& run, Index number, Device& device, Workers& workers, Report& report)
      : run_(run),
        options_(run.options),
        op_(find_op(run.kernel.op)),
        device_(device),
        workers_(workers),
        report_(report),
        name_(run.name()),
        attempts_(run, number, workers) {
    attempts_.survives_faults = device.survives_faults();
    if (run.twin && run.twin->op != op_.name)
      throw InputError(fmt::format("{} is a kernel of {}, but {} is one of {}", run.kernel.name, op_.name,
                                   run.twin->name, run.twin->op));
    serves_ = intersect(op_, run.kernel.serves, run.twin ? run.twin->serves : Narrowing());
    for (const std::string& law : run.kernel.laws) {
      if (!contains(law::all(), law))
        throw InputError(
            fmt::format("{} claims the law '{}'; the laws are {}", run.kernel.name, law, join(law::all(), ", ")));
    }
  }

  void run() {
    const std::size_t before = report_.results.size();
    if (run_.only.empty()) {
      second_look_.emplace(attempts_, intersect(op_, options_.generate.narrowing, serves_));
      series_.emplace(op_, options_.seed, generate_options());
      if (options_.generate.model && series_->model_cases() == 0)
        note(fmt::format("the model has no shape of {} that {} serves, so it got the usual cases", op_.name, name_));
      say_what_is_not_hunted();
      run_generated();
      meet_missing_pairs();
      list_missing_pairs();
    } else {
      run_series(std::ssize(run_.only), [&](Index place) { return run_.only[place]; }, true);
    }
    // A shard that is beyond the last case shows nothing at all, and must add nothing to a merge.
    const bool is_left_to_other_shards = options_.shard.index > 1 && shard_size(options_) == 0;
    if (report_.results.size() > before || is_left_to_other_shards) return;
    const char* const cause =
        workers_.has_lost_device() ? "an earlier kernel left the device unusable" : "no case was asked for";
    report_.results.push_back({op_.name, name_, "", false, {.status = Status::declined, .notes = {cause}}});
  }

 private:
  // The cases drawn in place of case `index` are index + cases, index + 2 cases, ..., so no two shards share one.
  void run_generated() {
    const Shard& shard = options_.shard;
    const auto draw = [&](Index place, Index round) {
      return (*series_)[shard.index - 1 + place * shard.count + round * options_.cases];
    };
    const Index count = shard_size(options_);
    std::vector<Index> open = run_series(count, [&](Index place) { return draw(place, 0); }, true);
    const Index declined = std::ssize(open);
    if (2 * declined <= count || !goes_on()) return;
    const Index listed = std::ssize(report_.results);
    Index drawn = 0;
    for (Index round = 1; round <= most_redraws && goes_on(); ++round) {
      drawn += std::ssize(open);
      std::vector<Index> again = run_series(std::ssize(open), [&](Index i) { return draw(open[i], round); }, false);
      for (Index& place : again) place = open[place];
      open = std::move(again);
    }
    note(
        fmt::format("{} declined {} of {} cases, so {} further cases were drawn, of which it served {}. Declare or pin "
                    "what it serves to test it fully",
                    name_, declined, count, drawn, std::ssize(report_.results) - listed));
  }

  // Which pairs are missing depends on every verdict, so a shard cannot tell.
  void meet_missing_pairs() {
    if (!options_.meets_every_pair || options_.cases != default_cases || options_.shard.count > 1) return;
    for (Index round = 0; round < further_rounds && failures_ == 0 && !has_met_coarse_ && goes_on(); ++round) {
      const std::vector<Case> further = series_->further_cases();
      if (further.empty()) return;
      run_series(std::ssize(further), [&](Index place) { return further[place]; }, false);
    }
  }

  // A failure ends a run early, so its gaps would say nothing.
  void list_missing_pairs() {
    if (!report_.coverage.contains(name_)) return;
    std::map<std::string, Index>& counts = report_.coverage[name_];
    for (const std::string& pair : failures_ == 0 ? series_->missing_pairs() : std::vector<std::string>())
      counts[pair_prefix + pair] = 0;
    if (options_.shard.count == 1) abridge_missing_pairs(counts);
  }

  // Workers run ahead, but results are taken in order, so that it makes no difference which comes first. Gives the
  // places of the cases that were declined.
  std::vector<Index> run_series(Index count, const std::function<Case(Index)>& case_at, bool lists_declined) {
    std::vector<Index> declined;
    std::deque<std::pair<Case, Workers::Ticket>> ahead;
    // After a fault, the cases that are already under way may fault too.
    const Index reach = run_.only.empty() ? (device_.survives_faults() ? 48 : 1) * workers_.width() : 1;
    // The costliest cases come last. Started in reverse, they leave no worker waiting for the very last.
    const bool has_tail = device_.survives_faults() && reach > 1 && workers_.width() > 1 && count >= default_cases;
    const Index first_of_tail = has_tail ? count - default_cases / 8 : -1;
    for (Index place = 0; place < count && goes_on(); ++place, ahead.pop_front()) {
      while (place + std::ssize(ahead) < std::min(count, place + reach)) {
        const Index next = place + std::ssize(ahead);
        const Index together = next == first_of_tail ? count - next : 1;
        for (Index i = 0; i < together; ++i) ahead.emplace_back(case_at(next + i), Workers::Ticket());
        for (auto each = ahead.rbegin(); each != ahead.rbegin() + together; ++each)
          each->second = attempts_.submit(each->first);
      }
      Attempt attempt = attempts_.wait(ahead.front().first, ahead.front().second);
      if (second_look_) attempt = (*second_look_)(std::move(attempt));
      if (!attempt.untested.empty()) note(name_ + " " + attempt.untested);
      const bool is_declined = attempt.verdict.status == Status::declined;
      if (is_declined) declined.push_back(place);
      if (is_declined && series_) series_->count_as_declined(attempt.tried);
      if (!is_declined || lists_declined) add_result(attempt);
    }
    for (const auto& [generated, ticket] : ahead) workers_.cancel(ticket);
    return declined;
  }

  void add_result(const Attempt& attempt) {
    Result& result =
        report_.results.emplace_back(Result{op_.name, name_, attempt.tried.text(), false, attempt.verdict});
    if (run_.only.empty()) count_features(attempt.tried, result.verdict, report_.coverage[name_]);
    if (series_ && result.verdict.status == Status::pass) series_->count_as_tested(attempt.tried);
    if (result.verdict.is_wrong()) {
      // A coarse kernel may be wrong as well, so the run goes on, unless nobody reads why it fails.
      failures_ += result.verdict.is_broken() || !options_.judge.explain ? 1 : 0;
      if (attempts_.is_unsafe_to_repeat(result.verdict)) return end_at_fault(attempt, result);
      const bool gets_rerun =
          result.verdict.is_broken() ? failures_ <= most_reruns : !std::exchange(has_met_coarse_, true);
      const bool shrinks = options_.shrink &&
                           kinds_shrunk_.insert(result.verdict.is_broken() ? kind_of(result.verdict) : "coarse").second;
      if (shrinks || (!options_.rerun_command.empty() && gets_rerun)) {
        for (const std::string& advice : explain(attempts_, attempt, serves_, shrinks, result)) note(advice);
      }
    }
    if (options_.on_result) options_.on_result(result);
  }

  void end_at_fault(const Attempt& attempt, Result& result) {
    has_faulted_ = true;
    result.verdict.notes.emplace_back(
        "a fault may reset this card, so the case was not shrunk, and no other was started");
    if (!options_.rerun_command.empty())
      result.rerun = options_.rerun_command + " --case " + shell_word(attempt.tried.text());
    if (options_.on_result) options_.on_result(result);
  }

  bool goes_on() const {
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start_;
    const bool has_time = !options_.seconds || spent.count() < *options_.seconds || !report_.coverage.contains(name_);
    return failures_ < options_.failure_limit && !workers_.has_lost_device() && !has_faulted_ && has_time;
  }
  void note(const std::string& text) {
    if (!contains(report_.notes, text)) report_.notes.push_back(text);
  }

  bool is_emulated() const { return device_.backend() == "emulator"; }
  // A device that workers can open must not be opened here first.
  bool has_pages() const {
    return !is_virtual_memory_off() && (device_.most_workers() > 0 || device_.page_bytes() > 0);
  }

  // Only guard pages that were asked for make faults on a device that they may harm.
  bool may_provoke_faults() const {
    const auto asks = [](const Narrowing& narrowing) {
      const std::vector<std::string>* fences = allowed_values(narrowing, "fence");
      return fences != nullptr && *fences != std::vector<std::string>{"none"};
    };
    return device_.survives_faults() || asks(options_.generate.narrowing) || asks(serves_);
  }

  void say_what_is_not_hunted() {
    if (!has_pages()) {
      note("without virtual memory, dropped reads outside an operand and offsets past 2^31 were not hunted");
    } else if (!may_provoke_faults()) {
      note(fmt::format(
          "a fault may reset this card, so dropped reads outside an operand{} were not hunted. To hunt them "
          "with guard pages, pin fence=end",
          options_.excuses_gaps ? " and offsets past 2^31" : ""));
    }
  }

  GenerateOptions generate_options() const {
    GenerateOptions generate = options_.generate;
    generate.narrowing = intersect(op_, generate.narrowing, serves_);
    const auto unless_set = [&](const char* name, const std::vector<std::string>& values) {
      generate.narrowing.emplace(name, values);
    };
    generate.reaches_far &= has_pages() && (may_provoke_faults() || !options_.excuses_gaps);
    if (!has_pages() || !may_provoke_faults()) unless_set("fence", {"none"});
    if (!is_emulated()) {
      unless_set("wave", {"32"});
      unless_set("thread_order", {"forward"});
    }
    const bool is_gpu = device_.backend() == "cuda" || device_.backend() == "hip";
    if (is_gpu) generate.served_scale = gpu_served_scale;
    if (run_.twin) {
      unless_set("launch", {"eager"});
      unless_set("repeats", {"1"});
      return generate;
    }
    // A race on a GPU shows only now and then, and a launch there is cheap.
    if (is_gpu) generate.repeats.insert(generate.repeats.end(), {2, 6});
    generate.laws = run_.kernel.laws;
    // That law is tested wherever a case has launch=graph.
    std::erase(generate.laws, law::graph);
    return generate;
  }

  void count_features(const Case& generated, const Verdict& verdict, std::map<std::string, Index>& counts) const {
    std::map<std::string, bool> features = features_of(generated);
    features["launch=graph"] &= !contains(verdict.marks, mark::not_capturable);
    for (const char* fence : {"fence=end", "fence=start"}) features[fence] &= !contains(verdict.marks, mark::unfenced);
    if (!run_.twin) {
      for (const std::string& law : run_.kernel.laws)
        features["law=" + law] = law == law::graph && features["launch=graph"];
      const std::string& law = generated.settings.at("law");
      if (law != "none")
        features["law=" + law] =
            !contains(verdict.marks, law == law::graph ? mark::not_capturable : mark::law_not_tested);
    }
    for (const auto& [feature, has] : features) {
      const bool is_emulator_only = feature.starts_with("wave=") || feature.starts_with("thread_order=");
      const bool is_about_launches = feature.starts_with("launch=") || feature == "reruns";
      if ((is_emulator_only && !is_emulated()) || (is_about_launches && run_.twin)) continue;
      counts[feature] += has && verdict.status == Status::pass ? 1 : 0;
    }
  }

  const KernelRun& run_;
  const RunOptions& options_;
  const Op& op_;
  Device& device_;
  Workers& workers_;
  Report& report_;
  std::string name_;
  Attempts attempts_;
  Index failures_ = 0;
  bool has_faulted_ = false;
  bool has_met_coarse_ = false;
  Narrowing serves_;
  std::optional<SecondLook> second_look_;
  std::optional<Series> series_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::set<std::string> kinds_shrunk_;
};

// Everything that decides which cases run and how they are judged, apart from the shard.
std::string identity_of(const std::vector<KernelRun>& runs, const Device& device) {
  Random digest(0);
  for (const KernelRun& run : runs) {
    const RunOptions& options = run.options;
    digest =
        digest.fork(fmt::format("{} {} {} {} {} {} {} {}", run.kernel.name, run.twin ? run.twin->name : "",
                                run.only.empty() ? "" : run.only.back().text(), options.cases, options.seed,
                                options.generate.budget, options.judge.recipe, options.judge.max_ulp.value_or(-1)));
    for (const std::string& entry : options.judge.accept) digest = digest.fork(entry);
    for (const auto& [size, value] : options.generate.model.value_or(Model())) digest = digest.fork(size).fork(value);
    if (options.generate.model) digest = digest.fork(options.generate.prefill_tokens);
    if (options.generate.served_scale != 1) digest = digest.fork("scaled");
    if (!options.generate.reaches_far) digest = digest.fork("near");
    for (const auto& [name, values] : options.generate.narrowing) digest = digest.fork(name + "=" + join(values, " "));
  }
  return fmt::format("{} cases of {} kernels on {}, seed {}, settings {:016x}", runs.front().options.cases, runs.size(),
                     device.backend(), runs.front().options.seed, digest.bits());
}

}  // namespace

Index shard_size(const RunOptions& options) {
  return std::max<Index>(options.cases - options.shard.index + options.shard.count, 0) / options.shard.count;
}

Narrowing intersect(const Op& op, const Narrowing& left, const Narrowing& right) {
  Narrowing both;
  for (const Narrowing* narrowing : {&left, &right}) {
    for (auto [name, values] : *narrowing) {
      if (name == constraints_name) {
        for (const std::string& text : values) {
          const Constraint constraint(op, text);
          if (!contains(both[name], constraint.text())) both[name].push_back(constraint.text());
        }
        continue;
      }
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

Report run_kernels(const std::vector<KernelRun>& runs, Device& device) {
  Report report{.device = device.description()};
  if (runs.empty()) return report;
  report.shard = runs.front().options.shard;
  if (report.shard.run.empty()) report.shard.run = identity_of(runs, device);
  Isolation isolation = runs.front().options.isolation;
  if (runs.front().only.size() > 1 && isolation.workers != 0) isolation.workers = 1;
  std::optional<Fixture> kept;
  Workers workers(device, [&](const std::string& request) { return serve(runs, device, request, kept); }, isolation);
  try {
    for (Index number = 0; number < std::ssize(runs); ++number)
      Campaign(runs[number], number, device, workers, report).run();
  } catch (const Interrupted&) {
    // What is left is no shard of any run.
    report.shard.run.clear();
    report.is_cut_short = true;
  }
  // A worker may have been the first to open it.
  report.device = device.description();
  return report;
}

Result run_case(const Case& generated, const Kernel& kernel, Device& device, const RunOptions& options) {
  Report report = run_kernels({{.kernel = kernel, .options = options, .only = {generated}}}, device);
  if (report.results.empty()) throw Interrupted();
  return std::move(report.results.front());
}

Report run_kernel(const Kernel& kernel, Device& device, const RunOptions& options) {
  return run_kernels({{kernel, options}}, device);
}

Report run_same_bits(const Kernel& left, const Kernel& right, Device& device, const RunOptions& options) {
  return run_kernels({{left, options, right}}, device);
}

}  // namespace radiance
