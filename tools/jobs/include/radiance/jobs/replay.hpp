#pragma once

#include "radiance/check/run.hpp"
#include "radiance/jobs/progress.hpp"

namespace radiance {

struct ReplayOptions {
  /// A fixture's own recipe and ULP limit apply where neither these nor the kernel give one.
  JudgeOptions judge;
  Isolation isolation;
  /// Whether a capture of an op that no kernel is for gets a result, or is only counted in a note.
  bool lists_other_ops = true;
  /// The command that replays these files, in order, with this kernel.
  std::function<std::string(const Kernel&, const std::vector<std::string>& files)> rerun;
  /// For a folder of fixtures: a file that no kernel takes is not green, and a kernel may decline what another takes.
  bool needs_every_file = false;
  ShowProgress show_progress;
};

/// Runs each kernel on the recorded inputs and strides of each capture of its op among files and folders.
Report replay_captures(const std::vector<Kernel>& kernels, const std::vector<std::string>& paths, Device& device,
                       const ReplayOptions& options);

}  // namespace radiance
