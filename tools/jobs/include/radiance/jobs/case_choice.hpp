#pragma once

#include "radiance/check/run.hpp"

namespace radiance {

/// Of a time such as 90s, 10m or 2h. A bare number is seconds. Throws an InputError.
double parse_seconds(const std::string& text);

/// A user's choice of cases, from a command line or from Python. What is left empty takes its default.
struct CaseChoice {
  std::optional<Index> cases, seed, tensor_parallel, tokens, failure_limit;
  std::string model;                     ///< A built-in name, or the path of a config.json or of its folder.
  std::string shard;                     ///< K/N
  std::vector<std::string> lines;        ///< To be run in order, instead of generated cases.
  std::vector<std::string> assignments;  ///< NAME=VALUE. With several ops, each takes the settings that it has.
  bool skips_shrinking = false;
  bool skips_far_offsets = false;
  std::string budget;      ///< A time such as 90s, 10m or 2h.
  bool is_on_gpu = false;  ///< For a device whose back end does not say so.

  /// The assignments that concern this op.
  Narrowing narrowing(const Op& op) const;
  /// The assignments, and else the model's shapes for one call.
  Narrowing with_preset(const Op& op) const;
  /// Throws an InputError for a setting that none of the ops has.
  void check_assignments(const std::vector<std::string>& ops) const;
  /// Throws an InputError for a value that makes no sense.
  KernelRun plan(const Kernel& kernel) const;
};

}  // namespace radiance
