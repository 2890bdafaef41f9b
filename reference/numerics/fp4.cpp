// NVFP4 dot products. Doubled e2m1 values are integers up to 12, so a block's 16 products are summed exactly in bytes.
#include <array>
#include <cstring>

#include "loops.hpp"
#include "radiance/reference/sums.hpp"

namespace radiance {
namespace {

using namespace numerics;

constexpr Index block_length = 16;
constexpr Index block_bytes = block_length / 2;

// Twice the magnitude of a code: 0, 1, 2, 3, 4, 6, 8, 12.
inline std::uint8_t doubled(std::uint8_t code) {
  const std::uint8_t index = code & 7;
  const std::uint8_t past_four = index > 4 ? index - 4 : 0;
  return index + past_four + (index == 7 ? 2 : 0);
}

// The sum of eight 16-bit lanes, none of whose partial sums passes 2^16.
inline std::int32_t lane_sum(const std::uint16_t* lanes) {
  std::uint64_t first = 0;
  std::uint64_t second = 0;
  std::memcpy(&first, lanes, sizeof first);
  std::memcpy(&second, lanes + 4, sizeof second);
  std::uint64_t word = first + second;
  word += word >> 32;
  return static_cast<std::int32_t>((word + (word >> 16)) & 0xFFFF);
}

// The lowest set bit of an e4m3 value, which is a multiple of 2^-9; huge for zero.
inline double lowest_bit(double scale) {
  const auto units = static_cast<std::int32_t>(smaller(std::abs(scale), 512) * 512);
  return units == 0 ? 512 : static_cast<double>(units & -units) / 512;
}

struct Blocks {
  Balls sums;
  Balls magnitudes;
  Balls grains;
};

// Each block's scaled sum, the sum of its terms' magnitudes, and what its terms are multiples of.
void sum_blocks(Fp4Row row, Fp4Row vector, Index blocks, std::uint16_t* __restrict magnitudes,
                std::uint16_t* __restrict negatives, const Blocks& result) {
  for (Index i = 0; i < blocks * block_bytes; ++i) {
    const auto left = static_cast<std::uint8_t>(row.codes[i]);
    const auto right = static_cast<std::uint8_t>(vector.codes[i]);
    const std::uint8_t even = doubled(left) * doubled(right);
    const std::uint8_t odd = doubled(left >> 4) * doubled(right >> 4);
    const std::uint8_t signs = left ^ right;
    const std::uint8_t negative_even = (signs & 0x08) != 0 ? even : 0;
    const std::uint8_t negative_odd = (signs & 0x80) != 0 ? odd : 0;
    magnitudes[i] = even + odd;
    negatives[i] = negative_even + negative_odd;
  }
#pragma GCC ivdep
  for (Index j = 0; j < blocks; ++j) {
    const std::int32_t magnitude = lane_sum(magnitudes + j * block_bytes);
    const double scale = row.scales[j] * vector.scales[j] / 4;
    result.sums.mid[j] = scale * (magnitude - 2 * lane_sum(negatives + j * block_bytes));
    result.magnitudes.mid[j] = std::abs(scale) * magnitude;
    result.grains.mid[j] = lowest_bit(row.scales[j]) * lowest_bit(vector.scales[j]) / 4;
  }
}

}  // namespace

Balls fp4_dots(std::span<const Fp4Row> rows, Fp4Row vector, Index length, Accumulation accumulation) {
  constexpr Index blocks_per_stretch = LongDot::stretch / block_length;
  const Index count = std::ssize(rows);
  const Index blocks = length / block_length;
  const Index stretches = ceil_div(blocks, blocks_per_stretch);
  const Index padded = stretches * blocks_per_stretch;
  const Blocks row_blocks{Balls::filled(1, padded, 0), Balls::filled(1, padded, 0), Balls::allocate(1, blocks, 1)};
  const Balls sums = Balls::allocate(stretches, count, 1);
  const Balls sizes = Balls::allocate(stretches, count, 1);
  std::vector<std::uint16_t> lanes(length);
  double grain = f32_max;
  for (Index row = 0; row < count; ++row) {
    sum_blocks(rows[row], vector, blocks, lanes.data(), lanes.data() + length / 2, row_blocks);
#pragma omp simd reduction(min : grain)
    for (Index j = 0; j < blocks; ++j) grain = std::min(grain, row_blocks.grains.mid[j]);
    for (Index stretch = 0; stretch < stretches; ++stretch) {
      const auto total = [first = stretch * blocks_per_stretch](const double* values) {
        std::array<double, 4> parts{};
        for (Index j = 0; j < blocks_per_stretch; ++j) parts[j % 4] += values[first + j];
        return (parts[0] + parts[1]) + (parts[2] + parts[3]);
      };
      sums.mid[stretch * count + row] = total(row_blocks.sums.mid);
      sizes.mid[stretch * count + row] = total(row_blocks.magnitudes.mid);
    }
  }
  LongDot dot(1, count, accumulation);
  for (Index stretch = 0; stretch < stretches; ++stretch) {
    const Index terms = std::min(LongDot::stretch, length - stretch * LongDot::stretch);
    dot.add_summed({sums.mid + stretch * count, rows.size()}, {sizes.mid + stretch * count, rows.size()}, terms, grain);
  }
  return dot.total();
}

}  // namespace radiance
