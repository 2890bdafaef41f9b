// How the host kernel in an op's own self-test file reaches its operands.
#pragma once

#include <cmath>

#include "arithmetic.hpp"
#include "radiance/core/kernel.hpp"

namespace radiance::selftest {

/// What a kernel of any op may do around its arithmetic.
struct Habits {
  void (*launcher)(Launch& launch) = nullptr;  ///< Runs on the host, and may change the arguments.
  Rounding rounding = Rounding::nearest_even;  ///< Of what it stores.
  bool flushes_f16 = false;                    ///< Whether it reads a subnormal f16 as zero.
  float gain = 1;                              ///< Multiplies what it stores.
  /// The address of an element, from the operand's base and an offset in elements of `width` bytes.
  std::byte* (*address)(std::byte* base, Index offset, Index width) = nullptr;
};

/// The elements of one operand, in any format. Nothing checks bounds, as on a GPU. Indices that are left out are 0,
/// and the last axis of a packed format counts nibbles.
class View {
 public:
  using Place = std::array<Index, 5>;

  View(const Tensor& tensor, const Habits& habits);

  Format format() const { return format_; }
  Index size(Index axis) const { return shape_[axis]; }

  float operator()(Index i = 0, Index j = 0, Index k = 0, Index l = 0, Index m = 0) const;
  Index integer(Index i = 0, Index j = 0, Index k = 0) const;
  /// Rounds, but does not saturate.
  void set(const Place& place, double value) const;
  /// All of the last axis, given the indices of those before it.
  std::vector<float> row(Place place = {}) const;
  void set_row(Place place, const std::vector<float>& values) const;

 private:
  std::byte* address(Place place) const;

  std::byte* base_;
  Format format_;
  Index width_;
  Index last_;
  Place shape_{};
  Place strides_{};
  Habits habits_;
};

/// One launch, as it runs.
struct Host : Launch {
  Habits habits;

  View operator[](std::string_view operand) const { return {Launch::operator[](operand), habits}; }
  bool has(std::string_view operand) const { return find(operand) != nullptr; }
  float real(std::string_view param) const { return static_cast<float>(Launch::real(param)); }
  /// Rounds an intermediate value to an operand's format, if `narrows`.
  float narrowed_if(bool narrows, float value, Format format) const;
};

using HostBody = std::function<void(const Host&)>;
/// A kernel for the emulator that runs `body` once on the launch's stream.
Kernel host_kernel(const std::string& op, const std::string& name, HostBody body, const Habits& habits);

}  // namespace radiance::selftest
