// Runs one block at a time. A fiber takes thread after thread until one must wait, so a kernel without barriers never
// switches. Woken threads run before new ones start, which lets one wave race far ahead of the others, as on a GPU.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <numeric>

#include "fiber.hpp"
#include "radiance/core/error.hpp"
#include "radiance/device/emulator.hpp"
#include "stream.hpp"

namespace radiance::emulator {

thread_local constinit Place place;

namespace {

constexpr int most_threads = 1024;
constexpr std::size_t most_shared_bytes = std::size_t{227} << 10;

using Body = std::function<void(void*)>;

// Unwinds a thread whose launch has failed.
struct Abandoned {};

struct Barrier {
  int members = 0;  // Threads that have returned no longer count.
  int rounds = 0;
  std::vector<int> waiting;
};

template <class T>
void arrange(std::vector<T>& values, Stream& stream) {
  if (stream.order == Order::reverse) std::ranges::reverse(values);
  if (stream.order == Order::shuffled) stream.random.shuffle(values);
}

// A wave's lanes stay together, in an order of their own.
std::vector<int> thread_order(int threads, Stream& stream) {
  std::vector<int> waves(ceil_div(threads, stream.wave_size));
  std::iota(waves.begin(), waves.end(), 0);
  arrange(waves, stream);
  std::vector<int> order;
  for (const int wave : waves) {
    std::vector<int> lanes(std::min(stream.wave_size, threads - wave * stream.wave_size));
    std::iota(lanes.begin(), lanes.end(), wave * stream.wave_size);
    arrange(lanes, stream);
    order.insert(order.end(), lanes.begin(), lanes.end());
  }
  return order;
}

class Block;
thread_local constinit Block* running = nullptr;

class Block {
 public:
  Block(int threads, std::size_t shared_bytes, const Body& body, Stream& stream)
      : threads_(threads),
        body_(body),
        stream_(stream),
        shared_(ceil_div(static_cast<Index>(shared_bytes), sizeof(Line))),
        fibers_(threads) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    is_abandoned_ = true;
    running = this;
    for (int thread = 0; thread < threads_; ++thread) {
      current_ = std::move(fibers_[thread]);
      if (current_) home().switch_to(*current_);
    }
  }

  void start(Grid index) {
    index_ = index;
    started_ = 0;
    // Shuffling costs as much as a small block does, so most blocks keep the order of the one before.
    if (order_.empty() || (stream_.order == Order::shuffled && stream_.random.chance(0.125)))
      order_ = thread_order(threads_, stream_);
    for (Line& line : shared_) line.bytes.fill(stream_.poison);
    whole_.members = threads_;
    for (int first = 0; first < threads_; first += 32) {
      halves_[first / 32].members = std::min(32, threads_ - first);
      if (first % 64 == 0) waves_[first / 64].members = std::min(64, threads_ - first);
    }
  }

  // Returns whether the block has finished. If not, what is left of it waits for threads that have yielded.
  bool advance() {
    running = this;
    place.block = index_;
    ready_.assign(yielded_.rbegin(), yielded_.rend());
    yielded_.clear();
    pass_on(home());
    if (error_) std::rethrow_exception(error_);
    if (whole_.members > 0 && yielded_.empty())
      throw failure("deadlock",
                    fmt::format("{} threads wait at barriers or shuffles that the others never reach", whole_.members));
    return whole_.members == 0;
  }

  void sync_all(const char* file, int line) {
    if (whole_.waiting.empty()) {
      file_ = file;
      line_ = line;
    } else if (line != line_ || (file != file_ && std::strcmp(file, file_) != 0)) {
      throw failure("divergent barrier", fmt::format("thread {} waits at {}:{}, but thread {} at {}:{}",
                                                     whole_.waiting.front(), file_, line_, place.thread, file, line));
    }
    wait(whole_);
  }

  void sync_lanes(int width) { wait(lanes(width)); }

  void yield() {
    yielded_.push_back(place.thread);
    suspend();
  }

  // Two sets of slots take turns, so that a lane can publish again while slower ones still read.
  const std::byte* exchange(const void* mine, std::size_t bytes, int width) {
    const std::size_t set_bytes = round_up(threads_, 64) * exchange_bytes;
    if (!slots_) slots_ = std::make_unique_for_overwrite<std::byte[]>(4 * set_bytes);
    Barrier& barrier = lanes(width);
    const int lane = place.thread & (width - 1);
    std::byte* const group =
        &slots_[((width > 32 ? 2 : 0) + barrier.rounds % 2) * set_bytes + (place.thread - lane) * exchange_bytes];
    // A lane that has returned publishes nothing, and reading it gives poison.
    if (barrier.waiting.empty()) std::memset(group, static_cast<int>(stream_.poison), width * exchange_bytes);
    if (bytes == 4) {
      std::memcpy(group + lane * exchange_bytes, mine, 4);
    } else {
      std::memcpy(group + lane * exchange_bytes, mine, bytes);
    }
    wait(barrier);
    return group;
  }

 private:
  struct alignas(128) Line {
    std::array<std::byte, 128> bytes;
  };

  static Fiber& home() {
    thread_local Fiber fiber;
    return fiber;
  }

  static std::vector<std::unique_ptr<Fiber>>& idle_fibers() {
    thread_local std::vector<std::unique_ptr<Fiber>> fibers;
    return fibers;
  }

  static std::unique_ptr<Fiber> idle_fiber() {
    if (idle_fibers().empty()) return std::make_unique<Fiber>([] { running->run_new_threads(); });
    std::unique_ptr<Fiber> fiber = std::move(idle_fibers().back());
    idle_fibers().pop_back();
    return fiber;
  }

  DeviceError failure(std::string_view kind, const std::string& details) const {
    return DeviceError{fmt::format("{} in block ({}, {}, {}): {}", kind, index_.x, index_.y, index_.z, details)};
  }

  Barrier& lanes(int width) { return width > 32 ? waves_[place.thread / 64] : halves_[place.thread / 32]; }

  // Goes straight to the next thread, or else home. After a switch the processor mispredicts every return, so there
  // should be few.
  [[gnu::always_inline]] void pass_on(Fiber& own) {
    if (!error_ && !ready_.empty()) {
      place.thread = ready_.back();
      ready_.pop_back();
      current_ = std::move(fibers_[place.thread]);
    } else if (!error_ && started_ < threads_) {
      current_ = idle_fiber();
    }
    Fiber& next = current_ ? *current_ : home();
    if (&next != &own) own.switch_to(next);
  }

  [[gnu::always_inline]] void suspend() {
    pass_on(*(fibers_[place.thread] = std::move(current_)));
    if (is_abandoned_) throw Abandoned();
  }

  [[gnu::always_inline]] void wait(Barrier& barrier) {
    if (std::ssize(barrier.waiting) + 1 == barrier.members) return release(barrier);
    barrier.waiting.push_back(place.thread);
    suspend();
  }

  void release(Barrier& barrier) {
    if (stream_.order == Order::shuffled && stream_.random.chance(0.5)) std::ranges::reverse(barrier.waiting);
    ready_.insert(ready_.end(), barrier.waiting.rbegin(), barrier.waiting.rend());
    barrier.waiting.clear();
    ++barrier.rounds;
  }

  // An exception cannot leave a fiber, so it is carried over to `advance`.
  void run_new_threads() {
    try {
      while (ready_.empty() && started_ < threads_) {
        place.thread = order_[started_++];
        body_(shared_.data());
        for (Barrier* barrier : {&whole_, &lanes(64), &lanes(32)}) {
          --barrier->members;
          if (barrier->members > 0 && std::ssize(barrier->waiting) == barrier->members) release(*barrier);
        }
      }
    } catch (...) {
      error_ = std::current_exception();
    }
    pass_on(*idle_fibers().emplace_back(std::move(current_)));
  }

  int threads_;
  const Body& body_;
  Stream& stream_;
  Grid index_;
  std::vector<int> order_;
  int started_ = 0;
  std::vector<Line> shared_;
  std::unique_ptr<std::byte[]> slots_;
  Barrier whole_;
  const char* file_ = nullptr;  // Where the first thread at the block's barrier came from.
  int line_ = 0;
  std::array<Barrier, most_threads / 64> waves_;
  std::array<Barrier, most_threads / 32> halves_;
  std::vector<int> ready_;
  std::vector<int> yielded_;
  std::vector<std::unique_ptr<Fiber>> fibers_;  // Of suspended threads.
  std::unique_ptr<Fiber> current_;
  std::exception_ptr error_;
  bool is_abandoned_ = false;
};

// While a block waits, others become resident beside it. They start from the lowest, as on a GPU, so that a block that
// waits for an earlier one is soon served.
void run_grid(Stream& stream, Grid grid, int threads, std::size_t shared_bytes, const Body& body) {
  place.grid = grid;
  place.wave_size = stream.wave_size;
  std::vector<Index> order(Index{grid.x} * grid.y * grid.z);
  std::iota(order.begin(), order.end(), 0);
  arrange(order, stream);
  std::vector<bool> has_started(order.size());
  std::list<Block> resident;
  std::list<Block> spare;
  for (std::size_t next = 0, lowest = 0, left = order.size(); left > 0 || !resident.empty();) {
    if (left > 0) {
      while (has_started[order[next]]) ++next;
      while (has_started[lowest]) ++lowest;
      const Index number = resident.empty() ? order[next] : static_cast<Index>(lowest);
      has_started[number] = true;
      --left;
      if (spare.empty()) spare.emplace_back(threads, shared_bytes, body, stream);
      resident.splice(resident.begin(), spare, spare.begin());
      resident.front().start({static_cast<int>(number % grid.x), static_cast<int>(number / grid.x % grid.y),
                              static_cast<int>(number / grid.x / grid.y)});
    }
    for (auto block = resident.begin(); block != resident.end();) {
      const auto current = block++;
      if (current->advance()) spare.splice(spare.begin(), resident, current);
    }
  }
}

}  // namespace

void launch(void* stream, Grid grid, int threads, std::size_t shared_bytes, const Body& body) {
  if (threads < 1 || threads > most_threads || shared_bytes > most_shared_bytes ||
      std::min({grid.x, grid.y, grid.z}) < 1 || std::max(grid.y, grid.z) > 65535) {
    throw DeviceError(fmt::format("invalid launch: grid ({}, {}, {}), {} threads, {} bytes of shared memory", grid.x,
                                  grid.y, grid.z, threads, shared_bytes));
  }
  enqueue(stream, [=] { run_grid(stream_of(stream), grid, threads, shared_bytes, body); });
}

void sync_block(const char* file, int line) { running->sync_all(file, line); }
void sync_lanes(int width) { running->sync_lanes(width); }
void yield() { running->yield(); }
const std::byte* exchange(const void* mine, std::size_t bytes, int width) {
  return running->exchange(mine, bytes, width);
}

}  // namespace radiance::emulator
