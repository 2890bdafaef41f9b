// The host code of the GPU back ends, run against double.cpp.
#include <algorithm>
#include <utility>

#include "support.hpp"

namespace radiance::test {
namespace {

using Words = std::vector<std::string>;

const std::filesystem::path folder = PLUGIN_DIR;
const std::filesystem::path libraries = radiance_diff_path().parent_path().parent_path() / "lib";

Outcome with_double(const std::string& backend, const Words& arguments, const Words& environment = {}) {
  // CUDA's own runtime cannot use the double, so there the program is one that was installed without its modules.
  const TemporaryFolder prefix;
  std::filesystem::path program = radiance_diff_path();
  if (backend == "cuda") {
    std::filesystem::create_directories(prefix / "bin");
    std::filesystem::create_directories(prefix / "lib");
    std::filesystem::copy(std::exchange(program, prefix / "bin/radiance-diff"), prefix / "bin");
    std::filesystem::create_symlink(libraries / "libradiance_numerics.so", prefix / "lib/libradiance_numerics.so");
  }
  Words words{"env", "LD_LIBRARY_PATH=" + folder.string(),
              backend == "hip" ? "LD_PRELOAD=libamdhip64.so" : "LD_PRELOAD=libcuda.so"};
  words.insert(words.end(), environment.begin(), environment.end());
  words.push_back(program);
  words.insert(words.end(), arguments.begin(), arguments.end());
  return run_program(words);
}

Outcome run_on(const std::string& backend, const std::string& kernel, Words more = {}, const Words& environment = {}) {
  more.insert(more.begin(), {"run", "--plugin", folder / ("libdouble_plugin_" + backend + ".so"), "--kernel", kernel});
  if (std::ranges::count(more, "--case") == 0) more.insert(more.end(), {"--cases", "34", "--set", "where=rows<=200"});
  return with_double(backend, more, environment);
}

int count_of(const Outcome& outcome, const std::string& event) {
  int count = 0;
  for (auto at = outcome.errors.find(event); at != std::string::npos; at = outcome.errors.find(event, at + 1)) ++count;
  return count;
}

void expect(const Outcome& outcome, int exit_code, std::string_view part) {
  EXPECT_EQ(outcome.exit_code, exit_code) << outcome.text();
  EXPECT_TRUE(mentions(outcome.text(), part));
}

// The rows of x take mappings of two sizes.
const std::string far_case = "l2norm rows=5 channels=300000 dtype=f32 x.layout=pitch:1074003968";

TEST(HipRuntime, ARightKernelPassesEveryCaseWithoutAFault) {
  const Outcome outcome = run_on("hip", "right");
  expect(outcome, 0, "34 passed");
  EXPECT_TRUE(mentions(outcome.output, "dropped reads outside an operand were not hunted"));
  EXPECT_FALSE(mentions(outcome.output, "; offsets past 2^31"));
  EXPECT_FALSE(mentions(outcome.output, "; launch=graph"));
  expect(run_on("hip", "right", {"--case", far_case}), 0, "1 passed");
}

TEST(HipRuntime, OnlyFarCasesTakeVirtualMemory) {
  EXPECT_GT(count_of(run_on("hip", "right"), "reservation"), 0);
  EXPECT_EQ(count_of(run_on("hip", "right", {"--no-far-offsets"}), "reservation"), 0);
  const Outcome off = run_on("hip", "right", {}, {"RADIANCE_NO_VIRTUAL_MEMORY=1"});
  expect(off, 0, "offsets past 2^31 were not hunted");
  EXPECT_EQ(count_of(off, "reservation"), 0);
}

TEST(HipRuntime, WrappedOffsetsAndStrayWritesAreFoundWithoutAFault) {
  for (const char* kernel : {"signed-read", "unsigned-write", "writes-far-past"}) {
    const Outcome outcome = run_on("hip", kernel);
    expect(outcome, 1, "FAIL");
    EXPECT_EQ(count_of(outcome, "double: fault"), 0) << kernel;
  }
}

TEST(HipRuntime, GuardPagesAreAskedFor) {
  expect(run_on("hip", "drops-a-read"), 0, "34 passed");
  expect(run_on("hip", "drops-a-read", {"--set", "fence=end"}), 1, "CRASH");
  expect(run_on("hip", "right", {"--set", "fence=end"}), 0, "34 passed");
}

TEST(HipRuntime, AFaultIsNotRepeated) {
  const Outcome outcome = run_on("hip", "reads-null", {"--workers", "1"});
  expect(outcome, 1, "was not shrunk");
  EXPECT_TRUE(mentions(outcome.output, "rerun: radiance-diff run"));
  EXPECT_EQ(count_of(outcome, "double: fault"), 1);
}

TEST(HipRuntime, AFailedCallIsNamedAndLeavesNoErrorToTheNextKernel) {
  const Outcome outcome =
      run_on("hip", "right", {"--case", far_case, "--case", "l2norm dtype=f32"}, {"DOUBLE_FAILS=hipMemSetAccess"});
  expect(outcome, 0, "error 801 of hipMemSetAccess");
  EXPECT_TRUE(mentions(outcome.output, "1 passed"));
}

TEST(HipRuntime, GuardPagesThatCannotBeHadAreNotCountedAsCovered) {
  const Words fenced{"--set", "fence=end", "--no-far-offsets"};
  EXPECT_FALSE(mentions(run_on("hip", "right", fenced).output, "; fence=end"));
  expect(run_on("hip", "right", fenced, {"DOUBLE_FAILS=hipMemCreate"}), 0, "; fence=end");
}

TEST(HipRuntime, BuiltInKernelsWithoutCodeForTheCardSaySo) {
  const bool were_built = std::filesystem::exists(libraries / "libradiance_hip.so");
  expect(with_double("hip", {"run", "--backend", "hip", "--op", "l2norm"}), 3,
         were_built ? "no code for this card" : "were not built");
}

TEST(CudaDriver, APluginRunsWithoutAnyOfOurDeviceCode) {
  const Outcome right = run_on("cuda", "right");
  expect(right, 0, "34 passed");
  EXPECT_FALSE(mentions(right.output, "; launch=graph"));
  expect(run_on("cuda", "drops-a-read"), 1, "passes without guard pages");
}

TEST(Doctor, NamesTheCardAndWhatWorks) {
  const Outcome cuda = with_double("cuda", {"doctor", "--backend", "cuda"});
  expect(cuda, 0, "sm_86, 8 GiB; CUDA 12.4");
  EXPECT_TRUE(mentions(cuda.output, "-DRADIANCE_CUDA=ON"));
  const Outcome hip = with_double("hip", {"doctor", "--backend", "hip"});
  EXPECT_TRUE(mentions(hip.output, "gfx1201, 8 GiB; HIP 7.2"));
  for (const char* line : {"workers         ok", "copies          ok", "virtual memory  ok", "graphs          ok"})
    EXPECT_TRUE(mentions(hip.output, line) && mentions(cuda.output, line)) << hip.output << cuda.output;
  expect(radiance_diff({"doctor", "--backend", "emulator"}), 0, "kernels         ok");
}

TEST(Doctor, SaysWhatToDoAboutWhatDoesNot) {
  const auto failing = [](const std::string& function) {
    return with_double("hip", {"doctor", "--backend", "hip"}, {"DOUBLE_FAILS=" + function});
  };
  expect(failing("hipMemMap"), 1, "RADIANCE_NO_VIRTUAL_MEMORY=1");
  expect(failing("hipGraphLaunch"), 1, "--set launch=eager");
  expect(failing("hipStreamCreateWithFlags"), 1, "--workers 0");
  expect(failing("hipGetDeviceCount"), 3, "/dev/kfd");
  expect(radiance_diff({"doctor", "--backend", "rocm"}), 2, "emulator, cuda and hip");
}

}  // namespace
}  // namespace radiance::test
