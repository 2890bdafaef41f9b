#include "radiance/check/call_order.hpp"

#include <charconv>

namespace radiance {
namespace {

Index first_number(const Settings& meta, std::string_view key) {
  Index number = -1;
  const auto found = meta.find(key);
  if (found == meta.end()) return number;
  const std::string& text = found->second;
  const std::size_t digit = text.find_first_of("0123456789");
  if (digit != std::string::npos && !text.starts_with('-'))
    std::from_chars(text.data() + digit, text.data() + text.size(), number);
  return number;
}

}  // namespace

CallOrder::CallOrder(const Settings& meta)
    : step(first_number(meta, "step")),
      call(first_number(meta, "call")),
      layer(first_number(meta, "layer")),
      rank(first_number(meta, "rank")) {}

std::string describe_order(const Settings& meta) {
  std::vector<std::string> parts;
  for (const char* key : {"step", "layer", "rank"}) {
    if (const auto found = meta.find(key); found != meta.end()) parts.push_back(found->first + " " + found->second);
  }
  return join(parts, ", ");
}

}  // namespace radiance
