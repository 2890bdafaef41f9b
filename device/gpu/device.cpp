// The CUDA and HIP runtimes, which differ here only in their prefix.
#include <bit>
#include <map>

#include "../kernels/kernels.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/device/portable.hpp"

#define API RADIANCE_GPU_API

namespace radiance::gpu {
namespace {

#ifdef RADIANCE_CUDA
using Properties = cudaDeviceProp;
constexpr const char* backend_name = "cuda";
#else
using Properties = hipDeviceProp_t;
constexpr const char* backend_name = "hip";
#endif

class GpuDevice final : public Device, public std::enable_shared_from_this<GpuDevice> {
 public:
  GpuDevice() {
    // Without a driver the answer is "insufficient driver", not "no device". Every error here means the same.
    int count = 0;
    const auto status = API(GetDeviceCount)(&count);
    if (status != API(Success) || count == 0)
      throw NoDevice(std::string("there is no ") + backend_name + " device: " + API(GetErrorString)(status));
    check(API(GetDeviceProperties)(&properties_, 0));
    check(API(StreamCreateWithFlags)(&stream_, API(StreamNonBlocking)));
  }
  GpuDevice(const GpuDevice&) = delete;
  GpuDevice& operator=(const GpuDevice&) = delete;
  ~GpuDevice() override {
    for (const auto& [bytes, memory] : spare_) (void)API(Free)(memory);
    (void)API(StreamDestroy)(stream_);
  }

  std::string backend() const override { return backend_name; }
  std::string description() const override { return std::string(properties_.name) + " (" + backend_name + ")"; }
#ifdef RADIANCE_HIP
  std::string profile() const override {
    return std::string(properties_.gcnArchName).starts_with("gfx11") ? "rdna3" : "";
  }
#endif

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
    check(API(MemcpyAsync)(destination, source, bytes, API(MemcpyHostToDevice), stream_));
  }
  void download(std::byte* destination, const std::byte* source, Index bytes) override {
    check(API(MemcpyAsync)(destination, source, bytes, API(MemcpyDeviceToHost), stream_));
  }
  void synchronize() override { check(API(StreamSynchronize)(stream_)); }
  void* stream() override { return stream_; }

  std::function<void()> capture(const std::function<void()>& enqueue) override {
    API(Graph_t) graph{};
    check(API(StreamBeginCapture)(stream_, API(StreamCaptureModeThreadLocal)));
    try {
      enqueue();
    } catch (...) {
      if (API(StreamEndCapture)(stream_, &graph) == API(Success)) (void)API(GraphDestroy)(graph);
      throw;
    }
    check(API(StreamEndCapture)(stream_, &graph));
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
  Properties properties_{};
  API(Stream_t) stream_ {};
  std::multimap<std::size_t, void*> spare_;
};

}  // namespace
}  // namespace radiance::gpu

extern "C" __attribute__((visibility("default"))) void radiance_open_backend(radiance::Backend* backend) {
  *backend = {std::make_shared<radiance::gpu::GpuDevice>(), radiance::kernels::built_in()};
}
