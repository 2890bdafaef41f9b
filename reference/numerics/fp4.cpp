// NVFP4 dot products. Doubled e2m1 values are integers up to 12, so a block's 16 products are summed exactly in 16-bit
// words. A block's 8 bytes of codes fill the very lane that its sum then takes as a double.
#include <array>

#include "dense.hpp"
#include "lookahead.hpp"
#include "loops.hpp"

namespace radiance {
namespace {

using namespace numerics;
using Words = Lanes<std::uint16_t>;
using SignedWords = Lanes<std::int16_t>;
using Blocks = Lanes<std::uint64_t>;

constexpr Index block_length = 16;
constexpr Index block_bytes = block_length / 2;
constexpr Index blocks_per_stretch = LongDot::stretch / block_length;
constexpr Index stretch_bytes = blocks_per_stretch * block_bytes;
constexpr Index lanes = width<double>;

// Twice the magnitudes of the codes in the bytes' low halves: 0, 1, 2, 3, 4, 6, 8, 12.
Words doubled(Words codes) {
  const auto index = std::bit_cast<Lanes<std::int8_t>>(codes & 0x0707);
  const auto twice = index + index;
  const auto past_four = twice - 4;
  const auto past_six = twice + twice - 16;
  const auto low = index > past_four ? index : past_four;
  return std::bit_cast<Words>(low > past_six ? low : past_six);
}

// The four codes of each word, apart.
std::array<Words, 4> magnitudes_of(Words codes) {
  const Words even = doubled(codes);
  const Words odd = doubled(codes >> 4);
  return {even & 0xFF, odd & 0xFF, even >> 8, odd >> 8};
}

// The sum of each block's four words.
Lanes<double> block_totals(Words words) {
  auto blocks = std::bit_cast<Blocks>(words);
  blocks += blocks >> 32;
  blocks += blocks >> 16;
  return std::bit_cast<Lanes<double>>((blocks & 0xFFFF) | std::bit_cast<std::uint64_t>(0x1p52)) - 0x1p52;
}

// Of a vector's worth of the right factor.
struct Prepared {
  Words codes;
  std::array<Words, 4> magnitudes;
  Lanes<double> scales;
};

void decode_scales(const std::uint8_t* codes, Index count, double* __restrict scales) {
  for (Index i = 0; i < count; ++i) {
    const std::uint32_t size = codes[i] & 0x7F;
    const float normal = std::bit_cast<float>((size << 20) + (120U << 23));
    const float value = size < 8 ? static_cast<float>(static_cast<std::int32_t>(size)) * 0x1p-9F : normal;
    const std::uint32_t bits = size == 0x7F ? 0x7FC00000 : std::bit_cast<std::uint32_t>(value);
    scales[i] = std::bit_cast<float>(bits | static_cast<std::uint32_t>(codes[i] & 0x80) << 24);
  }
}

// An e4m3 value is a multiple of 2^(this - 10). A zero or a NaN counts as 512.
std::uint8_t lowest_bit(std::uint8_t code) {
  const std::uint8_t size = code & 0x7F;
  const std::uint8_t exponent = std::max<std::uint8_t>(size >> 3, 1);
  const std::uint8_t zeros = ((size & 1) == 0 ? 1 : 0) + ((size & 3) == 0 ? 1 : 0) + ((size & 7) == 0 ? 1 : 0);
  return ((size == 0) | (size == 0x7F)) ? 19 : exponent + zeros;
}

// A row with its scales in order, both filled up to whole stretches with zeros.
class PaddedRow {
 public:
  explicit PaddedRow(Index blocks)
      : blocks_(blocks),
        padded_(round_up(blocks, blocks_per_stretch)),
        scale_codes_(padded_),
        scales_(Balls::allocate(1, padded_, 1)) {}

  void take(const Fp4Row& row) {
    const Tile& from = row.scales;
    std::uint8_t* const to = scale_codes_.data();
    Index done = 0;
    for (Index group = 0; done < blocks_; ++group) {
      const std::byte* const source = from.address(group, 0);
      const Index count = std::min(from.columns, blocks_ - done);
      if (count == 4 && from.column_stride == 1) {
        std::memcpy(to + done, source, 4);
      } else {
        for (Index i = 0; i < count; ++i) to[done + i] = static_cast<std::uint8_t>(source[i * from.column_stride]);
      }
      done += count;
    }
    decode_scales(to, padded_, scales_.mid);
    codes_ = row.codes;
    whole_bytes_ = blocks_ / blocks_per_stretch * stretch_bytes;
    std::copy(codes_ + whole_bytes_, codes_ + blocks_ * block_bytes, last_.begin());
  }

  const std::byte* codes(Index stretch) const {
    return stretch * stretch_bytes < whole_bytes_ ? codes_ + stretch * stretch_bytes : last_.data();
  }
  const double* scales(Index stretch) const { return scales_.mid + stretch * blocks_per_stretch; }

  // What every product of a code and a scale of this row with those of the other is a multiple of.
  double grain_with(const PaddedRow& other) const {
    const std::uint8_t* const left = scale_codes_.data();
    const std::uint8_t* const right = other.scale_codes_.data();
    std::uint8_t lowest = 0xFF;
    for (Index i = 0; i < blocks_; ++i)
      lowest = std::min<std::uint8_t>(lowest, lowest_bit(left[i]) + lowest_bit(right[i]));
    return std::ldexp(0.25, lowest - 20);
  }

 private:
  Index blocks_;
  Index padded_;
  std::vector<std::uint8_t> scale_codes_;
  Balls scales_;
  const std::byte* codes_ = nullptr;
  Index whole_bytes_ = 0;
  std::array<std::byte, stretch_bytes> last_{};
};

// A stretch's sum, and the sum of its terms' magnitudes.
std::pair<double, double> sum_stretch(const std::byte* codes, const double* scales, const Prepared* right) {
  Lanes<double> totals[2] = {};
#pragma GCC unroll 8
  for (Index block = 0; block < blocks_per_stretch; block += lanes, ++right) {
    const Words left = load_lanes<std::uint16_t>(codes + block * block_bytes);
    const std::array<Words, 4> sizes = magnitudes_of(left);
    const Words signs = left ^ right->codes;
    Words all_terms{};
    Words negative_terms{};
#pragma GCC unroll 4
    for (int place = 0; place < 4; ++place) {
      const Words terms = sizes[place] * right->magnitudes[place];
      all_terms += terms;
      negative_terms += terms & std::bit_cast<Words>(std::bit_cast<SignedWords>(signs << (12 - 4 * place)) >> 15);
    }
    const Lanes<double> scale = load_lanes<double>(scales + block) * right->scales;
    const Lanes<double> size = block_totals(all_terms);
    totals[0] += scale * (size - 2 * block_totals(negative_terms));
    totals[1] += magnitude(scale) * size;
  }
  sum_each(totals);
  return {double{totals[0][0]}, double{totals[0][1]}};
}

}  // namespace

Balls fp4_dots(std::span<const Fp4Row> rows, const Fp4Row& vector, Index length, Accumulation accumulation) {
  constexpr Index vectors_per_stretch = blocks_per_stretch / lanes;
  const Index count = std::ssize(rows);
  const Index blocks = length / block_length;
  const Index stretches = ceil_div(blocks, blocks_per_stretch);
  PaddedRow right(blocks);
  right.take(vector);
  const Dense<Prepared> prepared = Dense<Prepared>::allocate(stretches, vectors_per_stretch);
  for (Index stretch = 0; stretch < stretches; ++stretch) {
    for (Index i = 0; i < vectors_per_stretch; ++i) {
      const Words codes = load_lanes<std::uint16_t>(right.codes(stretch) + i * vector_bytes);
      prepared[stretch][i] = {codes, magnitudes_of(codes), load_lanes<double>(right.scales(stretch) + i * lanes) / 4};
    }
  }

  const Dense<double> sums = Dense<double>::allocate(stretches, count);
  const Dense<double> sizes = Dense<double>::allocate(stretches, count);
  PaddedRow left(blocks);
  double grain = f32_max;
  for (Index row = 0; row < count; ++row) {
    left.take(rows[row]);
    grain = std::min(grain, left.grain_with(right));
    const std::byte* const next = rows[std::min(row + 1, count - 1)].codes;
    for (Index stretch = 0; stretch < stretches; ++stretch) {
      for (Index line = 0; line < stretch_bytes; line += cache_line)
        __builtin_prefetch(next + std::min(stretch * stretch_bytes + line, length / 2));
      std::tie(sums[stretch][row], sizes[stretch][row]) =
          sum_stretch(left.codes(stretch), left.scales(stretch), prepared[stretch]);
    }
  }
  LongDot dot(1, count, accumulation);
  for (Index stretch = 0; stretch < stretches; ++stretch) {
    const Index terms = std::min(LongDot::stretch, length - stretch * LongDot::stretch);
    dot.add_summed({sums[stretch], rows.size()}, {sizes[stretch], rows.size()}, terms, grain);
  }
  return dot.total();
}

}  // namespace radiance
