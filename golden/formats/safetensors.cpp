// The safetensors format: the length of a JSON header, the header, and the tensors end to end.
#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "container.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/graph_text.hpp"

namespace radiance::golden {
namespace {

using nlohmann::json;

struct TypeName {
  std::string_view name;
  StoredType type;
};

std::vector<TypeName> type_names() {
  const auto of = StoredType::of;
  return {{"BF16", of(Format::bf16)},
          {"F16", of(Format::f16)},
          {"F32", of(Format::f32)},
          {"F64", of(Format::f64)},
          {"F8_E4M3", of(Format::e4m3fn)},
          {"F8_E4M3FNUZ", of(Format::e4m3fnuz)},
          {"F8_E5M2", of(Format::e5m2)},
          {"F8_E8M0", of(Format::e8m0)},
          {"F4", of(Format::e2m1x2)},
          {"I32", of(Format::i32)},
          {"I64", of(Format::i64)},
          {"U8", of(Format::u8)},
          {"BOOL", of(Format::boolean)},
          {"I8", of(Format::i8)},
          {"I16", {StoredType::signed_integer, 2}},
          {"U16", {StoredType::unsigned_integer, 2}},
          {"U32", {StoredType::unsigned_integer, 4}},
          {"U64", {StoredType::unsigned_integer, 8}}};
}

// Python's json module writes NaN and Infinity bare, which JSON forbids, so they are put in quotes. Printing a value
// recurses, so its depth is bounded before it is built.
std::string strict_json(std::string_view text, std::string_view what) {
  std::string strict;
  int depth = 0;
  bool is_quoted = false;
  for (std::size_t length = 1; !text.empty(); text.remove_prefix(length)) {
    const char letter = text.front();
    length = letter == '\\' && text.size() > 1 ? 2 : 1;
    std::string_view quote;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (is_quoted || !text.starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    strict.append(quote).append(text.substr(0, length)).append(quote);
    if (letter == '"') is_quoted = !is_quoted;
    if (!is_quoted && (letter == '[' || letter == '{')) ++depth;
    if (!is_quoted && (letter == ']' || letter == '}')) --depth;
    if (depth > limit::nesting) throw InputError(fmt::format("{} nests over {} deep", what, limit::nesting));
  }
  return strict;
}

json parse_object(std::string_view text, std::string_view what) {
  if (text.size() > limit::header_bytes) {
    throw InputError(fmt::format("{} has {} bytes; the limit is {} MiB", what, text.size(), limit::header_bytes >> 20));
  }
  json value = json::parse(strict_json(text, what), nullptr, false);
  if (!value.is_object()) throw InputError(fmt::format("{} is not a valid JSON object", what));
  return value;
}

// The text that the same value has as an HDF5 attribute.
std::string setting_text(const json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>() ? "1" : "0";
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  if (!value.is_array()) return value.dump();
  std::vector<std::string> pieces;
  for (const json& element : value) pieces.push_back(setting_text(element));
  return join(pieces, ",");
}

const json& field(const json& entry, const char* name, const std::string& owner) {
  if (!entry.contains(name)) throw InputError(fmt::format("the entry for {} has no {}", owner, name));
  return entry[name];
}

std::vector<Index> integers(const json& entry, const char* name, const std::string& key) {
  const json& list = field(entry, name, key);
  if (!list.is_array() ||
      !std::all_of(list.begin(), list.end(), [](const json& n) { return n.is_number_unsigned(); })) {
    throw InputError(fmt::format("the {} of {} must be a list of whole numbers, none negative", name, key));
  }
  return list.get<std::vector<Index>>();
}

StoredTensor stored_tensor(const json& entry, const std::string& key, const Bytes& data) {
  const std::string dtype = setting_text(field(entry, "dtype", key));
  const std::vector<TypeName> names = type_names();
  const auto known = std::ranges::find(names, dtype, &TypeName::name);
  if (known == names.end()) throw InputError(fmt::format("{} has the unknown dtype '{}'", key, dtype));
  StoredTensor tensor{known->type, integers(entry, "shape", key), data};
  // Its shape counts nibbles, and ours counts bytes.
  if (dtype == "F4") {
    if (tensor.shape.empty() || tensor.shape.back() % 2 != 0) throw InputError(key + " has F4 rows of odd length");
    tensor.shape.back() /= 2;
  }
  return tensor;
}

void check_tiling(std::vector<Shape> ranges, std::uint64_t size) {
  std::ranges::sort(ranges);
  ranges.push_back({static_cast<Index>(size), 0});
  Index end = 0;
  for (const Shape& range : ranges) {
    if (range[0] != end) {
      throw InputError(fmt::format("it is damaged: the data_offsets {} at byte {} of the data",
                                   range[0] < end ? "overlap" : "leave a gap", std::min(range[0], end)));
    }
    end = range[1];
  }
}

json to_json(const Settings& settings) {
  json object = json::object();
  for (const auto& [name, value] : settings) object[name] = value;
  return object;
}

std::string dump(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

json metadata_of(const Capture& capture) {
  json strides = json::object();
  json dtypes = json::object();
  json pools = json::object();
  for_each_operand(capture, [&](const std::string& key, const std::string& operand, const Tensor& tensor) {
    dtypes[key] = name(tensor.format);
    if (capture.strides.contains(operand)) strides[key] = capture.strides.at(operand);
  });
  for (const auto& [operand, rest] : capture.pool_rests) {
    pools[operand] = {{"slots", rest.kept_slots}, {"before", rest.checksum_before}, {"after", rest.checksum_after}};
  }
  return to_json({{"op", capture.op},
                  {"format_version", std::to_string(format_version_of(capture))},
                  {"params", dump(to_json(capture.params))},
                  {"meta", dump(to_json(capture.meta))},
                  {"strides", dump(strides)},
                  {"dtypes", dump(dtypes)},
                  {"pools", dump(pools)}});
}

}  // namespace

Container read_safetensors(const Bytes& file, const Wanted& wanted) {
  constexpr std::string_view what = "the safetensors header";
  const Bytes text = file.part(8, file.number(0, 8, what), what);
  const Bytes data = file.part(8 + text.size, file.size - 8 - text.size, what);
  const json header = parse_object(text.text(), what);
  Container container;
  std::vector<Shape> ranges;
  for (const auto& [key, entry] : header.get_ref<const json::object_t&>()) {
    if (key == "__metadata__") {
      for (const auto& item : entry.items()) container.attributes[""][item.key()] = setting_text(item.value());
      continue;
    }
    const Shape& range = ranges.emplace_back(integers(entry, "data_offsets", key));
    if (range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
      throw InputError(fmt::format("the data_offsets of {} must be a begin and an end", key));
    }
    const Bytes bytes = data.part(range[0], range[1] - range[0], key);
    container.keys.push_back(key);
    if (wanted(key)) container.tensors[key] = stored_tensor(entry, key, bytes);
  }
  check_tiling(std::move(ranges), data.size);
  return container;
}

void unpack_json_attributes(Container& container) {
  Attributes& attributes = container.attributes;
  const Settings& root = attributes[""];
  // Other programs' files use these names as they please.
  if (!root.contains("op")) return;
  const auto for_each_entry = [&](const std::string& name,
                                  const std::function<void(const std::string&, const json&)>& visit) {
    if (!root.contains(name) || root.at(name) == "null") return;
    const json object = parse_object(root.at(name), "the metadata " + name);
    for (const auto& item : object.items()) visit(item.key(), item.value());
  };
  for (const char* group : {"params", "meta"}) {
    for_each_entry(group, [&](const std::string& name, const json& value) {
      attributes[group].emplace(name, setting_text(value));
    });
  }
  // A misnamed field, such as "parameters", is opened too, so that what it holds is seen to be misplaced.
  for (const auto& field : root) {
    const std::string& owner = field.first;
    if (is_capture_field(owner) || owner.empty() || owner == "graph" || has_new_field(container, owner) ||
        !field.second.starts_with('{'))
      continue;
    try {
      for_each_entry(owner, [&](const std::string& name, const json& value) {
        attributes[owner].emplace(name, setting_text(value));
      });
    } catch (const InputError&) {
      continue;  // It is free text.
    }
  }
  for (const auto& names : {std::pair{"strides", "strides"}, {"dtypes", "dtype"}}) {
    for_each_entry(names.first, [&](const std::string& key, const json& value) {
      if (is_operand_key(key)) {
        attributes[key][names.second] = setting_text(value);
        return;
      }
      // A bare name stands for both sides, unless one has an entry of its own.
      for (const char* group : {"inputs/", "outputs/"})
        attributes[group + key].emplace(names.second, setting_text(value));
    });
  }
  if (has_new_field(container, "weights")) {
    for_each_entry("weights", [&](const std::string& key, const json& entry) {
      if (!key.starts_with("inputs/")) throw InputError(key + " in weights is no input");
      if (contains(container.keys, key)) throw InputError(key + " is both in the file and in its weights");
      container.keys.push_back(key);
      container.weights[key] = {setting_text(field(entry, "sha256", key)),
                                parse_integer(setting_text(field(entry, "crc32", key)), "the crc32 of " + key),
                                setting_text(field(entry, "dtype", key)), integers(entry, "shape", key)};
    });
  }
  for_each_entry("pools", [&](const std::string& operand, const json& pool) {
    const std::string owner = operand + " in pools";
    // A checksum that guards nothing must not pass unseen.
    if (!contains(container.keys, "inputs/" + operand)) throw InputError(owner + " is not among the inputs");
    attributes["inputs/" + operand]["kept_slots"] = "[" + setting_text(field(pool, "slots", owner)) + "]";
    attributes["inputs/" + operand]["rest_checksum"] = setting_text(field(pool, "before", owner));
    attributes["outputs/" + operand]["rest_checksum"] = setting_text(field(pool, "after", owner));
  });
}

void write_safetensors(const Capture& capture, const std::filesystem::path& path) {
  std::vector<std::pair<std::string, Tensor>> tensors;
  for_each_operand(capture, [&](const std::string& key, const std::string&, const Tensor& tensor) {
    tensors.emplace_back(key, tensor);
  });
  // With the widest first, every tensor is aligned, as torch needs.
  std::ranges::sort(tensors, {}, [](const auto& entry) { return -entry.second.element_bytes(); });
  const std::vector<TypeName> names = type_names();
  json header = {{"__metadata__", metadata_of(capture)}};
  if (capture.graph) header["__metadata__"]["graph"] = to_text(*capture.graph);
  Index offset = 0;
  for (const auto& [key, tensor] : tensors) {
    // Older readers lack the 8-bit floats; `dtypes` names them.
    const bool is_bytes = domain_of(tensor.format) == Domain::code && tensor.format != Format::i8;
    const Format stored = is_bytes ? Format::u8 : tensor.format;
    const auto known = std::ranges::find(names, stored, [](const TypeName& entry) { return entry.type.format; });
    header[key] = {
        {"dtype", known->name}, {"shape", tensor.shape}, {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = std::string(8, '\0') + dump(header);
  text.resize(round_up(std::ssize(text), 8), ' ');
  store_bits(reinterpret_cast<std::byte*>(text.data()), 8, text.size() - 8);
  std::ofstream file(path, std::ios::binary);
  file << text;
  for (const auto& [key, tensor] : tensors) {
    file.write(reinterpret_cast<const char*>((tensor.is_dense() ? tensor : tensor.clone()).data), tensor.bytes());
  }
  if (!file.flush()) throw_system_error("write the capture");
}

}  // namespace radiance::golden
