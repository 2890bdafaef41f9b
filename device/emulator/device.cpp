#include <cstring>
#include <new>
#include <utility>

#include "radiance/core/error.hpp"
#include "radiance/device/emulator.hpp"
#include "radiance/device/pages.hpp"
#include "stream.hpp"

namespace radiance::emulator {
namespace {

class EmulatedDevice final : public Device {
 public:
  std::string backend() const override { return "emulator"; }
  std::string description() const override { return "the CPU emulator"; }
  Index most_workers() const override { return 256; }
  TimeLimit time_limit() const override { return {2, 1e-5}; }

  void configure(const Settings& settings) override {
    const auto has = [&](const char* name, const char* value) {
      return settings.contains(name) && settings.at(name) == value;
    };
    stream_ = {};
    if (has("wave", "64")) stream_.wave_size = 64;
    if (has("poison", "huge")) stream_.poison = std::byte{0x7F};
    if (has("thread_order", "reverse")) stream_.order = Order::reverse;
    if (has("thread_order", "shuffled")) stream_.order = Order::shuffled;
    if (settings.contains("seed")) stream_.random = Random(parse_integer(settings.at("seed"), "seed")).fork("order");
  }

  std::shared_ptr<std::byte> allocate(Index bytes) override {
    constexpr std::align_val_t alignment{256};
    return {static_cast<std::byte*>(::operator new(bytes, alignment)),
            [=](std::byte* memory) { ::operator delete(memory, alignment); }};
  }
  Index page_bytes() override { return pages_->page_bytes(); }
  std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& backed) override {
    return pages_->map(bytes, backed);
  }
  void upload(std::byte* destination, const std::byte* source, Index bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void download(std::byte* destination, const std::byte* source, Index bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void synchronize() override {}
  void* stream() override { return &stream_; }

  std::function<void()> capture(const std::function<void()>& enqueue) override {
    Graph graph;
    stream_.graph = &graph;
    const std::shared_ptr<Stream> ends_capture(&stream_, [](Stream* stream) { stream->graph = nullptr; });
    enqueue();
    if (graph.empty()) throw DeviceError("the kernel puts nothing on the stream, so it does its work on the host");
    return [graph] {
      for (const std::function<void()>& node : graph) node();
    };
  }

 private:
  Stream stream_;
  std::unique_ptr<Pages> pages_ = host_pages();
};

}  // namespace

Stream& stream_of(void* handle) {
  if (handle == nullptr) {
    throw DeviceError(
        "wrong stream: the kernel launches on the default stream, not on the one that it is given. It would race with "
        "its inputs, and a graph would leave it out");
  }
  return *static_cast<Stream*>(handle);
}

void enqueue(void* stream, std::function<void()> work) {
  Graph* const graph = stream_of(stream).graph;
  if (graph == nullptr) return work();
  graph->push_back(std::move(work));
}

void synchronize(void* stream) {
  if (stream_of(stream).graph != nullptr)
    throw DeviceError("the kernel waits for the stream, which a capture does not allow");
}

std::shared_ptr<Device> open_device() { return std::make_shared<EmulatedDevice>(); }

}  // namespace radiance::emulator
