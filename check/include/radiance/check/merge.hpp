#pragma once

#include "radiance/check/report.hpp"

namespace radiance {

struct ShardReport {
  std::string path;  ///< For messages.
  Report report;
};

/// Joins the shards of one run, given in any order, with the cases in the order of an unsharded run. Throws an
/// InputError if a shard is missing, repeated or of another run.
Report merge(std::vector<ShardReport> shards);

}  // namespace radiance
