// Calls of a kernel, saved as captures. No file is ever overwritten.
#pragma once

#include <filesystem>

#include "radiance/check/run.hpp"

namespace radiance {

/// Runs the cases in order in a fresh worker, and saves the last. If the kernel crashes, the outputs are saved as they
/// were before. Throws Decline if the kernel does.
Verdict record_case(const Kernel& kernel, const std::vector<Case>& cases, const std::filesystem::path& path,
                    Settings meta, Device& device, const RunOptions& options);

/// Makes the folder, and throws an InputError unless a capture can be written there.
void prepare_failure_folder(const std::filesystem::path& folder);

/// Saves each shrunk failure, or each failure of a run that does not shrink, and notes where in its verdict. A twin's
/// results go into a file of their own.
void save_failures(Report& report, const std::vector<KernelRun>& runs, const std::filesystem::path& folder,
                   Device& device);

}  // namespace radiance
