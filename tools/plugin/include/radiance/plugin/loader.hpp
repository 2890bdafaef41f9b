#pragma once

#include "radiance/device/backend.hpp"

namespace radiance {

/// A kernel of a plug-in, and the back end whose pointers it takes.
struct PluginKernel {
  Kernel kernel;
  std::string backend;  ///< "emulator" for a host function, "cuda" or "hip".
};

/// Loads shared libraries for good, and adds any ops of theirs to the catalogue. Throws an InputError that names the
/// file and the cause.
std::vector<PluginKernel> load_plugins(const std::vector<std::string>& paths);

/// Opens `backend` with those of the kernels that are for it. With no name, the kernels must agree on one. Throws an
/// InputError if they do not, or if none is left; throws NoDevice.
Backend open_plugins(const std::vector<PluginKernel>& kernels, std::string_view backend = {},
                     bool with_built_ins = false);

}  // namespace radiance
