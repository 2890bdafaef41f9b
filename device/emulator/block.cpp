// Runs one block at a time. A fiber takes thread after thread until one must wait, so a kernel without barriers never
// switches. Woken threads run before new ones start, which lets one wave race far ahead of the others, as on a GPU.
#include <fmt/core.h>

#include <array>
#include <boost/context/fiber.hpp>
#include <cstring>
#include <vector>

#include "radiance/core/error.hpp"
#include "radiance/device/emulator.hpp"
#include "stream.hpp"

namespace radiance::emulator {

thread_local constinit Place place;

namespace {

namespace context = boost::context;

constexpr int most_threads = 1024;
constexpr std::size_t most_shared_bytes = std::size_t{227} << 10;

class Stacks {
 public:
  static context::stack_context allocate() {
    context::stack_context stack;
    stack.size = size;
    stack.sp = (spare().empty() ? new std::byte[size] : spare().back().release()) + size;
    if (!spare().empty()) spare().pop_back();
    return stack;
  }
  static void deallocate(context::stack_context& stack) {
    spare().emplace_back(static_cast<std::byte*>(stack.sp) - size);
  }

 private:
  static constexpr std::size_t size = 96 << 10;
  static std::vector<std::unique_ptr<std::byte[]>>& spare() {
    thread_local std::vector<std::unique_ptr<std::byte[]>> stacks;
    return stacks;
  }
};

struct Barrier {
  int members = 0;  // Threads that have returned no longer count.
  int rounds = 0;
  std::vector<int> waiting;
};

class Block {
 public:
  Block(int threads, std::size_t shared_bytes, const std::function<void(void*)>& body)
      : threads_(threads),
        body_(body),
        shared_(ceil_div(static_cast<Index>(shared_bytes), sizeof(Line))),
        fibers_(threads) {}

  void run() {
    // Shared memory starts as NaN in every float format.
    for (Line& line : shared_) line.bytes.fill(std::byte{0xFF});
    for (int thread = 0; thread < threads_; ++thread) {
      for (Barrier* barrier : barriers_of(thread)) ++barrier->members;
    }
    for (started_ = 0; !ready_.empty() || started_ < threads_;) {
      context::fiber next;
      if (ready_.empty()) {
        next = context::fiber(std::allocator_arg, Stacks(),
                              [this](context::fiber&& scheduler) { return work(std::move(scheduler)); });
      } else {
        place.thread = ready_.back();
        ready_.pop_back();
        next = std::move(fibers_[place.thread]);
      }
      context::fiber suspended = std::move(next).resume();
      if (suspended) fibers_[place.thread] = std::move(suspended);
    }
    if (whole_.members > 0) {
      throw DeviceError(fmt::format(
          "deadlock in block ({}, {}, {}): {} threads wait at barriers or shuffles that the others never reach",
          place.block.x, place.block.y, place.block.z, whole_.members));
    }
  }

  Barrier& whole() { return whole_; }
  Barrier& lanes(int width) { return width > 32 ? waves_[place.thread / 64] : halves_[place.thread / 32]; }

  void wait(Barrier& barrier) {
    if (std::ssize(barrier.waiting) + 1 == barrier.members) return release(barrier);
    barrier.waiting.push_back(place.thread);
    scheduler_ = std::move(scheduler_).resume();
  }

  // Two sets of slots take turns, so that a lane can publish again while slower ones still read.
  const std::byte* exchange(const void* mine, std::size_t bytes, int width) {
    thread_local std::vector<std::byte> slots(std::size_t{4} * most_threads * exchange_bytes);
    Barrier& barrier = lanes(width);
    std::byte* const set = slots.data() + ((width > 32 ? 2 : 0) + barrier.rounds % 2) * (most_threads * exchange_bytes);
    const int thread = place.thread;
    std::memcpy(set + thread * exchange_bytes, mine, bytes);
    wait(barrier);
    return set + (thread - thread % width) * exchange_bytes;
  }

 private:
  struct alignas(128) Line {
    std::array<std::byte, 128> bytes;
  };

  std::array<Barrier*, 3> barriers_of(int thread) { return {&whole_, &waves_[thread / 64], &halves_[thread / 32]}; }

  void release(Barrier& barrier) {
    ready_.insert(ready_.end(), barrier.waiting.rbegin(), barrier.waiting.rend());
    barrier.waiting.clear();
    ++barrier.rounds;
  }

  context::fiber work(context::fiber&& scheduler) {
    scheduler_ = std::move(scheduler);
    while (ready_.empty() && started_ < threads_) {
      place.thread = started_++;
      body_(shared_.data());
      for (Barrier* barrier : barriers_of(place.thread)) {
        if (--barrier->members > 0 && std::ssize(barrier->waiting) == barrier->members) release(*barrier);
      }
    }
    return std::move(scheduler_);
  }

  int threads_;
  int started_ = 0;
  const std::function<void(void*)>& body_;
  std::vector<Line> shared_;
  Barrier whole_;
  std::array<Barrier, most_threads / 64> waves_;
  std::array<Barrier, most_threads / 32> halves_;
  std::vector<int> ready_;
  context::fiber scheduler_;
  std::vector<context::fiber> fibers_;
};

thread_local constinit Block* running = nullptr;

}  // namespace

void launch(void* stream, Grid grid, int threads, std::size_t shared_bytes, const std::function<void(void*)>& body) {
  if (threads < 1 || threads > most_threads || shared_bytes > most_shared_bytes ||
      std::min({grid.x, grid.y, grid.z}) < 1 || std::max(grid.y, grid.z) > 65535) {
    throw DeviceError(fmt::format("invalid launch: grid ({}, {}, {}), {} threads, {} bytes of shared memory", grid.x,
                                  grid.y, grid.z, threads, shared_bytes));
  }
  Block block(threads, shared_bytes, body);
  running = &block;
  place.grid = grid;
  place.wave_size = static_cast<Stream*>(stream)->wave_size;
  for (int z = 0; z < grid.z; ++z) {
    for (int y = 0; y < grid.y; ++y) {
      for (int x = 0; x < grid.x; ++x) {
        place.block = {x, y, z};
        block.run();
      }
    }
  }
}

void sync_block() { running->wait(running->whole()); }
void sync_lanes(int width) { running->wait(running->lanes(width)); }
const std::byte* exchange(const void* mine, std::size_t bytes, int width) {
  return running->exchange(mine, bytes, width);
}

}  // namespace radiance::emulator
