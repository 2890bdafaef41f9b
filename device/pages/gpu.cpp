#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "driver.hpp"
#include "radiance/core/error.hpp"

namespace radiance {
namespace {

using driver::Handle;

// PyTorch brings its own copy of HIP, under a name that depends on its version.
void* loaded_library(Vendor vendor) {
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
  return search.path.empty() ? nullptr : dlopen(search.path.c_str(), RTLD_NOW | RTLD_NOLOAD);
}

// Each call gives 0 for success.
class Driver {
 public:
  explicit Driver(Vendor vendor) : vendor_(vendor), library_(loaded_library(vendor)) {}

  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    const std::string symbol = std::string(vendor_ == Vendor::nvidia ? "cu" : "hip") + name;
    void* const function = library_ != nullptr ? dlsym(library_, symbol.c_str()) : nullptr;
    return function != nullptr ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
  }

  template <class... Arguments>
  void require(const char* name, Arguments... arguments) const {
    if (const int status = call(name, arguments...); status != 0)
      throw DeviceError("mapping device memory failed with error " + std::to_string(status));
  }

  void synchronize() const { call(vendor_ == Vendor::nvidia ? "CtxSynchronize" : "DeviceSynchronize"); }

 private:
  Vendor vendor_;
  void* library_;
};

constexpr std::uint64_t no_flags = 0;

// Creating a page costs more than mapping one, so single pages are kept.
class Memory {
 public:
  Memory(Vendor vendor, int ordinal) : driver(vendor), properties{.location = {.ordinal = ordinal}} {
    Index granularity = 0;
    Handle handle{};
    if (driver.call("MemGetAllocationGranularity", &granularity, &properties, driver::least_granularity) != 0 ||
        driver.call("MemCreate", &handle, granularity, &properties, no_flags) != 0)
      return;
    spare_.push_back(handle);
    page_bytes = granularity;
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    for (const Handle handle : spare_) driver.call("MemRelease", handle);
  }

  Handle take(Index bytes) {
    Handle handle{};
    if (bytes != page_bytes || spare_.empty()) {
      driver.require("MemCreate", &handle, bytes, &properties, no_flags);
    } else {
      handle = spare_.back();
      spare_.pop_back();
    }
    return handle;
  }

  void give_back(Handle handle, Index bytes) {
    constexpr std::size_t most_spare = 128;
    if (bytes == page_bytes && spare_.size() < most_spare) return spare_.push_back(handle);
    driver.call("MemRelease", handle);
  }

  Driver driver;
  driver::Properties properties;
  Index page_bytes = 0;

 private:
  std::vector<Handle> spare_;
};

class Range {
 public:
  Range(std::shared_ptr<Memory> memory, Index bytes) : memory_(std::move(memory)), bytes_(bytes) {
    memory_->driver.require("MemAddressReserve", &start_, bytes, Index{0}, static_cast<void*>(nullptr), no_flags);
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    // Unmapping does not wait for kernels, as freeing does.
    memory_->driver.synchronize();
    for (const auto& [span, handle] : parts_) {
      memory_->driver.call("MemUnmap", start_ + span.begin, span.count);
      memory_->give_back(handle, span.count);
    }
    memory_->driver.call("MemAddressFree", start_, bytes_);
  }

  std::byte* start() const { return start_; }

  void back(Span span) {
    const Handle handle = parts_.emplace_back(span, memory_->take(span.count)).second;
    memory_->driver.require("MemMap", start_ + span.begin, span.count, Index{0}, handle, no_flags);
    const driver::Access access{memory_->properties.location};
    memory_->driver.require("MemSetAccess", start_ + span.begin, span.count, &access, Index{1});
  }

 private:
  std::shared_ptr<Memory> memory_;
  Index bytes_;
  std::byte* start_ = nullptr;
  std::vector<std::pair<Span, Handle>> parts_;
};

class GpuPages final : public Pages {
 public:
  GpuPages(Vendor vendor, int ordinal) : memory_(std::make_shared<Memory>(vendor, ordinal)) {}

 private:
  Index page_bytes() const override { return memory_->page_bytes; }

  std::shared_ptr<std::byte> map_anew(Index bytes, const std::vector<Span>& backed) override {
    const auto range = std::make_shared<Range>(memory_, bytes);
    for (const Span span : backed) range->back(span);
    return {range, range->start()};
  }

  std::shared_ptr<Memory> memory_;
};

}  // namespace

std::unique_ptr<Pages> gpu_pages(Vendor vendor, int ordinal) { return std::make_unique<GpuPages>(vendor, ordinal); }

bool runtime_has_started(Vendor vendor) {
  // Unlike the runtime's, this call does not start anything.
  if (int count = 0; vendor == Vendor::nvidia) return Driver(vendor).call("DeviceGetCount", &count) == 0;
  // ROCm opens this file when it starts.
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (std::filesystem::read_symlink(file, ignored) == "/dev/kfd") return true;
  }
  return false;
}

}  // namespace radiance
