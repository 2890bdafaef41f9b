#include "card.hpp"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "radiance/core/error.hpp"
#include "radiance/core/shared_memory.hpp"

namespace radiance::gpu {
namespace {

std::string nvidia_target(const driver::Driver& driver) {
  int major = 0;
  int minor = 0;
  driver.require(driver::get_attribute, &major, driver::major_capability, 0);
  driver.require(driver::get_attribute, &minor, driver::minor_capability, 0);
  return fmt::format("sm_{}{}", major, minor);
}

// HIP's properties are laid out anew in each release, but after the card's name only one field begins with "gfx".
std::string amd_target(const driver::Driver& driver) {
  constexpr std::size_t name_bytes = 256;
  std::string properties(16 << 10, '\0');
  if (driver.call(driver::get_properties, properties.data(), 0) != 0)
    driver.require(driver::get_properties_before_rocm_6, properties.data(), 0);
  const std::size_t begin = properties.find("gfx", name_bytes);
  if (begin == std::string::npos) return "an unknown target";
  return properties.substr(begin, properties.find_first_of(std::string_view(":\0", 2), begin) - begin);
}

struct Probe {
  char error[512] = "the runtime ended the process that looked for one";
  char name[256]{};
  char target[64]{};
  Index bytes = 0;
  int version = 0;
  char path[4096]{};

  void take(Vendor vendor, const driver::Linked& linked) {
    try {
      driver::Driver::load(vendor);
      const driver::Driver driver(vendor, linked);
      driver.path().copy(path, sizeof path - 1);
      int count = 0;
      driver.require(driver::start, 0);
      driver.require(driver::count_devices, &count);
      driver.require(driver::get_name, name, sizeof name - 1, 0);
      driver.require(driver::get_total_bytes, &bytes, 0);
      driver.require(driver::get_version, &version);
      (vendor == Vendor::amd ? amd_target(driver) : nvidia_target(driver)).copy(target, sizeof target - 1);
      error[0] = '\0';
    } catch (const DeviceError& failure) {
      std::snprintf(error, sizeof error, "%s", failure.what());
    }
  }
};

}  // namespace

// A process that has started the runtime cannot fork workers that use it, so a child looks.
Card find_card(Vendor vendor, const driver::Linked& linked) {
  const std::shared_ptr<Probe> probe = shared_with_children<Probe>();
  const pid_t child = runtime_has_started(vendor) ? -1 : fork();
  if (child <= 0) probe->take(vendor, linked);
  if (child == 0) _exit(0);
  while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  if (probe->error[0] != '\0') throw DeviceError(probe->error);
  const int version = probe->version;
  const std::string release = vendor == Vendor::amd
                                  ? fmt::format("HIP {}.{}", version / 10'000'000, version / 100'000 % 100)
                                  : fmt::format("CUDA {}.{}", version / 1000, version / 10 % 100);
  return {probe->name, probe->target, probe->bytes, release + ", from " + probe->path};
}

}  // namespace radiance::gpu
