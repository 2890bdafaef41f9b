// Finds the captures below a folder, and what is missing from it.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/container.hpp"
#include "radiance/core/error.hpp"

namespace radiance {

namespace fs = std::filesystem;
using namespace golden;

namespace {

// The capture command keeps this file beside the calls.
constexpr std::string_view status_name = "capture-status.json";

// Pads each run of digits, so that the order of the texts is the order of the numbers.
std::string natural_key(const std::string& text) {
  constexpr std::string_view digits = "0123456789";
  std::string key;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t run = std::min(text.find_first_not_of(digits, at), text.size()) - at;
    if (run > 0 && run < 20) key.append(20 - run, '0');
    key.append(text, at, std::max<std::size_t>(run, 1));
    at += std::max<std::size_t>(run, 1);
  }
  return key;
}

bool is_hidden(const fs::path& name) { return name.string().starts_with('.') && name != "."; }

bool lies_within(const fs::path& inner, const fs::path& outer) {
  return std::ranges::mismatch(inner, outer).in2 == outer.end();
}

bool holds_tensors(const fs::path& path) {
  try {
    return has_tensor_signature(map_file(path).text());
  } catch (const InputError&) {
    return false;
  }
}

void read_status(const fs::path& path, CaptureListing& listing) {
  const std::string folder = path.has_parent_path() ? path.parent_path().string() : ".";
  std::string cause;
  try {
    const auto status = nlohmann::json::parse(map_file(path).text());
    for (const auto& [reason, count] : status.at("skipped").get<std::map<std::string, Index>>())
      listing.notes.push_back(fmt::format("the recording in {} skipped {} calls: {}", folder, count, reason));
    cause = status.at("ended").get<std::string>();
    if (cause.empty() && !status.at("finished").get<bool>()) cause = "the recorder was killed, or is still running";
  } catch (const std::exception&) {
    cause = fmt::format("its {} cannot be read, as after a failed write", status_name);
  }
  if (cause.empty()) return;
  listing.notes.insert(listing.notes.begin(), fmt::format("the recording in {} was cut short: {}", folder, cause));
  listing.is_cut_short = true;
}

Index whole_number(const nlohmann::json& value, Index most) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > static_cast<std::uint64_t>(most))
    throw InputError("it is out of range");
  return value.get<Index>();
}

void read_unseen(const fs::path& path, CaptureListing& listing) {
  constexpr std::size_t longest_name = 200;
  try {
    const Bytes file = map_file(path);
    const auto record = nlohmann::json::parse(file.text().substr(0, limit::header_bytes));
    std::map<std::string, Index> counts = listing.not_seen.value_or(std::map<std::string, Index>());
    for (const auto& [name, count] : record.at("not_seen").get_ref<const nlohmann::json::object_t&>()) {
      Index& total = counts[name.substr(0, longest_name)];
      total = whole_number(total + 0ULL + whole_number(count, Index{1} << 53), Index{1} << 53);
    }
    for (const auto& layer : record.at("layers").get_ref<const nlohmann::json::array_t&>())
      listing.layers.insert(whole_number(layer, 1 << 20));
    std::erase_if(counts, [](const auto& entry) { return entry.second == 0; });
    listing.not_seen = std::move(counts);
  } catch (const std::exception&) {
    listing.notes.push_back(
        fmt::format("{} cannot be read, so what its process did not see is unknown", path.string()));
  }
}

// Reads the file if it is one in which a recording says what it lacks.
bool read_record(const fs::path& path, CaptureListing& listing) {
  const bool is_status = path.filename() == status_name;
  if (!is_status && !(path.filename().string().starts_with("unseen-") && path.extension() == ".json")) return false;
  (is_status ? read_status : read_unseen)(path, listing);
  return true;
}

class Walk {
 public:
  Walk(const fs::path& root, CaptureListing& listing, std::vector<std::string>& passed_over)
      : root_(fs::canonical(root)), listing_(listing), passed_over_(passed_over) {}

  bool has_weights = false;

  // Below a hidden name, tensor files are only named.
  void visit(const fs::path& folder, bool hidden) {
    std::error_code error;
    if (!seen_.emplace(fs::canonical(folder, error), hidden).second) return;
    std::vector<std::pair<std::string, std::string>> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      names.emplace_back(natural_key(name), name);
    }
    // It is listed as if it were a file, so that reading it reports the cause.
    if (error && !hidden) listing_.files.push_back(folder);
    std::ranges::sort(names);
    for (const auto& [key, name] : names) {
      const fs::path path = folder / name;
      const bool is_out_of_sight = hidden || is_hidden(name);
      if (!fs::is_directory(path, error)) {
        take_file(path, is_out_of_sight);
      } else if (!fs::is_symlink(path, error) || follows(path, is_out_of_sight)) {
        visit(path, is_out_of_sight);
      }
    }
  }

 private:
  void pass_over(const fs::path& path, std::string_view why) {
    passed_over_.push_back(fmt::format("passed over {}: {}", path.string(), why));
  }

  bool follows(const fs::path& link, bool hidden) {
    const fs::path target = fs::canonical(link);
    // Such a folder is visited under its own name.
    if (lies_within(target, root_) && (hidden || std::ranges::none_of(target.lexically_relative(root_), is_hidden)))
      return false;
    if (!lies_within(root_, target)) return true;
    pass_over(link, "it leads back to a folder above");
    return false;
  }

  void take_file(const fs::path& path, bool hidden) {
    std::error_code ignored;
    if (is_weight_file(path)) {
      has_weights = true;
    } else if (hidden) {
      if (has_tensor_name(path) || (is_hidden(path.filename()) && holds_tensors(path))) pass_over(path, "it is hidden");
    } else if (contains({".h5", ".hdf5", ".hdf", ".safetensors"}, lower_case(path.extension().string()))) {
      listing_.files.push_back(path);
    } else if (read_record(path, listing_)) {
      return;
    } else if (!fs::exists(path, ignored)) {
      pass_over(path, "it is a link to nothing");
    } else if (has_tensor_name(path) || holds_tensors(path)) {
      pass_over(path, "in a folder, only .h5, .hdf5, .hdf and .safetensors files are read");
    }
  }

  fs::path root_;
  CaptureListing& listing_;
  std::vector<std::string>& passed_over_;
  std::set<std::pair<fs::path, bool>> seen_;
};

}  // namespace

CaptureListing list_captures(const std::vector<std::string>& paths) {
  CaptureListing listing;
  std::vector<std::string> passed_over;
  for (const fs::path path : paths) {
    std::error_code ignored;
    if (fs::is_directory(path, ignored)) {
      const std::size_t before = listing.files.size();
      Walk walk(path, listing, passed_over);
      walk.visit(path, false);
      // `check calls/*` names the folder of weights too.
      if (listing.files.size() > before || (walk.has_weights && path.filename() == "weights")) continue;
      listing.notes.push_back(
          fmt::format("there are no captures (.h5, .hdf5, .hdf, .safetensors) in {}", path.string()));
      listing.is_cut_short = true;
    } else if (!read_record(path, listing)) {  // As in `check calls/*`.
      listing.files.push_back(path);
    }
  }
  listing.notes.insert(listing.notes.end(), passed_over.begin(), passed_over.end());
  return listing;
}

}  // namespace radiance
