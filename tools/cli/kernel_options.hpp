#pragma once

#include "command.hpp"
#include "radiance/device/backend.hpp"

namespace radiance::cli {

struct KernelOptions {
  std::string backend;
  std::string op;
  std::string kernel;
  std::vector<std::string> plugins;

  void declare(const Command& command);
  /// The back end, with the selected kernels only. Throws an InputError if there are none.
  /// Plug-ins take the place of the built-in kernels, unless `with_built_ins`.
  Backend open(bool with_built_ins = false) const;
  /// The flags that select this one kernel again.
  std::string words(const Device& device, const Kernel& selected) const;
  /// The flags that open the same back end and plug-ins again.
  std::string words(const Device& device) const;
};

}  // namespace radiance::cli
