// Lets a plug-in bring ops of its own. Unlike kernels, ops are C++ objects: such a plug-in links radiance::reference,
// and works only with the version of the oracle that it was built against.
#pragma once

#include <vector>

#include "radiance/core/op_builder.hpp"

namespace radiance::plugin {

struct OpsEntry {
  const char* version;
  std::vector<Op> (*declare)();
};

}  // namespace radiance::plugin

/// RADIANCE_OPS(my_op(), my_other_op()) takes expressions that give an Op. Use it once, outside any namespace.
#define RADIANCE_OPS(...)                                                                                   \
  extern "C" __attribute__((visibility("default"))) const ::radiance::plugin::OpsEntry radiance_plugin_ops{ \
      RADIANCE_ORACLE_VERSION, [] { return std::vector<::radiance::Op>{__VA_ARGS__}; }};
