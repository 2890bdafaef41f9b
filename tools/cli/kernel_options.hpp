#pragma once

#include "command.hpp"
#include "radiance/device/backend.hpp"

namespace radiance::cli {

struct KernelOptions {
  std::string backend;
  std::string op;
  std::string kernel;

  void declare(const Command& command);
  /// The back end, with the selected kernels only. Throws an InputError if there are none.
  Backend open() const;
  /// The flags that select this one kernel again.
  std::string words(const Device& device, const Kernel& selected) const;
};

}  // namespace radiance::cli
