#include "exercise.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace radiance::golden;
  return exercise(data, size,
                  [](const Bytes& file, const Wanted&) { return Container{{""}, {{"", read_npy(file, "")}}}; });
}
