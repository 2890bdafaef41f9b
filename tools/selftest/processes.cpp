#include "processes.hpp"

#include <omp.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <memory>
#include <system_error>

namespace radiance::selftest {
namespace {

struct Child {
  Index index;
  std::shared_ptr<std::FILE> answer;
};

[[noreturn]] void fail(const char* what) { throw std::system_error(errno, std::generic_category(), what); }

[[noreturn]] void serve(const Child& child, const std::function<std::string(Index)>& work) {
  const rlimit no_core_files{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  omp_set_num_threads(1);
  try {
    const bool is_written = std::fputs(work(child.index).c_str(), child.answer.get()) >= 0;
    _exit(is_written && std::fflush(child.answer.get()) == 0 ? 0 : 1);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "selftest: %s\n", error.what());
    _exit(1);
  }
}

std::string contents(std::FILE* file) {
  std::fseek(file, 0, SEEK_END);
  std::string text(std::ftell(file), '\0');
  std::rewind(file);
  text.resize(std::fread(text.data(), 1, text.size(), file));
  return text;
}

double seconds(timeval time) { return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec); }

}  // namespace

void in_processes(Index count, Index jobs, const std::function<std::string(Index)>& work,
                  const std::function<void(Index, const Answer&)>& take) {
  std::map<pid_t, Child> running;
  for (Index next = 0; next < count || !running.empty();) {
    if (next < count && std::ssize(running) < jobs) {
      std::FILE* const file = std::tmpfile();
      if (file == nullptr) fail("cannot create a temporary file");
      const Child child{next++, {file, [](std::FILE* opened) { std::fclose(opened); }}};
      std::fflush(nullptr);
      const pid_t id = fork();
      if (id < 0) fail("cannot start a process");
      if (id == 0) serve(child, work);
      running.emplace(id, child);
      continue;
    }
    int status = 0;
    rusage usage{};
    const pid_t id = wait4(-1, &status, 0, &usage);
    if (id < 0 && errno != EINTR) fail("cannot wait for a process");
    if (const auto done = running.extract(id)) {
      take(done.mapped().index, {status == 0 ? std::optional(contents(done.mapped().answer.get())) : std::nullopt,
                                 seconds(usage.ru_utime) + seconds(usage.ru_stime)});
    }
  }
}

}  // namespace radiance::selftest
