#include "radiance/device/elements.hpp"

#include <algorithm>

#include "support.hpp"

namespace radiance::test {
namespace {

TEST(Emulator, ConvertsEveryHalfAndRoundsEveryTieToEven) {
  for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
    const float value = gpu::widen(gpu::F16{static_cast<std::uint16_t>(bits)});
    if (std::isnan(decode(Format::f16, bits))) {
      ASSERT_TRUE(std::isnan(gpu::widen(gpu::narrow<gpu::F16>(value))));
      continue;
    }
    ASSERT_EQ(value, decode(Format::f16, bits));
    ASSERT_EQ(gpu::narrow<gpu::F16>(value).bits, bits);
    if (std::isinf(value)) continue;
    const auto tie = static_cast<float>((value + std::clamp(decode(Format::f16, bits + 1), -65536.0, 65536.0)) / 2);
    ASSERT_EQ(gpu::narrow<gpu::F16>(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(gpu::narrow<gpu::F16>(tie).bits, bits + bits % 2);
    ASSERT_EQ(gpu::narrow<gpu::F16>(std::nextafter(tie, 2 * tie)).bits, bits + 1);
  }
}

}  // namespace
}  // namespace radiance::test
