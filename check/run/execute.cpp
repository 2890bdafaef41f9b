// The launches of one case, and their verdict.
#include "radiance/check/execute.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bit_diff.hpp"
#include "device_buffers.hpp"
#include "laws.hpp"
#include "radiance/check/supports.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/evaluate.hpp"

namespace radiance {
namespace {

bool same_outputs(const Call& left, const Tensors& right) {
  return std::ranges::all_of(left.capture().outputs,
                             [&](const auto& output) { return same_bits(output.second, right.at(output.first)); });
}

// What the kernel throws becomes the verdict. Bad input is the caller's fault, and goes through.
std::optional<Verdict> mishap_in(const std::function<void()>& launches) {
  try {
    launches();
    return std::nullopt;
  } catch (const Decline& decline) {
    return Verdict{.status = Status::declined, .notes = {decline.what()}};
  } catch (const InputError&) {
    throw;
  } catch (const NoDevice&) {
    throw;
  } catch (const std::exception& error) {
    Verdict verdict;
    verdict.add({.kind = "crash", .summary = error.what()});
    return verdict;
  }
}

// A case line or a capture can lie outside what the kernel serves.
void decline_if_unserved(const Fixture& fixture, const Kernel& kernel, const std::string& mode) {
  if (const std::optional<std::string> reason = reason_unserved(fixture.call, kernel.serves)) throw Decline(*reason);
  const std::vector<std::string>* modes = allowed_values(kernel.serves, "launch");
  if (mode != "eager" && modes != nullptr && !contains(*modes, mode)) throw Decline("it does not serve launch=" + mode);
}

JudgeOptions options_for(const Kernel& kernel, const Device& device, JudgeOptions options) {
  if (options.recipe.empty()) options.recipe = kernel.recipe;
  options.profile = device.profile();
  return options;
}

// A result that was widened to fill its buffer is held to the precision of its own format.
Call as_returned(const Call& call, const Device& device) {
  const std::map<std::string, Format> formats = device.returned_formats();
  if (formats.empty()) return call;
  Capture capture = call.capture();
  for (const auto& [output, format] : formats) {
    for (Tensor* tensor : {&capture.outputs.at(output), &capture.inputs.at(output)})
      *tensor = Tensor::from_values(format, tensor->shape, tensor->values());
  }
  return call.with(std::move(capture));
}

// Runs a case's launches until one is wrong. The case's own call is `own`; `other` is a second one for the same
// buffers.
class Examination {
 public:
  Examination(const Fixture& fixture, const Kernel& kernel, Device& device, JudgeOptions options)
      : fixture_(fixture),
        kernel_(kernel),
        device_(device),
        options_(std::move(options)),
        law_(fixture.setting("law", "none")),
        rounds_(
            std::max<Index>(parse_integer(fixture.setting("repeats", "1"), "repeats"), law_ == law::rerun ? 2 : 1)) {}

  Trial run() {
    const std::string mode = law_ == law::graph ? "graph" : fixture_.setting("launch", "eager");
    std::optional<Verdict> mishap = mishap_in([&] {
      decline_if_unserved(fixture_, kernel_, mode);
      device_.configure(fixture_.settings);
      if (lacks_its_fence(fixture_, device_)) note(mark::unfenced, "without virtual memory there was no guard page");
      if (mode == "graph") {
        replay();
      } else if (mode == "alternate") {
        alternate();
      } else {
        launch_directly();
      }
      if (!wrong_ && law_ != "none") test_the_law();
    });
    if (judge_error_) std::rethrow_exception(judge_error_);
    Trial trial = wrong_ ? std::move(*wrong_) : mishap ? Trial{std::move(*mishap)} : std::move(own_.value().trial);
    if (trial.call) trial.call = as_returned(*trial.call, device_);
    trial.verdict.notes.insert(trial.verdict.notes.end(), notes_.begin(), notes_.end());
    trial.verdict.marks.insert(trial.verdict.marks.end(), marks_.begin(), marks_.end());
    return trial;
  }

 private:
  // The first launch on some inputs, which later ones are compared with.
  struct First {
    Trial trial;
    bool was_replayed;
  };

  bool claims(const char* law) const { return law_ == law || contains(kernel_.laws, law); }
  bool goes_on(Index round) const { return round < rounds_ && !wrong_; }
  static std::string run_name(Index round) { return round == 0 ? "" : fmt::format("run {}", round + 1); }

  void note(const char* mark, std::string text) {
    marks_.emplace_back(mark);
    notes_.push_back(std::move(text));
  }
  void blame_the_first_launch() { marks_.emplace_back(mark::first_launch); }

  void launch_directly() {
    const LaidOut own(fixture_, device_);
    DeviceBuffers buffers(own, device_);
    buffers.load(own);
    Scratch scratch(kernel_, buffers.launch(), device_);
    scratch.soil(fixture_);
    for (Index round = 0; goes_on(round); ++round) {
      if (round > 0) buffers.load(own);
      review(perform(device_, {&buffers}, scratch, [&] { kernel_.launch(buffers.launch()); })[0], own_,
             run_name(round));
    }
  }

  // Two calls back to back on one scratch, so that the second meets whatever the first left or is still doing.
  void alternate() {
    const Fixture other_fixture = with_other_values(fixture_);
    const LaidOut other(other_fixture, device_);
    const LaidOut own(fixture_, device_);
    DeviceBuffers first(other, device_);
    DeviceBuffers second(own, device_);
    second.load(own);
    Scratch scratch(kernel_, second.launch(), device_);
    scratch.soil(fixture_);
    for (Index round = 0; goes_on(round); ++round) {
      first.load(other);
      if (round > 0) second.load(own);
      const auto both = [&] {
        kernel_.launch(first.launch());
        kernel_.launch(second.launch());
      };
      const std::vector<Execution> executions = perform(device_, {&first, &second}, scratch, both, false);
      review(executions[1], own_, run_name(round));
      if (wrong_) return;
      review(executions[0], other_, "the launch that comes first, with other values");
      if (wrong_ && round == 0) blame_the_first_launch();
    }
  }

  // As a server does: warm up, capture once, then replay as the batch grows and shrinks.
  void replay() {
    const bool pins_batch = kernel_.serves.contains("lengths") || kernel_.serves.contains("extra_rows");
    const Fixture other_fixture = pins_batch ? with_other_values(fixture_) : with_smaller_batch(fixture_);
    const std::string contents =
        other_fixture.settings.contains("lengths") ? "lengths=" + other_fixture.settings.at("lengths") : "other values";
    const LaidOut other(other_fixture, device_);
    const LaidOut own(fixture_, device_);
    DeviceBuffers buffers(own, device_);
    buffers.load(other);
    Scratch scratch(kernel_, buffers.launch(), device_);
    scratch.soil(fixture_);
    const std::function<void()> direct = [&] { kernel_.launch(buffers.launch()); };
    try {
      review(perform(device_, {&buffers}, scratch, direct)[0], other_, "the launch that comes first, with " + contents);
    } catch (const Decline& decline) {
      note(mark::not_capturable,
           fmt::format("no CUDA or HIP graph was tried: the warm-up was declined: {}", decline.what()));
      return launch_directly();
    }
    if (wrong_) return blame_the_first_launch();
    buffers.load(other);
    const std::function<void()> graph = capture(buffers, scratch, direct);
    scratch.soil(fixture_);
    const std::string what = graph ? "the replay of a graph that was captured" : "a launch on buffers that were used";
    const auto step = [&](const LaidOut& laid_out, std::optional<First>& first, const std::string& name) {
      if (wrong_) return;
      buffers.load(laid_out);
      review(perform(device_, {&buffers}, scratch, graph ? graph : direct)[0], first, name, static_cast<bool>(graph));
    };
    for (Index round = 0; goes_on(round); ++round) {
      step(own, own_, fmt::format("{} with {}", what, contents));
      step(other, other_, fmt::format("{} with {}, when those had been put back", what, contents));
    }
  }

  // The kernel has just run directly, so if it fails now, the capture is what it cannot do. That is no wrong result.
  std::function<void()> capture(DeviceBuffers& buffers, Scratch& scratch, const std::function<void()>& direct) {
    std::function<void()> graph;
    std::string reason = "the device has none";
    const auto record = [&] {
      try {
        graph = device_.capture(direct);
      } catch (const InputError&) {
        throw;
      } catch (const std::exception& error) {
        // Of a Python traceback, only the error itself.
        for (const std::string& line : split(error.what(), "\n")) {
          reason = line;
          if (!line.starts_with("Traceback") && !line.starts_with(' ')) break;
        }
      }
    };
    const Execution after = perform(device_, {&buffers}, scratch, record)[0];
    if (!graph) {
      note(mark::not_capturable, "no CUDA or HIP graph was tried: " + reason);
    } else if (!same_outputs(after.call, after.call.capture().inputs)) {
      fail({}, after.call,
           {{"stream", "",
             "outputs were written while a graph was being captured, so the kernel launches on a stream other than the "
             "one that it is given"}},
           "");
    }
    return graph;
  }

  // Every result is judged, unless the same bits have been already.
  void review(const Execution& execution, std::optional<First>& first, const std::string& name,
              bool is_replay = false) {
    if (wrong_) return;
    const bool repeats_first = first && same_outputs(execution.call, first->trial.call->capture().outputs);
    const Verdict verdict = repeats_first ? first->trial.verdict : judged(execution.call);
    std::vector<Finding> findings = execution.damage;
    if (first && !repeats_first && !verdict.is_wrong() && findings.empty()) {
      const bool crosses = is_replay != first->was_replayed;
      if (claims(crosses ? law::graph : law::rerun)) {
        findings = differing_outputs(
            *first->trial.call, execution.call, "law",
            crosses ? "a direct launch and a replay, against the law 'graph'" : "two runs, against the law 'rerun'");
      }
    }
    if (verdict.is_wrong() || !findings.empty()) return fail(verdict, execution.call, std::move(findings), name);
    if (!first) first = First{{verdict, execution.call}, is_replay};
  }

  // An error of the judge's is not to be blamed on the kernel.
  Verdict judged(const Call& call) {
    try {
      return judge(as_returned(call, device_), options_);
    } catch (...) {
      judge_error_ = std::current_exception();
      throw;
    }
  }

  void fail(Verdict verdict, const Call& call, std::vector<Finding> findings, const std::string& name) {
    for (Finding& finding : findings) verdict.add(std::move(finding));
    if (!name.empty()) verdict.notes.push_back("this happened in " + name);
    wrong_ = Trial{std::move(verdict), call};
  }

  void test_the_law() {
    const Trial& own = own_.value().trial;
    try {
      std::vector<Finding> findings = test_law(law_, fixture_, *own.call, kernel_, device_);
      if (!findings.empty()) fail(own.verdict, *own.call, std::move(findings), "");
    } catch (const Decline& decline) {
      note(mark::law_not_tested, fmt::format("the law was not tested: {}", decline.what()));
    }
  }

  const Fixture& fixture_;
  const Kernel& kernel_;
  Device& device_;
  JudgeOptions options_;
  std::string law_;
  Index rounds_;
  std::optional<First> own_;
  std::optional<First> other_;
  std::optional<Trial> wrong_;
  std::vector<std::string> notes_;
  std::vector<std::string> marks_;
  std::exception_ptr judge_error_;
};

struct Side {
  std::string name;
  const Kernel& kernel;
  std::optional<Execution> execution;
};

// Over the elements that differ. Each side has its own truth, since some references restart from the kernel's outputs.
std::string nearer_the_truth(const Side& left, const Side& right, const std::string& output) {
  const std::array calls{&left.execution->call, &right.execution->call};
  const Operand operand = calls[0]->op().find_operand(output).value();
  const std::array truths{evaluate(*calls[0]).mid.at(output), evaluate(*calls[1]).mid.at(output)};
  std::array<Index, 2> wins{};
  std::array<double, 2> squares{};
  Index count = 0;
  for_each_difference(*calls[0], *calls[1], operand, [&](Index i) {
    if (!std::isfinite(value_at(truths[0], i))) return;
    std::array<double, 2> errors{};
    for (const int side : {0, 1}) {
      const double error = std::abs(value_at(*calls[side]->output(operand), i) - value_at(truths[side], i));
      errors[side] = std::isnan(error) ? INFINITY : error;
      squares[side] += errors[side] * errors[side];
    }
    if (errors[0] != errors[1]) ++wins[errors[0] < errors[1] ? 0 : 1];
    ++count;
  });
  if (squares[0] == squares[1]) return fmt::format("{}: neither side is nearer the truth", output);
  const int best = squares[0] < squares[1] ? 0 : 1;
  const auto root_mean = [&](int side) { return std::sqrt(squares[side] / static_cast<double>(count)); };
  return fmt::format(
      "{}: {} is nearer the truth, with an RMS error of {:.3g} against {:.3g} where they differ; it is nearer in {} "
      "elements and further in {}",
      output, best == 0 ? left.name : right.name, root_mean(best), root_mean(1 - best), wins[best], wins[1 - best]);
}

}  // namespace

Trial run_trial(const Fixture& fixture, const Kernel& kernel, Device& device, JudgeOptions options) {
  return Examination(fixture, kernel, device, options_for(kernel, device, std::move(options))).run();
}

Verdict try_kernel(const Fixture& fixture, const Kernel& kernel, Device& device, JudgeOptions options) {
  return run_trial(fixture, kernel, device, std::move(options)).verdict;
}

Verdict try_same_bits(const Fixture& fixture, const Kernel& left, const Kernel& right, Device& device,
                      JudgeOptions options) {
  const bool are_namesakes = left.name == right.name;
  std::array sides{Side{(are_namesakes ? "the first " : "") + left.name, left},
                   Side{(are_namesakes ? "the second " : "") + right.name, right}};
  Verdict verdict;
  for (Side& side : sides) {
    const auto launch = [&] {
      decline_if_unserved(fixture, side.kernel, "eager");
      side.execution = execute(fixture, side.kernel, device);
    };
    if (std::optional<Verdict> mishap = mishap_in(launch)) {
      std::string& cause = mishap->findings.empty() ? mishap->notes.front() : mishap->findings.front().summary;
      cause = side.name + ": " + cause;
      return *mishap;
    }
    for (Finding finding : side.execution->damage) {
      finding.summary = side.name + ": " + finding.summary;
      verdict.add(std::move(finding));
    }
  }
  const Call& first = sides[0].execution->call;
  const std::vector<Finding> unequal =
      differing_outputs(first, sides[1].execution->call, "bits", sides[0].name + " and " + sides[1].name);
  for (const Finding& finding : unequal) {
    verdict.add(finding);
    if (options.explain) verdict.notes.push_back(nearer_the_truth(sides[0], sides[1], finding.operand));
  }
  if (options.explain && !unequal.empty()) {
    options.explain = false;
    for (const Side& side : sides) {
      const Verdict own = judge(side.execution->call, options_for(side.kernel, device, options));
      verdict.notes.push_back(
          fmt::format("{} is {} the accepted range", side.name, own.is_wrong() ? "outside" : "within"));
    }
  }
  if (!verdict.is_wrong() && same_outputs(first, first.capture().inputs))
    return {.status = Status::inconclusive, .notes = {"neither kernel wrote anything"}};
  return verdict;
}

}  // namespace radiance
