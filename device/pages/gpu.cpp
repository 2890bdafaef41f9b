#include <chrono>
#include <numeric>
#include <thread>

#include "radiance/core/error.hpp"
#include "radiance/device/driver.hpp"

namespace radiance {
namespace {

using driver::Driver;
using driver::Handle;

constexpr std::uint64_t no_flags = 0;

// Creating a page costs more than mapping one, so single pages are kept.
class Memory {
 public:
  Memory(Vendor vendor, int ordinal) : driver(vendor), properties{.location = {.ordinal = ordinal}} {
    Index granularity = 0;
    if (driver.call(driver::get_granularity, &granularity, &properties, driver::least_granularity) != 0) return;
    // AMD's pages of 4 KiB would make thousands of mappings of one operand.
    const Index bytes = round_up(Index{2} << 20, std::max<Index>(granularity, 1));
    Handle handle{};
    if (driver.call(driver::create_memory, &handle, bytes, &properties, no_flags) != 0) return;
    spare_.push_back(handle);
    page_bytes = bytes;
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    for (const Handle handle : spare_) driver.call(driver::release_memory, handle);
  }

  Handle take(Index bytes) {
    Handle handle{};
    if (bytes != page_bytes || spare_.empty()) {
      driver.require(driver::create_memory, &handle, bytes, &properties, no_flags);
    } else {
      handle = spare_.back();
      spare_.pop_back();
    }
    return handle;
  }

  void give_back(Handle handle, Index bytes) {
    constexpr std::size_t most_spare = 128;
    if (bytes == page_bytes && spare_.size() < most_spare) return spare_.push_back(handle);
    driver.call(driver::release_memory, handle);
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
    memory_->driver.require(driver::reserve_range, &start_, bytes, 0, nullptr, no_flags);
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    // Unmapping does not wait for kernels, as freeing does.
    memory_->driver.call(driver::synchronize);
    for (const auto& [span, handle] : parts_) {
      memory_->driver.call(driver::unmap, start_ + span.begin, span.count);
      memory_->give_back(handle, span.count);
    }
    memory_->driver.call(driver::release_range, start_, bytes_);
  }

  std::byte* start() const { return start_; }

  void back(Span span) {
    const Handle handle = parts_.emplace_back(span, memory_->take(span.count)).second;
    memory_->driver.require(driver::map, start_ + span.begin, span.count, 0, handle, no_flags);
    const driver::Access access{memory_->properties.location};
    memory_->driver.require(driver::set_access, start_ + span.begin, span.count, &access, 1);
  }

  // On gfx1201 a new mapping can read as zeros and lose stores for some milliseconds, and a right kernel would fail.
  void await_mappings() const {
    constexpr int most_tries = 1000;
    for (const auto& [span, handle] : parts_) {
      for (int tries = 1; !keeps_a_canary(start_ + span.begin); ++tries) {
        if (tries == most_tries) throw DeviceError("a new mapping loses what is stored in it");
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }

 private:
  bool keeps_a_canary(std::byte* address) const {
    constexpr std::uint32_t canary = 0xC5C5C5C5;
    std::uint32_t found = 0;
    memory_->driver.require(driver::fill, address, canary & 0xFF, sizeof canary);
    memory_->driver.require(driver::synchronize);
    memory_->driver.require(driver::copy_now, &found, address, sizeof found, driver::to_host);
    return found == canary;
  }

  std::shared_ptr<Memory> memory_;
  Index bytes_;
  std::byte* start_ = nullptr;
  std::vector<std::pair<Span, Handle>> parts_;
};

// ROCm 7.0 to 7.2 refuse mappings of several sizes in one reservation.
std::vector<Span> in_equal_parts(const std::vector<Span>& spans) {
  Index size = 0;
  for (const Span span : spans) size = std::gcd(size, span.count);
  std::vector<Span> parts;
  for (const Span span : spans) {
    for (Index begin = span.begin; begin < span.end(); begin += size) parts.push_back({begin, size});
  }
  return parts;
}

class GpuPages final : public Pages {
 public:
  GpuPages(Vendor vendor, int ordinal) : memory_(std::make_shared<Memory>(vendor, ordinal)) {}

 private:
  Index page_bytes() const override { return memory_->page_bytes; }

  std::shared_ptr<std::byte> map_anew(Index bytes, const std::vector<Span>& backed) override {
    const bool is_amd = memory_->driver.vendor() == Vendor::amd;
    const auto range = std::make_shared<Range>(memory_, bytes);
    for (const Span span : is_amd ? in_equal_parts(backed) : backed) range->back(span);
    if (is_amd) range->await_mappings();
    return {range, range->start()};
  }

  std::shared_ptr<Memory> memory_;
};

}  // namespace

std::unique_ptr<Pages> gpu_pages(Vendor vendor, int ordinal) { return std::make_unique<GpuPages>(vendor, ordinal); }

}  // namespace radiance
