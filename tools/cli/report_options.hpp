#pragma once

#include "command.hpp"
#include "radiance/check/report.hpp"

namespace radiance::cli {

struct ReportOptions {
  std::string json;

  void declare(const Command& command);
  /// Whether a report was asked for that shows heat maps.
  bool wants_detail() const { return false; }
  /// Prints the report, writes the files asked for, and returns the exit code.
  int deliver(const Report& report) const;
};

}  // namespace radiance::cli
