// The loops that carry arithmetic over blocks.
#pragma once

#include "../loops.hpp"
#include "radiance/reference/block.hpp"

namespace radiance::numerics {

inline double root(double value) { return std::sqrt(value); }
inline Lanes<double> root(Lanes<double> values) {
  for (Index i = 0; i < width<double>; ++i) values[i] = std::sqrt(values[i]);
  return values;
}

/// One element of a block, or a vector of them.
template <class T>
struct ValueOf {
  T mid{};
  T radius{};
  T variance{};

  T bound() const { return magnitude(mid) + radius; }
  /// How far a right kernel plausibly is from the midpoint.
  T reach(double deviations) const { return smaller(deviations * root(variance), smaller(radius, T{} + infinity)); }
};
using Doubles = Lanes<double>;
using Value = ValueOf<double>;
using Values = ValueOf<Doubles>;

inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
inline constexpr Value unknown{not_a_number, infinity, infinity};

inline double square(double value) { return value * value; }
inline Doubles square(Doubles values) { return values * values; }
/// Chooses field by field, which can be done in vectors.
template <class Test, class T>
ValueOf<T> either(Test test, ValueOf<T> yes, ValueOf<T> no) {
  return {test ? yes.mid : no.mid, test ? yes.radius : no.radius, test ? yes.variance : no.variance};
}
inline Value either(bool test, Value yes, Value no) { return either<bool, double>(test, yes, no); }

/// One element or a vector of them, widened.
template <class T, class From>
T load_as(const From* source) {
  if constexpr (std::is_same_v<T, double>) {
    return *source;
  } else {
    return __builtin_convertvector((load_lanes<From, width<double>>(source)), Doubles);
  }
}

/// Sums each of the results of terms(i, T()), where T is Doubles while whole vectors remain and then double.
template <std::size_t Count, class Terms>
[[gnu::flatten]] std::array<double, Count> sums_over(Index count, Terms terms) {
  Doubles partial[Count] = {};
  std::array<double, Count> sums;
  const auto add = [&](auto& to, const auto& next) {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < Count; ++k) to[k] += next[k];
  };
  Index i = 0;
  for (; i + width<double> <= count; i += width<double>) add(partial, terms(i, Doubles()));
  sum_each(partial);
  std::memcpy(sums.data(), partial, sizeof sums);
  for (; i < count; ++i) add(sums, terms(i, 0.0));
  return sums;
}

/// Consecutive elements.
struct Run {
  const double* mid;
  const double* radius;
  const double* variance;

  Value operator[](Index i) const { return {mid[i], radius[i], variance[i]}; }
  template <class T>
  ValueOf<T> at(Index i) const {
    return {load_as<T>(mid + i), load_as<T>(radius + i), load_as<T>(variance + i)};
  }
};

inline Run run_of(const Block& block, Index offset, Index count) {
  if (block.radius == nullptr) return {block.mid + offset, zeros(count), zeros(count)};
  return {block.mid + offset, block.radius + offset, block.variance + offset};
}

inline void put(const Block& block, Index offset, Value value) {
  block.mid[offset] = value.mid;
  if (block.radius == nullptr) return;
  block.radius[offset] = value.radius;
  block.variance[offset] = value.variance;
}

/// Stores cell(i) at `offset + i`.
template <class Cell>
[[gnu::flatten]] void store(const Block& destination, Index offset, Index count, Cell cell) {
  double* const mid = destination.mid + offset;
  double* const radius = destination.radius + offset;
  double* const variance = destination.variance + offset;
#pragma GCC ivdep
  for (Index i = 0; i < count; ++i) {
    const Value value = cell(i);
    mid[i] = value.mid;
    radius[i] = value.radius;
    variance[i] = value.variance;
  }
}

/// Walks a box in C order through several arrays at once, in runs that are as long as all their strides allow.
class Walk {
 public:
  static constexpr std::size_t most_arrays = Graph::max_rank + 2;

  Walk(const Box& box, std::span<const Place> strides);

  Index length() const { return counts_[0]; }
  Index step(std::size_t array) const { return strides_[array][0]; }
  /// The runs along the next axis, and how far apart they are.
  Index rows() const { return counts_[1]; }
  Index pitch(std::size_t array) const { return strides_[array][1]; }
  Index offset(std::size_t array) const { return offsets_[array]; }
  /// Moves to the next run or, from axis 2, past all of `rows`. Returns false at the end.
  bool next(int axis = 1);

 private:
  std::size_t arrays_;
  int rank_ = 0;
  Place counts_;  ///< The innermost axis first.
  Place at_{};
  std::array<Place, most_arrays> strides_;
  std::array<Index, most_arrays> offsets_{};
};

Place dense_strides(const Box& box);
/// The block repeated over those axes of `box` along which it has one element.
Block broadcast_to(const Block& block, const Box& box);

Block apply_elementwise(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic);
Block apply_along_lines(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic);
Block apply_indices(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic);

}  // namespace radiance::numerics
