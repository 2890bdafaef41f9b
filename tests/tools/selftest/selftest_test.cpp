#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "radiance/reference/catalog.hpp"
#include "radiance/selftest/subject.hpp"
#include "support.hpp"

namespace radiance::test {
namespace {

using namespace selftest;
using Json = nlohmann::json;

TEST(Selftest, CoversEveryOpKindAndIncident) {
  std::set<std::string> names, faulty_ops, legal_ops;
  std::set<Kind> kinds;
  std::set<Incident> incidents;
  const Subjects subjects = emulator_subjects();
  for (const Subject& subject : subjects) {
    EXPECT_TRUE(names.insert(subject.kernel.name).second) << subject.kernel.name;
    (subject.is_fault() ? faulty_ops : legal_ops).insert(subject.kernel.op);
    if (subject.kind) kinds.insert(*subject.kind);
    if (subject.incident) incidents.insert(*subject.incident);
    if (subject.is_fault() && subject.kernel.laws.empty()) {
      // It may ask for what no kernel gets unasked.
      const Op& op = find_op(subject.kernel.op);
      const auto is_opt_in = [&](const auto& setting) {
        const std::optional<Axis> axis = op.find_axis(setting.first);
        return axis ? op[*axis].max == 1 : op.opt_in_defaults().contains(setting.first);
      };
      EXPECT_TRUE(std::ranges::all_of(subject.kernel.serves, is_opt_in) && subject.kernel.recipe.empty())
          << subject.kernel.name << " is given cases or a recipe of its own";
    }
  }
  EXPECT_EQ(faulty_ops.size(), all_ops().size());
  EXPECT_EQ(legal_ops.size(), all_ops().size());
  EXPECT_EQ(kinds.size(), kind_names.size());
  EXPECT_EQ(incidents.size(), incident_names.size());
}

TEST(Selftest, CatchesEveryWrittenFault) {
  const Outcome outcome = radiance_diff({"selftest", "--kind", "written", "--no-tolerance", "--json", "-"});
  ASSERT_EQ(outcome.exit_code, 0) << outcome.errors;
  const Json score = Json::parse(outcome.output);
  EXPECT_GE(score["faults"], 100);
  EXPECT_GE(score["caught"].get<Index>() + score["blind_spots"].get<Index>(), score["faults"]);
}

// The soak runs whole series.
TEST(Selftest, RaisesNoFalseAlarm) {
  const Outcome outcome =
      radiance_diff({"selftest", "--kind", "legal", "--cases", "50", "--no-tolerance", "--json", "-"});
  ASSERT_EQ(outcome.exit_code, 0) << outcome.errors;
  const Json score = Json::parse(outcome.output);
  EXPECT_GE(score["controls"], 30);
  EXPECT_EQ(score["false_alarms"], 0);
  EXPECT_LT(100 * score["inconclusive"].get<Index>(), score["control_cases"].get<Index>());
}

// Every row has the same error there, which looks like a gain.
TEST(Selftest, RoundedSplitsMayCancelUnderEqualWeights) {
  const auto exit_code = [](int seed) {
    const std::string line =
        "paged_attention lengths=32 ratio=16 scores=huge softcap=2.5 causal=0 seed=" + std::to_string(seed);
    return radiance_diff({"selftest", "--kernel", "paged_attention/flashinfer", "--case", line}).exit_code;
  };
  for (int seed = 1; seed <= 30; ++seed) EXPECT_EQ(exit_code(seed), 0) << seed;
  EXPECT_EQ(exit_code(59), 3) << "so little is left that the outputs show nothing";
}

TEST(Selftest, CountsOnlyWhatRanAndFailsOnAMiss) {
  // One case each is too few for some of these faults.
  const Outcome outcome =
      radiance_diff({"selftest", "--kind", "stride", "--cases", "1", "--no-tolerance", "--json", "-"});
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_TRUE(mentions(outcome.errors, "MISSED"));
  const Json score = Json::parse(outcome.output);
  EXPECT_GT(score["faults"], std::ranges::count(emulator_subjects(), Kind::stride, &Subject::kind));
  EXPECT_LT(score["caught"], score["faults"]);
  EXPECT_EQ(score["controls"], 0);
}

TEST(Selftest, AFixedToleranceSeesGrossFaultsOnly) {
  const auto fails_tolerance = [](const std::string& kernel) {
    const Outcome outcome = radiance_diff({"selftest", "--kernel", kernel, "--cases", "10", "--json", "-"});
    return Json::parse(outcome.output)["kernels"][0]["fails_fixed_tolerance"].get<bool>();
  };
  EXPECT_TRUE(fails_tolerance("gated_rmsnorm/gate-always-silu"));
  EXPECT_FALSE(fails_tolerance("gated_rmsnorm/output-truncated"));
  EXPECT_FALSE(fails_tolerance("gated_rmsnorm/plain"));
}

TEST(Selftest, RerunsOneCase) {
  const std::string line = "skinny_gemm m=2 n=4 k=33";
  EXPECT_EQ(radiance_diff({"selftest", "--kernel", "*/odd-last-term-dropped", "--case", line}).exit_code, 1);
  EXPECT_EQ(radiance_diff({"selftest", "--kernel", "*/plain", "--case", line}).exit_code, 0);
}

TEST(Selftest, RefusesAnEmptySelection) {
  const Outcome outcome = radiance_diff({"selftest", "--kind", "TYPO"});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_TRUE(mentions(outcome.errors, "--list"));
}

}  // namespace
}  // namespace radiance::test
