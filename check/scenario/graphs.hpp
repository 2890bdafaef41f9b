#pragma once

#include <map>

#include "../run/device_buffers.hpp"

namespace radiance::scenario {

/// Launches one kernel as a server with graphs does: the first call of each shape runs directly and is then captured,
/// and later calls of that shape are replays on the same memory.
class Graphs {
 public:
  Graphs(const Kernel& kernel, Device& device) : kernel_(kernel), device_(device) {}

  Trial run(Fixture fixture, const JudgeOptions& options);

 private:
  struct Graph {
    DeviceBuffers buffers;
    Scratch scratch;
    std::function<void()> replay;  ///< Empty if the kernel cannot be captured.

    Graph(const LaidOut& laid_out, const Kernel& kernel, Device& device);
  };

  Trial replay(Graph& graph, const Fixture& fixture, JudgeOptions options);

  const Kernel& kernel_;
  Device& device_;
  std::map<std::map<std::string, Shape>, Graph> captured_;
};

}  // namespace radiance::scenario
