#include "kernel_options.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include "radiance/check/report.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

bool matches(const std::string& pattern, const std::string& name) {
  return pattern.empty() || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace

void KernelOptions::declare(const Command& command) {
  command.option("--op", op, "Only kernels of this op; a glob will do");
  command.option("--kernel", kernel, "Only kernels whose name matches this glob");
  command.option("--backend", backend, "emulator, cuda or hip. By default a GPU if there is one, else the emulator");
}

Backend KernelOptions::open() const {
  if (!op.empty() && op.find_first_of("*?[") == std::string::npos) find_op(op);
  Backend opened = open_backend(backend);
  std::erase_if(opened.kernels, [&](const Kernel& candidate) {
    return !matches(op, candidate.op) || !matches(kernel, candidate.name);
  });
  if (opened.kernels.empty()) throw InputError("no kernel matches; `radiance-diff kernels` lists them");
  return opened;
}

std::string KernelOptions::words(const Device& device, const Kernel& selected) const {
  return fmt::format(" --backend {} --kernel {}", device.backend(), shell_word(selected.name));
}

}  // namespace radiance::cli
