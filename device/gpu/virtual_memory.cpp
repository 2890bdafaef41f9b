// CUDA keeps virtual memory in its driver API, and HIP in its runtime. The calls correspond one to one.
#include "virtual_memory.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>

#include "radiance/device/portable.hpp"

#ifdef RADIANCE_CUDA
#include <cuda.h>
// Looked up rather than linked, so that the module loads on a machine without a driver.
#define DRIVER(name) reinterpret_cast<decltype(&cu##name)>(driver_symbol("cu" #name))
#else
#define DRIVER(name) hip##name
#endif

namespace radiance::gpu {
namespace {

#ifdef RADIANCE_CUDA
using Address = CUdeviceptr;
using Handle = CUmemGenericAllocationHandle;
using Properties = CUmemAllocationProp;
using Access = CUmemAccessDesc;
constexpr auto pinned = CU_MEM_ALLOCATION_TYPE_PINNED;
constexpr auto on_device = CU_MEM_LOCATION_TYPE_DEVICE;
constexpr auto read_write = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
constexpr auto least_granularity = CU_MEM_ALLOC_GRANULARITY_MINIMUM;

void* driver_symbol(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}
#else
using Address = void*;
using Handle = hipMemGenericAllocationHandle_t;
using Properties = hipMemAllocationProp;
using Access = hipMemAccessDesc;
constexpr auto pinned = hipMemAllocationTypePinned;
constexpr auto on_device = hipMemLocationTypeDevice;
constexpr auto read_write = hipMemAccessFlagsProtReadWrite;
constexpr auto least_granularity = hipMemAllocationGranularityMinimum;
#endif

void require(int status) {
  if (status != 0) throw DeviceError("mapping device memory failed with error " + std::to_string(status));
}

Properties page_properties() {
  Properties properties{};
  properties.type = pinned;
  properties.location.type = on_device;
  return properties;
}

}  // namespace

// Creating a page costs more than mapping one.
struct VirtualMemory::SparePages {
  static constexpr std::size_t most = 128;
  std::vector<Handle> handles;
};

struct VirtualMemory::Range {
  struct Part {
    Span span;
    Handle handle;
  };

  Range(std::shared_ptr<VirtualMemory> owner, Index bytes) : owner(std::move(owner)), bytes(bytes) {
    Address address{};
    require(DRIVER(MemAddressReserve)(&address, bytes, 0, Address{}, 0));
    start = reinterpret_cast<std::byte*>(address);
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    // Unmapping does not wait for kernels, as freeing does.
    (void)RADIANCE_GPU_API(DeviceSynchronize)();
    std::vector<Handle>& spare = owner->spare_->handles;
    for (const Part& part : parts) {
      (void)DRIVER(MemUnmap)(at(part.span.begin), part.span.count);
      if (part.span.count == owner->page_bytes_ && spare.size() < SparePages::most) {
        spare.push_back(part.handle);
      } else {
        (void)DRIVER(MemRelease)(part.handle);
      }
    }
    (void)DRIVER(MemAddressFree)(at(0), bytes);
  }

  Address at(Index offset) const { return reinterpret_cast<Address>(start + offset); }

  void back(Span span) {
    const Properties properties = page_properties();
    std::vector<Handle>& spare = owner->spare_->handles;
    Handle handle{};
    if (span.count == owner->page_bytes_ && !spare.empty()) {
      handle = spare.back();
      spare.pop_back();
    } else {
      require(DRIVER(MemCreate)(&handle, span.count, &properties, 0));
    }
    parts.push_back({span, handle});
    require(DRIVER(MemMap)(at(span.begin), span.count, 0, handle, 0));
    const Access access{properties.location, read_write};
    require(DRIVER(MemSetAccess)(at(span.begin), span.count, &access, 1));
  }

  std::shared_ptr<VirtualMemory> owner;
  Index bytes;
  std::byte* start = nullptr;
  std::vector<Part> parts;
};

VirtualMemory::VirtualMemory() : spare_(std::make_unique<SparePages>()) {
  const Properties properties = page_properties();
  std::size_t granularity = 0;
  if (DRIVER(MemGetAllocationGranularity)(&granularity, &properties, least_granularity) != 0) return;
  Handle handle{};
  if (DRIVER(MemCreate)(&handle, granularity, &properties, 0) != 0) return;
  spare_->handles.push_back(handle);
  page_bytes_ = static_cast<Index>(granularity);
}

VirtualMemory::~VirtualMemory() {
  for (const Handle handle : spare_->handles) (void)DRIVER(MemRelease)(handle);
}

std::shared_ptr<std::byte> VirtualMemory::map(Index bytes, const std::vector<Span>& backed) {
  const auto range = std::make_shared<Range>(shared_from_this(), bytes);
  for (const Span span : backed) range->back(span);
  return {range, range->start};
}

bool runtime_has_started() {
#ifdef RADIANCE_CUDA
  // Unlike the runtime's, this call does not start anything.
  const auto count_devices = DRIVER(DeviceGetCount);
  int count = 0;
  return count_devices != nullptr && count_devices(&count) == CUDA_SUCCESS;
#else
  // ROCm opens this file when it starts.
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (std::filesystem::read_symlink(file, ignored) == "/dev/kfd") return true;
  }
  return false;
#endif
}

}  // namespace radiance::gpu
