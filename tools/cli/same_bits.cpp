#include <fmt/format.h>

#include <algorithm>

#include "case_options.hpp"
#include "kernel_options.hpp"
#include "radiance/core/error.hpp"

namespace radiance::cli {
namespace {

const Kernel& kernel_named(const Backend& backend, const std::string& name) {
  const auto found = std::ranges::find(backend.kernels, name, &Kernel::name);
  if (found == backend.kernels.end())
    throw InputError(fmt::format("there is no kernel '{}'; `radiance-diff kernels` lists them", name));
  return *found;
}

struct SameBitsCommand {
  std::string left, right;
  KernelOptions kernels;
  CaseOptions cases;
  ReportOptions reports;

  int operator()() const {
    const Backend backend = kernels.open(reports, true);
    const Kernel& kernel = kernel_named(backend, left);
    cases.check({kernel});
    KernelRun run = cases.run_of(kernel, {},
                                 fmt::format("radiance-diff same-bits {} {}{}", shell_word(left), shell_word(right),
                                             kernels.words(*backend.device)));
    run.twin = kernel_named(backend, right);
    return deliver_run(reports, run_interruptibly({run}, *backend.device));
  }
};

}  // namespace

void add_same_bits(const Command& root) {
  const Command command = root.subcommand(
      "same-bits", "Run two kernels on the same cases, and say which is nearer the truth where their bits differ");
  const auto same_bits = std::make_shared<SameBitsCommand>();
  command.option("left", same_bits->left, "A kernel, built in or from a plug-in", true);
  command.option("right", same_bits->right, "Another kernel of the same op", true);
  same_bits->kernels.declare(command);
  same_bits->cases.declare(command);
  same_bits->reports.declare(command);
  command.action([same_bits] { return (*same_bits)(); });
}

}  // namespace radiance::cli
