#pragma once

#include <functional>
#include <memory>

#include "radiance/check/verdict.hpp"
#include "radiance/core/device.hpp"

namespace radiance {

struct Isolation {
  /// By default one per core, if the device allows. With 0, kernels run in this process, as a debugger wants.
  std::optional<Index> workers;
  /// The seconds after which a small launch counts as hung. Large ones get more. By default 2 on the emulator, else 20.
  std::optional<double> timeout;
  /// Asked while waiting. If it says yes, the wait ends with Interrupted.
  std::function<bool()> should_stop;
  /// Told whenever a kernel has cost a worker its life. What it throws ends the wait.
  std::function<void()> on_death;
  /// Whether each request gets a fresh process.
  bool is_single_use = false;
};

struct Interrupted {};

/// Thrown by a kernel to end the whole run, as a test framework's skip does. It is no verdict on the kernel.
struct Escape {
  std::string cause;
};

/// Forked processes that turn requests into verdicts. A crash or a hang in one becomes the verdict on that request, and
/// a fresh process takes its place. They see the caller's memory as it was at some time after construction, and the
/// caller sees none of their changes.
class Workers {
 public:
  using Serve = std::function<Verdict(const std::string& request)>;
  using Ticket = Index;

  Workers(Device& device, Serve serve, Isolation isolation = {});
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  /// How many requests can run at once.
  Index width() const;
  /// Whether a kernel in this very process has left the device unusable.
  bool has_lost_device() const;

  /// `time_scale` scales the timeout.
  Ticket submit(std::string request, double time_scale = 1);
  /// Work is handed out only during this call. If `serve` threw, so does this: an InputError, a NoDevice and an Escape
  /// keep their type.
  Verdict wait(Ticket ticket);
  void cancel(Ticket ticket);
  Verdict run(std::string request, double time_scale = 1) { return wait(submit(std::move(request), time_scale)); }

  /// What the process that gave the latest verdict had served before, in order.
  std::vector<std::string> earlier_requests() const;
  /// The verdict on the last of these, served in order by a new process. None if there can be no such process.
  std::optional<Verdict> run_afresh(const std::vector<std::string>& requests, double time_scale = 1);

 private:
  class Pool;
  std::unique_ptr<Pool> pool_;
};

/// How to see a failure again.
struct Rerun {
  std::vector<std::string> requests;  ///< To be served in order by one process. The one that failed comes last.
  bool is_confirmed = false;
  std::string note;  ///< Empty if it fails alone.
};

/// Tries a request that has just failed in fresh processes: alone, or else after as few of the `earlier` requests as
/// will do. None if there can be no fresh process.
std::optional<Rerun> find_rerun(Workers& workers, const std::string& request, std::vector<std::string> earlier,
                                const std::function<bool(const Verdict&)>& fails);

/// Each rerun takes a new process, so a kernel's later failures get none.
inline constexpr Index most_reruns = 20;

/// Runs one task in a worker of its own.
Verdict isolate(Device& device, const std::function<Verdict()>& task, const Isolation& isolation = {});

bool is_hang(const Verdict& verdict);

/// Whether the device still answers after a kernel has faulted.
bool is_usable(Device& device);

/// In a worker, from any thread: the watchdog's clock runs 30 times slower while a kernel is compiled or loaded.
void set_building(bool is_building);

}  // namespace radiance
