#include "radiance/golden/files.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "formats/container.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/naming.hpp"

namespace radiance {

namespace fs = std::filesystem;
using namespace golden;

namespace {

Container open_container(const fs::path& path, const Wanted& wanted) {
  return read_container(map_file(path), path, wanted);
}

template <class Read>
auto within_memory(const Read& read) {
  try {
    return read();
  } catch (const std::bad_alloc&) {
    throw InputError("it does not fit in the memory that is free");
  }
}

std::vector<std::string> keys_of(const fs::path& path) {
  return open_container(path, [](std::string_view) { return false; }).keys;
}

// A file's name may hold colons too, so the longest prefix that exists is the file.
std::size_t file_name_length(std::string_view spec) {
  std::error_code ignored;
  for (std::size_t end = spec.size(); end != std::string_view::npos && end > 0; end = spec.rfind(':', end - 1)) {
    if (fs::exists(spec.substr(0, end), ignored)) return end;
  }
  return spec.size();
}

Tensor read_raw(const fs::path& path, Format format, const std::string& extents) {
  const Shape shape = parse_integers(join(split(extents, "x,[]"), ","), "each extent of the shape");
  const Bytes file = map_file(path);
  if (const std::uint64_t bytes = checked_bytes(shape, info(format).bytes, "the tensor"); bytes != file.size) {
    throw InputError(
        fmt::format("raw {} {} takes {} bytes, but the file has {}", name(format), to_string(shape), bytes, file.size));
  }
  return to_tensor({StoredType::of(format), shape, file}, "the tensor", "");
}

std::string choose_key(const std::vector<std::string>& keys, const std::string& asked,
                       const std::vector<std::string>& likely) {
  if (asked.empty() && keys.size() == 1) return keys.front();
  for (const std::string& key :
       asked.empty() ? likely : std::vector{asked, asked.substr(asked.starts_with('/') ? 1 : 0)}) {
    if (contains(keys, key)) return key;
  }
  if (keys.empty()) throw InputError("it holds no tensors");
  if (keys == std::vector<std::string>{""})
    throw InputError(fmt::format("'{}' is no dtype, and npy has no keys", asked));
  std::vector<std::string> shown(keys.begin(), keys.begin() + std::min<Index>(std::ssize(keys), 24));
  if (shown.size() < keys.size()) shown.emplace_back("...");
  const std::string problem = asked.empty() ? "name a tensor as FILE:KEY" : fmt::format("it has no tensor '{}'", asked);
  throw InputError(fmt::format("{}; its keys are {}", problem, join(shown, ", ")));
}

Tensor read_keyed(const fs::path& path, std::vector<std::string> words, const std::vector<std::string>& likely) {
  const std::vector<std::string> keys = keys_of(path);
  std::string dtype;
  if (!words.empty() && !contains(keys, join(words, ":")) && parse_format(words.back())) {
    dtype = words.back();
    words.pop_back();
  }
  const std::string key = choose_key(keys, join(words, ":"), likely);
  Container container = open_container(path, [&](std::string_view candidate) { return candidate == key; });
  if (!container.tensors.contains(key)) throw InputError(fmt::format("{} holds no data", key));
  if (!dtype.empty()) container.attributes[key]["dtype"] = dtype;
  return to_tensor(container, key);
}

}  // namespace

Capture read_capture(const fs::path& path) {
  return within_memory([&] { return to_capture(open_container(path, is_operand_key)); });
}

bool is_capture(const fs::path& path) {
  try {
    return open_container(path, [](std::string_view) { return false; }).attributes[""].contains("op");
  } catch (const InputError&) {
    return false;
  }
}

Tensors read_tensors(const fs::path& path) {
  return within_memory([&] {
    const Container container = open_container(path, [](std::string_view) { return true; });
    Tensors tensors;
    for (const auto& [key, stored] : container.tensors) tensors[key] = to_tensor(container, key);
    return tensors;
  });
}

Tensor read_tensor(std::string_view spec, const std::vector<std::string>& likely_keys) {
  const std::size_t length = file_name_length(spec);
  const fs::path path = spec.substr(0, length);
  const std::vector<std::string> words = split(spec.substr(length), ":");
  const bool is_raw = words.size() == 2 && parse_format(words[0]) && !parse_format(words[1]);
  return within_memory([&] {
    return is_raw ? read_raw(path, *parse_format(words[0]), words[1]) : read_keyed(path, words, likely_keys);
  });
}

void write_capture(const Capture& capture, const fs::path& path, Existing existing, Purpose purpose) {
  const auto write = [&](const fs::path& temporary) {
    naming(path.string(), [&] {
      if (path.extension() == ".safetensors") return write_safetensors(capture, temporary);
      write_hdf5(capture, temporary, purpose);
    });
  };
  write_atomically(path, existing, write, purpose);
}

}  // namespace radiance
