// Judging and comparing recorded calls by the thousand.
#pragma once

#include <filesystem>

#include "radiance/check/judge.hpp"
#include "radiance/check/report.hpp"

namespace radiance {

using Paths = std::vector<std::filesystem::path>;

/// The call that a file holds. Leading axes fold into rows, and a one-element input named as a parameter is that
/// parameter. Throws an InputError as Call does, and if a parameter or an optional operand lies in the wrong place.
Call recorded_call(Capture capture);
bool gives_param(const Capture& capture, const std::string& name);
/// If the verdict on `call` is a failure, adds a note of the parameters that `capture` left to their defaults.
void note_defaults(const Capture& capture, const Call& call, Verdict& verdict);

/// Judges `call`, which is of `capture`, as on the hardware that it was recorded on. A failure names the parameters
/// that were left to their defaults, and says whether that platform is known to give the recipe that it matches.
Verdict judge_recorded(const Capture& capture, const Call& call, JudgeOptions options);
/// The JudgeOptions::profile of the hardware that a capture's meta names.
std::string recorded_profile(const Settings& meta);

/// How recorded calls are reached. Both functions may be called from any thread, `progress` by one at a time.
struct Recordings {
  /// Such as read_capture. What it throws makes the file unreadable.
  std::function<Capture(const std::filesystem::path&)> read;
  std::function<void(Index done, Index total)> progress;
  /// If not, the passes of a long folder are only counted, in Report::unlisted.
  bool lists_passes = true;
};

/// The results are in the order in which the server made the calls, and otherwise in the order given.
Report check_captures(const Paths& files, const Recordings& recordings, const JudgeOptions& options = {});

/// Two captures, in Result::differences. If they are calls of a known op, what it leaves free is not compared. With an
/// empty op, `outputs` are plain tensors.
Result compare_captures(const Capture& left, const Capture& right, const CompareOptions& options = {});

/// One side of a comparison: a folder and its captures, or no folder and one file.
struct Side {
  std::filesystem::path folder;
  Paths files;
  bool is_cut_short = false;
};

/// Lines calls up by rank, step, layer and op, or else by file name. A call without a partner is a difference,
/// unless the other side was cut short before it.
Report compare_sides(const Side& left, const Side& right, const Recordings& recordings,
                     const CompareOptions& options = {});

}  // namespace radiance
