#include "radiance/reference/frame.hpp"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <exception>
#include <mutex>

namespace radiance {
namespace {

// A run of tasks with a sink of its own.
struct Share {
  Index index;
  Index task;
  Index end;
};

// The shares that no thread holds.
class Turns {
 public:
  Turns(Index tasks, Index shares) {
    for (Index i = 0; i < shares; ++i) waiting_.push_back({i, tasks * i / shares, tasks * (i + 1) / shares});
  }

  std::optional<Share> take() {
    const std::lock_guard lock(mutex_);
    return waiting_.empty() ? std::nullopt : std::optional(pop());
  }
  // The last few shares take turns, so that they end together and no thread idles through a whole one.
  Share offer(Share unfinished, Index threads) {
    const std::lock_guard lock(mutex_);
    if (std::ssize(waiting_) >= threads) return unfinished;
    waiting_.push_back(unfinished);
    return pop();
  }

 private:
  Share pop() {
    const Share first = waiting_.front();
    waiting_.pop_front();
    return first;
  }

  std::mutex mutex_;
  std::deque<Share> waiting_;
};

Leeway leeway_of(const Call& call, const Recipe& recipe) {
  if (!recipe.has(step::coarse)) return {.sigmoid = recipe.has(step::tanh_sigmoid) ? Leeway::of_tanh : 0};
  const auto is_f16 = [](const auto& entry) { return entry.second.format == Format::f16; };
  const bool has_f16 =
      std::ranges::any_of(call.capture().inputs, is_f16) || std::ranges::any_of(call.capture().outputs, is_f16);
  return {Leeway::of_16_bits, has_f16 ? Leeway::of_f16 : 0, Leeway::of_tanh};
}

// The factor is applied before the output is rounded.
Balls with_gain(const Balls& values, Gain gain) {
  Balls result = Balls::allocate(values.rows, values.columns, values.plausible != nullptr ? 4 : 2);
  if (values.typical == nullptr) result.typical = nullptr;
  for (Index i = 0; i < values.size(); ++i) {
    result.mid[i] = gain.factor * values.mid[i];
    for (double* Balls::* const radius : {&Balls::radius, &Balls::plausible, &Balls::typical}) {
      if (result.*radius == nullptr) continue;
      const double own = values.*radius != nullptr ? (values.*radius)[i] : 0;
      (result.*radius)[i] = std::abs(gain.factor) * own + gain.doubt * std::abs(result.mid[i]);
    }
  }
  return result;
}

double share_of(Index task, Index tasks) { return (static_cast<double>(task) + 0.5) / static_cast<double>(tasks); }

}  // namespace

Frame::Frame(const Call& call, const Recipe& recipe, Sink& sink, Effort effort, const Variation& variation)
    : call_(call),
      recipe_(recipe),
      sink_(sink),
      effort_(effort),
      variation_(variation),
      outer_leeway_(std::exchange(leeway(), leeway_of(call, recipe))) {}

void Sink::settle(const Region& /*region*/, const Screen& /*found*/, Settled /*how*/) {
  throw std::logic_error("this sink needs every ball, so it cannot take Effort::screen");
}

Format Frame::format(Operand operand) const {
  return (call_.op()[operand].direction == Direction::output ? call_.output(operand) : call_.input(operand))->format;
}

const std::string& Frame::word(Param param) const {
  return call_.capture().params.at(call_.op().params[param.id].name);
}
double Frame::real(Param param) const { return parse_real(word(param), call_.op().params[param.id].name); }
Index Frame::null_slot() const { return parse_integer(call_.param_or("null_slot", "0"), "null_slot"); }

Tile Frame::memory(const Region& region) const {
  const Operand operand{region.operand};
  return cut(call_.op()[operand].direction == Direction::output ? *call_.output(operand) : input(operand), region);
}

Balls Frame::load(const Region& region) const {
  return radiance::load(cut(input({region.operand}), region), uses(step::flush_f16));
}

void Frame::need_soon(std::initializer_list<Region> regions) const {
  for (const Region& region : regions) load_soon(memory(region));
}

Balls Frame::observed(const Region& region) const {
  return radiance::load(cut(*call_.output({region.operand}), region), uses(step::flush_f16));
}

Narrow Frame::narrowing(Format format) const {
  return {format, uses(step::ties_away) ? Rounding::ties_away : Rounding::nearest_even};
}

void Frame::expect(const Region& region, const Balls& values) {
  const auto gain = variation_.gains.find(region.operand);
  expecting().expect(region, gain == variation_.gains.end() ? values : with_gain(values, gain->second));
}

double Frame::expect_noisy(const Region& region, const NoisyTile& tile) {
  const auto gain = variation_.gains.find(region.operand);
  if (gain == variation_.gains.end()) return expecting().expect_noisy(region, tile);
  const double growth = gain->second.factor * gain->second.factor;
  NoisyTile scaled = tile;
  scaled.values = with_gain(tile.values, gain->second).midpoints();
  scaled.noise.variance *= growth;
  for (double& variance : scaled.row_variance) variance *= growth;
  // The total's variance is the caller's, who knows of no gain.
  return expecting().expect_noisy(region, scaled) / growth;
}

void Frame::expect_copy(const Region& output, const Region& input) {
  expecting().expect_bits(output, cut(this->input({input.operand}), input));
}

void Frame::expect_zeros(const Region& output) {
  static constexpr std::array<std::byte, 8> zero{};
  const Tile shape = cut(*call_.output({output.operand}), output);
  expecting().expect_bits(output, {shape.format, zero.data(), shape.rows, shape.columns, 0, 0});
}

void Frame::all_or_nothing(const std::function<void(Frame&)>& attempt) {
  const std::unique_ptr<Sink> sink = sink_.fork();
  Frame frame(call_, recipe_, *sink, effort_, variation_);
  attempt(frame);
  sink_.join(*sink);
}

Index Frame::threads() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void Frame::parallel(Index tasks, const std::function<void(Frame&, Index)>& task) {
  parallel_in_steps(tasks, [&](Frame& frame, Index index) {
    task(frame, index);
    return false;
  });
}

// Tasks that expect nothing may be those of pad rows, or may compute what later ones need.
void Frame::run_in_focus(Index tasks, const std::function<bool(Frame&, Index)>& step) {
  const auto first = static_cast<Index>(variation_.focus.value().share * static_cast<double>(tasks));
  Variation within = variation_;
  within.focus.reset();
  Frame frame(call_, recipe_, sink_, effort_, within);
  for (Index i = 0; i < tasks && !frame.has_expected_; ++i) {
    while (!satisfied() && step(frame, (first + i) % tasks)) continue;
  }
}

void Frame::parallel_in_steps(Index tasks, const std::function<bool(Frame&, Index)>& step) {
  if (variation_.focus) return run_in_focus(tasks, step);
  // The split into shares depends on the task count alone. Waking threads costs more than a small call does.
  const Index shares = std::min<Index>(tasks, 256);
  Index elements = 0;
  for (const auto& [name, tensor] : call_.capture().inputs) elements += tensor.size();
  std::vector<std::unique_ptr<Sink>> sinks(shares);
  for (auto& sink : sinks) sink = sink_.fork();
  std::vector<std::exception_ptr> errors(shares);
  Turns turns(tasks, shares);
#pragma omp parallel if (shares > 1 && elements > 100'000)
  for (std::optional<Share> share = turns.take(); share;) {
    try {
      Frame frame(call_, recipe_, *sinks[share->index], effort_, variation_);
      sinks[share->index]->begin_task(share_of(share->task, tasks));
      if (share->task == share->end || frame.satisfied()) {
        share = turns.take();
      } else if (step(frame, share->task)) {
        share = turns.offer(*share, omp_get_num_threads());
      } else {
        ++share->task;
      }
    } catch (...) {
      errors[share->index] = std::current_exception();
      share = turns.take();
    }
  }
  for (Index share = 0; share < shares; ++share) {
    if (errors[share]) std::rethrow_exception(errors[share]);
    sink_.join(*sinks[share]);
  }
}

}  // namespace radiance
