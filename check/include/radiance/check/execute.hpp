#pragma once

#include "radiance/check/judge.hpp"
#include "radiance/core/kernel.hpp"
#include "radiance/fixtures/fixture.hpp"

namespace radiance {

/// What one launch left behind.
struct Execution {
  Call call;                    ///< The fixture's inputs, and the kernel's outputs.
  std::vector<Finding> damage;  ///< To inputs, gaps and guard zones.
};

/// One direct launch, in this process. Lets Decline, and whatever else the kernel throws, through.
Execution execute(const Fixture& fixture, const Kernel& kernel, Device& device);

/// Launches as the fixture's settings say (launch, repeats, law), in this process, and judges every launch. A decline
/// or an exception in the kernel becomes the verdict.
Verdict try_kernel(const Fixture& fixture, const Kernel& kernel, Device& device, JudgeOptions options = {});

struct Trial {
  Verdict verdict;
  std::optional<Call> call;  ///< The launch that the verdict is about, if it came to an end.
};
/// As try_kernel.
Trial run_trial(const Fixture& fixture, const Kernel& kernel, Device& device, JudgeOptions options = {});

/// Passes if both kernels give the same bits. If not, the notes say which is nearer the truth.
Verdict try_same_bits(const Fixture& fixture, const Kernel& left, const Kernel& right, Device& device,
                      JudgeOptions options = {});

/// Whether RADIANCE_NO_VIRTUAL_MEMORY is set. Operands then lie in plain allocations.
bool is_virtual_memory_off();

/// What running a kernel can put into Verdict::marks.
namespace mark {
inline constexpr const char* not_capturable = "not-capturable";
inline constexpr const char* law_not_tested = "law-not-tested";
inline constexpr const char* unfenced = "unfenced";
/// The failure came in the plain launch with which `alternate` and `graph` begin.
inline constexpr const char* first_launch = "first-launch";
/// The values fit the bounds of 16-bit arithmetic, so it was their look that told coarse from wrong.
inline constexpr const char* fits_coarse_bounds = "fits-coarse-bounds";
inline constexpr const char* hang = "hang";
/// The kernel ended its process or lost its device.
inline constexpr const char* died = "died";
}  // namespace mark

}  // namespace radiance
