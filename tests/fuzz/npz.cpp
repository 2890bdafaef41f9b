#include "exercise.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return radiance::golden::exercise(data, size, radiance::golden::read_npz);
}
