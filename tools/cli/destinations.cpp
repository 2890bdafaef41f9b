#include "destinations.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/check/json.hpp"
#include "radiance/core/error.hpp"
#include "text_files.hpp"

namespace radiance::cli {
namespace {

namespace fs = std::filesystem;

// Every file that these words could name, as FILE, NAME=FILE, --input=NAME=FILE or FILE:KEY:DTYPE.
std::vector<fs::path> files_named_by(const std::vector<std::string>& words) {
  std::vector<fs::path> files;
  for (std::string_view word : words) {
    for (int prefixes = 0; prefixes < 3 && !word.empty(); ++prefixes) {
      for (std::size_t end = word.size(); end != std::string_view::npos && end > 0; end = word.rfind(':', end - 1))
        files.emplace_back(word.substr(0, end));
      word.remove_prefix(std::min(word.find('='), word.size() - 1) + 1);
    }
  }
  return files;
}

bool is_shard_report(const fs::path& path) {
  try {
    std::error_code absent;
    return fs::is_regular_file(path, absent) && report_from_json(read_text(path, largest_report_bytes)).shard.count > 1;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

void prepare_reports(const std::vector<std::string>& arguments) {
  std::vector<fs::path> reports;
  std::vector<std::string> others;
  bool has_options = true;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    has_options = has_options && word != "--";
    if (has_options && contains({"-h", "--help", "--version"}, word)) return;
    const std::string flag = word.substr(0, word.find('='));
    if (!has_options || !contains({"--json", "--junit", "--html", "--save"}, flag)) {
      if (i > 0) others.push_back(word);
    } else if (word.size() > flag.size() + 1) {
      reports.emplace_back(word.substr(flag.size() + 1));
    } else if (i + 1 < arguments.size()) {
      reports.emplace_back(arguments[++i]);
    }
  }
  if (reports.empty()) return;
  std::vector<fs::path> inputs = files_named_by(others);
  // In `merge --json shard-*.json`, the first shard was meant as an input.
  if (arguments.front() == "merge") std::ranges::copy_if(reports, std::back_inserter(inputs), is_shard_report);
  clear_reports(reports, inputs);
}

Existing prepare_capture(const fs::path& path, bool force, const std::vector<std::string>& inputs) {
  check_capture_destination(path, Existing::replace, files_named_by(inputs));
  if (!force && fs::exists(path))
    throw InputError(fmt::format("{} exists already; --force replaces it", path.string()));
  return force ? Existing::replace : Existing::refuse;
}

}  // namespace radiance::cli
