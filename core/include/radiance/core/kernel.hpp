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

/// What a kernel may claim in Kernel::laws. Each promises the same bits.
namespace law {
inline constexpr const char* rerun = "rerun";      ///< On every run, whatever the thread order and the scratch.
inline constexpr const char* graph = "graph";      ///< Under graph replay as when launched directly.
inline constexpr const char* layout = "layout";    ///< At any pitch and alignment as when dense.
inline constexpr const char* padding = "padding";  ///< Whatever pad rows, gaps and unused slots hold.
inline constexpr const char* batch = "batch";      ///< For a sequence or row alone as beside others.
inline constexpr const char* split = "split";      ///< For a sequence in two calls as in one.

std::vector<std::string> all();
}  // namespace law

struct Kernel {
  std::string name;
  std::string op;
  /// Enqueues the work on the launch's stream, or throws Decline before touching anything.
  std::function<void(const Launch&)> launch;
  std::function<Index(const Launch&)> scratch_bytes;
  /// If empty, any recipe that mainstream kernels use is accepted.
  std::string recipe;
  /// What the kernel serves, for example {"null_slot", {"-1"}}. Generated cases keep to it. One that is never
  /// captured in a graph says {"launch", {"eager", "alternate"}}.
  Narrowing serves;
  /// The laws that the kernel claims, by name.
  std::vector<std::string> laws;
};

}  // namespace radiance
