#include "report_options.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>

#include "radiance/core/error.hpp"
#include "radiance/golden/destination.hpp"
#include "radiance/jobs/progress.hpp"

namespace radiance::cli {
namespace {

const auto program_start = std::chrono::steady_clock::now();

bool is_terminal(std::FILE* stream) {
  const char* const kind = std::getenv("TERM");
  return isatty(fileno(stream)) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

bool takes_colour(std::FILE* stream) {
  const char* const refusal = std::getenv("NO_COLOR");
  return is_terminal(stream) && (refusal == nullptr || *refusal == '\0');
}

}  // namespace

void ReportOptions::declare(const Command& command) {
  const auto option = [&](const std::string& flag, std::string& target, const std::string& format) {
    const auto take = [&target](const std::string& path) { target = path; };
    command.option(flag, take, "Write the report as " + format + " to this file, or - for standard output");
  };
  option("--json", json, "JSON");
  option("--junit", junit, "JUnit XML");
  option("--html", html, "one HTML page with heat maps");
}

int ReportOptions::deliver(const Report& report) const {
  return deliver(report, to_text(report), json.empty() ? "" : to_json(report));
}

int ReportOptions::deliver(const Report& report, const std::string& text, const std::string& json_text) const {
  // A closed pipe or a limit on file size is then a failed write like any other.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::FILE* const stream = text_stream();
  // Where the text goes elsewhere, unreadable input is still an error to be seen.
  if (stream == stdout && !(is_terminal(stdout) && is_terminal(stderr))) {
    for (const Result& result : report.results) {
      if (result.verdict.status != Status::unreadable) continue;
      fmt::print(stderr, "radiance-diff: {}\n", printable(result.subject + ": " + join(result.verdict.notes, "; ")));
    }
  }
  int exit_code = report.exit_code();
  // One report that cannot be written does not cost the others.
  const auto write = [&](const std::string& path, const std::string& content) {
    try {
      write_text(path, content);
    } catch (const InputError& error) {
      fmt::print(stderr, "radiance-diff: {}\n", printable(error.what()));
      exit_code = 2;
    }
  };
  const std::string shown = takes_colour(stream) ? coloured(text) : text;
  if (stream == stdout) {
    write("-", shown);
  } else {
    std::fputs(shown.c_str(), stream);
  }
  if (!json.empty()) write(json, json_text);
  if (!junit.empty()) write(junit, to_junit(report));
  if (!html.empty()) write(html, to_html(report));
  return exit_code;
}

void show_state(const std::string& state, double share) {
  static ProgressLine line(is_terminal(stderr));
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - program_start;
  std::fputs(line.update(spent.count(), state, share).c_str(), stderr);
}

void show_progress(Index done, Index total) {
  show_state(fmt::format("{} of {} calls", done, total),
             done < total ? static_cast<double>(done) / static_cast<double>(total) : 1);
}

}  // namespace radiance::cli
