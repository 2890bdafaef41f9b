// What a run prints can be seen again, and what it does not reach is said.
#include <set>

#include "kernels.hpp"
#include "radiance/check/merge.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"

namespace radiance::test {
namespace {

void spoil(const Launch& launch) { launch["out"].set({0, 0}, 777); }

TEST(Rerun, AFailureThatNeedsAnEarlierCallComesWithIt) {
  const Kernel kernel = followed_by("l2norm", [has_seen_f32 = std::make_shared<bool>()](const Launch& launch) {
    *has_seen_f32 |= launch["x"].format == Format::f32;
    if (*has_seen_f32 && launch["x"].format == Format::f16) spoil(launch);
  });
  RunOptions options = quickly();
  options.shrink = true;
  options.rerun_command = "again";
  options.isolation.workers = 1;
  const Result result = run(kernel, options).results.back();
  ASSERT_TRUE(result.verdict.is_wrong());
  EXPECT_TRUE(mentions(to_text(result), "fails after 1 earlier call,"));
  const std::string earlier = result.meta.at(earlier_cases);
  EXPECT_EQ(result.rerun, "again --case " + shell_word(earlier) + " --case " + shell_word(result.subject));
  const auto exit_code = [&](const std::vector<Case>& cases) {
    return run_kernels({{.kernel = kernel, .only = cases}}, *emulated().device).exit_code();
  };
  EXPECT_EQ(exit_code({case_of(result.subject)}), 0);
  EXPECT_EQ(exit_code({case_of(earlier), case_of(result.subject)}), 1);
}

TEST(Rerun, AFaultInTheValuesOfAWarmUpShrinksToOneLaunch) {
  const Case graph = case_of("l2norm launch=graph seed=7");
  const double trigger = make_fixture(reseeded(graph)).call.capture().inputs.at("x").value({0, 0});
  const Kernel kernel = followed_by("l2norm", [=](const Launch& launch) {
    if (launch["x"].value({0, 0}) == trigger) spoil(launch);
  });
  EXPECT_FALSE(mentions(run_case(graph, kernel, *emulated().device).shrunk.value().line, "launch="));
}

TEST(Rerun, AWrongFirstCallIsShrunkInFreshProcesses) {
  const Kernel kernel = followed_by("l2norm", [calls = std::make_shared<int>()](const Launch& launch) {
    if (++*calls == 1) spoil(launch);
  });
  const Result result = run_case(case_of("l2norm rows=9 channels=40"), kernel, *emulated().device);
  EXPECT_EQ(result.shrunk.value().line, "l2norm");
  EXPECT_TRUE(mentions(to_text(result), "what a first call does"));
}

TEST(Rerun, TheCommandTakesSeveralCases) {
  const Outcome outcome = radiance_diff(
      {"run", "--device", "emulator", "--kernel", "l2norm", "--case", "l2norm", "--case", "l2norm rows=2"});
  EXPECT_TRUE(mentions(outcome.output, "2 passed"));
}

TEST(Declines, FurtherCasesAreDrawnAndShardsShareThem) {
  const Kernel picky = with_arguments("l2norm", [](Launch& launch) {
    if (launch["x"].format != Format::f16 || launch["x"].shape[1] % 2 != 0) throw Decline("even f16 rows only");
  });
  const auto passes = [](const Report& report) {
    std::multiset<std::string> lines;
    for (const Result& result : report.results) {
      if (result.verdict.status == Status::pass) lines.insert(result.subject);
    }
    return lines;
  };
  RunOptions options = quickly(40);
  const Report whole = run(picky, options);
  EXPECT_GT(whole.count(Status::pass), 20);
  EXPECT_TRUE(mentions(whole.notes.at(0), "further cases were drawn"));
  std::vector<ShardReport> shards;
  for (const Index index : {1, 2}) {
    options.shard = {index, 2};
    shards.push_back({"", run(picky, options)});
  }
  EXPECT_EQ(passes(merge(shards)), passes(whole));
}

TEST(Declines, AKernelWithoutACaseIsStillListed) {
  const Report report =
      run_kernels({{built_in("gdn_gating"), quickly(1)}, {built_in("l2norm"), quickly(0)}}, *emulated().device);
  EXPECT_EQ(report.results.at(1).kernel, "l2norm");
  EXPECT_EQ(report.exit_code(), 3);
}

TEST(ReplayCommand, AFixtureKeepsItsLimits) {
  const TemporaryFolder folder;
  Capture capture = make_fixture(case_of("l2norm rows=9 channels=200 dtype=f32 values=ordinary")).call.capture();
  const auto replay = [&](const char* name, Settings meta) {
    capture.meta = std::move(meta);
    write_capture(capture, folder / name);
    return radiance_diff({"replay", folder / name, "--backend", "emulator", "--kernel", "l2norm"}).exit_code;
  };
  EXPECT_EQ(replay("free.h5", {}), 0);
  EXPECT_EQ(replay("exact.h5", {{"fixture.max_ulp", "0"}}), 1);
}

}  // namespace
}  // namespace radiance::test
