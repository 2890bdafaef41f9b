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

/// A stack that runs `work` over and over. It is never unwound, so it can be reused at no cost, and it tells
/// AddressSanitizer of each switch.
class Fiber {
 public:
  using Work = void (*)();

  /// The stack of the thread that uses it.
  Fiber() = default;
  explicit Fiber(Work work)
      : memory_(mmap(nullptr, guard_bytes + stack_bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (memory_ == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory_, guard_bytes, PROT_NONE);
    std::byte* const bottom = static_cast<std::byte*>(memory_) + guard_bytes;
    bottom_ = bottom;
    // Stacks whose tops shared a cache set would evict each other at every switch.
    const std::size_t stagger = reinterpret_cast<std::uintptr_t>(memory_) / guard_bytes % 61 * 64;
    const boost::context::stack_context stack{stack_bytes - stagger, bottom + stack_bytes - stagger};
    self_ = boost::context::fiber(std::allocator_arg, boost::context::preallocated(stack.sp, stack.size, stack),
                                  KeepStack(), [this, work](boost::context::fiber&& left) -> boost::context::fiber {
                                    arrive(std::move(left), nullptr);
                                    for (;;) work();
                                  });
  }
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  // Only for an idle fiber, whose stack holds nothing to destroy.
  ~Fiber() {
    if (memory_ == nullptr) return;
    new (&self_) boost::context::fiber();
    RADIANCE_ANNOTATE(__asan_unpoison_memory_region(bottom_, stack_bytes));
    munmap(memory_, guard_bytes + stack_bytes);
  }

  /// Of the fiber that runs. Returns when another switches back to it.
  [[gnu::always_inline]] void switch_to(Fiber& next) {
    void* frames = nullptr;
    next.previous_ = this;
    RADIANCE_ANNOTATE(__sanitizer_start_switch_fiber(&frames, next.bottom_, next.bytes_));
    boost::context::fiber left = std::move(next.self_).resume();
    arrive(std::move(left), frames);
  }

 private:
  struct KeepStack {
    void deallocate(boost::context::stack_context& /*stack*/) {}
  };

  static constexpr std::size_t guard_bytes = 4096;
  static constexpr std::size_t stack_bytes = 256 << 10;

  void arrive(boost::context::fiber&& left, [[maybe_unused]] void* frames) {
    RADIANCE_ANNOTATE(__sanitizer_finish_switch_fiber(frames, &previous_->bottom_, &previous_->bytes_));
    previous_->self_.swap(left);
  }

  void* memory_ = nullptr;
  const void* bottom_ = nullptr;
  [[maybe_unused]] std::size_t bytes_ = stack_bytes;
  boost::context::fiber self_;
  Fiber* previous_ = nullptr;
};

}  // namespace radiance::emulator
