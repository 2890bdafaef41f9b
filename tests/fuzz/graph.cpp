#include "exercise.hpp"
#include "radiance/golden/graph_text.hpp"

// What is read must be written so that it reads the same.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace radiance;
  std::string text;
  golden::allowing_refusal([&] { text = to_text(parse_graph({reinterpret_cast<const char*>(data), size})); });
  if (!text.empty() && to_text(parse_graph(text)) != text) std::abort();
  return 0;
}
