#include "worker_process.hpp"

#include <fmt/format.h>
#include <malloc.h>
#include <omp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <system_error>
#include <thread>
#include <utility>

#include "radiance/core/error.hpp"
#include "radiance/core/shared_memory.hpp"

namespace radiance {
namespace {

constexpr double building_allowance = 30;

void require(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "cannot start a worker process");
}

protocol::Reply reply_of(const std::function<Verdict()>& task) {
  try {
    return {task()};
  } catch (const InputError& error) {
    return {{}, protocol::Error::input, error.what()};
  } catch (const NoDevice& error) {
    return {{}, protocol::Error::no_device, error.what()};
  } catch (const Escape& escape) {
    return {{}, protocol::Error::escape, escape.cause};
  } catch (const std::exception& error) {
    return {{}, protocol::Error::other, error.what()};
  }
}

void serve_requests(int socket, Board& board, Device& device, const Workers::Serve& serve) {
  protocol::Reply reply = reply_of([&] {
    device.stream();
    return Verdict();
  });
  // Opening the device may have replaced signal handlers.
  board.adopt();
  protocol::Request request;
  while (protocol::send(socket, reply) && !reply.is_last && protocol::receive(socket, request)) {
    omp_set_num_threads(static_cast<int>(request.threads));
    reply = reply_of([&] { return serve(request.text); });
    reply.is_last = (reply.verdict.is_wrong() || reply.error != protocol::Error::none) && !is_usable(device);
    std::fflush(nullptr);
  }
}

[[noreturn]] void become_worker(pid_t parent, int socket, Board& board, Device& device, const Workers::Serve& serve) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(0);
  // In a group of its own, it ends together with what it starts, and Ctrl-C is left to the parent.
  setpgid(0, 0);
  std::signal(SIGTTOU, SIG_IGN);
  // What a kernel prints must not end up in a report on standard output.
  dup2(STDERR_FILENO, STDOUT_FILENO);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  // A kernel that calls exit() must not run the parent's exit handlers.
  on_exit([](int status, void*) { _exit(status); }, nullptr);
  // Buffers are then reused from case to case, rather than mapped and faulted in anew.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  // A thread's heaps are 64 MiB each, and glibc unmaps one that falls empty unless this is larger.
  mallopt(M_TOP_PAD, 128 << 20);
  // OpenMP's threads do not survive a fork, but its pool belongs to the thread that forked. A new thread gets a new
  // one.
  std::thread([&] {
    serve_requests(socket, board, device, serve);
    _exit(0);
  }).join();
  _exit(0);
}

// The seconds that a thread has been ready to run but without a core; 0 where the kernel does not say.
double scheduling_delay(pid_t process, pid_t thread) {
  double running = 0;
  double waiting = 0;
  std::ifstream(fmt::format("/proc/{}/task/{}/schedstat", process, thread)) >> running >> waiting;
  return waiting * 1e-9;
}

}  // namespace

bool is_usable(Device& device) {
  try {
    device.synchronize();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

WorkerProcess::WorkerProcess(Device& device, const Workers::Serve& serve) : board_(shared_with_children<Board>()) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  // Otherwise the child would write what is buffered a second time.
  std::fflush(nullptr);
  const pid_t parent = getpid();
  process_ = device.fork_worker();
  if (process_ == 0) become_worker(parent, ends[1], *board_, device, serve);
  close(ends[1]);
  socket_ = ends[0];
  if (process_ < 0) close(socket_);
  require(process_ > 0);
  setpgid(process_, process_);
}

WorkerProcess::~WorkerProcess() {
  kill();
  if (process_ > 0) cause_of_death();
  close(socket_);
}

void WorkerProcess::kill() const {
  if (process_ > 0) killpg(process_, SIGKILL);
}

std::string WorkerProcess::cause_of_death() {
  int status = 0;
  while (waitpid(process_, &status, 0) < 0 && errno == EINTR) {
  }
  process_ = -1;
  const std::string who = board_->watches % 2 == 1 ? "the kernel" : "outside any launch, the worker";
  if (!WIFSIGNALED(status)) return fmt::format("{} ended the process with exit code {}", who, WEXITSTATUS(status));
  const std::string fault = board_->describe_fault();
  return fmt::format("{} died of signal {} ({}){}", who, WTERMSIG(status), strsignal(WTERMSIG(status)),
                     fault.empty() ? "" : ": it touched memory " + fault);
}

double WorkerProcess::kernel_seconds() {
  const Index watch = board_->watches;
  const auto now = std::chrono::steady_clock::now();
  if (watch != std::exchange(timed_watch_, watch) || watch % 2 == 0) {
    last_look_ = now;
    last_delay_.reset();
    return seconds_ = 0;
  }
  const double passed = std::chrono::duration<double>(now - last_look_).count();
  if (passed < 0.01) return seconds_;
  const double delay = scheduling_delay(process_, board_->thread);
  // A long silence means that this process was stopped too, as by Ctrl-Z.
  if (last_delay_)
    seconds_ += (std::min(passed, 0.5) - (delay - *last_delay_)) / (board_->is_building ? building_allowance : 1);
  last_look_ = now;
  last_delay_ = delay;
  return seconds_;
}

}  // namespace radiance
