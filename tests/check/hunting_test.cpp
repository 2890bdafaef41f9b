// Each mechanism catches its fault in an ordinary run, and the diagnosis names it.
#include <cmath>

#include "kernels.hpp"

namespace radiance::test {
namespace {

const std::string conv = "causal_conv1d_prefill";

void read_byte(const std::byte* address) { static_cast<void>(*reinterpret_cast<const volatile char*>(address)); }

void spoil(const Launch& launch) {
  const Tensor& out = launch["out"];
  copy_elements(Tensor::from_values(out.format, out.shape, std::vector<double>(out.size(), 777)), out);
}

// Where an f32 output has a bound of some width, either value of its last bit can be right.
void flip_last_bit(const Launch& launch) { *launch["out"].data ^= std::byte{1}; }

::testing::AssertionResult caught(const Kernel& kernel, const std::vector<std::string>& parts) {
  const Report report = run(kernel);
  if (report.exit_code() != 1) return ::testing::AssertionFailure() << "missed:\n" << to_text(report);
  for (const std::string& part : parts) {
    if (auto found = mentions(to_text(report.results.back()), part); !found) return found;
  }
  return ::testing::AssertionSuccess();
}

TEST(Hunting, ReadsOutsideAnOperandFault) {
  EXPECT_TRUE(caught(
      followed_by("l2norm", [](const Launch& launch) { read_byte(launch["x"].data + launch["x"].span_bytes()); }),
      {"just past the end of x", "fence=end", "passes without guard pages"}));
  EXPECT_TRUE(caught(followed_by("l2norm", [](const Launch& launch) { read_byte(launch["x"].data - 2); }),
                     {"2 bytes before the start of x", "fence=start"}));
}

TEST(Hunting, WritesToInputsGapsAndGuardsAreFound) {
  const auto finding_after = [](const char* operand, Index offset) {
    const Kernel kernel =
        followed_by("l2norm", [=](const Launch& launch) { launch[operand].data[offset] ^= std::byte{1}; });
    return verdict_on("l2norm rows=2 out.layout=pitch:512", kernel).findings.at(0).summary;
  };
  EXPECT_TRUE(mentions(finding_after("x", 0), "changed this input"));
  EXPECT_TRUE(mentions(finding_after("out", 600), "in a gap, at offset 300"));
  EXPECT_TRUE(mentions(finding_after("out", -2), "1 before its start"));
}

TEST(Hunting, OffsetsThatWrapAreCaught) {
  const auto wraps = [](const char* operand) {
    return [=](const Launch& launch) {
      const Tensor& tensor = launch[operand];
      const Index last = (tensor.shape[0] - 1) * tensor.strides[0];
      if (tensor.size() > 0 && last != static_cast<std::int32_t>(last)) spoil(launch);
    };
  };
  EXPECT_TRUE(
      caught(followed_by("skinny_gemm", wraps("weight")), {"passes when weight is dense", "overflows 32 bits"}));
  const Result result = run_case(case_of(conv + " channels=8 slot_reach=2^32"), followed_by(conv, wraps("conv_state")),
                                 *emulated().device);
  EXPECT_EQ(result.shrunk.value().line, conv + " channels=2 slot_reach=2^31");
}

TEST(Hunting, ScratchIsDirtyStaleAndGuarded) {
  const auto with_scratch = [](const std::function<void(const Launch&)>& step) {
    Kernel kernel = followed_by("l2norm", step);
    kernel.scratch_bytes = [](const Launch&) { return 8; };
    return kernel;
  };
  const auto expects_zero = [](const Launch& launch) {
    if (launch.scratch[0] != std::byte{0}) spoil(launch);
  };
  const auto expects_no_mark = [](const Launch& launch) {
    if (std::exchange(launch.scratch[0], std::byte{1}) == std::byte{1}) spoil(launch);
  };
  EXPECT_TRUE(caught(with_scratch(expects_zero), {"passes when the scratch is zeroed"}));
  EXPECT_TRUE(verdict_on("l2norm launch=alternate", with_scratch(expects_no_mark)).is_wrong());
  EXPECT_TRUE(verdict_on("l2norm repeats=2", with_scratch(expects_no_mark)).is_wrong());
  EXPECT_EQ(verdict_on("l2norm", with_scratch(expects_no_mark)).status, Status::pass);
  EXPECT_TRUE(caught(with_scratch([](const Launch& launch) { launch.scratch[8] = {}; }),
                     {"outside the 8 that the kernel asked for"}));
}

TEST(Hunting, ValuesBakedInAtCaptureAreCaught) {
  for (const char* operand : {"slot", "cu_seqlens", "has_initial_state"}) {
    // The copies outlive the launch, as a server's metadata would.
    const auto bakes = [=, kept = std::make_shared<std::vector<Tensor>>()](Launch& launch) {
      launch.operands[operand] = kept->emplace_back(launch[operand].clone());
    };
    EXPECT_TRUE(caught(with_arguments(conv, bakes), {"launch=graph", "baked in at capture"})) << operand;
  }
}

TEST(Hunting, AKernelThatWaitsForTheHostIsNotCapturableRatherThanWrong) {
  const Report report = run(with_arguments(conv, [](Launch& launch) { emulator::synchronize(launch.stream); }));
  EXPECT_TRUE(report.ok()) << to_text(report);
  EXPECT_EQ(report.coverage.at(conv).at("launch=graph"), 0);
  EXPECT_GT(run(built_in(conv)).coverage.at(conv).at("launch=graph"), 0);
}

TEST(Hunting, WorkOffTheStreamIsCaught) {
  EXPECT_TRUE(caught(with_arguments("l2norm", [](Launch& launch) { launch.stream = nullptr; }), {"wrong stream"}));
  Kernel kernel = built_in("l2norm");
  kernel.launch = [right = kernel.launch, other = emulator::open_device()](Launch launch) {
    emulator::enqueue(std::exchange(launch.stream, other->stream()), [] {});
    right(launch);
  };
  EXPECT_TRUE(caught(kernel, {"a stream other than the one that it is given", "launch=graph"}));
}

TEST(Hunting, ALostTailIsDiagnosed) {
  const auto drops_tail = [](Launch& launch) {
    for (const char* name : {"x", "weight"}) {
      Index& inner = launch.operands[name].shape[1];
      if (inner > 16) inner -= inner % 16;
    }
  };
  EXPECT_TRUE(caught(with_arguments("skinny_gemm", drops_tail), {"k=17", "passes when k is a multiple of 16"}));
}

TEST(Hunting, AWrongLastChunkIsDiagnosed) {
  const Kernel kernel = followed_by("gdn_cumsum", [](const Launch& launch) {
    const Tensor& out = launch["out"];
    if (out.shape[0] % 64 != 0) out.set({out.shape[0] - 1, 0}, 777);
  });
  EXPECT_TRUE(mentions(to_text(run_case(case_of("gdn_cumsum lengths=150"), kernel, *emulated().device)),
                       "only the last partial chunk"));
}

// Each kernel stays within the bounds, so it fails only if it claims the law.
TEST(Laws, AreOptInAndCatchOneBit) {
  const std::string line = conv + " dtype=f32 channels=8 taps=4 lengths=9 ";
  const std::vector<std::tuple<std::string, std::string, std::function<bool(const Launch&)>>> breaches{
      {law::rerun, "repeats=2", [count = 0](const Launch&) mutable { return ++count == 2; }},
      {law::graph, "launch=graph", [count = 0](const Launch&) mutable { return ++count == 3; }},
      {law::layout, "x.layout=pad:8", [](const Launch& launch) { return launch["x"].is_dense(); }},
      {law::padding, "extra_rows=1", [](const Launch& launch) { return std::isnan(launch["x"].value({9, 0})); }},
      {law::batch, "extra_rows=1", [](const Launch& launch) { return launch["x"].shape[0] == 9; }},
      {law::split, "", [](const Launch& launch) { return launch["x"].shape[0] < 9; }}};
  for (const auto& [name, settings, applies] : breaches) {
    const Kernel kernel = followed_by(conv, [&breaks = applies](const Launch& launch) {
      if (breaks(launch)) flip_last_bit(launch);
    });
    EXPECT_EQ(verdict_on(line + settings, kernel).status, Status::pass) << name;
    const Verdict verdict = verdict_on(line + settings + " law=" + name, kernel);
    ASSERT_EQ(verdict.status, Status::fail) << name;
    EXPECT_TRUE(mentions(verdict.findings[0].summary, "against the law '" + name + "'"));
  }
}

TEST(Laws, AKernelThatKeepsThemAllPassesAndEachIsTested) {
  for (const char* name : {"causal_conv1d_prefill", "causal_conv1d_update", "gdn_decode"}) {
    Kernel kernel = built_in(name);
    kernel.laws = law::all();
    // A narrow state is rounded between two calls, but not within one.
    if (kernel.op == "gdn_decode") kernel.serves["state_dtype"] = {"f32"};
    // One token cannot be split.
    if (kernel.op == "gdn_decode") kernel.serves["mode"] = {"varlen", "speculative"};
    const Report report = run(kernel, quickly(default_cases));
    EXPECT_TRUE(report.ok()) << to_text(report);
    for (const std::string& claimed : kernel.laws)
      EXPECT_GT(report.coverage.at(name).at("law=" + claimed), 0) << name << " " << claimed;
  }
}

TEST(SameBits, SaysWhichSideIsNearerTheTruth) {
  Kernel worse = followed_by("l2norm", [](const Launch& launch) { *launch["out"].data ^= std::byte{8}; });
  worse.name = "worse";
  const Kernel right = built_in("l2norm");
  EXPECT_TRUE(run_same_bits(right, right, *emulated().device, quickly()).ok());
  for (const auto& [first, second] : {std::pair{right, worse}, {worse, right}}) {
    const Verdict verdict = try_same_bits(make_fixture(case_of("l2norm rows=3")), first, second, *emulated().device);
    ASSERT_EQ(verdict.status, Status::fail);
    EXPECT_TRUE(mentions(join(verdict.notes, "\n"), "l2norm is nearer the truth"));
    EXPECT_TRUE(mentions(join(verdict.notes, "\n"), "worse is outside the accepted range"));
  }
}

TEST(SameBits, TwoKernelsThatWriteNothingShowNothing) {
  const Kernel idle{.name = "idle", .op = "l2norm", .launch = [](const Launch&) {}};
  EXPECT_EQ(run_same_bits(idle, idle, *emulated().device, quickly(4)).exit_code(), 3);
}

}  // namespace
}  // namespace radiance::test
