// What a worker tells its parent through shared memory, so that the parent can time it and explain its death.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>

#include "radiance/core/kernel.hpp"

namespace radiance {

struct Board {
  struct Area {
    std::array<char, 32> name;
    std::intptr_t begin;
    std::intptr_t end;
  };

  std::atomic<pid_t> thread = 0;
  std::atomic<Index> watches = 0;  ///< Counts each start and each end, so it is odd while a kernel runs.
  std::atomic<double> work = 0;    ///< Of the running launches, in elements.
  std::atomic<bool> is_building = false;
  std::atomic<std::intptr_t> fault_address = -1;
  std::array<Area, 64> areas{};
  std::size_t area_count = 0;

  /// Makes this the board of the calling thread's process, and has memory faults write their address to it.
  void adopt();
  /// "4 bytes past the end of x", or nothing if there was no memory fault.
  std::string describe_fault() const;
};

/// Marks the time during which kernels run. Outside a worker it does nothing.
class Watch {
 public:
  explicit Watch(double work);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  /// Names memory that the kernels are about to use.
  static void name(std::string_view name, const std::byte* begin, Index bytes);
};

}  // namespace radiance
