#include <fstream>

#include "plugins.hpp"
#include "radiance/check/json.hpp"
#include "radiance/gtest.hpp"
#include "radiance/plugin/loader.hpp"

namespace radiance::test {
namespace {

Outcome run_adapter(const std::string& kernel) {
  return radiance_diff({"run", "--plugin", plugin("adapters"), "--kernel", kernel, "--cases", "16", "--json", "-"});
}

Outcome with_flaw(const std::string& flaw, const std::vector<std::string>& more = {}) {
  std::vector<std::string> words{"env", "FLAW=" + flaw, radiance_diff_path(), "run", "--plugin", plugin("misdeclared")};
  words.insert(words.end(), more.begin(), more.end());
  return run_program(words);
}

void expect_outcome(const Outcome& outcome, int exit_code, std::string_view part) {
  EXPECT_EQ(outcome.exit_code, exit_code) << outcome.text();
  EXPECT_TRUE(mentions(outcome.text(), part));
}

TEST(Plugin, TakesThePlaceOfTheBuiltInKernels) {
  const Outcome listed = radiance_diff({"kernels", "--plugin", plugin("l2norm"), "--plugin", plugin("conv")});
  expect_outcome(listed, 0, "c_l2norm");
  expect_outcome(listed, 0, "3 kernels on the CPU emulator");
}

TEST(Plugin, IsFoundByItsBareNameInTheCurrentFolder) {
  expect_outcome(run_program({"env", "-C", plugin("l2norm").parent_path(), radiance_diff_path(), "kernels", "--plugin",
                              "l2norm.so"}),
                 0, "c_l2norm");
}

TEST(Plugin, MayUseScratchAndSeveralPasses) { expect_outcome(run_adapter("right"), 0, "16 passed"); }

TEST(Plugin, FailureRerunsFromItsCommand) {
  const Outcome failed = run_adapter("ignores_pitch");
  ASSERT_EQ(failed.exit_code, 1) << failed.text();
  for (const Result& result : report_from_json(failed.output).results) {
    if (!result.shrunk) continue;
    const std::string path = "PATH=" + radiance_diff_path().parent_path().string();
    expect_outcome(run_program({"env", path, "/bin/sh", "-c", result.rerun}), 1, "FAIL ignores_pitch");
    return;
  }
  FAIL() << "nothing was shrunk";
}

TEST(Plugin, DeclineIsNeitherPassNorFailure) {
  expect_outcome(run_adapter("declines"), 3, "not today");
  expect_outcome(run_adapter("aligned_only"), 0, "16-byte rows only");
}

TEST(Plugin, ExceptionOrCrashFailsTheCase) {
  expect_outcome(run_adapter("throws"), 1, "out of workspace");
  expect_outcome(run_adapter("throws_number"), 1, "not a std::exception");
  expect_outcome(run_adapter("misspells"), 1, "no operand 'input'");
  expect_outcome(run_adapter("wrong_width"), 1, "x is bf16, but the adapter takes elements of 4 bytes");
  expect_outcome(run_adapter("crashes"), 1, "crashes");
  expect_outcome(with_flaw("none"), 1, "returned 17: odd status");
}

TEST(Plugin, IsNeverHandedAFormatThatItDoesNotServe) {
  expect_outcome(radiance_diff({"run", "--plugin", plugin("l2norm"), "--case", "l2norm channels=8 dtype=bf16"}), 3,
                 "dtype");
}

TEST(Plugin, IsNeverHandedPointersOfAnotherKind) {
  expect_outcome(radiance_diff({"run", "--plugin", plugin("l2norm"), "--backend", "cuda"}), 2, "pointers");
  expect_outcome(with_flaw("mixed"), 2, "choose with --backend");
  expect_outcome(with_flaw("mixed", {"--kernel", "second", "--backend", "emulator"}), 2,
                 "pointers of the hip back end");
}

TEST(Plugin, GetsTheDefaultPaddingUnlessItNamesOthers) {
  const Narrowing serves = load_plugins({plugin("conv")}).front().kernel.serves;
  EXPECT_EQ(serves.at("null_slot"), (std::vector<std::string>{"0", "-1"}));
  const Outcome undeclared =
      with_flaw("stateful", {"--cases", "12", "--max-failures", "12", "--kernel", "second", "--json", "-"});
  expect_outcome(undeclared, 1, "causal_conv1d_update");
  for (const Result& result : report_from_json(undeclared.output).results) {
    EXPECT_FALSE(mentions(result.subject, "null_slot="));
    EXPECT_FALSE(mentions(result.subject, "pad_rows="));
  }
}

TEST(Plugin, BadFileIsRefusedWithTheCause) {
  const TemporaryFolder folder;
  std::ofstream(folder / "text.so") << "not a library";
  const std::filesystem::path other = radiance_diff_path().parent_path() / "../lib/libradiance_numerics.so";
  expect_outcome(radiance_diff({"run", "--plugin", folder / "absent.so"}), 2, "absent.so: there is no such file");
  expect_outcome(radiance_diff({"run", "--plugin", folder / "text.so"}), 2, "text.so: it cannot be loaded");
  expect_outcome(radiance_diff({"run", "--plugin", other}), 2, "no symbol radiance_plugin_entry");
}

TEST(Plugin, BadDeclarationIsRefusedWithTheCause) {
  const Settings causes{{"newer", "needs a newer radiance-oracle"},
                        {"error", "no licence file"},
                        {"empty", "no kernel"},
                        {"null", "returned NULL"},
                        {"op", "kernel 'second': there is no op 'l3norm'"},
                        {"name", "letters, digits"},
                        {"twice", "an earlier kernel has that name"},
                        {"backend", "must be host, cuda or hip"},
                        {"launch", "no launch function"},
                        {"serves", "not 'f7'"},
                        {"recipe", "guesswork"},
                        {"laws", "gravity"}};
  for (const auto& [flaw, cause] : causes) expect_outcome(with_flaw(flaw), 2, cause);
}

TEST(Plugin, BringsAnOpOfItsOwn) {
  expect_outcome(radiance_diff({"run", "--plugin", plugin("swiglu"), "--op", "swiglu", "--cases", "10"}), 0,
                 "10 passed");
  expect_outcome(
      radiance_diff({"run", "--plugin", plugin("swiglu"), "--case", "swiglu dtype=f32 channels=900", "--max-ulp", "0"}),
      1, "FAIL my_swiglu");
}

TEST(Plugin, MayHoldOnlyOps) {
  expect_outcome(radiance_diff({"ops", "swiglu", "--plugin", plugin("only_ops")}), 0, "silu(gate) * up");
  expect_outcome(radiance_diff({"run", "--plugin", plugin("only_ops")}), 2, "no kernel");
}

TEST(Plugin, FixtureThatNoKernelTakesIsNotGreen) {
  const TemporaryFolder folder;
  const auto replay = [&] {
    return radiance_diff({"replay", "--every-file", folder.path(), "--plugin", plugin("l2norm")});
  };
  const auto add = [&](const char* file) { std::filesystem::copy(source_dir() / file, folder.path()); };
  EXPECT_EQ(replay().exit_code, 3);
  add("examples/consumer/fixtures/pitched_rows.h5");
  EXPECT_EQ(replay().exit_code, 0);
  add("golden/data/l2norm.vllm.h5");
  expect_outcome(replay(), 3, "c_l2norm declined: it serves only dtype=f32");
  add("golden/data/rope.vllm.h5");
  expect_outcome(replay(), 3, "no selected kernel is for rope");
}

TEST(Assertions, HoldForARightKernelAndExplainAWrongOne) {
  RADIANCE_OPEN_OR_SKIP(backend, open_plugins(load_plugins({plugin("adapters")})));
  const Kernel& right = backend.kernels[0];
  const Kernel& wrong = backend.kernels[1];
  const std::string pitched = "l2norm rows=2 channels=3 dtype=f32 x.layout=pad:1";
  const std::string fixture = source_dir() / "examples/consumer/fixtures/pitched_rows.h5";
  EXPECT_TRUE(gtest::is_correct(right, *backend.device, {.cases = 5}));
  EXPECT_TRUE(gtest::passes_case(right, *backend.device, pitched));
  EXPECT_TRUE(gtest::passes_fixture(right, *backend.device, fixture));
  EXPECT_TRUE(gtest::passes_fixtures({right}, *backend.device, source_dir() / "examples/consumer/fixtures"));
  EXPECT_FALSE(gtest::is_correct(wrong, *backend.device, {.cases = 5, .shrink = false}));
  EXPECT_TRUE(gtest::has_same_bits(right, backend.kernels[2], *backend.device, {.cases = 8}));
  EXPECT_FALSE(gtest::has_same_bits(right, wrong, *backend.device, {.cases = 8, .shrink = false}));
  EXPECT_FALSE(gtest::passes_fixture(wrong, *backend.device, fixture));
  EXPECT_TRUE(mentions(gtest::passes_case(wrong, *backend.device, pitched).message(), "FAIL ignores_pitch"));
  EXPECT_FALSE(gtest::passes_scenarios(backend.kernels, *backend.device))
      << "nothing carries state, so nothing is shown";
}

// Stands in for radiance-diff: it shows which device it was given, and exits as the variables say.
TEST(KernelTests, SkipOnlyWithoutADeviceAndKeepToTheirGpu) {
  const TemporaryFolder folder;
  std::ofstream(folder / "diff") << "#!/bin/sh\n[ $1 = kernels ] && exit $LISTING\n"
                                    "echo \"cuda=$CUDA_VISIBLE_DEVICES hip=$HIP_VISIBLE_DEVICES.\"; exit $STATUS\n";
  std::filesystem::permissions(folder / "diff", std::filesystem::perms::owner_all);
  const auto run = [&](const std::string& variables, const char* backend = "cuda", const char* command = "run") {
    std::vector<std::string> words = split("env -i PATH=/usr/bin:/bin " + variables, " ");
    words.insert(words.end(),
                 {"sh", source_dir() / "cmake/package/run-test.sh", folder / "diff", "a.so", backend, command});
    return run_program(words);
  };
  EXPECT_EQ(run("STATUS=1 LISTING=0").exit_code, 1);
  EXPECT_EQ(run("STATUS=3 LISTING=3").exit_code, 77);
  EXPECT_EQ(run("STATUS=3 LISTING=3 RADIANCE_REQUIRE_GPU=1").exit_code, 3);
  EXPECT_EQ(run("STATUS=3 LISTING=3 RADIANCE_REQUIRE_GPU=1", "cuda", "replay").exit_code, 3);
  EXPECT_EQ(run("STATUS=3 LISTING=0").exit_code, 3);
  EXPECT_EQ(run("STATUS=3 LISTING=0", "cuda", "replay").exit_code, 3);
  const std::string second = "STATUS=0 CTEST_RESOURCE_GROUP_0_GPUS=id:1,slots:1";
  expect_outcome(run(second), 0, "cuda=1 hip=.");
  expect_outcome(run(second, "hip"), 0, "cuda= hip=1.");
  expect_outcome(run(second + " CUDA_VISIBLE_DEVICES=4,6"), 0, "cuda=6 ");
}

}  // namespace
}  // namespace radiance::test
