#include "radiance/selftest/generated.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "radiance/fixtures/series.hpp"
#include "radiance/reference/catalog.hpp"
#include "support.hpp"

namespace radiance::test {
namespace {

using namespace selftest;

// A fault of dispatch is caught wherever its triggers meet, so many can be scored without running a kernel.
TEST(GeneratedFaults, ADefaultRunMeets95PercentOfTriggerPairs) {
  Index pairs = 0;
  Index met = 0;
  for (const Op* op : all_ops()) {
    Series series(*op, 1);
    std::vector<Launch> launches;
    for (Index index = 0; index < default_cases; ++index) launches.push_back(outline_of(series[index]));
    for (const std::array<Trigger, 2>& pair : trigger_pairs(*op, 200, 1)) {
      ++pairs;
      met +=
          std::ranges::any_of(launches, [&](const Launch& l) { return pair[0].holds(l) && pair[1].holds(l); }) ? 1 : 0;
    }
  }
  RecordProperty("met", std::to_string(met) + " of " + std::to_string(pairs));
  EXPECT_GT(pairs, 2000);
  EXPECT_GE(100 * met, 95 * pairs);
}

TEST(GeneratedFaults, AreRunAndCounted) {
  const Outcome outcome =
      radiance_diff({"selftest", "--op", "gdn_gating", "--kind", "generated", "--no-tolerance", "--json", "-"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome.errors;
  const nlohmann::json score = nlohmann::json::parse(outcome.output);
  EXPECT_EQ(score["faults"], 8);
  EXPECT_EQ(score["kinds"]["DISPATCH"]["caught"], 4);
}

TEST(GeneratedFaults, ABlindSpotCountsAsAMiss) {
  const Outcome outcome = radiance_diff(
      {"selftest", "--kernel", "*/one-large-shape-of-a-table", "--cases", "5", "--no-tolerance", "--json", "-"});
  const nlohmann::json score = nlohmann::json::parse(outcome.output);
  EXPECT_EQ(score["faults"], 1);
  EXPECT_EQ(score["caught"], 0);
  EXPECT_EQ(score["blind_spots"], 1);
}

}  // namespace
}  // namespace radiance::test
