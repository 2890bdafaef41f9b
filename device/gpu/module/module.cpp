// The entry of a GPU module, for CUDA and HIP alike.
#include "../module.hpp"

#include <algorithm>

#include "../../kernels/kernels.hpp"
#include "radiance/device/portable.hpp"

#ifdef RADIANCE_CUDA
#include <cuda.h>
#endif

#define API RADIANCE_GPU_API

namespace radiance::gpu {
namespace {

template <class Allocation, class Access>
constexpr bool is_laid_out_as_declared =
    sizeof(Allocation) <= sizeof(driver::Properties) && offsetof(Allocation, type) == 0 &&
    offsetof(Allocation, location) == offsetof(driver::Properties, location) &&
    offsetof(Allocation, location.type) == offsetof(driver::Properties, location.type) &&
    sizeof(Access) == sizeof(driver::Access) && offsetof(Access, flags) == offsetof(driver::Access, flags);

static_assert(driver::to_device == API(MemcpyHostToDevice) && driver::to_host == API(MemcpyDeviceToHost) &&
              driver::non_blocking == API(StreamNonBlocking) && driver::without_timing == API(EventDisableTiming) &&
              driver::thread_local_capture == API(StreamCaptureModeThreadLocal));
#ifdef RADIANCE_CUDA
static_assert(is_laid_out_as_declared<CUmemAllocationProp, CUmemAccessDesc>);
static_assert(driver::pinned == CU_MEM_ALLOCATION_TYPE_PINNED && driver::on_device == CU_MEM_LOCATION_TYPE_DEVICE &&
              driver::read_write == CU_MEM_ACCESS_FLAGS_PROT_READWRITE &&
              driver::least_granularity == CU_MEM_ALLOC_GRANULARITY_MINIMUM &&
              driver::non_blocking == CU_STREAM_NON_BLOCKING && driver::without_timing == CU_EVENT_DISABLE_TIMING &&
              driver::thread_local_capture == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL &&
              driver::major_capability == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR &&
              driver::minor_capability == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
#else
static_assert(HIP_VERSION_MAJOR < 6 || is_laid_out_as_declared<hipMemAllocationProp, hipMemAccessDesc>);
static_assert(driver::pinned == hipMemAllocationTypePinned && driver::on_device == hipMemLocationTypeDevice &&
              driver::read_write == hipMemAccessFlagsProtReadWrite &&
              driver::least_granularity == hipMemAllocationGranularityMinimum);
#endif

template <class... Declared, class... Parameters>
driver::Linked::value_type link(const driver::Function<Declared...>& declared,
                                API(Error_t) (*function)(Parameters...)) {
  static_assert(((sizeof(Declared) == sizeof(Parameters)) && ...));
  static_assert(((std::is_pointer_v<Declared> == std::is_pointer_v<Parameters>) && ...));
  return {declared.name, reinterpret_cast<void*>(function)};
}

driver::Linked linked_runtime() {
  // These two have templates as namesakes.
  API(Error_t) (*const allocate)(void**, std::size_t) = API(Malloc);
  using AllocatePinned = API(Error_t) (*)(void**, std::size_t, unsigned);
  return {
#ifdef RADIANCE_CUDA
      link(driver::allocate_pinned, AllocatePinned{cudaHostAlloc}),
      link(driver::release_pinned, cudaFreeHost),
#else
      link(driver::allocate_pinned, AllocatePinned{hipHostMalloc}),
      link(driver::release_pinned, hipHostFree),
#endif
      link(driver::count_devices, API(GetDeviceCount)),
      link(driver::synchronize, API(DeviceSynchronize)),
      link(driver::take_error, API(GetLastError)),
      link(driver::allocate, allocate),
      link(driver::release, API(Free)),
      link(driver::copy, API(MemcpyAsync)),
      link(driver::create_stream, API(StreamCreateWithFlags)),
      link(driver::destroy_stream, API(StreamDestroy)),
      link(driver::create_event, API(EventCreateWithFlags)),
      link(driver::destroy_event, API(EventDestroy)),
      link(driver::record_event, API(EventRecord)),
      link(driver::await_event, API(StreamWaitEvent)),
      link(driver::begin_capture, API(StreamBeginCapture)),
      link(driver::end_capture, API(StreamEndCapture)),
      link(driver::destroy_graph, API(GraphDestroy)),
      link(driver::instantiate_graph, API(GraphInstantiateWithFlags)),
      link(driver::launch_graph, API(GraphLaunch)),
      link(driver::destroy_instance, API(GraphExecDestroy)),
      {"GetErrorString", reinterpret_cast<void*>(API(GetErrorString))}};
}

// A row of blocks takes one piece.
struct Scatter {
  static constexpr int threads = 256;
  static constexpr int blocks_across = 8;
  struct alignas(16) Word {
    std::uint64_t low, high;
  };
  Piece pieces[most_scattered];

  RADIANCE_DEVICE void operator()() const {
    const Piece piece = pieces[block_index().y];
    const Index skew = -reinterpret_cast<std::uintptr_t>(piece.destination) % sizeof(Word);
    const Index head = skew < piece.bytes ? skew : piece.bytes;
    const Index words = (piece.bytes - head) / sizeof(Word);
    const Index first = block_index().x * threads + thread_index();
    for (Index i = first; i < words; i += blocks_across * threads)
      reinterpret_cast<Word*>(piece.destination + head)[i] = reinterpret_cast<const Word*>(piece.source + head)[i];
    const Index loose = first < head ? first : first + words * sizeof(Word);
    if (loose < piece.bytes) piece.destination[loose] = piece.source[loose];
  }
};

void scatter(void* stream, std::span<const Piece> pieces) {
  Scatter kernel{};
  std::ranges::copy(pieces, kernel.pieces);
  // An error that a plug-in left unread is not this launch's.
  (void)API(GetLastError)();
  launch(stream, {Scatter::blocks_across, static_cast<int>(pieces.size())}, kernel);
}

}  // namespace
}  // namespace radiance::gpu

extern "C" __attribute__((visibility("default"))) void radiance_open_module(radiance::gpu::Module* module) {
  *module = {radiance::kernels::built_in(), radiance::gpu::linked_runtime(), radiance::gpu::scatter,
             RADIANCE_GPU_TARGETS};
}
