#include <fmt/format.h>

#include "kernel_options.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "report_options.hpp"

namespace radiance::cli {
namespace {

namespace fs = std::filesystem;

// Plain tensors are a capture without an op.
Capture read_anything(const fs::path& path) {
  if (!fs::is_regular_file(path)) return {.outputs = {{"", read_tensor(path.string())}}};
  return is_capture(path) ? read_capture(path) : Capture{.outputs = read_tensors(path)};
}

struct CompareCommand {
  std::string left, right, dtype, shape;
  bool exact = false;
  std::optional<Index> max_ulp;
  ReportOptions reports;

  Side side(const std::string& path, std::vector<CaptureListing>& listings) const {
    if (!fs::is_directory(path)) {
      const std::string extents = join(split(shape, ", x[]()"), "x");
      return {.files = {path + (dtype.empty() ? "" : ":" + dtype) + (shape.empty() ? "" : ":" + extents)}};
    }
    if (!dtype.empty() || !shape.empty()) throw InputError("--dtype and --shape go with tensors, not with folders");
    const CaptureListing& listing = listings.emplace_back(list_captures({path}));
    return {path, listing.files, listing.is_cut_short};
  }

  int operator()() const {
    if (exact && max_ulp) throw InputError("give --exact or --max-ulp, not both");
    if (fs::is_directory(left) != fs::is_directory(right)) {
      const bool is_left = fs::is_directory(left);
      throw InputError(fmt::format("{} is a folder, but {} is not", is_left ? left : right, is_left ? right : left));
    }
    std::vector<CaptureListing> listings;
    const Side first = side(left, listings);
    const Side second = side(right, listings);
    Report report;
    if (!first.files.empty() && !second.files.empty()) {
      report = compare_sides(first, second, {read_anything, show_progress, reports.wants_every_result()},
                             {max_ulp, reports.wants_detail()});
    }
    for (const CaptureListing& listing : listings) listing.tell(report);
    return reports.deliver(report);
  }
};

}  // namespace

void add_compare(const Command& root) {
  const Command command = root.subcommand("compare", "Compare two tensors, captures or capture folders");
  declare_op_plugin(command);
  const auto compare = std::make_shared<CompareCommand>();
  command.option("A", compare->left, "A capture, a folder of them, or a tensor as FILE[:KEY][:DTYPE][:SHAPE]", true);
  command.option("B", compare->right, "The same. Relative errors are relative to B", true);
  command.flag("--exact", compare->exact, "The bits must agree (the default)");
  command.option("--max-ulp", compare->max_ulp, "Elements may be this many ULPs apart");
  command.option("--dtype", compare->dtype, "Of both tensors, where the files do not say");
  command.option("--shape", compare->shape, "Of both tensors, for raw bytes: 4x128");
  compare->reports.declare(command);
  command.action([compare] { return (*compare)(); });
}

}  // namespace radiance::cli
