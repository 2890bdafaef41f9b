#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <random>

#include "formats/bytes.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"

namespace radiance {

namespace fs = std::filesystem;
using namespace golden;

namespace {

/// Removes a file at the end of its scope, or before a signal ends the process. Other threads wait their turn.
class Remover {
 public:
  explicit Remover(const fs::path& path) : turn_(mutex) {
    doomed = path.c_str();
    constexpr std::array harmless{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    for (int number = 1; number < NSIG; ++number) {
      struct sigaction before{};
      const bool is_default = sigaction(number, nullptr, &before) == 0 && before.sa_handler == SIG_DFL;
      if (is_default && std::ranges::count(harmless, number) == 0 && std::signal(number, remove_and_die) != SIG_ERR)
        taken_.push_back(number);
    }
  }
  Remover(const Remover&) = delete;
  Remover& operator=(const Remover&) = delete;
  ~Remover() {
    unlink(doomed);
    for (const int number : taken_) std::signal(number, SIG_DFL);
  }

 private:
  static void remove_and_die(int number) {
    unlink(doomed);
    std::signal(number, SIG_DFL);
    std::raise(number);
  }

  static inline std::mutex mutex;
  static inline std::atomic<const char*> doomed;
  std::lock_guard<std::mutex> turn_;
  std::vector<int> taken_;
};

}  // namespace

void write_atomically(const fs::path& path, Existing existing, const std::function<void(const fs::path&)>& write,
                      Purpose purpose) {
  const std::string doing = "write " + path.string();
  const fs::path temporary = path.parent_path() / fmt::format(".{}-{:08x}.tmp", getpid(), std::random_device()());
  const mode_t mode = purpose == Purpose::fixture ? 0666 : 0600;
  const Remover remover(temporary);
  const Descriptor file(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode), doing);
  write(temporary);
  // Unlike rename, link fails if the name is taken.
  const auto move = existing == Existing::replace ? rename : link;
  if (fsync(file) == 0 && move(temporary.c_str(), path.c_str()) == 0) return;
  if (errno == EEXIST) throw InputError(fmt::format("{} exists already; --force replaces it", path.string()));
  throw_system_error(doing);
}

}  // namespace radiance
