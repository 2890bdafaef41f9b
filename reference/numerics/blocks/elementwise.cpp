// Carries the rules for one value over blocks.
#include <numbers>

#include "../matrix.hpp"
#include "rules.hpp"

namespace radiance::numerics {
namespace {

constexpr Index lanes = width<double>;
constexpr Index longest_run = 512;

// Gives `write` runs of all the arguments at once, with the offset and the length of the result's run.
template <std::size_t Count>
void for_each_run(std::span<const Block> arguments, const Box& box,
                  const std::function<void(const std::array<Run, Count>&, Index, Index)>& write) {
  std::array<Block, Count> blocks;
  std::array<Place, Count> strides;
  const auto walk_of = [&] {
    std::ranges::transform(blocks, strides.begin(), &Block::strides);
    return Walk(box, strides);
  };
  for (std::size_t i = 0; i < Count; ++i) blocks[i] = broadcast_to(arguments[i], box);
  Walk walk = walk_of();
  for (std::size_t i = 0; i < Count; ++i) {
    const bool is_short = walk.length() < 16 && blocks[i].strides != Place{};
    if (is_short || walk.step(i) < 0 || walk.step(i) > 1) blocks[i] = dense(blocks[i]);
  }
  walk = walk_of();
  alignas(64) double repeats[Count][3][longest_run];
  std::array<Index, Count> repeated;
  repeated.fill(std::numeric_limits<Index>::min());
  Index done = 0;
  do {
    for (Index first = 0; first < walk.length(); first += longest_run) {
      const Index count = std::min(longest_run, walk.length() - first);
      std::array<Run, Count> runs;
      for (std::size_t i = 0; i < Count; ++i) {
        runs[i] = run_of(blocks[i], walk.offset(i) + first * walk.step(i), count);
        if (walk.step(i) != 0) continue;
        const bool is_new = std::exchange(repeated[i], walk.offset(i)) != walk.offset(i);
        const std::array arrays{&runs[i].mid, &runs[i].radius, &runs[i].variance};
        for (int array = 0; array < (blocks[i].radius != nullptr ? 3 : 1); ++array) {
          if (is_new) std::fill_n(repeats[i][array], count, **arrays[array]);
          *arrays[array] = repeats[i][array];
        }
      }
      write(runs, done, count);
      done += count;
    }
  } while (walk.next());
}

// It may write a vector past the end, which the next run then overwrites or the block has room for.
template <std::size_t Count, class Rule>
[[gnu::flatten, gnu::noinline]] void store_lanes_of(const Block& result, Index offset, Index count,
                                                    std::array<Run, Count> runs, Rule rule) {
  const auto [mid, radius, variance] =
      std::tuple(result.mid + offset, result.radius + offset, result.variance + offset);
  for (Index i = 0; i < count; i += lanes) {
    const Values values = std::apply([&](auto... run) { return rule(run.template at<Doubles>(i)...); }, runs);
    store_lanes(mid + i, values.mid);
    store_lanes(radius + i, values.radius);
    store_lanes(variance + i, values.variance);
  }
}

class Elementwise {
 public:
  Elementwise(std::span<const Block> arguments, const Box& box) : arguments_(arguments), box_(box) {}

  template <std::size_t Count, class Rule>
  Block each(Rule rule) const {
    const Block result = Block::allocate(box_);
    for_each_run<Count>(arguments_, box_, [&](const std::array<Run, Count>& runs, Index offset, Index count) {
      std::apply([&](auto... run) { store(result, offset, count, [=](Index i) { return rule(run[i]...); }); }, runs);
    });
    return result;
  }

  /// For a rule on vectors. The end of a run is filled up with zeros.
  template <std::size_t Count, class Rule>
  Block in_lanes(Rule rule) const {
    const Block result = Block::allocate(box_);
    for_each_run<Count>(arguments_, box_, [&](std::array<Run, Count> runs, Index offset, Index count) {
      const Index whole = count / lanes * lanes;
      store_lanes_of(result, offset, whole, runs, rule);
      if (whole == count) return;
      double last[Count][3][lanes] = {};
      for (std::size_t i = 0; i < Count; ++i) {
        for (int array = 0; const double** from : {&runs[i].mid, &runs[i].radius, &runs[i].variance}) {
          std::copy(*from + whole, *from + count, last[i][array]);
          *from = last[i][array++];
        }
      }
      store_lanes_of(result, offset + whole, lanes, runs, rule);
    });
    return result;
  }

  /// Only the midpoints.
  template <std::size_t Count, class Rule>
  Block exactly(Rule rule) const {
    const Block result = Block::allocate(box_, true);
    for_each_run<Count>(arguments_, box_, [&](const std::array<Run, Count>& runs, Index offset, Index count) {
      const auto loop = [=, to = result.mid + offset](auto... run) {
#pragma GCC ivdep
        for (Index i = 0; i < count; ++i) to[i] = rule(run.mid[i]...);
      };
      std::apply(loop, runs);
    });
    return result;
  }

  bool is_exact() const {
    return std::ranges::all_of(arguments_, [](const Block& block) { return block.radius == nullptr; });
  }

  /// For a rule that adds no error of its own.
  template <std::size_t Count, class Rule>
  [[gnu::flatten]] Block keeping(Rule rule) const {
    return is_exact() ? exactly<Count>([=](auto... mid) { return rule(Value{mid}...).mid; }) : each<Count>(rule);
  }

  /// `prepare` turns a copy of the midpoints into the second argument of the rule, by a library's vector code.
  template <class Rule>
  Block with(void (*prepare)(std::span<double>), Rule rule) const {
    const Block result = Block::allocate(box_);
    for_each_run<1>(arguments_, box_, [&](const std::array<Run, 1>& runs, Index offset, Index count) {
      alignas(64) double values[longest_run];
      std::copy_n(runs[0].mid, count, values);
      prepare({values, values + count});
      store(result, offset, count, [&values, rule, x = runs[0]](Index i) { return rule(x[i], values[i]); });
    });
    return result;
  }

 private:
  std::span<const Block> arguments_;
  const Box& box_;
};

template <int Sign>
void exponentials(std::span<double> values) {
  for (double& value : values) value = exponent(Sign * value);
  exp_in_place(values);
}

void softplus_logarithms(std::span<double> values) {
  exponentials<1>(values);
  for (double& value : values) value += 1;
  log_in_place(values);
}

void gaussians(std::span<double> values) {
  for (double& value : values) value *= value;
  exponentials<-1>(values);
}

// erf(x) = 1 - e^(-x^2) p(t) with t = 2 / (2 + x), for x >= 0. p is smooth, and interpolating it at 20 Chebyshev points
// is good to 1e-14. The standard library has no vector form.
class ErrorFunction {
 public:
  ErrorFunction() {
    for (int point = 0; point < terms; ++point) {
      const double angle = std::numbers::pi * (point + 0.5) / terms;
      const double x = 2 / (centre + half_width * std::cos(angle)) - 2;
      for (int k = 0; k < terms; ++k) weights_[k] += 2 * std::erfc(x) * std::exp(x * x) * std::cos(k * angle) / terms;
    }
  }

  double operator()(double x, double gaussian) const {
    const double place = (2 / (2 + smaller(std::abs(x), 6)) - centre) / half_width;
    double next = 0;
    double sum = 0;
#pragma GCC unroll 20
    for (int k = terms - 1; k > 0; --k) next = std::exchange(sum, 2 * place * sum - next + weights_[k]);
    return std::copysign(1 - gaussian * (place * sum - next + weights_[0] / 2), x);
  }

 private:
  static constexpr int terms = 20;
  static constexpr double centre = 0.625;  // x from 0 to 6.
  static constexpr double half_width = 0.375;
  double weights_[terms] = {};
};

// A double holds every integer below 2^53. Past that nothing is known.
double held(double integer) { return std::abs(integer) < 0x1p53 ? integer : not_a_number; }

Block on_integers(Kind kind, const Elementwise& x) {
  if (kind == Kind::add) return x.exactly<2>([](double a, double b) { return held(a + b); });
  if (kind == Kind::subtract) return x.exactly<2>([](double a, double b) { return held(a - b); });
  return x.exactly<2>([](double a, double b) { return held(a * b); });
}

Block converted(const Node& node, const Elementwise& x, Arithmetic arithmetic) {
  const Format format = node.format;
  if (node.kind == Kind::reinterpret) {
    return x.each<1>([&, from = parse_format(node.name).value()](Value a) {
      return a.radius == 0 && a.mid == a.mid ? Value{decode(format, encode(from, a.mid))} : unknown;
    });
  }
  const double deviations = arithmetic.deviations;
  if (node.kind == Kind::to_integer) {
    const double span = std::ldexp(1.0, 8 * info(format).bytes);
    const double lowest = info(format).is_signed ? -span / 2 : 0;
    return x.keeping<1>([=](Value a) {
      const Value whole = stepped(a, deviations, [](double value) { return std::trunc(value); });
      const auto turns = [=](double value) { return std::floor((value - lowest) / span); };
      const auto within = [=](double error) { return turns(whole.mid - error) == turns(whole.mid + error); };
      return Value{whole.mid - span * turns(whole.mid), within(whole.radius) ? whole.radius : infinity,
                   within(std::sqrt(whole.variance)) ? whole.variance : infinity};
    });
  }
  const Rounder even({format, node.kind == Kind::round ? arithmetic.rounding : Rounding::nearest_even});
  const double largest = even.largest();
  if (node.kind == Kind::round) {
    // A ball around the largest code comes from a clamp, or from a scale that was chosen to reach it.
    const Doubles endless = Doubles{} + infinity;
    const Doubles clamp = domain_of(format) == Domain::code ? Doubles{} + largest : endless;
    const auto rounded = [=](Values a, Doubles reach) {
      const Doubles top = even(magnitude(a.mid)) <= largest ? clamp : endless;
      return stepped_within(a, reach, [=](Doubles value) { return even(larger(-top, smaller(top, value))); });
    };
    // Where only radii count, the compiler can drop half of the roundings.
    if (deviations == infinity) return x.in_lanes<1>([=](Values a) { return rounded(a, a.radius); });
    return x.in_lanes<1>([=](Values a) { return rounded(a, a.reach(deviations)); });
  }
  if (!node.is_scaled && node.number == 0)
    return x.in_lanes<1>([=](Values a) { return maybe_rounded_in_place(a, even); });
  // A subnormal bf16 or f32 may be flushed.
  const double smallest = larger(even.smallest(), 2 * flushed);
  return x.in_lanes<1>([=, share = larger(node.number, ulp(format, 1) / 2)](Values a) {
    return maybe_rounded(a, share, smallest, largest);
  });
}

}  // namespace

Block apply_elementwise(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic) {
  const Elementwise x(arguments, box);
  const double z = arithmetic.deviations;
  const bool is_whole = node.is_integer && x.is_exact();
  const auto comparing = [&](auto test) {
    return x.keeping<2>([=](Value a, Value b) { return compared(a, b, z, test); });
  };
  const auto stepping = [&](auto step) { return x.keeping<1>([=](Value a) { return stepped(a, z, step); }); };
  switch (node.kind) {
    case Kind::add:
      return is_whole ? on_integers(node.kind, x) : x.in_lanes<2>([](Values a, Values b) { return added(a, b); });
    case Kind::subtract:
      return is_whole ? on_integers(node.kind, x)
                      : x.in_lanes<2>([](Values a, Values b) { return added(a, negated(b)); });
    case Kind::multiply:
      return is_whole ? on_integers(node.kind, x) : x.in_lanes<2>([](Values a, Values b) { return multiplied(a, b); });
    case Kind::divide:
      if (node.is_integer && x.is_exact())
        return x.exactly<2>([](double a, double b) { return held(std::floor(a / b)); });
      if (node.is_integer)
        return apply({.kind = Kind::floor}, std::array{apply({.kind = Kind::divide}, arguments, box, arithmetic)}, box,
                     arithmetic);
      if (x.is_exact()) return x.in_lanes<2>([](Values a, Values b) { return divided<true>({a.mid}, {b.mid}); });
      return x.in_lanes<2>([](Values a, Values b) { return divided(a, b); });
    case Kind::maximum:
      return x.keeping<2>([=](Value a, Value b) { return larger_of(a, b, z); });
    case Kind::minimum:
      return x.keeping<2>([=](Value a, Value b) { return negated(larger_of(negated(a), negated(b), z)); });
    case Kind::less:
      return comparing([](double gap) { return gap < 0; });
    case Kind::less_equal:
      return comparing([](double gap) { return gap <= 0; });
    case Kind::equal:
      return comparing([](double gap) { return gap == 0; });
    case Kind::bit_and:
      return x.keeping<2>([](Value a, Value b) {
        const bool is_known = (a.radius + b.radius == 0) & (std::abs(a.mid) + std::abs(b.mid) < 0x1p54);
        const auto bits = [=](Value v) { return static_cast<Index>(is_known ? v.mid : 0); };
        return either(is_known, {static_cast<double>(bits(a) & bits(b))}, unknown);
      });
    case Kind::select:
      if (!x.is_exact() && arguments[0].radius == nullptr)
        return x.each<3>([](Value test, Value yes, Value no) { return either(test.mid != 0, yes, no); });
      return x.keeping<3>([](Value test, Value yes, Value no) { return selected(test, yes, no); });
    case Kind::negate:
      return x.keeping<1>([](Value a) { return negated(a); });
    case Kind::abs:
      return x.keeping<1>([](Value a) { return Value{std::abs(a.mid), a.radius, a.variance}; });
    case Kind::is_nan:
      return x.keeping<1>(
          [](Value a) { return either(a.variance < infinity, {a.mid != a.mid ? 1.0 : 0.0}, {0.5, 0.5, 0.25}); });
    case Kind::midpoint:
      return x.exactly<1>([](double mid) { return mid; });
    case Kind::floor:
      return stepping([](double value) { return std::floor(value); });
    case Kind::nearest:
      return stepping([](double value) { return std::nearbyint(value); });
    case Kind::binade:
      return stepping([factor = node.number](double value) {
        return value > 0 ? binade_within(value * factor, 0x1p-200, 0x1p200) : 0;
      });
    case Kind::sqrt:
      return x.each<1>([](Value a) { return root_of(a); });
    case Kind::rsqrt:
      return x.each<1>([](Value a) { return reciprocal_root_of(a); });
    case Kind::sin:
      return x.each<1>([](Value a) { return wave(a, std::sin(a.mid)); });
    case Kind::cos:
      return x.each<1>([](Value a) { return wave(a, std::cos(a.mid)); });
    case Kind::exp:
      return x.with(exponentials<1>, [](Value a, double power) { return exponential(a, power); });
    case Kind::sigmoid:
      return x.with(exponentials<-1>, [](Value a, double power) { return logistic(a, power); });
    case Kind::softplus:
      return x.with(softplus_logarithms, [](Value a, double value) { return softplus_value(a, value); });
    case Kind::log:
      return x.with(log_in_place, [](Value a, double value) { return logarithm_of(a, value); });
    case Kind::erf: {
      static const ErrorFunction erf;
      return x.with(gaussians, [erf = erf](Value a, double gaussian) {
        return error_function(a, erf(a.mid, gaussian), 2 * std::numbers::inv_sqrtpi * gaussian);
      });
    }
    default:
      return converted(node, x, arithmetic);
  }
}

}  // namespace radiance::numerics
