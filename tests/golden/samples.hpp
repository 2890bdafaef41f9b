// Small files, written byte by byte as their specifications say.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "support.hpp"

namespace radiance::test {

inline std::string little_endian(std::uint64_t value, int bytes) {
  return {reinterpret_cast<const char*>(&value), static_cast<std::size_t>(bytes)};
}

inline std::string bytes_of(const Tensor& dense) {
  return {reinterpret_cast<const char*>(dense.data), static_cast<std::size_t>(dense.bytes())};
}

inline std::string npy(std::string_view descr, std::string_view shape, const std::string& data, bool fortran = false) {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}\n", descr, fortran ? "True" : "False", shape);
  return std::string("\x93NUMPY\x01\x00", 8) + little_endian(header.size(), 2) + header + data;
}

inline std::string safetensors(const std::string& header, const std::string& data = "") {
  return little_endian(header.size(), 8) + header + data;
}

inline std::string save(const std::string& path, const std::string& contents) {
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

template <class Read>
std::string complaint(const Read& read) {
  try {
    read();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no complaint";
}

inline bool same_tensors(const Tensors& left, const Tensors& right) {
  return std::ranges::equal(left, right, [](const auto& first, const auto& second) {
    return first.first == second.first && same_bits(first.second, second.second);
  });
}

}  // namespace radiance::test
