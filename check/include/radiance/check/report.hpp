#pragma once

#include <set>

#include "radiance/check/tensor_diff.hpp"
#include "radiance/check/verdict.hpp"
#include "radiance/core/settings.hpp"

namespace radiance {

/// A failing case made as small as it would go.
struct Shrunk {
  std::string line;
  Verdict verdict;
};

/// The verdict on one case or one file.
struct Result {
  std::string op;
  std::string kernel;   ///< Empty for a recorded call.
  std::string subject;  ///< A case line or a path.
  bool recorded = false;
  Verdict verdict;
  std::optional<Shrunk> shrunk;
  std::string rerun;  ///< A command.
  Settings meta;
  std::string bad_input;  ///< What was wrong with a recorded call's inputs before the kernel ran, if anything.
  std::string other;      ///< Of a comparison: the path that `subject` was compared with.
  std::vector<Difference> differences;
};

/// Passing calls that were counted and then forgotten, so that a long folder takes no more memory than a short one.
struct Passes {
  Index count = 0;
  double margin = 1;
  Basis basis = Basis::exact;          ///< The weakest.
  std::map<std::string, Index> notes;  ///< How many had each note. Past a limit, further ones are counted as one.
  std::map<std::string, Index> unchecked;
  std::set<Index> layers;

  /// `times` is -1 to take a pass back.
  void add(const Verdict& verdict, Index times = 1);
};

/// Part `index` of `count` of a run, from 1. It takes every count-th case of each kernel.
struct Shard {
  Index index = 1;
  Index count = 1;
  std::string run;  ///< What the shards of one run have in common.
};

struct Report {
  std::string device;  ///< Empty if no kernel ran.
  std::vector<Result> results;
  Shard shard;
  /// By kernel, then by feature such as "x unaligned": how many cases had it and passed. 0 marks a gap.
  std::map<std::string, std::map<std::string, Index>> coverage;
  std::map<std::string, Passes> unlisted;  ///< By op.
  std::vector<std::string> notes;          ///< About the whole run or folder.
  bool is_cut_short = false;               ///< Some of the work is missing, so no failure is not yet a pass.
  /// Of a recording that kept count: how many of the program's calls no binding covered, by name.
  std::optional<std::map<std::string, Index>> not_seen;
  std::set<Index> layers;  ///< Those that ran in the recorded program, with or without captures.

  Index count(Status status) const;
  /// Why the report is not green even if nothing failed, such as "KERNEL passed no case".
  std::vector<std::string> shortfalls() const;
  /// By rule that could not be checked, in how many passes.
  std::map<std::string, Index> unchecked() const;
  /// The entries for --accept with which every coarse result passes.
  std::vector<std::string> to_accept() const;
  /// 1: a wrong or coarse result. 2: unreadable input. 3: a shortfall. 0: none of these.
  int exit_code() const;
  bool ok() const { return exit_code() == 0; }
};

/// The first recorded call that is wrong or was given bad input; failing that, the first coarse one; or null.
const Result* first_bad_call(const Report& report);

/// Text from files or kernels, made safe for a terminal: valid UTF-8, with control characters spelt out.
std::string printable(std::string_view text);
/// One word of a POSIX shell command.
std::string shell_word(std::string_view text);

std::string to_text(const Result& result);
/// Failures in full, then one line per kernel or file, then the totals.
std::string to_text(const Report& report);
/// Colours the status words of such a text.
std::string coloured(std::string_view text);
std::string to_json(const Report& report);
std::string to_junit(const Report& report);
/// One page that needs no other file and runs no script.
std::string to_html(const Report& report);

}  // namespace radiance
