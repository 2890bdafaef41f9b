// What follows from the GPU and the Triton that a call was recorded on.
#include <fmt/format.h>

#include <algorithm>

#include "radiance/check/recorded.hpp"
#include "radiance/core/recipe.hpp"

namespace radiance {
namespace {

// A step that a platform takes without the kernel's source asking for it. The step's own text has the reason.
struct Habit {
  std::string_view step;
  std::vector<std::string_view> architectures;  // Prefixes.
  std::vector<std::string_view> tritons;        // Prefixes. Empty for any, or none.
};

const std::vector<Habit>& habits() {
  static const std::vector<Habit> all{{"truncate-products", {"gfx11", "gfx12"}, {"3.6.", "3.7.", "3.8."}},
                                      {step::flush_f16, {"gfx90a"}},
                                      {step::rdna3, {"gfx11"}},
                                      {"tf32", {"sm_8", "sm_9", "sm_10", "sm_11", "sm_12", "gfx942"}},
                                      {"narrow-partials", {"sm_"}}};
  return all;
}

std::string value_of(const Settings& meta, std::string_view key) {
  const auto found = meta.find(key);
  return found == meta.end() ? "" : found->second;
}

bool starts_with_any(const std::string& text, const std::vector<std::string_view>& prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

void note_habits(const Settings& meta, Verdict& verdict) {
  const std::string architecture = value_of(meta, "architecture");
  const std::string triton = value_of(meta, "triton");
  if (architecture.empty()) return;
  for (const Habit& habit : habits()) {
    if (!contains(split(verdict.accept, ":+"), std::string(habit.step))) continue;
    const bool is_there = starts_with_any(architecture, habit.architectures);
    // Without the version, neither can be said.
    if (is_there && !habit.tritons.empty() && triton.empty()) continue;
    const bool is_known = is_there && (habit.tritons.empty() || starts_with_any(triton + ".", habit.tritons));
    verdict.notes.push_back(fmt::format(
        "it ran on {}{}{}, which is {}known to give {}{}", architecture, triton.empty() ? "" : " with Triton ", triton,
        is_known ? "" : "not ", habit.step, is_known ? " without being asked" : ", so look for that in the kernel"));
  }
}

}  // namespace

std::string recorded_profile(const Settings& meta) {
  return std::string(value_of(meta, "architecture").starts_with("gfx11") ? step::rdna3 : "");
}

Verdict judge_recorded(const Capture& capture, const Call& call, JudgeOptions options) {
  options.profile = recorded_profile(capture.meta);
  Verdict verdict = judge(call, options);
  note_habits(capture.meta, verdict);
  note_defaults(capture, call, verdict);
  return verdict;
}

}  // namespace radiance
