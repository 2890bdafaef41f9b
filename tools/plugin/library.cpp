#include "radiance/plugin/library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>
#include <map>

#include "radiance/core/error.hpp"
#include "radiance/plugin/ops.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {

void* open_library(const std::string& path) {
  if (!std::filesystem::exists(path)) throw InputError("there is no such file");
  // Given a bare file name, dlopen would search the system's folders instead of the current one.
  void* const library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw InputError(fmt::format("it cannot be loaded: {}", dlerror()));
  return library;
}

std::vector<std::string> add_ops_of(void* library) {
  static std::map<const plugin::OpsEntry*, std::vector<std::string>> added;
  const auto* entry = static_cast<const plugin::OpsEntry*>(dlsym(library, "radiance_plugin_ops"));
  if (entry == nullptr) return {};
  if (added.contains(entry)) return added.at(entry);
  if (std::string_view(entry->version) != RADIANCE_ORACLE_VERSION) {
    throw InputError(fmt::format("its ops were built against radiance-oracle {}, but this is {}; build it again",
                                 entry->version, RADIANCE_ORACLE_VERSION));
  }
  std::vector<std::string> names;
  for (Op& op : entry->declare()) names.push_back(add_op(std::move(op)).name);
  return added[entry] = names;
}

}  // namespace radiance
