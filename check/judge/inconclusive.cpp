#include "inconclusive.hpp"

#include <fmt/format.h>

namespace radiance {
namespace {

// Where terms cancel, zero is the right answer, and a bound around it can well fail. It is blind only if it is not
// small beside the rest of the output: over a hundredth, by root mean squares.
double blind_elements(const Screen& screen) {
  const double bounded = screen.blind - screen.unbounded;
  const bool are_zeros =
      screen.telling > 0 && 1e4 * screen.blind_squares / bounded < screen.reference_squares / screen.telling;
  return are_zeros ? screen.unbounded : screen.blind;
}

}  // namespace

// Each computed output must have at least as many telling elements as blind ones. Elements that must be zero are on
// neither side, so a triangle or a mask neither helps nor harms. Copies count only in a call that computes nothing.
std::vector<std::string> why_inconclusive(const Call& call, const Comparator& comparator) {
  std::vector<std::string> reasons;
  bool computes = false;
  bool values_tell = false;
  bool copies_tell = false;
  for (const Operand operand : outputs_of(call)) {
    const Comparison& output = comparator[operand];
    computes |= output.computed > 0;
    values_tell |= output.screen.telling > 0;
    copies_tell |= output.copies_tell;
    const double blind = blind_elements(output.screen);
    // An index of 0 is as much an answer as any other.
    const bool is_index = call.op()[operand].indexes.has_value();
    if (blind <= (is_index ? static_cast<double>(output.computed) - blind : output.screen.telling)) continue;
    reasons.push_back(fmt::format("{} of the {} computed elements of {} have no bound, or one that zero would pass too",
                                  blind, output.computed, call.op()[operand].name));
  }
  if (reasons.empty() && !(computes ? values_tell : copies_tell))
    reasons.emplace_back("zeros in place of the outputs would pass too");
  return reasons;
}

}  // namespace radiance
