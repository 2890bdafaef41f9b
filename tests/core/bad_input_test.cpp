#include "radiance/golden/files.hpp"
#include "support.hpp"

namespace radiance {
namespace {

struct BadInput {
  const char* name;
  const char* case_line;
  void (*spoil)(Capture&);
  const char* cause;
};

Tensor integers(const std::vector<double>& values) {
  return Tensor::from_values(Format::i32, {std::ssize(values)}, values);
}
void trim(Tensor& tensor, Index axis) { tensor = tensor.slice(axis, 0, tensor.shape[axis] - 1); }

constexpr const char* conv = "causal_conv1d_prefill channels=8 taps=4 lengths=3,2";
constexpr const char* decode = "gdn_decode key_size=4 value_size=2 key_heads=2 ratio=2 mode=speculative lengths=2,2";

const std::vector<BadInput> bad_inputs{
    {"unknown_op", conv, [](Capture& c) { c.op = "conv"; }, "there is no op 'conv'"},
    {"missing_input", conv, [](Capture& c) { c.inputs.erase("weight"); }, "inputs/weight is missing"},
    {"missing_state", conv, [](Capture& c) { c.outputs.erase("conv_state"); }, "outputs/conv_state is missing"},
    {"misspelt_operand", conv, [](Capture& c) { c.inputs["bais"] = c.inputs["x"]; }, "no operand 'bais'"},
    {"misspelt_param", conv, [](Capture& c) { c.params["act"] = "silu"; }, "no parameter 'act'"},
    {"misplaced_param", conv, [](Capture& c) { c.params.clear(), c.meta["root.activation"] = "none"; },
     "activation is an attribute of the root"},
    {"bad_param", conv, [](Capture& c) { c.params["activation"] = "relu"; }, "one of silu, none"},
    {"wrong_rank", conv, [](Capture& c) { c.inputs["x"] = c.inputs["x"].select(0, 0); }, "must be [tokens, channels]"},
    {"wrong_dtype", conv, [](Capture& c) { c.inputs["slot"].format = Format::f32; }, "inputs/slot has dtype f32"},
    {"channels_differ", conv, [](Capture& c) { trim(c.inputs["weight"], 0); }, "channels is 7 in inputs/weight"},
    {"short_state", conv, [](Capture& c) { trim(c.inputs["conv_state"], 2), trim(c.outputs["conv_state"], 2); },
     "columns of conv_state"},
    {"cu_start", conv, [](Capture& c) { c.inputs["cu_seqlens"] = integers({1, 3, 5}); }, "cu_seqlens starts at 1"},
    {"cu_order", conv, [](Capture& c) { c.inputs["cu_seqlens"] = integers({0, 4, 3}); }, "cu_seqlens decreases"},
    {"cu_end", conv, [](Capture& c) { c.inputs["cu_seqlens"] = integers({0, 3, 6}); }, "only 5 rows"},
    {"cu_count", conv, [](Capture& c) { c.inputs["cu_seqlens"] = integers({0, 5}); }, "cu_seqlens has 2 entries"},
    {"slot_high", conv, [](Capture& c) { c.inputs["slot"] = integers({1, 3}); }, "is 3, out of range"},
    {"slot_negative", conv, [](Capture& c) { c.inputs["slot"] = integers({1, -1}); }, "null_slot is 0"},
    {"slot_shared", conv, [](Capture& c) { c.inputs["slot"] = integers({2, 2}); },
     "shared by the live sequences 0 and 1"},
    {"negative_accepted", decode, [](Capture& c) { c.inputs["num_accepted"] = integers({1, -1}); },
     "num_accepted of sequence 1 is -1"},
    {"many_accepted", decode, [](Capture& c) { c.inputs["num_accepted"] = integers({3, 1}); }, "slot has 2 columns"},
    {"head_ratio", "gdn_kkt key_heads=3", [](Capture& c) { trim(c.inputs["k"], 1); }, "key_heads * ratio"},
    {"chunk_count", "gdn_chunk_o lengths=65", [](Capture& c) { trim(c.inputs["h"], 0); }, "chunks is 1 in h"},
    {"scale_bytes", "nvfp4_gemv k=64", [](Capture& c) { trim(c.inputs["sfa"], 1); }, "sfa_bytes is 511"},
};

class Check : public ::testing::TestWithParam<BadInput> {};

TEST_P(Check, ExitsTwoAndNamesTheFileAndTheCause) {
  Capture capture = test::right_capture(GetParam().case_line);
  capture.strides.clear();
  GetParam().spoil(capture);
  const test::TemporaryFolder folder;
  write_capture(capture, folder / "bad.h5");
  const test::Outcome outcome = test::radiance_diff({"check", folder / "bad.h5"});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_TRUE(test::mentions(outcome.text(), "bad.h5"));
  EXPECT_TRUE(test::mentions(outcome.text(), GetParam().cause));
}

INSTANTIATE_TEST_SUITE_P(BadInput, Check, ::testing::ValuesIn(bad_inputs),
                         [](const auto& test) { return test.param.name; });

TEST(Usage, ExitsTwo) {
  const std::vector<std::vector<std::string>> commands{{},
                                                       {"frobnicate"},
                                                       {"check"},
                                                       {"check", "no-such-file.h5"},
                                                       {"run", "--op", "conv"},
                                                       {"run", "--cases", "many"},
                                                       {"run", "--backend", "tpu"},
                                                       {"ops", "conv"}};
  for (const auto& command : commands) EXPECT_EQ(test::radiance_diff(command).exit_code, 2) << join(command, " ");
}

TEST(Usage, AnEmptyFolderShowsNothing) {
  const test::TemporaryFolder empty;
  const std::string fixtures = (test::source_dir() / "golden/data").string();
  EXPECT_EQ(test::radiance_diff({"compare", fixtures, empty.path().string()}).exit_code, 3);
}

TEST(Usage, AMissingDeviceStillWritesTheReport) {
  const test::Outcome outcome = test::run_program(
      {"env", "HIP_VISIBLE_DEVICES=-1", test::radiance_diff_path().string(), "run", "--backend", "hip", "--json", "-"});
  EXPECT_EQ(outcome.exit_code, 3);
  EXPECT_TRUE(test::mentions(outcome.output, "exit_code"));
}

TEST(Bench, TimesAKernelOnACase) {
  const test::Outcome outcome =
      test::radiance_diff({"bench", "--backend", "emulator", "--case", "skinny_gemm m=2 n=3 k=64", "--json", "-"});
  EXPECT_EQ(outcome.exit_code, 0);
  EXPECT_TRUE(test::mentions(outcome.output, "\"bytes\": 652"));
}

}  // namespace
}  // namespace radiance
