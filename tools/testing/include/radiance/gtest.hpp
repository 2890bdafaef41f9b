// GoogleTest assertions. A failure shows the oracle's whole report:
//
//   EXPECT_TRUE(radiance::gtest::is_correct(kernel, *backend.device));
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "radiance/check/recorded.hpp"
#include "radiance/check/scenario.hpp"
#include "radiance/core/error.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/jobs/replay.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::gtest {

/// Holds if every kernel passed a case and nothing failed.
inline ::testing::AssertionResult is_ok(const Report& report) {
  return ::testing::AssertionResult(report.ok()) << "\n" << to_text(report);
}

/// On generated cases.
inline ::testing::AssertionResult is_correct(const Kernel& kernel, Device& device, const RunOptions& options = {}) {
  return is_ok(run_kernel(kernel, device, options));
}

/// On one case line, such as that of an earlier failure.
inline ::testing::AssertionResult passes_case(const Kernel& kernel, Device& device, std::string_view line) {
  return is_ok({device.description(), {run_case(parse_case(find_op(kernel.op), line), kernel, device)}});
}

/// On the inputs of a capture, with their recorded strides.
inline ::testing::AssertionResult passes_fixture(const Kernel& kernel, Device& device, const std::string& path) {
  return is_ok(replay_captures({kernel}, {path}, device, {.lists_other_ops = false}));
}

/// On a folder of fixtures, each of which some kernel must take.
inline ::testing::AssertionResult passes_fixtures(const std::vector<Kernel>& kernels, Device& device,
                                                  const std::string& folder) {
  return is_ok(replay_captures(kernels, {folder}, device, {.needs_every_file = true}));
}

/// Two kernels of one op, on generated cases.
inline ::testing::AssertionResult has_same_bits(const Kernel& left, const Kernel& right, Device& device,
                                                const RunOptions& options = {}) {
  return is_ok(run_same_bits(left, right, device, options));
}

/// On generated serving schedules.
inline ::testing::AssertionResult passes_scenarios(const std::vector<Kernel>& kernels, Device& device,
                                                   const ScenarioOptions& options = {}) {
  return is_ok(run_scenarios(kernels, device, options));
}

/// Whether RADIANCE_REQUIRE_GPU is set to anything but 0.
inline bool requires_gpu() {
  const char* const value = std::getenv("RADIANCE_REQUIRE_GPU");
  return value != nullptr && *value != 0 && std::string_view(value) != "0";
}

}  // namespace radiance::gtest

/// Declares the Backend `variable` as `opening` gives it. Without such a device the test is skipped, or fails if
/// RADIANCE_REQUIRE_GPU is set.
// NOLINTBEGIN(bugprone-macro-parentheses): `variable` is a declarator.
#define RADIANCE_OPEN_OR_SKIP(variable, opening)                           \
  ::radiance::Backend variable;                                            \
  try {                                                                    \
    variable = (opening);                                                  \
  } catch (const ::radiance::NoDevice& absence) {                          \
    if (::radiance::gtest::requires_gpu()) GTEST_FAIL() << absence.what(); \
    GTEST_SKIP() << absence.what();                                        \
  }
// NOLINTEND(bugprone-macro-parentheses)
