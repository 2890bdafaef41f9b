#include <cmath>
#include <fstream>

#include "plugins.hpp"
#include "radiance/check/json.hpp"
#include "radiance/core/error.hpp"

namespace radiance::test {
namespace {

class Merge : public ::testing::Test {
 protected:
  // Runs both kernels of the conv example, and returns the report's path.
  std::string run(const std::string& shard, const std::string& more = "--cases 7", const std::string& command = "run") {
    std::vector<std::string> words = split(command + " --set channels=9 --shard " + shard + " " + more, " ");
    std::string path = folder / (std::to_string(++reports) + ".json");
    words.insert(words.end(), {"--plugin", plugin("conv"), "--json", path});
    const Outcome outcome = radiance_diff(words);
    EXPECT_NE(outcome.exit_code, 2) << outcome.text();
    return path;
  }

  static void expect_refusal(std::vector<std::string> paths, std::string_view cause) {
    paths.insert(paths.begin(), "merge");
    const Outcome outcome = radiance_diff(paths);
    EXPECT_EQ(outcome.exit_code, 2);
    EXPECT_TRUE(mentions(outcome.errors, cause));
  }

  TemporaryFolder folder;
  int reports = 0;
};

TEST_F(Merge, GivesTheReportOfAnUnshardedRun) {
  // With 2 cases, the third shard has none.
  for (const char* command : {"run", "scenario"}) {
    for (const char* cases : {"--cases 7", "--cases 2"}) {
      const auto shard = [&](const char* which) { return run(which, cases, command); };
      const Outcome merged = radiance_diff({"merge", shard("3/3"), shard("1/3"), shard("2/3"), "--json", "-"});
      EXPECT_EQ(merged.exit_code, 0) << merged.errors;
      EXPECT_EQ(merged.output, read_file(shard("1/1")));
    }
  }
}

TEST_F(Merge, FailsIfAShardDid) {
  const std::string strict = "--cases 6 --max-ulp 0";
  const Outcome merged = radiance_diff({"merge", run("1/2", strict), run("2/2", strict)});
  EXPECT_EQ(merged.exit_code, 1);
  EXPECT_TRUE(mentions(merged.output, "rerun: radiance-diff run --plugin"));
}

TEST_F(Merge, RefusesAnythingButOneWholeRun) {
  const std::string first = run("1/2");
  expect_refusal({run("2/5")}, "missing: 1, 3 to 5");
  expect_refusal({first, run("2/2"), first}, "both shard 1/2");
  expect_refusal({first, run("2/2", "--cases 7 --seed 1")}, "another run");
  expect_refusal({first, run("2/2", "--cases 8")}, "another run");
  expect_refusal({first, run("2/3")}, "another run");
  expect_refusal({first, run("2/2", "--cases 7", "scenario")}, "another run");
  expect_refusal({first, folder / "absent.json"}, "absent.json");
  std::ofstream(folder / "cut.json") << read_file(first).substr(0, 400);
  expect_refusal({first, folder / "cut.json"}, "cut.json is not a readable JSON report");
}

Report every_field() {
  const CellMap map{"token", "channel", 5, 200, 1, 2, {3, 0.25}};
  const Element worst{{1, 2}, "row 1", Format::bf16, 0x7FC0, 0.1, -INFINITY, INFINITY, 7};
  const Verdict verdict{Status::fail,
                        Basis::statistical,
                        "plain",
                        -0.0,
                        {{"value", "out", "a \"quoted\"\nline", Basis::proven, 3, worst, map}},
                        {{"out", 9, 8, 7, INFINITY, NAN, 0.3, map, {4, 5}}},
                        {"a note"}};
  return {.device = "a device",
          .results = {{"op", "kernel", "a case", false, verdict, Shrunk{"smaller", verdict}, "again", {{"step", "2"}}},
                      {.subject = "a path", .recorded = true}},
          .shard = {2, 3, "a run"},
          .coverage = {{"kernel", {{"x unaligned", 0}, {"x dense", 4}}}}};
}

TEST(Json, KeepsEveryField) {
  const Report read = report_from_json(to_json(every_field()));
  EXPECT_EQ(to_json(read), to_json(every_field()));
  EXPECT_EQ(to_text(read), to_text(every_field()));
  EXPECT_EQ(read.coverage, every_field().coverage);
  EXPECT_EQ(read.shard.run, "a run");
  EXPECT_TRUE(read.results.at(1).recorded);
  const Verdict& verdict = read.results.at(0).shrunk.value().verdict;
  EXPECT_EQ(verdict.findings.at(0).worst.value().low, -INFINITY);
  EXPECT_EQ(verdict.findings.at(0).worst.value().expected, 0.1);
  EXPECT_EQ(verdict.outputs.at(0).heat.cells, (std::vector<double>{3, 0.25}));
  EXPECT_EQ(verdict.outputs.at(0).ulp_histogram, (std::vector<Index>{4, 5}));
  EXPECT_TRUE(std::isnan(verdict.outputs.at(0).relative_l2));
}

TEST(Json, RefusesWhatIsNoReport) {
  const std::string good = to_json(every_field());
  const auto with = [&](const std::string& from, const std::string& to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  for (const std::string& text :
       {std::string("[]"), std::string("{}"), std::string(100'000, '[') + std::string(100'000, ']'),
        with("\"report_version\": 1", "\"report_version\": 2"), with("\"rows\":1", "\"rows\":4"),
        with("\"status\":\"fail\"", "\"status\":\"fine\""), with("\"index\":2", "\"index\":0")})
    EXPECT_THROW(report_from_json(text), InputError) << text.substr(0, 200);
}

}  // namespace
}  // namespace radiance::test
