#include "report_options.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "radiance/core/error.hpp"
#include "text_files.hpp"

namespace radiance::cli {
namespace {

namespace fs = std::filesystem;

bool is_terminal(std::FILE* stream) {
  const char* const kind = std::getenv("TERM");
  return isatty(fileno(stream)) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

bool takes_colour(std::FILE* stream) {
  const char* const refusal = std::getenv("NO_COLOR");
  return is_terminal(stream) && (refusal == nullptr || *refusal == '\0');
}

std::string write_failure(const std::string& path) {
  return fmt::format("cannot write {}: {}", path, std::strerror(errno));
}

// Leaves the path as it was.
void check_writable(const std::string& flag, const std::string& path) {
  if (fs::is_directory(path)) throw InputError(fmt::format("cannot write {}: it is a folder", path));
  if (!fs::exists(fs::symlink_status(path))) {
    const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (descriptor < 0) throw InputError(write_failure(path));
    close(descriptor);
    unlink(path.c_str());
    return;
  }
  // `check --json *.h5` must not overwrite the first capture.
  if (contains({".h5", ".hdf5", ".safetensors", ".npy", ".npz", ".pt", ".bin", ".raw"},
               lower_case(fs::path(path).extension().string()))) {
    throw InputError(fmt::format("{} would overwrite {}; it takes the report's file name, or -", flag, path));
  }
  if (access(path.c_str(), W_OK) != 0 && errno != ENOENT) throw InputError(write_failure(path));
}

}  // namespace

void ReportOptions::declare(const Command& command) {
  const auto option = [&](const std::string& flag, std::string& target, const std::string& format) {
    const auto take = [this, flag, &target](const std::string& path) {
      if (!path.empty() && contains({json, junit, html}, path))
        throw InputError(fmt::format("two reports cannot both go to {}", path == "-" ? "standard output" : path));
      if (path != "-") check_writable(flag, path);
      target = path;
    };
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
  std::FILE* const stream = text_stream();
  // Where the text goes elsewhere, unreadable input is still an error to be seen.
  if (stream == stdout && !(is_terminal(stdout) && is_terminal(stderr))) {
    for (const Result& result : report.results) {
      if (result.verdict.status != Status::unreadable) continue;
      fmt::print(stderr, "radiance-diff: {}\n", printable(result.subject + ": " + join(result.verdict.notes, "; ")));
    }
  }
  fmt::print(stream, "{}", takes_colour(stream) ? coloured(text) : text);
  std::fflush(stream);

  int exit_code = report.exit_code();
  // One report that cannot be written costs neither the others nor the news of a wrong result.
  const auto write = [&](const std::string& path, const std::string& content) {
    try {
      write_text(path, content);
    } catch (const InputError& error) {
      fmt::print(stderr, "radiance-diff: {}\n", printable(error.what()));
      if (exit_code != 1) exit_code = 2;
    }
  };
  if (!json.empty()) write(json, json_text);
  if (!junit.empty()) write(junit, to_junit(report));
  if (!html.empty()) write(html, to_html(report));
  return exit_code;
}

void show_progress(Index done, Index total) {
  static const bool is_shown = is_terminal(stderr);
  if (!is_shown || total < 2) return;
  if (done == total) return fmt::print(stderr, "\r\x1b[K");
  if (done % std::max<Index>(1, total / 200) == 0) fmt::print(stderr, "\r{} of {} calls\x1b[K", done, total);
}

}  // namespace radiance::cli
