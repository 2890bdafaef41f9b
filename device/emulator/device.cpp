#include <cstring>
#include <new>

#include "radiance/device/emulator.hpp"
#include "stream.hpp"

namespace radiance::emulator {
namespace {

class EmulatedDevice final : public Device {
 public:
  std::string backend() const override { return "emulator"; }
  std::string description() const override { return "the CPU emulator"; }
  void configure(const Settings& settings) override {
    const auto wave = settings.find("wave");
    stream_.wave_size = wave != settings.end() && wave->second == "64" ? 64 : 32;
  }

  std::shared_ptr<std::byte> allocate(Index bytes) override {
    constexpr std::align_val_t alignment{256};
    return {static_cast<std::byte*>(::operator new(bytes, alignment)),
            [=](std::byte* memory) { ::operator delete(memory, alignment); }};
  }
  void upload(std::byte* destination, const std::byte* source, Index bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void download(std::byte* destination, const std::byte* source, Index bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void synchronize() override {}
  void* stream() override { return &stream_; }

 private:
  Stream stream_;
};

}  // namespace

std::shared_ptr<Device> open_device() { return std::make_shared<EmulatedDevice>(); }

}  // namespace radiance::emulator
