#include "radiance/device/driver.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <filesystem>

#include "radiance/core/error.hpp"

namespace radiance::driver {
namespace {

// PyTorch brings its own copy of HIP, under a name that depends on its version.
std::string loaded_library(Vendor vendor) {
  struct Search {
    std::string_view stem;
    std::string path;
  } search{vendor == Vendor::nvidia ? "libcuda.so" : "libamdhip64", ""};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* data) {
        Search& wanted = *static_cast<Search*>(data);
        if (!std::filesystem::path(library->dlpi_name).filename().string().starts_with(wanted.stem)) return 0;
        wanted.path = library->dlpi_name;
        return 1;
      },
      &search);
  return search.path;
}

}  // namespace

Driver::Driver(Vendor vendor, Linked linked)
    : vendor_(vendor),
      linked_(std::move(linked)),
      path_(loaded_library(vendor)),
      library_(path_.empty() ? nullptr : dlopen(path_.c_str(), RTLD_NOW | RTLD_NOLOAD)) {}

void Driver::load(Vendor vendor) {
  if (!loaded_library(vendor).empty()) return;
  const std::vector<const char*> names =
      vendor == Vendor::nvidia
          ? std::vector{"libcuda.so.1"}
          : std::vector{"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"};
  std::string reason;
  for (const char* name : names) {
    if (dlopen(name, RTLD_NOW | RTLD_LOCAL) != nullptr) return;
    if (reason.empty()) reason = dlerror();
  }
  throw DeviceError(reason);
}

std::string Driver::symbol(const char* name, const char* in_cuda) const {
  if (vendor_ == Vendor::amd) return std::string("hip") + name;
  return in_cuda != nullptr ? in_cuda : std::string("cu") + name;
}

void* Driver::find(const char* name, const char* in_cuda) const {
  if (const auto found = linked_.find(name); found != linked_.end()) return found->second;
  return library_ != nullptr ? dlsym(library_, symbol(name, in_cuda).c_str()) : nullptr;
}

void Driver::clear_error() const {
  if (void* const address = find(take_error.name)) reinterpret_cast<int (*)()>(address)();
}

void Driver::fail(int status, const char* name, const char* in_cuda) const {
  if (status == missing) throw DeviceError(fmt::format("{} has no function {}", path_, symbol(name, in_cuda)));
  const char* text = nullptr;
  if (void* const describe = find("GetErrorString"); is_runtime()) {
    text = reinterpret_cast<const char* (*)(int)>(describe)(status);
  } else {
    reinterpret_cast<int (*)(int, const char**)>(describe)(status, &text);
  }
  throw DeviceError(
      fmt::format("{} (error {} of {})", text != nullptr ? text : "an unknown cause", status, symbol(name, in_cuda)));
}

}  // namespace radiance::driver

bool radiance::runtime_has_started(Vendor vendor) {
  // Unlike the runtime's, this call does not start anything.
  if (int count = 0; vendor == Vendor::nvidia) return driver::Driver(vendor).call(driver::count_devices, &count) == 0;
  // ROCm opens this file when it starts.
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (std::filesystem::read_symlink(file, ignored) == "/dev/kfd") return true;
  }
  return false;
}
