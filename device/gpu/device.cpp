// A card behind CUDA or HIP. It needs no device code.
#include "device.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include "radiance/device/copies.hpp"

namespace radiance::gpu {
namespace {

class GpuDevice final : public Device, public std::enable_shared_from_this<GpuDevice> {
 public:
  GpuDevice(driver::Driver driver, Card card, Scatter scatter)
      : driver_(std::move(driver)), card_(std::move(card)), scatter_(scatter) {}
  GpuDevice(const GpuDevice&) = delete;
  GpuDevice& operator=(const GpuDevice&) = delete;
  ~GpuDevice() override {
    for (const auto& [bytes, memory] : spare_) driver_.call(driver::release, memory);
    if (uploaded_ != nullptr) driver_.call(driver::destroy_event, uploaded_);
    if (stream_ != nullptr) driver_.call(driver::destroy_stream, stream_);
  }

  std::string backend() const override { return driver_.vendor() == Vendor::amd ? "hip" : "cuda"; }
  std::string description() const override { return card_.name + " (" + backend() + ")"; }
  std::string profile() const override { return card_.target.starts_with("gfx11") ? "rdna3" : ""; }
  bool survives_faults() const override { return driver_.vendor() != Vendor::amd; }

  // Each has a context of its own, and with its buffers takes about 1 GiB. Contexts take turns on the GPU, so more
  // than 8 only wait for each other.
  Index most_workers() const override {
    return runtime_has_started(driver_.vendor()) ? 0 : std::clamp<Index>(card_.bytes >> 32, 1, 8);
  }

  Index page_bytes() override { return pages().page_bytes(); }
  std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& backed) override {
    // An upload may be bound for a range that this unmaps.
    copies().flush();
    return pages().map(bytes, backed);
  }

  // Allocating costs more than a small case does, so freed blocks are kept.
  std::shared_ptr<std::byte> allocate(Index bytes) override {
    opened();
    const auto size = static_cast<Index>(std::bit_ceil<std::uint64_t>(bytes));
    void* memory = nullptr;
    if (const auto found = spare_.find(size); found != spare_.end()) {
      memory = spare_.extract(found).mapped();
    } else {
      release_large_spares();
      driver_.require(driver::allocate, &memory, size);
    }
    return {static_cast<std::byte*>(memory),
            [self = shared_from_this(), size](std::byte* used) { self->spare_.emplace(size, used); }};
  }
  void upload(std::byte* destination, const std::byte* source, Index bytes) override {
    copies().upload(destination, source, bytes);
  }
  void deliver_uploads() override {
    copies().flush();
    driver_.require(driver::record_event, uploaded_, stream_);
    driver_.require(driver::await_event, nullptr, uploaded_, 0);
  }
  void download(std::byte* destination, const std::byte* source, Index bytes) override {
    copies().download(destination, source, bytes);
  }
  void synchronize() override { copies().finish(); }
  void* stream() override { return opened(); }

  std::function<void()> capture(const std::function<void()>& enqueue) override {
    void* graph = nullptr;
    driver_.require(driver::begin_capture, opened(), driver::thread_local_capture);
    try {
      enqueue();
    } catch (...) {
      if (driver_.call(driver::end_capture, stream_, &graph) == 0) driver_.call(driver::destroy_graph, graph);
      driver_.clear_error();
      throw;
    }
    driver_.require(driver::end_capture, stream_, &graph);
    const std::shared_ptr<void> recorded = owned(graph, driver::destroy_graph);
    void* instance = nullptr;
    driver_.require(driver::instantiate_graph, &instance, graph, 0);
    return [instance = owned(instance, driver::destroy_instance), this] {
      driver_.require(driver::launch_graph, instance.get(), opened());
    };
  }

 private:
  // It keeps the device alive too.
  std::shared_ptr<void> owned(void* handle, driver::Function<void*> destroy) {
    return {handle, [self = shared_from_this(), destroy](void* used) { self->driver_.call(destroy, used); }};
  }

  void release_large_spares() {
    constexpr Index most_spare_bytes = Index{512} << 20;
    Index total = 0;
    std::erase_if(spare_, [&](const auto& spare) {
      total += spare.first;
      if (total <= most_spare_bytes) return false;
      // An upload may be bound for it.
      copies().flush();
      driver_.call(driver::release, spare.second);
      return true;
    });
  }

  // The primary context is the one that a plug-in's CUDA runtime uses.
  void enter_context() {
    if (driver_.is_runtime()) return;
    if (context_ == nullptr) {
      driver_.require(driver::start, 0);
      driver_.require(driver::retain_context, &context_, 0);
    }
    driver_.require(driver::enter_context, context_);
  }

  Copies& copies() {
    enter_context();
    if (!copies_) {
      driver_.require(driver::create_stream, &stream_, driver::non_blocking);
      driver_.require(driver::create_event, &uploaded_, driver::without_timing);
      copies_.emplace(driver_, stream_, scatter_);
    }
    return *copies_;
  }

  void* opened() {
    copies();
    return stream_;
  }

  Pages& pages() {
    opened();
    if (!pages_) pages_ = gpu_pages(driver_.vendor(), 0);
    return *pages_;
  }

  driver::Driver driver_;
  Card card_;
  Scatter scatter_;
  void* context_ = nullptr;
  void* stream_ = nullptr;
  void* uploaded_ = nullptr;  ///< An event.
  std::unique_ptr<Pages> pages_;
  std::optional<Copies> copies_;
  std::multimap<Index, void*> spare_;
};

}  // namespace

std::shared_ptr<Device> make_device(driver::Driver driver, Card card, Scatter scatter) {
  return std::make_shared<GpuDevice>(std::move(driver), std::move(card), scatter);
}

}  // namespace radiance::gpu
