#include "radiance/plugin/loader.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>

#include "marshal.hpp"
#include "radiance/check/run.hpp"
#include "radiance/core/error.hpp"
#include "radiance/core/recipe.hpp"
#include "radiance/plugin/library.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

std::string text_of(const char* field) { return field != nullptr ? field : ""; }

const radiance_plugin& declaration_of(void* library, bool has_ops) {
  const auto entry = reinterpret_cast<decltype(&radiance_plugin_entry)>(dlsym(library, "radiance_plugin_entry"));
  static const radiance_plugin only_ops{};
  if (entry == nullptr && has_ops) return only_ops;
  if (entry == nullptr)
    throw InputError("it has no symbol radiance_plugin_entry, which RADIANCE_KERNELS or RADIANCE_PLUGIN defines");
  const radiance_plugin* const declared = entry();
  if (declared == nullptr) throw InputError("radiance_plugin_entry returned NULL");
  if (declared->abi != RADIANCE_PLUGIN_ABI) {
    throw InputError(fmt::format(
        "it was built for plug-in ABI {}, but this program has ABI {}; {}", declared->abi, RADIANCE_PLUGIN_ABI,
        declared->abi > RADIANCE_PLUGIN_ABI ? "it needs a newer radiance-oracle" : "set abi to RADIANCE_PLUGIN_ABI"));
  }
  if (declared->error != nullptr) throw InputError(declared->error);
  return *declared;
}

PluginKernel kernel_of(const radiance_kernel& declared) {
  Kernel kernel{.name = text_of(declared.name), .op = text_of(declared.op)};
  // Names stand in commands, globs and schedules.
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-./:").find(static_cast<char>(letter)) != std::string::npos;
  };
  if (kernel.name.empty() || !std::ranges::all_of(kernel.name, is_plain))
    throw InputError("its name must be made of letters, digits and any of _-./:");
  const Op& op = find_op(kernel.op);
  const std::string backend = text_of(declared.backend);
  if (backend != "host" && backend != "cuda" && backend != "hip")
    throw InputError(fmt::format("its backend must be host, cuda or hip, not '{}'", backend));
  if (declared.launch == nullptr) throw InputError("it has no launch function");
  bind_functions(declared, kernel);
  for (const std::string& assignment : split(text_of(declared.serves), " \t\n")) {
    const auto [setting, value] = parse_assignment(assignment);
    kernel.serves[setting].push_back(value);
  }
  // A real kernel has one convention for padding. Unless it names others, that is the op's default.
  for (const char* convention : {"null_slot", "pad_rows"}) {
    if (const ParamSpec* param = op.find_param(convention)) kernel.serves.insert({convention, {param->values.front()}});
  }
  kernel.serves = intersect(op, kernel.serves, {});
  kernel.recipe = text_of(declared.recipe);
  if (!kernel.recipe.empty()) parse_recipe(op, kernel.recipe);
  kernel.laws = split(text_of(declared.laws), " ,");
  for (const std::string& claimed : kernel.laws) {
    if (!contains(law::all(), claimed))
      throw InputError(fmt::format("there is no law '{}'; the laws are {}", claimed, join(law::all(), ", ")));
  }
  return {std::move(kernel), backend == "host" ? "emulator" : backend};
}

void load_into(const std::string& path, std::vector<PluginKernel>& kernels) {
  void* const library = open_library(path);
  const radiance_plugin& plugin = declaration_of(library, !add_ops_of(library).empty());
  for (const radiance_kernel& declared : std::span(plugin.kernels, plugin.kernel_count)) {
    try {
      PluginKernel loaded = kernel_of(declared);
      if (std::ranges::any_of(kernels, [&](const PluginKernel& earlier) {
            return earlier.kernel.name == loaded.kernel.name && earlier.backend == loaded.backend;
          }))
        throw InputError("an earlier kernel has that name");
      kernels.push_back(std::move(loaded));
    } catch (const InputError& error) {
      throw InputError(fmt::format("kernel '{}': {}", text_of(declared.name), error.what()));
    }
  }
}

}  // namespace

std::vector<PluginKernel> load_plugins(const std::vector<std::string>& paths) {
  std::vector<PluginKernel> kernels;
  for (const std::string& path : paths) {
    try {
      load_into(path, kernels);
    } catch (const std::exception& error) {
      throw InputError(fmt::format("plug-in {}: {}", path, error.what()));
    }
  }
  return kernels;
}

Backend open_plugins(const std::vector<PluginKernel>& kernels, std::string_view backend, bool with_built_ins) {
  std::vector<std::string> wanted;
  for (const PluginKernel& loaded : kernels) {
    if (!contains(wanted, loaded.backend)) wanted.push_back(loaded.backend);
  }
  if (wanted.empty()) throw InputError("the plug-ins have no kernel that matches");
  if (backend.empty() && wanted.size() > 1)
    throw InputError(fmt::format("the plug-ins have kernels for {}; choose with --backend", join(wanted, " and ")));
  if (!backend.empty() && !contains(wanted, backend)) {
    throw InputError(fmt::format("the plug-ins' kernels take the pointers of the {} back end, not those of '{}'",
                                 join(wanted, " or "), backend));
  }
  const std::string chosen = backend.empty() ? wanted.front() : std::string(backend);
  Backend opened = open_for_plugins(chosen);
  if (!with_built_ins) opened.kernels.clear();
  for (const PluginKernel& loaded : kernels) {
    if (loaded.backend != chosen) continue;
    std::erase_if(opened.kernels, [&](const Kernel& built_in) { return built_in.name == loaded.kernel.name; });
    opened.kernels.push_back(loaded.kernel);
  }
  return opened;
}

}  // namespace radiance
