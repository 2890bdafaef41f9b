#include "kernel_options.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include "radiance/check/report.hpp"
#include "radiance/core/error.hpp"
#include "radiance/plugin/loader.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

bool matches(const std::string& pattern, const std::string& name) {
  return pattern.empty() || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace

void declare_op_plugin(const Command& command) {
  command.option(
      "--plugin", [](const std::string& path) { load_plugins({path}); }, "A shared library with ops of your own");
}

void KernelOptions::declare(const Command& command) {
  command.option("--op", op, "Only kernels of this op; a glob will do");
  command.option("--kernel", kernel, "Only kernels whose name matches this glob");
  command.option("--backend,--device", backend,
                 "emulator, cuda or hip. By default a GPU if there is one, else the emulator");
  command.option("--plugin", plugins, "Take the kernels from this shared library instead. May be repeated");
}

Backend KernelOptions::open(const ReportOptions& reports, bool with_built_ins) const {
  try {
    return open(with_built_ins);
  } catch (const NoDevice&) {
    reports.deliver({}, "", to_json(Report()));
    throw;
  }
}

Backend KernelOptions::open(bool with_built_ins) const {
  std::vector<PluginKernel> loaded = load_plugins(plugins);
  if (!op.empty() && op.find_first_of("*?[") == std::string::npos) find_op(op);
  const auto is_left_out = [&](const Kernel& candidate) {
    return !matches(op, candidate.op) || !matches(kernel, candidate.name);
  };
  // The selection comes first, since it may settle the back end.
  std::erase_if(loaded, [&](const PluginKernel& candidate) { return is_left_out(candidate.kernel); });
  Backend opened = plugins.empty() ? open_backend(backend) : open_plugins(loaded, backend, with_built_ins);
  std::erase_if(opened.kernels, is_left_out);
  if (opened.kernels.empty()) throw InputError("no kernel matches; `radiance-diff kernels` lists them");
  return opened;
}

std::string KernelOptions::words(const Device& device) const {
  std::string text;
  for (const std::string& plugin : plugins) text += " --plugin " + shell_word(plugin);
  return fmt::format("{} --backend {}", text, device.backend());
}

std::string KernelOptions::words(const Device& device, const Kernel& selected) const {
  return fmt::format("{} --kernel {}", words(device), shell_word(selected.name));
}

}  // namespace radiance::cli
