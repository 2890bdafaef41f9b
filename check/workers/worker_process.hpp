#pragma once

#include <chrono>

#include "protocol.hpp"
#include "radiance/check/workers.hpp"
#include "watchdog.hpp"

namespace radiance {

/// One forked worker, seen from its parent. Its first reply is an empty one, which says that it has opened the device.
class WorkerProcess {
 public:
  WorkerProcess(Device& device, const Workers::Serve& serve);
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  int socket() const { return socket_; }
  void kill() const;
  /// Waits for the process, which has closed its socket, and says how it ended.
  std::string cause_of_death();

  /// The seconds that the running kernel has had. Time spent waiting for a core does not count, so that a loaded
  /// machine causes no false alarm. It is measured between calls, which should be frequent.
  double kernel_seconds();
  /// Of the running kernel, in elements.
  double kernel_work() const { return board_->work; }

 private:
  std::shared_ptr<Board> board_;
  pid_t process_ = -1;
  int socket_ = -1;

  Index timed_watch_ = 0;
  std::chrono::steady_clock::time_point last_look_;
  std::optional<double> last_delay_;
  double seconds_ = 0;
};

}  // namespace radiance
