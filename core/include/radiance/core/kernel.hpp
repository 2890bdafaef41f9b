#pragma once

#include "radiance/core/capture.hpp"
#include "radiance/core/device.hpp"

namespace radiance {

/// The arguments of one launch. Tensors hold device addresses; a state is updated in place.
struct Launch {
  Tensors operands;
  Settings params;
  void* stream = nullptr;
  std::byte* scratch = nullptr;  ///< Dirty, and as large as the kernel asked.

  const Tensor& operator[](std::string_view operand) const;
  /// Null if an optional operand is absent.
  const Tensor* find(std::string_view operand) const;
  const std::string& word(std::string_view param) const;
  Index integer(std::string_view param) const;
  double real(std::string_view param) const;
};

struct Kernel {
  std::string name;
  std::string op;
  /// Enqueues the work on the launch's stream, or throws Decline before touching anything.
  std::function<void(const Launch&)> launch;
  std::function<Index(const Launch&)> scratch_bytes;
  /// If empty, any recipe that mainstream kernels use is accepted.
  std::string recipe;
  /// What the kernel serves, for example {"null_slot", {"-1"}}. Generated cases keep to it.
  Narrowing serves;
  /// The laws that the kernel claims, by name.
  std::vector<std::string> laws;
};

}  // namespace radiance
