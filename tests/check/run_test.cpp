// Workers, and the commands that use them.
#include <unistd.h>

#include "kernels.hpp"
#include "radiance/check/json.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"

namespace radiance::test {
namespace {

Kernel from_five_rows(const std::function<void()>& misdeed) {
  return with_arguments("l2norm", [=](Launch& launch) {
    if (launch["x"].shape[0] >= 5) misdeed();
  });
}

TEST(Workers, ACrashCostsOneCaseAndIsShrunk) {
  const std::vector<std::pair<std::function<void()>, const char*>> deaths{
      {[] { std::abort(); }, "signal 6"},
      {[] { std::exit(0); }, "exit code 0"},
      {[] { throw std::runtime_error("no luck"); }, "no luck"}};
  for (const auto& [die, cause] : deaths) {
    RunOptions options = quickly(16);
    options.failure_limit = 16;
    const Report report = run(from_five_rows(die), options);
    EXPECT_GT(report.count(Status::pass), 0);
    EXPECT_EQ(report.count(Status::pass) + report.count(Status::crashed), 16);
    const Result& first =
        *std::ranges::find_if(report.results, [](const Result& result) { return result.verdict.is_wrong(); });
    EXPECT_TRUE(mentions(first.verdict.findings.at(0).summary, cause));
    EXPECT_EQ(first.shrunk.value().line, "l2norm rows=5");
  }
}

TEST(Workers, AHangIsStoppedAndShrunkWhetherItSpinsOrSleeps) {
  const auto spin = [] {
    for (volatile bool forever = true; forever;) {
    }
  };
  for (const std::function<void()>& hang : {std::function<void()>(spin), std::function<void()>(pause)}) {
    const Result result = run_case(case_of("l2norm rows=9 dtype=f16"), from_five_rows(hang), *emulated().device,
                                   {.isolation = {.timeout = 0.3}});
    EXPECT_TRUE(is_hang(result.verdict));
    EXPECT_EQ(result.shrunk.value().line, "l2norm rows=5");
  }
}

TEST(Workers, TheirNumberDoesNotChangeTheReport) {
  const Kernel kernel = followed_by("l2norm", [](const Launch& launch) {
    if (launch["out"].shape[0] % 7 == 0) launch["out"].set({0, 0}, 777);
  });
  std::vector<std::string> reports;
  for (const Index workers : {0, 1, 5}) {
    RunOptions options = quickly();
    options.failure_limit = 2;
    options.isolation.workers = workers;
    const Report report = run(kernel, options);
    EXPECT_EQ(report.count(Status::fail), 2);
    reports.push_back(to_json(report));
  }
  EXPECT_EQ(reports[0], reports[1]);
  EXPECT_EQ(reports[0], reports[2]);
}

TEST(Workers, TheyJudgeInParallelAfterTheParentHas) {
  const Fixture large = make_fixture(case_of("causal_conv1d_prefill channels=600 lengths=300"));
  const auto attempt = [&] { return try_kernel(large, built_in("causal_conv1d_prefill"), *emulated().device); };
  EXPECT_EQ(attempt().status, Status::pass);
  EXPECT_EQ(isolate(*emulated().device, attempt).status, Status::pass);
}

TEST(Workers, BadInputKeepsItsType) {
  EXPECT_THROW(isolate(*emulated().device, []() -> Verdict { throw InputError("bad"); }), InputError);
  Kernel kernel = built_in("l2norm");
  kernel.laws = {"gravity"};
  EXPECT_THROW(run(kernel), InputError);
}

TEST(Workers, AStoppedRunKeepsWhatWasDone) {
  RunOptions options = quickly(1000);
  Index done = 0;
  options.on_result = [&](const Result&) { ++done; };
  options.isolation.should_stop = [&] { return done >= 3; };
  const Report report = run(built_in("l2norm"), options);
  EXPECT_EQ(std::ssize(report.results), done);
  EXPECT_LT(done, 1000);
  EXPECT_EQ(report.shard.run, "");
}

TEST(Workers, ADeclinedLayoutIsAGapInTheCoverage) {
  const Report report = run(with_arguments("l2norm", [](Launch& launch) {
    if (!launch["x"].is_dense()) throw Decline("dense only");
  }));
  EXPECT_GT(report.count(Status::declined), 0);
  EXPECT_EQ(report.coverage.at("l2norm").at("x pitched"), 0);
  EXPECT_EQ(report.coverage.at("l2norm").at("x dense"), report.count(Status::pass));
}

Outcome run_l2norm(std::vector<std::string> flags) {
  flags.insert(flags.begin(), {"run", "--backend", "emulator", "--kernel", "l2norm"});
  return radiance_diff(flags);
}

TEST(RunCommand, ShardsShareTheCasesAndTheirIdentity) {
  const auto report_of = [](const char* shard, const char* seed) {
    return report_from_json(run_l2norm({"--cases", "5", "--shard", shard, "--seed", seed, "--json", "-"}).output);
  };
  const Report whole = report_of("1/1", "3");
  const Report second = report_of("2/2", "3");
  ASSERT_EQ(second.results.size(), 2U);
  EXPECT_EQ(second.results[1].subject, whole.results.at(3).subject);
  EXPECT_EQ(second.shard.run, whole.shard.run);
  EXPECT_NE(second.shard.run, report_of("2/2", "4").shard.run);
}

TEST(RunCommand, BadFlagsExitWithTheCause) {
  const std::vector<std::pair<std::vector<std::string>, const char*>> usages{
      {{"--shard", "3/2"}, "K from 1 to N"},
      {{"--shard", "3"}, "K/N"},
      {{"--timeout", "0"}, "--timeout"},
      {{"--set", "taps=4"}, "no setting 'taps'"},
      {{"--tp", "2"}, "--model"},
      {{"--case", "l2norm", "--set", "rows=2"}, "--case"}};
  for (const auto& [flags, cause] : usages) {
    const Outcome outcome = run_l2norm(flags);
    EXPECT_EQ(outcome.exit_code, 2) << cause;
    EXPECT_TRUE(mentions(outcome.errors, cause));
  }
}

TEST(RunCommand, ASavedFailureFailsTheSameWayAndIsNeverOverwritten) {
  const TemporaryFolder folder;
  for (const char* name : {"l2norm-1.h5", "l2norm-2.h5"}) {
    const Outcome outcome = run_l2norm({"--cases", "8", "--recipe", "truncate", "--save-failures", folder.path()});
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_TRUE(mentions(outcome.output, "saved as " + folder / name));
    EXPECT_TRUE(mentions(outcome.output, "shrunk: " + read_capture(folder / name).meta.at("case")));
    EXPECT_EQ(radiance_diff({"check", folder / name, "--recipe", "truncate"}).exit_code, 1);
    EXPECT_EQ(radiance_diff({"check", folder / name}).exit_code, 0);
  }
}

TEST(RunCommand, CtrlCPrintsWhatWasDoneAndWritesNoReport) {
  const TemporaryFolder folder;
  // The folder for failures is made just before the run starts.
  const std::string script =
      R"("$0" run --backend emulator --cases 1000000 --json "$1/report" --save-failures "$1/started" &
                                until [ -d "$1/started" ]; do sleep 0.05; done; sleep 1; kill -INT $!; wait $!)";
  const Outcome outcome = run_program({"sh", "-c", script, radiance_diff_path(), folder.path()});
  EXPECT_EQ(outcome.exit_code, 130);
  EXPECT_TRUE(mentions(outcome.errors, "0 failed"));
  EXPECT_FALSE(std::filesystem::exists(folder / "report"));
}

TEST(SameBitsCommand, ComparesKernelsOfOneOp) {
  const auto compare = [](const char* left, const char* right) {
    return radiance_diff({"same-bits", left, right, "--backend", "emulator", "--cases", "6", "--no-shrink"});
  };
  EXPECT_EQ(compare("causal_conv1d_prefill", "causal_conv1d_prefill.block1024").exit_code, 0);
  const Outcome unequal = compare("gdn_prefill", "gdn_prefill_recurrent");
  EXPECT_EQ(unequal.exit_code, 1);
  EXPECT_TRUE(mentions(unequal.output, "gdn_prefill_recurrent is nearer the truth"));
  EXPECT_EQ(compare("l2norm", "skinny_gemm").exit_code, 2);
  EXPECT_EQ(compare("l2norm", "absent").exit_code, 2);
}

}  // namespace
}  // namespace radiance::test
