// Recognises a file's format, holds it to the limits, and assembles a capture from it.
#include "container.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/core/error.hpp"
#include "radiance/golden/graph_text.hpp"

namespace radiance::golden {
namespace {

constexpr std::string_view constants = "inputs/constant.";

// The signature follows the user block, whose size is 0 or a power of two from 512.
bool is_hdf5(std::string_view text) {
  for (std::size_t offset = 0; offset < text.size(); offset = std::max<std::size_t>(512, 2 * offset)) {
    if (text.substr(offset).starts_with("\x89HDF\r\n\x1a\n")) return true;
  }
  return false;
}

bool is_npy(std::string_view text) { return text.starts_with("\x93NUMPY"); }
bool is_safetensors(std::string_view text) { return text.size() > 8 && text[8] == '{' && text[7] == '\0'; }

Container read_any(const Bytes& file, const std::filesystem::path& path, const Wanted& wanted) {
  const std::string_view text = file.text();
  if (text.empty()) throw InputError("the file is empty");
  if (is_npy(text)) return {{""}, {{"", read_npy(file, "the array")}}};
  if (is_safetensors(text)) return read_safetensors(file, wanted);
  if (text.starts_with("PK")) return read_npz(file, wanted);
  if (is_hdf5(text)) return read_hdf5(file, path, wanted);
  if (text.starts_with("version https://git-lfs")) throw InputError("it is a Git LFS pointer; run `git lfs pull`");
  if (path.extension() == ".safetensors") return read_safetensors(file, wanted);
  if (text.size() > 1 && text[0] == '\x80' && text[1] >= 2 && text[1] <= 5) refuse_pickle();
  throw InputError("it is not an HDF5, safetensors, npy or npz file; raw bytes are read as FILE:DTYPE:SHAPE");
}

const Settings& attributes_of(const Container& container, std::string_view owner) {
  static const Settings none;
  const auto found = container.attributes.find(owner);
  return found == container.attributes.end() ? none : found->second;
}

// None, however it was stored, says as little as no attribute.
std::optional<std::string> attribute(const Container& container, std::string_view owner, std::string_view name) {
  const Settings& attributes = attributes_of(container, owner);
  const auto found = attributes.find(name);
  if (found == attributes.end() || contains({"", "null", "None"}, found->second)) return std::nullopt;
  return found->second;
}

// Also takes the text of a Python tuple or list.
std::vector<Index> integer_list(const std::string& text, const std::string& what) {
  return parse_integers(join(split(text, "()[], "), ","), what);
}

void check_version(const Container& container) {
  const std::string text = attribute(container, "", "format_version").value_or("1");
  if (const double version = parse_real(text, "format_version"); version != 1 && version != 2)
    throw InputError(fmt::format("it has format_version {}, but this release reads only format_version 1 and 2", text));
}

void read_pool_rest(const Container& container, const std::string& name, Capture& capture) {
  const auto slots = attribute(container, "inputs/" + name, "kept_slots");
  const auto before = attribute(container, "inputs/" + name, "rest_checksum");
  const auto after = attribute(container, "outputs/" + name, "rest_checksum");
  if (!slots && !before && !after) return;
  if (!slots || !before || !after) {
    throw InputError(fmt::format(
        "{} is a compacted pool, so it needs its kept slots, and a checksum of the rest both before and after", name));
  }
  const PoolRest rest{integer_list(*slots, "the kept slots of " + name), *before, *after};
  const Shape& shape = capture.inputs.at(name).shape;
  const Index count = std::ssize(rest.kept_slots);
  if (shape.size() < 2 || (shape[0] != count && (shape[0] != 1 || shape[1] != count))) {
    throw InputError(fmt::format("inputs/{} lists {} kept slots, but has shape {}", name, count, to_string(shape)));
  }
  capture.pool_rests[name] = rest;
}

// What the format has no place for is kept in the meta, so that a misplaced parameter can be told from an absent one.
void keep_the_rest(const Container& container, Settings& meta) {
  for (const auto& [owner, attributes] : container.attributes) {
    if (owner == "params" || owner == "meta") continue;
    for (const auto& [name, value] : attributes) {
      if (owner.empty()) {
        if (!is_capture_field(name) && !has_new_field(container, name)) meta.emplace("root." + name, value);
      } else if (!is_operand_key(owner) || !contains({"dtype", "strides", "kept_slots", "rest_checksum"}, name)) {
        meta.emplace(fmt::format("ignored.{}/{}", owner, name), value);
      }
    }
  }
  for (const std::string& key : container.keys) {
    if (!is_operand_key(key) && !key.starts_with("meta/")) meta.emplace("ignored." + key, "a tensor");
  }
}

}  // namespace

bool has_tensor_signature(std::string_view text) { return is_npy(text) || is_safetensors(text) || is_hdf5(text); }

bool has_tensor_name(const std::filesystem::path& path) {
  return contains({".h5", ".hdf5", ".hdf", ".safetensors", ".npy", ".npz", ".pt", ".pth", ".bin", ".raw"},
                  lower_case(path.extension().string()));
}

Container read_container(const Bytes& file, const std::filesystem::path& path, const Wanted& wanted) {
  Container container = read_any(file, path, wanted);
  if (attribute(container, "", "op")) check_version(container);
  unpack_json_attributes(container);
  for (const auto& [key, weight] : container.weights) {
    if (wanted(key)) container.tensors[key] = read_weight(path, key, weight);
  }
  return container;
}

bool has_new_field(const Container& container, std::string_view name) {
  return contains({"graph", "weights"}, name) && attribute(container, "", name) &&
         parse_real(attribute(container, "", "format_version").value_or("1"), "format_version") == 2;
}

std::uint64_t checked_bytes(const Shape& shape, Index element_bytes, std::string_view name) {
  if (shape.size() > limit::rank) {
    throw InputError(fmt::format("{} has {} axes; the limit is {}", name, shape.size(), limit::rank));
  }
  auto bytes = static_cast<double>(element_bytes);
  for (const Index extent : shape) {
    if (extent < 0) throw InputError(fmt::format("{} has the impossible shape {}", name, to_string(shape)));
    bytes *= static_cast<double>(std::max<Index>(extent, 1));
  }
  // An empty tensor needs no bytes to back its other axes, but whoever walks them pays.
  const bool is_empty = std::ranges::count(shape, 0) > 0;
  const std::uint64_t most = is_empty ? limit::header_bytes : limit::tensor_bytes;
  if (bytes > static_cast<double>(most)) {
    throw InputError(fmt::format("{} is too large: its shape {} declares {:.4g} MiB, and the limit is {} MiB", name,
                                 to_string(shape), bytes / 0x1p20, most >> 20));
  }
  return is_empty ? 0 : static_cast<std::uint64_t>(bytes);
}

void check_expansion(std::uint64_t expanded, std::uint64_t file_bytes, std::string_view name) {
  // Deflate shrinks by 1032 at most. Small datasets that were never written are read as their fill value.
  if (expanded > (64 << 20) + 1032 * file_bytes) {
    throw InputError(fmt::format("{} is too large: the tensors declare {} bytes, far more than a file of {} can hold",
                                 name, expanded, file_bytes));
  }
  if (expanded > limit::expanded_bytes) {
    throw InputError(
        fmt::format("{} is too large: the compressed or chunked tensors expand to {} MiB, and the limit is {} MiB; "
                    "store them contiguous and uncompressed",
                    name, expanded >> 20, limit::expanded_bytes >> 20));
  }
}

void refuse_pickle() {
  throw InputError(
      "it is a pickle, as torch.save writes, and a pickle can run code. Convert it safely with "
      "`python -m radiance_oracle convert FILE.pt -o FILE.safetensors`");
}

Tensor to_tensor(const Container& container, const std::string& key) {
  return to_tensor(container.tensors.at(key), key.empty() ? "the array" : key,
                   attribute(container, key, "dtype").value_or(""));
}

bool is_capture_field(std::string_view name) {
  return contains({"op", "format_version", "params", "meta", "strides", "dtypes", "pools", "format"}, name);
}

bool is_operand_key(std::string_view key) { return key.starts_with("inputs/") || key.starts_with("outputs/"); }

Capture to_capture(const Container& container) {
  const std::optional<std::string> op = attribute(container, "", "op");
  if (!op) {
    throw InputError(
        "the root attribute op is missing, so it is not a capture; `radiance-diff pack` makes one from loose tensors");
  }
  Capture capture{*op, attributes_of(container, "params"), attributes_of(container, "meta")};
  keep_the_rest(container, capture.meta);
  const auto graph = has_new_field(container, "graph")
                         ? std::make_shared<Graph>(parse_graph(*attribute(container, "", "graph")))
                         : nullptr;
  capture.graph = graph;
  for (const auto& [key, stored] : container.tensors) {
    if (!is_operand_key(key)) continue;
    const std::string name = key.substr(key.find('/') + 1);
    if (graph && key.starts_with(constants)) {
      graph->constants[key.substr(constants.size())] = to_tensor(container, key);
      continue;
    }
    (key.starts_with("inputs/") ? capture.inputs : capture.outputs)[name] = to_tensor(container, key);
    if (const auto strides = attribute(container, key, "strides")) {
      capture.strides.emplace(name, integer_list(*strides, "each of the strides of " + key));
    }
  }
  for (const auto& [name, tensor] : capture.inputs) read_pool_rest(container, name, capture);
  return capture;
}

void for_each_operand(const Capture& capture,
                      const std::function<void(const std::string&, const std::string&, const Tensor&)>& visit) {
  for (const auto& [name, tensor] : capture.inputs) visit("inputs/" + name, name, tensor);
  for (const auto& [name, tensor] : capture.outputs) visit("outputs/" + name, name, tensor);
  if (!capture.graph) return;
  for (const auto& [name, tensor] : capture.graph->constants) visit(std::string(constants) + name, "", tensor);
}

}  // namespace radiance::golden
