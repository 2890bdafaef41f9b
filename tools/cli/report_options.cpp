#include "report_options.hpp"

#include <fmt/core.h>

#include <cstring>
#include <fstream>

#include "radiance/core/error.hpp"

namespace radiance::cli {
namespace {

void write_text(const std::string& path, const std::string& text) {
  if (path == "-") return fmt::print("{}", text);
  if (!(std::ofstream(path) << text << std::flush))
    throw InputError(fmt::format("cannot write {}: {}", path, std::strerror(errno)));
}

}  // namespace

void ReportOptions::declare(const Command& command) {
  command.option("--json", json, "Write the report as JSON to this file, or - for standard output");
}

int ReportOptions::deliver(const Report& report) const {
  fmt::print(json == "-" ? stderr : stdout, "{}", to_text(report));
  if (!json.empty()) write_text(json, to_json(report));
  return report.exit_code();
}

}  // namespace radiance::cli
