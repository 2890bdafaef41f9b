#pragma once

#include "command.hpp"
#include "radiance/device/backend.hpp"
#include "report_options.hpp"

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
  /// The same. With no device it writes empty reports first, so that none from an earlier run stays in place.
  Backend open(const ReportOptions& reports, bool with_built_ins = false) const;
  /// The flags that select this one kernel again.
  std::string words(const Device& device, const Kernel& selected) const;
  /// The flags that open the same back end and plug-ins again.
  std::string words(const Device& device) const;
};

/// For a command that runs no kernel.
void declare_op_plugin(const Command& command);

}  // namespace radiance::cli
