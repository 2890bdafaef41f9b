// Any input may be refused with an InputError. Any other exception, and any sanitizer report, is a finding.
#pragma once

#include <cstdlib>

#include "../../golden/formats/container.hpp"
#include "radiance/core/error.hpp"

namespace radiance::golden {

inline bool everything(std::string_view /*key*/) { return true; }

template <class Work>
void allowing_refusal(const Work& work) {
  try {
    work();
  } catch (const InputError&) {
    return;
  }
}

/// Reads the input with `read`, then every byte of each tensor under several dtypes, and then all of it as a capture.
inline int exercise(const std::uint8_t* data, std::size_t size, Container (*read)(const Bytes&, const Wanted&)) {
  const Bytes file{reinterpret_cast<std::byte*>(const_cast<std::uint8_t*>(data)), size};
  allowing_refusal([&] {
    Container container = read(file, everything);
    for (const auto& entry : container.tensors) {
      for (const char* dtype : {"", "bf16", "f32", "e4m3fn", "i32", "bool"}) {
        allowing_refusal([&] {
          const Tensor tensor = to_tensor(entry.second, entry.first, dtype);
          if (!same_bits(tensor, tensor.clone())) std::abort();
        });
      }
    }
    unpack_json_attributes(container);
    to_capture(container);
  });
  return 0;
}

}  // namespace radiance::golden
