#include <cstring>
#include <numeric>

#include "kernels.hpp"
#include "radiance/core/error.hpp"

namespace radiance::test {
namespace {

using emulator::place;

void launch(const Settings& settings, int blocks, int threads, const std::function<void(void*)>& body) {
  emulated().device->configure(settings);
  emulator::launch(emulated().device->stream(), {blocks}, threads, 1024, body);
}

std::string error_of(int threads, const std::function<void(void*)>& body) {
  try {
    launch({}, 1, threads, body);
    return "no error";
  } catch (const DeviceError& error) {
    return error.what();
  }
}

std::vector<int> visits(const Settings& settings) {
  std::vector<int> order;
  launch(settings, 4, 96, [&](void*) { order.push_back(place.block.x * 96 + place.thread); });
  return order;
}

TEST(Emulator, EveryOrderRunsEachThreadOnceAndFollowsItsSeed) {
  std::vector<int> forward(4 * 96);
  std::iota(forward.begin(), forward.end(), 0);
  EXPECT_EQ(visits({}), forward);
  EXPECT_EQ(visits({{"thread_order", "reverse"}}), std::vector(forward.rbegin(), forward.rend()));
  const std::vector<int> shuffled = visits({{"thread_order", "shuffled"}, {"seed", "1"}});
  EXPECT_TRUE(std::ranges::is_permutation(shuffled, forward));
  EXPECT_EQ(visits({{"thread_order", "shuffled"}, {"seed", "1"}}), shuffled);
  EXPECT_NE(visits({{"thread_order", "shuffled"}, {"seed", "2"}}), shuffled);
}

TEST(Emulator, AMissingBarrierShowsInReverseOrder) {
  const auto stale_reads = [](const char* order, bool has_barrier) {
    int count = 0;
    launch({{"thread_order", order}}, 1, 128, [&](void* shared) {
      int* const first = static_cast<int*>(shared);
      if (place.thread == 0) *first = 7;
      if (has_barrier) emulator::sync_block();
      count += *first != 7 ? 1 : 0;
    });
    return count;
  };
  EXPECT_EQ(stale_reads("forward", false), 0);
  EXPECT_EQ(stale_reads("reverse", false), 127);
  EXPECT_EQ(stale_reads("reverse", true), 0);
}

TEST(Emulator, SharedMemoryIsPoisonedForEachBlock) {
  for (const auto& [poison, byte] : {std::pair{"nan", 0xFF}, {"huge", 0x7F}}) {
    std::vector<int> found;
    launch({{"poison", poison}}, 2, 1,
           [&](void* shared) { found.push_back(std::exchange(*static_cast<unsigned char*>(shared), 0)); });
    EXPECT_EQ(found, std::vector(2, byte));
  }
}

TEST(Emulator, ALaneThatHasReturnedGivesPoison) {
  int neighbour = 0;
  launch({}, 1, 32, [&](void*) {
    const int mine = 5;
    for (int round = 0; round < (place.thread == 1 ? 2 : 3); ++round) {
      const std::byte* const lanes = emulator::exchange(&mine, sizeof mine, 32);
      if (place.thread == 0) std::memcpy(&neighbour, lanes + emulator::exchange_bytes, sizeof neighbour);
    }
  });
  EXPECT_EQ(neighbour, -1);
}

TEST(Emulator, BarriersThatDivergeOrDeadlockAreErrorsAndLeaveItUsable) {
  const auto skips_a_barrier = [](void*) {
    if (place.thread < 40) emulator::sync_block();
    emulator::sync_block();
  };
  EXPECT_TRUE(mentions(error_of(64, skips_a_barrier), "divergent barrier"));
  EXPECT_TRUE(mentions(
      error_of(32, [](void*) { place.thread < 7 ? emulator::sync_block() : emulator::sync_lanes(32); }), "deadlock"));
  const auto returns_early = [](void*) {
    if (place.thread < 40) emulator::sync_block();
  };
  EXPECT_EQ(error_of(64, returns_early), "no error");
}

TEST(Emulator, BlocksThatWaitForEachOtherFinishInEveryOrder) {
  for (const char* order : {"forward", "reverse", "shuffled"}) {
    int arrived = 0;
    int left = 0;
    launch({{"thread_order", order}}, 9, 33, [&](void*) {
      if (place.thread == 0) ++arrived;
      while (place.thread == 0 && arrived < 9) emulator::yield();
      emulator::sync_block();
      left += arrived == 9 ? 1 : 0;
    });
    EXPECT_EQ(left, 9 * 33) << order;
  }
}

TEST(Emulator, AGraphRunsOnlyWhenReplayed) {
  Device& device = *emulated().device;
  int runs = 0;
  const std::function<void()> graph =
      device.capture([&] { emulator::launch(device.stream(), {}, 1, 0, [&](void*) { ++runs; }); });
  EXPECT_EQ(runs, 0);
  graph();
  graph();
  EXPECT_EQ(runs, 2);
}

}  // namespace
}  // namespace radiance::test
