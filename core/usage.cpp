#include "radiance/core/usage.hpp"

#include "radiance/core/structure.hpp"

namespace radiance {

Usage::Usage(const Shape& shape, Index first, Index count, Use use)
    : axis(first),
      run(std::max<Index>(element_count({shape.begin() + first + count, shape.end()}), 1)),
      uses(element_count({shape.begin() + first, shape.begin() + first + count}), use) {}

std::vector<Span> Usage::spans(Use use) const {
  std::vector<Index> entries;
  for (Index entry = 0; entry < std::ssize(uses); ++entry) {
    if (uses[entry] == use) entries.push_back(entry);
  }
  return runs_of(entries);
}

Usage reads_of(const Call& call, Operand operand) {
  Usage usage;
  for (const auto& structure : call.op().structures) structure->reads(call, operand, usage);
  return usage;
}

Usage writes_of(const Call& call, Operand operand) {
  Usage usage;
  for (const auto& structure : call.op().structures) structure->writes(call, operand, usage);
  return usage;
}

}  // namespace radiance
