// Faults that nobody picked: they come from each op's declaration, by chance.
#pragma once

#include "radiance/fixtures/case.hpp"
#include "radiance/selftest/subject.hpp"

namespace radiance::selftest {

/// Something that a launcher could branch on. These are not the generator's classes, and share no code with them.
struct Trigger {
  std::string name;
  std::string topic;  ///< The two triggers of a pair have different ones.
  std::function<bool(const Launch&)> holds;
};

/// Up to `count` pairs of triggers, each of which some valid call has, however large that call must be.
std::vector<std::array<Trigger, 2>> trigger_pairs(const Op& op, Index count, std::uint64_t seed);
/// What a kernel would be given, without any memory behind it.
Launch outline_of(const Case& generated);

/// Copies of a right kernel, each with one slip of stride, offset or alignment, or wrong only where two triggers meet.
Subjects generated_faults(const Kernel& right, std::uint64_t seed);

}  // namespace radiance::selftest
