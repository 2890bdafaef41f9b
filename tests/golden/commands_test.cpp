#include "radiance/check/execute.hpp"
#include "radiance/core/graph.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/golden/graph_text.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/structures.hpp"
#include "samples.hpp"

namespace radiance::test {
namespace {

namespace fs = std::filesystem;

class Golden : public ::testing::Test {
 protected:
  Outcome golden(std::vector<std::string> words) {
    words.insert(words.begin(), "golden");
    words.insert(words.end(), {"--dir", folder / "data"});
    return radiance_diff(words);
  }

  std::string record(const Capture& capture) {
    write_capture(capture, folder / "call.safetensors", Existing::replace);
    return folder / "call.safetensors";
  }

  // Shrinks, checks what every fixture must satisfy, and returns the account of what was kept.
  std::string shrunk(const Capture& capture, bool known_bad = true) {
    std::vector<std::string> words{"add", record(capture), "--name", "small", "--shrink", "--force"};
    if (known_bad) words.emplace_back("--known-bad");
    const Outcome added = golden(words);
    EXPECT_EQ(added.exit_code, 0) << added.text();
    EXPECT_LT(fs::file_size(small()), 200'000) << added.text();
    EXPECT_EQ(golden({"verify"}).exit_code, 0);
    EXPECT_EQ(radiance_diff({"check", small()}).exit_code, known_bad ? 1 : 0);
    return added.output;
  }

  std::string small() const { return folder / "data/small.h5"; }

  TemporaryFolder folder;
};

Capture with_error(Capture capture, const std::string& operand, const Shape& index, double error) {
  const Tensor& output = capture.outputs[operand] = capture.outputs.at(operand).clone();
  output.set(index, output.value(index) + error);
  return capture;
}

Capture with_scaled(Capture capture, const std::string& operand, Span rows, Index head, double factor) {
  const Tensor& output = capture.outputs[operand] = capture.outputs.at(operand).clone();
  const Tensor part = output.slice(0, rows.begin, rows.count).select(1, head);
  std::vector<double> values = part.values();
  for (double& value : values) value *= factor;
  copy_elements(Tensor::from_values(part.format, part.shape, values), part);
  return capture;
}

Capture small_norm() { return right_capture("l2norm rows=4 channels=16"); }

TEST_F(Golden, AddRecordsProvenanceAndNeverOverwritesSilently) {
  const std::string call = record(small_norm());
  ASSERT_EQ(golden({"add", call, "--name", "norm", "--source", "my \x1b[2J kernel"}).exit_code, 0);
  const std::string first = read_file(folder / "data/norm.h5");
  EXPECT_EQ(golden({"add", call, "--name", "norm"}).exit_code, 2);
  EXPECT_EQ(read_file(folder / "data/norm.h5"), first);
  EXPECT_TRUE(mentions(golden({"list"}).output, "my \\x1b[2J kernel"));
  EXPECT_TRUE(mentions(golden({"show", "norm"}).output, "call.safetensors"));
  EXPECT_TRUE(mentions(golden({"show", call}).output, "not judged"));
  EXPECT_EQ(golden({"add", call, "--name", "norm", "--force"}).exit_code, 0);
  EXPECT_EQ(golden({"verify", "norm"}).exit_code, 0);
  EXPECT_EQ(golden({"verify", "absent"}).exit_code, 2);
}

TEST_F(Golden, AddRefusesBadNamesAndTheWrongVerdict) {
  for (const char* name : {"../up", "a/b", ".hidden", "a b", ""}) {
    EXPECT_EQ(golden({"add", record(small_norm()), "--name", name}).exit_code, 2) << name;
  }
  EXPECT_EQ(golden({"add", record(small_norm()), "--name", "n", "--known-bad"}).exit_code, 2);
  EXPECT_EQ(golden({"add", record(with_error(small_norm(), "out", {1, 2}, 0.5)), "--name", "n"}).exit_code, 1);
  EXPECT_FALSE(fs::exists(folder / "data"));
}

TEST_F(Golden, VerifyFailsWhenAVerdictChanges) {
  Capture unnoticed = small_norm();
  unnoticed.meta["fixture.known_bad"] = "value in out";
  const Outcome outcome = golden({"verify", record(unnoticed)});
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_TRUE(mentions(outcome.output, "no longer detected"));
  EXPECT_EQ(golden({"verify", record(with_error(small_norm(), "out", {1, 2}, 0.5))}).exit_code, 1);
}

TEST_F(Golden, ShrinksDecodeToTheFaultyHead) {
  const Capture call = right_capture(
      "gdn_decode key_size=128 value_size=128 key_heads=8 ratio=3 lengths=1,1,1p,1,1,1 extra_rows=2 pad_rows=zero");
  const std::string kept = shrunk(with_scaled(call, "out", {4, 1}, 16, 1.05));
  EXPECT_TRUE(mentions(kept, "sequences 4;"));
  EXPECT_TRUE(mentions(kept, "value_heads 16\n"));
  EXPECT_EQ(read_capture(small()).inputs.at("k").shape.back(), 128);
  EXPECT_TRUE(mentions(shrunk(with_error(call, "out", {7, 3, 100}, 1)), "tokens 0,7;"));
  shrunk(with_error(call, "state", {0, 23, 127, 5}, 1));
  EXPECT_TRUE(mentions(radiance_diff({"check", small()}).output, "the null slot"));
  shrunk(call, false);
}

TEST_F(Golden, ShrinksPrefillToALateChunk) {
  const Capture call = right_capture("gdn_prefill key_size=128 value_size=128 key_heads=2 ratio=3 lengths=70,900");
  const std::string kept = shrunk(with_scaled(call, "out", {70 + 700, 4}, 4, 1.2));
  EXPECT_TRUE(mentions(kept, "tokens 710-837;"));
  EXPECT_TRUE(mentions(kept, "value_heads 4;"));
  EXPECT_TRUE(mentions(kept, "inputs/initial_state"));
  shrunk(with_scaled(call, "final_state", {1, 1}, 2, 1.1));
  shrunk(call, false);
}

TEST_F(Golden, ShrinksALongPrefillHeadFirst) {
  const Capture call = right_capture("gdn_prefill key_size=32 value_size=32 key_heads=3 ratio=2 lengths=5,1300");
  const std::string kept = shrunk(with_scaled(call, "out", {5 + 1200, 3}, 4, 1.2));
  EXPECT_TRUE(mentions(kept, "key_heads 2; ratio 0; value_heads 4"));
  EXPECT_EQ(read_capture(small()).inputs.at("v").shape.back(), 32);
}

// Each row of out is that of x times the row's own sum.
TEST_F(Golden, ShrinksACaptureThatCarriesItsGraphButNotThroughItsSum) {
  const auto call_of_shape = [](Index rows, Index columns) {
    const std::string shape = std::to_string(rows) + "," + std::to_string(columns);
    const std::string nodes = R"({"kind": "input", "name": "x", "integers": [)" + shape +
                              R"(]}, {"kind": "sum", "of": [0]}, {"kind": "multiply", "of": [0, 1]})";
    std::vector<double> x(rows * columns), out(x.size());
    for (Index i = 0; i < std::ssize(x); ++i) {
      const Index row = i / columns;
      x[i] = i % 2 == 0 ? 1 : static_cast<double>(row);
      out[i] = x[i] * static_cast<double>((1 + row) * columns) / 2;
    }
    return Capture{
        .op = "scaled",
        .inputs = {{"x", Tensor::from_values(Format::f32, {rows, columns}, x)}},
        .outputs = {{"out", Tensor::from_values(Format::f32, {rows, columns}, out)}},
        .graph = std::make_shared<Graph>(parse_graph(R"({"outputs": {"out": 2}, "nodes": [)" + nodes + "]}"))};
  };
  EXPECT_TRUE(mentions(shrunk(with_error(call_of_shape(300, 200), "out", {150, 7}, 1e4)), "axis 0 of out 128-159"));
  shrunk(call_of_shape(300, 200), false);
  const std::string wide = record(with_error(call_of_shape(1, 30000), "out", {0, 2}, 1e4));
  EXPECT_TRUE(mentions(golden({"add", wide, "--name", "wide", "--known-bad", "--shrink"}).output, "added"));
  EXPECT_EQ(read_capture(folder / "data/wide.h5").inputs.at("x").shape, (Shape{1, 30000}));
}

// Without decay, a real kernel's rounding in the dropped tokens is still in the state when the kept ones begin.
TEST_F(Golden, ShrinksPrefillDespiteAKernelsOwnRounding) {
  const Backend emulator = open_backend("emulator");
  const Kernel& kernel = *std::ranges::find(emulator.kernels, "gdn_prefill", &Kernel::name);
  const Case lasting = parse_case(find_op(kernel.op), "gdn_prefill key_size=128 value_size=16 lengths=1100 decay=none");
  const Capture call = execute(make_fixture(lasting), kernel, *emulator.device).call.capture();
  EXPECT_TRUE(mentions(shrunk(with_scaled(call, "final_state", {0, 1}, 0, 1.05)), "tokens 1024-1099;"));
}

TEST_F(Golden, ShrinkingKeepsTheFaultTheStridesAndNothingElse) {
  const Capture call = right_capture("causal_conv1d_prefill channels=1280 taps=4 lengths=3,600f x.layout=pitch:8192");
  shrunk(with_error(call, "out", {3 + 512, 1100}, 0.25));
  EXPECT_TRUE(mentions(radiance_diff({"check", small()}).output, " 1 element outside"));
  EXPECT_EQ(read_capture(small()).strides.at("x"), (Shape{8192, 1}));
  EXPECT_EQ(radiance_diff({"replay", small(), "--backend", "emulator"}).exit_code, 0);
}

TEST_F(Golden, ShrinksAHeadOutOfPackedChannels) {
  const Capture call = right_capture("gdn_fused_update key_size=128 value_size=128 key_heads=4 ratio=2 lengths=1,1");
  EXPECT_TRUE(mentions(shrunk(with_error(call, "out", {1, 5, 70}, 1)), "channels 256-383,768-895,1728-1759"));
  EXPECT_TRUE(mentions(radiance_diff({"check", small()}).output, " 1 element outside"));
}

// Any part of a sum is wrong against the whole sum's output, so a cut there would "keep" any failure.
TEST_F(Golden, ShrinkingNeverCutsThroughASum) {
  const Capture call = with_error(right_capture("skinny_gemm m=2 n=3 k=30000"), "out", {1, 2}, 100);
  EXPECT_TRUE(mentions(shrunk(call), "m 1; n 2"));
  EXPECT_EQ(read_capture(small()).inputs.at("x").shape, (Shape{1, 30000}));
}

TEST_F(Golden, ShrinkingKeepsAChangedChecksumAndTheOriginalSlots) {
  Capture call = right_capture("causal_conv1d_update channels=8 lengths=1,1,1 null_slot=-1");
  call.pool_rests["conv_state"] = {{}, "before", "after"};
  const Index slot = source_slot(call.inputs.at("slot"), 0, 1);
  call.pool_rests["conv_state"].kept_slots.resize(call.inputs.at("conv_state").shape[0]);
  call.pool_rests["conv_state"].kept_slots[slot] = 41;
  shrunk(call);
  EXPECT_EQ(read_capture(small()).pool_rests.at("conv_state").kept_slots, Shape{41});
}

TEST_F(Golden, PackAssemblesLooseTensors) {
  const Capture call = small_norm();
  const std::string x = save(folder / "x.npy", npy("<u2", "(4, 16)", bytes_of(call.inputs.at("x"))));
  const std::string out = save(folder / "out.bin", bytes_of(call.outputs.at("out")));
  const auto pack = [&](const std::string& dtype, const std::string& shape) {
    return radiance_diff({"pack", "--op", "l2norm", "--input", "x=" + x + dtype, "--output",
                          "out=" + out + ":bf16:" + shape, "--param", "eps=1e-6", "--strides", "x=64,1", "-o",
                          folder / "packed.h5"});
  };
  EXPECT_TRUE(mentions(pack("", "4x16").errors, "x.npy: the array is ambiguous"));
  EXPECT_TRUE(mentions(pack(":bf16", "8x8").errors, "inconsistent shapes"));
  EXPECT_EQ(pack(":bf16", "4x16").exit_code, 0);
  EXPECT_EQ(pack(":bf16", "4x16").exit_code, 2);
  EXPECT_EQ(radiance_diff({"check", folder / "packed.h5"}).exit_code, 0);
  EXPECT_EQ(read_capture(folder / "packed.h5").strides.at("x"), (Shape{64, 1}));
}

TEST_F(Golden, ReplayJudgesTheKernelAndNotTheRecording) {
  Capture call = with_error(right_capture("skinny_gemm m=2 n=3 k=8"), "out", {0, 0}, 9);
  const auto replay = [&](const std::string& op) {
    return radiance_diff({"replay", record(call), "--backend", "emulator", "--op", op});
  };
  EXPECT_EQ(replay("skinny_gemm").exit_code, 0);
  EXPECT_EQ(replay("causal_conv1d_prefill").exit_code, 3);
  call.strides["x"] = {Index{1} << 50, 1};
  EXPECT_EQ(replay("skinny_gemm").exit_code, 2);
}

TEST_F(Golden, ReplayGoesOnAfterAKernelCrashes) {
  const std::string call = record(right_capture("l2norm dtype=f32"));
  const Outcome outcome = radiance_diff(
      {"replay", call, call, "--plugin", std::string(PLUGIN_DIR) + "/adapters.so", "--kernel", "crashes"});
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_TRUE(mentions(outcome.text(), "2 failed"));
}

// h5py wrote this file, and it is never to be rewritten.
TEST(FormatVersion1, StillOpensWhole) {
  const Capture capture = read_capture(source_dir() / "tests/golden/version1.h5");
  EXPECT_EQ(capture.op, "causal_conv1d_update");
  EXPECT_EQ(capture.params, (Settings{{"activation", "none"}, {"null_slot", "0"}, {"pad_rows", "untouched"}}));
  EXPECT_EQ(capture.meta, (Settings{{"layer", "3"}, {"source", "h5py"}}));
  EXPECT_EQ(capture.inputs.at("x").format, Format::bf16);
  EXPECT_EQ(capture.inputs.at("x").values(), (std::vector<double>{1, 2, 3, 4}));
  EXPECT_EQ(capture.inputs.size(), 5);
  EXPECT_EQ(capture.outputs.at("out").values(), (std::vector<double>{7, 26, 9, 9}));
  EXPECT_EQ(capture.strides.at("x"), (Shape{8192, 1}));
  EXPECT_EQ(capture.pool_rests.at("conv_state").kept_slots, (Shape{0, 41}));
  EXPECT_EQ(capture.pool_rests.at("conv_state").checksum_after, "5eed");
  EXPECT_EQ(radiance_diff({"check", source_dir() / "tests/golden/version1.h5"}).exit_code, 0);
}

}  // namespace
}  // namespace radiance::test
