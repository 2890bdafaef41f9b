// The CUDA and HIP runtimes, which differ here only in their prefix.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <map>
#include <optional>

#include "../kernels/kernels.hpp"
#include "../pages/driver.hpp"
#include "copies.hpp"
#include "radiance/core/shared_memory.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/device/portable.hpp"

#ifdef RADIANCE_CUDA
#include <cuda.h>
#endif

#define API RADIANCE_GPU_API

namespace radiance::gpu {
namespace {

#ifdef RADIANCE_CUDA
using Properties = cudaDeviceProp;
constexpr const char* backend_name = "cuda";
constexpr Vendor vendor = Vendor::nvidia;
#else
using Properties = hipDeviceProp_t;
constexpr const char* backend_name = "hip";
constexpr Vendor vendor = Vendor::amd;
#endif

template <class Allocation, class Access>
constexpr bool is_laid_out_as_declared =
    sizeof(Allocation) <= sizeof(driver::Properties) && offsetof(Allocation, type) == 0 &&
    offsetof(Allocation, location) == offsetof(driver::Properties, location) &&
    offsetof(Allocation, location.type) == offsetof(driver::Properties, location.type) &&
    sizeof(Access) == sizeof(driver::Access) && offsetof(Access, flags) == offsetof(driver::Access, flags);

#ifdef RADIANCE_CUDA
static_assert(is_laid_out_as_declared<CUmemAllocationProp, CUmemAccessDesc>);
static_assert(driver::pinned == CU_MEM_ALLOCATION_TYPE_PINNED && driver::on_device == CU_MEM_LOCATION_TYPE_DEVICE &&
              driver::read_write == CU_MEM_ACCESS_FLAGS_PROT_READWRITE &&
              driver::least_granularity == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
#else
static_assert(HIP_VERSION_MAJOR < 6 || is_laid_out_as_declared<hipMemAllocationProp, hipMemAccessDesc>);
static_assert(driver::pinned == hipMemAllocationTypePinned && driver::on_device == hipMemLocationTypeDevice &&
              driver::read_write == hipMemAccessFlagsProtReadWrite &&
              driver::least_granularity == hipMemAllocationGranularityMinimum);
#endif

struct Probe {
  API(Error_t) status = API(ErrorUnknown);
  Properties properties{};

  void take() {
    int count = 0;
    auto result = API(GetDeviceCount)(&count);
    if (result == API(Success)) result = API(GetDeviceProperties)(&properties, 0);
    status = result;
  }
};

// A process that has started the runtime cannot fork workers that use it, so a child looks for the device.
Properties find_device() {
  const std::shared_ptr<Probe> probe = shared_with_children<Probe>();
  const pid_t child = runtime_has_started(vendor) ? -1 : fork();
  if (child <= 0) probe->take();
  if (child == 0) _exit(0);
  while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  // Without a driver the answer is "insufficient driver", not "no device". Every error here means the same.
  if (probe->status != API(Success))
    throw NoDevice(std::string("there is no ") + backend_name + " device: " + API(GetErrorString)(probe->status));
  return probe->properties;
}

// It opens its context on first use.
class GpuDevice final : public Device, public std::enable_shared_from_this<GpuDevice> {
 public:
  GpuDevice() = default;
  GpuDevice(const GpuDevice&) = delete;
  GpuDevice& operator=(const GpuDevice&) = delete;
  ~GpuDevice() override {
    for (const auto& [bytes, memory] : spare_) (void)API(Free)(memory);
    if (uploaded_ != nullptr) (void)API(EventDestroy)(uploaded_);
    if (stream_ != nullptr) (void)API(StreamDestroy)(stream_);
  }

  std::string backend() const override { return backend_name; }
  std::string description() const override { return std::string(properties_.name) + " (" + backend_name + ")"; }
#ifdef RADIANCE_HIP
  std::string profile() const override {
    return std::string(properties_.gcnArchName).starts_with("gfx11") ? "rdna3" : "";
  }
#endif

  // Each has a context of its own, and with its buffers takes about 1 GiB. Contexts take turns on the GPU, so more
  // than 8 only wait for each other.
  Index most_workers() const override {
    return runtime_has_started(vendor) ? 0
                                       : std::clamp<Index>(static_cast<Index>(properties_.totalGlobalMem >> 32), 1, 8);
  }

  Index page_bytes() override { return pages().page_bytes(); }
  std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& backed) override {
    // An upload may be bound for a range that this unmaps.
    copies().flush();
    return pages().map(bytes, backed);
  }

  // Allocating costs more than a small case does, so freed blocks are kept.
  std::shared_ptr<std::byte> allocate(Index bytes) override {
    const std::size_t size = std::bit_ceil<std::size_t>(bytes);
    void* memory = nullptr;
    if (const auto found = spare_.find(size); found != spare_.end()) {
      memory = spare_.extract(found).mapped();
    } else {
      check(API(Malloc)(&memory, size));
    }
    return {static_cast<std::byte*>(memory),
            [self = shared_from_this(), size](std::byte* used) { self->spare_.emplace(size, used); }};
  }
  void upload(std::byte* destination, const std::byte* source, Index bytes) override {
    copies().upload(destination, source, bytes);
  }
  void deliver_uploads() override {
    copies().flush();
    check(API(EventRecord)(uploaded_, stream_));
    check(API(StreamWaitEvent)(nullptr, uploaded_, 0));
  }
  void download(std::byte* destination, const std::byte* source, Index bytes) override {
    copies().download(destination, source, bytes);
  }
  void synchronize() override { copies().finish(); }
  void* stream() override { return opened(); }

  std::function<void()> capture(const std::function<void()>& enqueue) override {
    API(Graph_t) graph{};
    check(API(StreamBeginCapture)(opened(), API(StreamCaptureModeThreadLocal)));
    try {
      enqueue();
    } catch (...) {
      if (API(StreamEndCapture)(stream_, &graph) == API(Success)) (void)API(GraphDestroy)(graph);
      (void)API(GetLastError)();
      throw;
    }
    const auto status = API(StreamEndCapture)(stream_, &graph);
    // Otherwise the next launch would take a failed capture for an error of its own.
    (void)API(GetLastError)();
    check(status);
    const std::shared_ptr<void> recorded(graph, API(GraphDestroy));
    API(GraphExec_t) executable{};
#ifdef RADIANCE_CUDA
    check(cudaGraphInstantiate(&executable, graph));
#else
    check(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
#endif
    return [owned = std::shared_ptr<void>(executable, API(GraphExecDestroy)), executable, self = shared_from_this()] {
      check(API(GraphLaunch)(executable, self->stream_));
    };
  }

 private:
  Copies& copies() {
    if (!copies_) {
      check(API(StreamCreateWithFlags)(&stream_, API(StreamNonBlocking)));
      check(API(EventCreateWithFlags)(&uploaded_, API(EventDisableTiming)));
      copies_.emplace(stream_);
    }
    return *copies_;
  }

  API(Stream_t) opened() {
    copies();
    return stream_;
  }

  Pages& pages() {
    opened();
    if (!pages_) pages_ = gpu_pages(vendor, 0);
    return *pages_;
  }

  Properties properties_ = find_device();
  API(Stream_t) stream_ {};
  std::unique_ptr<Pages> pages_;
  API(Event_t) uploaded_ {};
  std::optional<Copies> copies_;
  std::multimap<std::size_t, void*> spare_;
};

}  // namespace
}  // namespace radiance::gpu

extern "C" __attribute__((visibility("default"))) void radiance_open_backend(radiance::Backend* backend) {
  *backend = {std::make_shared<radiance::gpu::GpuDevice>(), radiance::kernels::built_in()};
}
