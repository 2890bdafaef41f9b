#include <bit>
#include <cmath>

#include "radiance/core/random.hpp"
#include "radiance/reference/screen.hpp"
#include "support.hpp"

namespace radiance {
namespace {

std::uint64_t code_count(Format format) {
  return format == Format::e2m1x2 ? 16 : std::uint64_t{1} << 8 * info(format).bytes;
}

class EveryCode : public ::testing::TestWithParam<Format> {};

TEST_P(EveryCode, RoundTrips) {
  for (std::uint64_t code = 0; code < code_count(GetParam()); ++code) {
    const double value = decode(GetParam(), code);
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(round_to(GetParam(), value))) << code;
    } else {
      ASSERT_EQ(encode(GetParam(), value), code);
    }
  }
}

TEST_P(EveryCode, RoundsBetweenNeighboursByEachRule) {
  const Format format = GetParam();
  for (std::uint64_t code = 0; decode(format, code) < largest_finite(format); ++code) {
    const double low = decode(format, code);
    const double high = decode(format, code + 1);
    const double tie = (low + high) / 2;
    ASSERT_EQ(ulp(format, low), high - low);
    ASSERT_EQ(ulp_distance(format, code, code + 1), 1);
    ASSERT_EQ(encode(format, tie), code + code % 2);
    ASSERT_EQ(encode(format, tie, Rounding::ties_away), code + 1);
    ASSERT_EQ(encode(format, std::nextafter(tie, low), Rounding::ties_away), code);
    ASSERT_EQ(encode(format, std::nextafter(tie, high)), code + 1);
    ASSERT_EQ(encode(format, std::nextafter(high, low), Rounding::toward_zero), code);
    if (info(format).is_signed) {
      ASSERT_EQ(round_to(format, -tie), -round_to(format, tie));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, EveryCode,
                         ::testing::Values(Format::bf16, Format::f16, Format::e4m3fn, Format::e4m3fnuz, Format::e5m2,
                                           Format::e8m0, Format::e2m1x2),
                         [](const auto& test) { return std::string(name(test.param)); });

TEST(Format, HasThePublishedRanges) {
  EXPECT_EQ(largest_finite(Format::f16), 65504);
  EXPECT_EQ(largest_finite(Format::e4m3fn), 448);
  EXPECT_EQ(largest_finite(Format::e4m3fnuz), 240);
  EXPECT_EQ(largest_finite(Format::e5m2), 57344);
  EXPECT_EQ(decode(Format::e4m3fn, 1), 0x1p-9);
  EXPECT_EQ(decode(Format::e4m3fnuz, 1), 0x1p-10);
  EXPECT_EQ(decode(Format::e8m0, 0), 0x1p-127);
  EXPECT_EQ(decode(Format::e8m0, 254), 0x1p127);
  const std::vector<double> e2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (std::size_t code = 0; code < 16; ++code)
    EXPECT_EQ(decode(Format::e2m1x2, code), (code < 8 ? 1 : -1) * e2m1[code % 8]);
}

TEST(Format, OverflowsAsEachFormatDoes) {
  EXPECT_EQ(round_to(Format::f16, 65519.9), 65504);
  EXPECT_EQ(round_to(Format::f16, -65520), -HUGE_VAL);
  EXPECT_EQ(round_to(Format::f16, 1e9, Rounding::toward_zero), 65504);
  EXPECT_EQ(round_to(Format::e2m1x2, 100), 6);
  for (const Format format : {Format::e4m3fn, Format::e4m3fnuz, Format::e8m0})
    EXPECT_TRUE(std::isnan(round_to(format, 1e60)));
  EXPECT_TRUE(std::isnan(decode(Format::e4m3fnuz, 0x80)));
  EXPECT_EQ(encode(Format::e4m3fnuz, -1e-9), 0);
}

TEST(Format, AgreesWithTheProcessorOnF32) {
  Random random(1);
  for (int i = 0; i < 100'000; ++i) {
    const double value = std::ldexp(random.uniform(-2, 2), static_cast<int>(random.between(-155, 130)));
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    ASSERT_EQ(encode(Format::f32, value), bits);
    ASSERT_EQ(decode(Format::f32, bits), static_cast<float>(value));
  }
}

TEST(Format, MeasuresUlpsAcrossZeroButNotToNan) {
  EXPECT_EQ(ulp_distance(Format::bf16, 0x0000, 0x8000), 0);
  EXPECT_EQ(ulp_distance(Format::bf16, 0x0002, 0x8003), 5);
  EXPECT_EQ(ulp_distance(Format::bf16, 0x7FC0, 0xFFFF), 0);
  EXPECT_EQ(ulp_distance(Format::bf16, 0x7FC0, 0x3F80), std::nullopt);
}

// The judge's vector loops have their own decoder and rounder.
TEST(VectorCodec, AgreesWithTheScalarOneOnEveryCodeAndTie) {
  for (const Format format : {Format::bf16, Format::f16}) {
    std::vector<std::uint16_t> codes(1 << 16);
    for (std::size_t code = 0; code < codes.size(); ++code) codes[code] = static_cast<std::uint16_t>(code);
    const Balls decoded = load({format, reinterpret_cast<const std::byte*>(codes.data()), 1, 1 << 16, 0, 2});
    std::vector<double> probes;
    for (const std::uint16_t code : codes) {
      const double value = decode(format, code);
      ASSERT_TRUE(decoded.mid[code] == value || (std::isnan(value) && std::isnan(decoded.mid[code]))) << code;
      if (!std::isfinite(value)) continue;
      for (const double part : {0.25, 0.5, 0.75})
        probes.push_back(value + std::copysign(part * ulp(format, value), value));
    }
    for (const Rounding rounding : {Rounding::nearest_even, Rounding::ties_away, Rounding::toward_zero}) {
      const Balls rounded = accepted_values(probes.data(), nullptr, std::ssize(probes), {format, rounding});
      for (std::size_t i = 0; i < probes.size(); ++i)
        ASSERT_EQ(rounded.mid[i], round_to(format, probes[i], rounding)) << probes[i];
    }
  }
}

}  // namespace
}  // namespace radiance
