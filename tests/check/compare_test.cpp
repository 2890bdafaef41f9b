#include <cmath>
#include <fstream>
#include <random>

#include "calls.hpp"
#include "radiance/golden/files.hpp"

namespace radiance::test {
namespace {

Tensor vector_of(Format format, const std::vector<double>& values) {
  return Tensor::from_values(format, {std::ssize(values)}, values);
}

TEST(CompareTensors, GivesEveryFigure) {
  const Difference found = compare_tensors(vector_of(Format::bf16, {1, 2 + 0x1p-6, 4 - 0x1p-4, 0}),
                                           vector_of(Format::bf16, {1, 2, 4, 0}), {1});
  EXPECT_EQ(found.differing, 2);
  EXPECT_EQ(found.beyond_limit, 1);
  EXPECT_EQ(found.ulps, 4U);
  EXPECT_EQ(found.ulp_histogram, (std::vector<Index>{2, 1, 0, 1}));
  EXPECT_EQ(found.absolute, 0x1p-4);
  EXPECT_EQ(found.relative, 0x1p-6);
  EXPECT_DOUBLE_EQ(found.relative_l2, std::sqrt((0x1p-12 + 0x1p-8) / 21));
  EXPECT_EQ(found.bias, (0x1p-6 - 0x1p-4) / 4);
  EXPECT_EQ(found.first->index, Shape{2});
}

// Over several blocks and threads, and through the fast paths.
TEST(CompareTensors, AgreesWithTheCodecOnRandomBits) {
  std::mt19937_64 random(1);
  for (const Format format : {Format::bf16, Format::f16, Format::f32, Format::f64, Format::e4m3fn, Format::e5m2}) {
    const Tensor left = Tensor::allocate(format, {3, 50'000});
    const Tensor right = Tensor::allocate(format, left.shape);
    const Index width = left.element_bytes();
    std::vector<Index> histogram(65);
    Index nan_mismatches = 0;
    for (Index i = 0; i < left.size(); ++i) {
      const std::uint64_t bits = random() >> (64 - 8 * width);
      const std::uint64_t other = bits ^ (random() >> (64 - 8 * width) >> random() % (8 * width));
      store_bits(left.data + i * width, width, bits);
      store_bits(right.data + i * width, width, other);
      const std::optional<std::uint64_t> ulps = ulp_distance(format, bits, other);
      ++(ulps ? histogram[std::bit_width(*ulps)] : nan_mismatches);
    }
    Difference found = compare_tensors(left, right, {.detail = true});
    found.ulp_histogram.resize(65);
    EXPECT_EQ(found.ulp_histogram, histogram) << name(format);
    EXPECT_EQ(found.nan_mismatches, nan_mismatches) << name(format);
  }
}

TEST(CompareTensors, KnowsWhatNeverMatches) {
  const auto match = [](const Tensor& left, const Tensor& right, std::optional<Index> max_ulp) {
    return compare_tensors(left, right, {max_ulp}).matches();
  };
  const auto f32 = [](double value) { return vector_of(Format::f32, {value}); };
  const Index any = std::numeric_limits<Index>::max();
  EXPECT_FALSE(match(f32(NAN), f32(1), any));
  EXPECT_FALSE(match(f32(HUGE_VAL), f32(largest_finite(Format::f32)), any));
  EXPECT_FALSE(match(Tensor::from_values(Format::f32, {1, 1}, std::vector{1.0}), f32(1), any));
  EXPECT_FALSE(match(vector_of(Format::i32, {1}), vector_of(Format::i32, {2}), any));
  EXPECT_FALSE(match(vector_of(Format::i32, {1}), f32(1), any));
  EXPECT_FALSE(match(f32(0.0), f32(-0.0), {}));
  EXPECT_TRUE(match(f32(0.0), f32(-0.0), 0));
  EXPECT_TRUE(match(f32(NAN), f32(NAN), {}));
  EXPECT_TRUE(match(vector_of(Format::i32, {-1}), vector_of(Format::i64, {-1}), {}));
  EXPECT_TRUE(match(vector_of(Format::bf16, {1.5}), f32(1.5), {}));
  EXPECT_FALSE(match(vector_of(Format::bf16, {1.5}), f32(1.501), {}));
  EXPECT_TRUE(match(vector_of(Format::bf16, {1.5}), f32(1.501), 0));
}

TEST(CompareCaptures, LeavesOutOnlyWhatTheOpLeavesFree) {
  const auto differs = [](const std::string& settings, const std::function<void(Capture&)>& change) {
    Capture changed = conv_call(0, 0, settings);
    change(changed);
    return compare_captures(conv_call(0, 0, settings), changed).verdict.is_wrong();
  };
  const auto dirty_pad_row = [](Capture& call) { call.outputs.at("out").set({2, 0}, 7); };
  EXPECT_FALSE(differs("", [](Capture& call) { call.inputs.at("x").set({2, 0}, 7); }));
  EXPECT_FALSE(differs("pad_rows=free", dirty_pad_row));
  EXPECT_TRUE(differs("pad_rows=zero", dirty_pad_row));
  EXPECT_TRUE(differs("pad_rows=untouched", dirty_pad_row));
  EXPECT_FALSE(differs("", [](Capture& call) {
    for (const Tensors* tensors : {&call.inputs, &call.outputs}) tensors->at("conv_state").set({0, 0, 0}, 7);
  }));
  EXPECT_TRUE(differs("", [](Capture& call) { call.outputs.at("conv_state").set({0, 0, 0}, 7); }));
  EXPECT_TRUE(differs("", [](Capture& call) { call.pool_rests["conv_state"] = {{}, "before", "after"}; }));
  EXPECT_TRUE(differs("", [](Capture& call) { call.params["activation"] = "none"; }));
  EXPECT_TRUE(differs("", [](Capture& call) { call.outputs.erase("conv_state"); }));
  EXPECT_TRUE(differs("bias=yes", [](Capture& call) { call.inputs.erase("bias"); }));
}

Result compare_loose(const Tensor& left, const Tensor& right, std::optional<Index> max_ulp = {}) {
  return compare_captures({.outputs = {{"", left}}}, {.outputs = {{"", right}}}, {max_ulp});
}

TEST(CompareLooseTensors, MapsThemPastALeadingAxisOfOne) {
  const std::vector<double> ones(12, 1);
  const Tensor left = Tensor::from_values(Format::f32, {1, 3, 4}, ones);
  const Tensor right = Tensor::from_values(Format::f32, {3, 4}, ones);
  EXPECT_FALSE(compare_loose(left, right).verdict.is_wrong());
  EXPECT_TRUE(compare_loose(left, Tensor::from_values(Format::f32, {3, 1, 4}, ones)).verdict.is_wrong());
  right.set({1, 2}, 5);
  const Result result = compare_loose(left, right);
  EXPECT_TRUE(mentions(to_text(result), "     0 ....\n         1 ..#.\n         2 ....\n")) << to_text(result);
  EXPECT_EQ(result.differences[0].first->index, (Shape{0, 1, 2}));
  EXPECT_EQ(compare_loose(right, left).differences[0].first->index, (Shape{1, 2}));
}

TEST(CompareLooseTensors, CountsUlpsOfBf16OnlyIfBothWereWidenedFromIt) {
  const auto f32 = [](double step, double last) {
    return vector_of(Format::f32, {129 * step, 131 * step, 133 * step, 135 * step, last * step});
  };
  EXPECT_FALSE(compare_loose(f32(0x1p-7, 200), f32(0x1p-7, 201), 1).verdict.is_wrong());
  EXPECT_TRUE(compare_loose(f32(0x1p-7, 200), f32(0x1p-7, 202), 1).verdict.is_wrong());
  EXPECT_TRUE(compare_loose(f32(0x1p-7, 200), f32(0x1p-7, 201)).verdict.is_wrong());
  EXPECT_TRUE(compare_loose(f32(0x1p-7, 200), f32(0x1p-7, 200.01), 1).verdict.is_wrong());
  EXPECT_TRUE(compare_loose(f32(1, 200), f32(1, 201), 1).verdict.is_wrong());
}

// Two runs of three steps of three layers, whose file names have nothing in common.
Shelf two_runs() {
  Shelf shelf;
  for (Index index = 0; index < 9; ++index) {
    shelf.add("a/" + std::to_string(index), conv_call(index / 3, index % 3));
    shelf.add("b/" + std::to_string(20 - index), conv_call(index / 3, index % 3));
  }
  return shelf;
}

Report compare_runs(const Shelf& shelf) { return compare_sides(shelf.side("a"), shelf.side("b"), shelf.recordings()); }

TEST(CompareFolders, NamesTheFirstDivergenceAndTheNearerSide) {
  Shelf shelf = two_runs();
  EXPECT_EQ(compare_runs(shelf).exit_code(), 0);
  shelf.captures.at("b/13").inputs.at("x").set({0, 0}, 7);
  EXPECT_TRUE(mentions(to_text(compare_runs(shelf)),
                       "the inputs already differed, so it began earlier: inputs/x. "
                       "The last call that matched is step 2, layer 0, rank 0, causal_conv1d_update"));
  spoil(shelf.captures.at("a/5"));
  const std::string text = to_text(compare_runs(shelf));
  EXPECT_TRUE(
      text.starts_with("First divergence: step 1, layer 2, rank 0, causal_conv1d_update\n"
                       "  where: outputs/out at request 3, token 0 (row 3), channel 17\n"
                       "  cause: the inputs still agreed"))
      << text;
  EXPECT_TRUE(mentions(text, "B is nearer the reference. Verdicts: A fail, B pass"));
  EXPECT_TRUE(mentions(text, "7 matched, 2 differed"));
}

TEST(CompareFolders, ACallWithoutAPartnerDiffersAndShiftsNothing) {
  Shelf shelf = two_runs();
  std::erase(shelf.files, "a/4");
  const Report report = compare_runs(shelf);
  EXPECT_TRUE(mentions(to_text(report), "cause: only B has this call"));
  EXPECT_EQ(report.count(Status::pass), 8);
  EXPECT_EQ(report.exit_code(), 1);
}

TEST(CompareFolders, AnUnreadableFileIsNoDivergence) {
  Shelf shelf;
  for (const char* name : {"a/0", "a/1", "b/0", "b/1"}) shelf.add(name, conv_call(0, name[2] - '0'));
  shelf.captures.erase("b/1");
  const Report report = compare_runs(shelf);
  EXPECT_EQ(report.exit_code(), 2);
  EXPECT_EQ(report.results.back().subject, "b/1");
}

TEST(CompareCommand, TakesCapturesKeysAndRawBytes) {
  const TemporaryFolder folder;
  Capture call = conv_call(0, 0);
  write_capture(call, folder / "a.h5");
  write_capture(call, folder / "a.safetensors");
  const Tensor& out = call.outputs.at("out");
  store_bits(out.data, 2, load_bits(out.data, 2) + 2);
  write_capture(call, folder / "b.h5");
  std::ofstream(folder / "b.bin").write(reinterpret_cast<const char*>(out.data), out.bytes());
  const auto compare = [&](const std::string& left, const std::string& right, std::vector<std::string> words = {}) {
    words.insert(words.begin(), {"compare", folder / left, folder / right});
    return radiance_diff(words).exit_code;
  };
  EXPECT_EQ(compare("a.h5", "a.safetensors"), 0);
  EXPECT_EQ(compare("a.h5", "b.h5"), 1);
  EXPECT_EQ(compare("a.h5", "b.h5", {"--max-ulp", "1"}), 1);
  EXPECT_EQ(compare("a.h5", "b.h5", {"--max-ulp", "2"}), 0);
  EXPECT_EQ(compare("b.h5:outputs/out", "b.bin:bf16:4x64", {"--exact"}), 0);
  EXPECT_EQ(compare("a.h5:outputs/out", "b.bin:bf16:4x64"), 1);
  EXPECT_EQ(compare("b.bin", "b.bin", {"--dtype", "bf16", "--shape", "4,64"}), 0);
  EXPECT_EQ(compare("a.h5", "absent.h5"), 2);
  EXPECT_EQ(compare("a.h5", "."), 2);
  EXPECT_EQ(compare("a.h5", "a.h5", {"--exact", "--max-ulp", "1"}), 2);
  const TemporaryFolder empty;
  EXPECT_EQ(radiance_diff({"compare", empty.path(), empty.path()}).exit_code, 3);
}

}  // namespace
}  // namespace radiance::test
