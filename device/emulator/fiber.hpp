#pragma once

#include <sys/mman.h>

#include <boost/context/fiber.hpp>
#include <new>
#include <vector>

#if __has_include(<sanitizer/asan_interface.h>) && defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#define RADIANCE_ANNOTATE(call) call
#else
#define RADIANCE_ANNOTATE(call)
#endif

namespace radiance::emulator {

/// A stack that runs `work` whenever it is resumed while idle. It is never unwound, so it can be reused at no cost, and
/// it tells AddressSanitizer of each switch.
class Fiber {
 public:
  using Work = void (*)();

  explicit Fiber(Work work) {
    void* const memory = mmap(nullptr, guard_bytes + stack_bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, guard_bytes, PROT_NONE);
    bottom_ = static_cast<std::byte*>(memory) + guard_bytes;
    // Stacks whose tops shared a cache set would evict each other at every switch.
    const std::size_t stagger = reinterpret_cast<std::uintptr_t>(memory) / guard_bytes % 61 * 64;
    const boost::context::stack_context stack{stack_bytes - stagger, bottom_ + stack_bytes - stagger};
    self_ = boost::context::fiber(
        std::allocator_arg, boost::context::preallocated(stack.sp, stack.size, stack), KeepStack(),
        [this, work](boost::context::fiber&& caller) -> boost::context::fiber {
          caller_ = std::move(caller);
          RADIANCE_ANNOTATE(__sanitizer_finish_switch_fiber(nullptr, &caller_bottom_, &caller_bytes_));
          for (;; suspend()) work();
        });
  }
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  // Only for an idle fiber, whose stack holds nothing to destroy.
  ~Fiber() {
    new (&self_) boost::context::fiber();
    RADIANCE_ANNOTATE(__asan_unpoison_memory_region(bottom_, stack_bytes));
    munmap(bottom_ - guard_bytes, guard_bytes + stack_bytes);
  }

  void resume() {
    [[maybe_unused]] void* frames = nullptr;
    RADIANCE_ANNOTATE(__sanitizer_start_switch_fiber(&frames, bottom_, stack_bytes));
    self_ = std::move(self_).resume();
    RADIANCE_ANNOTATE(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
  }

  void suspend() {
    [[maybe_unused]] void* frames = nullptr;
    RADIANCE_ANNOTATE(__sanitizer_start_switch_fiber(&frames, caller_bottom_, caller_bytes_));
    caller_ = std::move(caller_).resume();
    RADIANCE_ANNOTATE(__sanitizer_finish_switch_fiber(frames, &caller_bottom_, &caller_bytes_));
  }

 private:
  struct KeepStack {
    void deallocate(boost::context::stack_context& /*stack*/) {}
  };

  static constexpr std::size_t guard_bytes = 4096;
  static constexpr std::size_t stack_bytes = 256 << 10;

  std::byte* bottom_;
  boost::context::fiber self_;
  boost::context::fiber caller_;
  [[maybe_unused]] const void* caller_bottom_ = nullptr;
  [[maybe_unused]] std::size_t caller_bytes_ = 0;
};

}  // namespace radiance::emulator
