#include "radiance/jobs/progress.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace radiance {
namespace {

constexpr double terminal_interval = 0.25;
constexpr double log_interval = 15;
constexpr double tick_interval = 0.1;
// The share of a job that is past its count or its time, but not at its end.
constexpr double overdue = 0.999;

std::string duration_text(double seconds) {
  if (seconds < 100) return fmt::format("{} s", std::ceil(seconds));
  return seconds < 6000 ? fmt::format("{:.0f} min", seconds / 60) : fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace

std::string ProgressLine::update(double seconds, const std::string& state, double share) {
  if (share >= 1) return std::exchange(has_line_, false) ? "\r\x1b[K" : "";
  if (seconds < due_) return "";
  due_ = seconds + (is_terminal_ ? terminal_interval : log_interval);
  has_line_ = is_terminal_;
  const std::string line = printable(state) + (share > 0 && share < overdue
                                                   ? ", about " + duration_text(seconds * (1 - share) / share) + " left"
                                                   : ", " + duration_text(seconds) + " so far");
  return is_terminal_ ? "\r" + line + "\x1b[K" : line + "\n";
}

Tally::Tally(std::string unit, Index total, ShowProgress show, std::optional<double> seconds)
    : unit_(std::move(unit)), total_(total), show_(std::move(show)), seconds_(seconds) {}

Tally::~Tally() {
  try {
    if (show_) show_("", 1);
  } catch (...) {  // NOLINT(bugprone-empty-catch): a line that stays on the screen must not cost the report.
  }
}

void Tally::add(bool has_failed, Index count) {
  done_ += count;
  failed_ += has_failed ? 1 : 0;
  tick();
}

Isolation Tally::ticking(Isolation isolation) {
  isolation.should_stop = [this, should_stop = std::move(isolation.should_stop)] {
    tick();
    return should_stop && should_stop();
  };
  return isolation;
}

void Tally::tick() {
  const double spent = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (!show_ || spent < due_) return;
  due_ = spent + tick_interval;
  // Further cases, drawn in place of declined ones, are beyond the total.
  const Index total = std::max({total_, done_, Index{1}});
  const double share =
      std::max(static_cast<double>(done_) / static_cast<double>(total), spent / seconds_.value_or(INFINITY));
  show_(fmt::format("{}{} {}, {} failed", done_, seconds_ ? "" : fmt::format(" of {}", total), unit_, failed_),
        std::min(share, overdue));
}

Report run_with_progress(std::vector<KernelRun> runs, Device& device, const ShowProgress& show) {
  std::vector<Index> firsts{0};
  std::optional<double> seconds;
  for (const KernelRun& run : runs) {
    firsts.push_back(firsts.back() + (run.only.empty() ? shard_size(run.options) : std::ssize(run.only)));
    if (run.options.seconds) seconds = seconds.value_or(0) + *run.options.seconds;
  }
  Tally tally("cases", firsts.back(), show, seconds);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    // A kernel that has failed leaves some of its cases out.
    runs[i].options.on_result = [&tally, first = seconds ? 0 : firsts[i], end = firsts[i + 1]](const Result& result) {
      tally.add(result.verdict.is_wrong(), std::min(std::max(first, tally.done()) + 1, end) - tally.done());
    };
    runs[i].options.isolation = tally.ticking(runs[i].options.isolation);
  }
  return run_kernels(runs, device);
}

}  // namespace radiance
