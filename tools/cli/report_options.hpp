#pragma once

#include <cstdio>

#include "command.hpp"
#include "radiance/check/report.hpp"

namespace radiance::cli {

struct ReportOptions {
  /// Each a path, "-" for standard output, or empty.
  std::string json, junit, html;

  /// prepare_reports has checked the paths by then.
  void declare(const Command& command);
  /// Whether a report was asked for that shows heat maps.
  bool wants_detail() const { return !html.empty(); }
  /// Whether a report was asked for that names every passing call.
  bool wants_every_result() const { return !json.empty() || !junit.empty() || !html.empty(); }
  /// Standard output, unless a report goes there.
  std::FILE* text_stream() const { return contains({json, junit, html}, "-") ? stderr : stdout; }
  /// Prints the report, writes the files asked for, and returns the exit code.
  int deliver(const Report& report) const;
  /// The same, for a command that has a text and a JSON form of its own.
  int deliver(const Report& report, const std::string& text, const std::string& json_text) const;
};

/// Shows the progress of a long job on standard error.
void show_state(const std::string& state, double share);
/// The same for a count of calls.
void show_progress(Index done, Index total);

}  // namespace radiance::cli
