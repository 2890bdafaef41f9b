#include "hdf5.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "radiance/core/error.hpp"

namespace radiance::golden {
namespace {

constexpr std::uint64_t base_seconds = 3;
constexpr std::uint64_t bytes_per_second = 8 << 20;
constexpr std::uint64_t base_memory = 512 << 20;

std::uint64_t address_space_in_use() {
  std::string pages(32, '\0');
  const Descriptor status(open("/proc/self/statm", O_RDONLY | O_CLOEXEC), "measure the memory in use");
  if (read(status, pages.data(), pages.size() - 1) < 0) throw_system_error("measure the memory in use");
  return std::strtoull(pages.c_str(), nullptr, 10) * sysconf(_SC_PAGESIZE);
}

// Whatever the host program set up, these signals end the child, quietly.
void die_quietly() {
  sigset_t fatal;
  sigemptyset(&fatal);
  for (const int number : {SIGPROF, SIGALRM, SIGSEGV, SIGBUS, SIGFPE, SIGABRT}) {
    std::signal(number, SIG_DFL);
    sigaddset(&fatal, number);
  }
  sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
  // A write past `ulimit -f` then fails with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
}

// The last byte says how the work ended. It is written last, so a child that dies leaves none.
enum Ending : char { done = 'd', failed = 'f' };

[[noreturn]] void be_the_child(const std::function<std::string(int)>& work, int message, int scratch) {
  std::string text;
  try {
    die_quietly();
    // An orphan would go on to write a file that nobody removes.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    H5PLset_loading_state(0);
    allow_work_on(0);
    text = work(scratch) + char{done};
  } catch (const std::exception& error) {
    text = std::string(error.what()) + char{failed};
  }
  if (write(message, text.data(), text.size()) != std::ssize(text)) std::abort();
  _exit(0);
}

// HDF5 takes longer to set up than a file does to read, so children inherit it ready. But the first sets it up itself,
// which spares a program that reads one file from also tearing it down.
pid_t fork_for_hdf5() {
  static std::mutex mutex;
  static std::uint64_t forks = 0;
  std::unique_lock lock(mutex);
  if (++forks == 2) H5open();
  if (forks > 1) lock.unlock();
  return fork();
}

}  // namespace

hid_t checked(hid_t status, std::string_view doing) {
  if (status >= 0) return status;
  std::string cause;
  const auto keep_innermost = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &cause);
  // A failed system call comes with a dump of the driver's state; only its ends matter.
  if (const std::size_t quoted = cause.find("error message = '"); quoted != std::string::npos) {
    cause = split(cause, ":,").front() + ": " + split(cause.substr(quoted), "'").at(1);
  }
  if (cause.find("version") != std::string::npos) {
    cause += fmt::format(". It is damaged, or too new for HDF5 {}.{}: write it without libver='latest'", H5_VERS_MAJOR,
                         H5_VERS_MINOR);
  }
  throw InputError(fmt::format("cannot {}: {}", doing, cause));
}

void allow_work_on(std::uint64_t bytes) {
  // Processor time, so that a slow disk or a busy machine does not count. The alarm is for a child that only waits.
  const auto seconds = static_cast<unsigned>(base_seconds + bytes / bytes_per_second);
  const itimerval time{.it_value = {.tv_sec = seconds}};
  setitimer(ITIMER_PROF, &time, nullptr);
  alarm(100 * seconds);
  // A chunk can be as large as its tensor, and is held compressed, inflated with room to spare, and unshuffled.
  rlimit memory{};
  getrlimit(RLIMIT_AS, &memory);
  memory.rlim_cur = std::min<rlim_t>(memory.rlim_max, address_space_in_use() + base_memory + 5 * bytes);
  setrlimit(RLIMIT_AS, &memory);
}

Reply run_in_child(const std::function<std::string(int)>& work, const std::function<bool()>& meanwhile) {
  constexpr std::string_view doing = "start a process for HDF5";
  const Descriptor message(memfd_create("hdf5-message", MFD_CLOEXEC), doing);
  const Descriptor scratch(memfd_create("hdf5-tensors", MFD_CLOEXEC), doing);
  const pid_t child = fork_for_hdf5();
  if (child < 0) throw_system_error(doing);
  if (child == 0) be_the_child(work, message, scratch);
  int status = 0;
  for (pid_t ended = 0; ended == 0 || (ended < 0 && errno == EINTR);) {
    // The child may have been put on this very core, and must not wait for it.
    std::this_thread::yield();
    ended = waitpid(child, &status, meanwhile && meanwhile() ? WNOHANG : 0);
  }
  const int ended_by = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  Bytes reply = map_whole(message);
  if (ended_by == SIGPROF || ended_by == SIGALRM) {
    throw InputError("it is damaged: the HDF5 library did not finish with it in the time allowed");
  }
  if (ended_by == SIGKILL) throw InputError("it does not fit in the memory that is free");
  if (ended_by != 0 || reply.size == 0) throw InputError("it is damaged: the HDF5 library crashed on it");
  const char ending = reply.text().back();
  --reply.size;
  if (ending != done) throw InputError(std::string(reply.text()));
  return {reply, map_whole(scratch)};
}

}  // namespace radiance::golden
