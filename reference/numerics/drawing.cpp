// The loops that take most of the time of making a case.
#include <bit>
#include <new>

#include "radiance/reference/fills.hpp"

namespace radiance::fills {
namespace {

// Nearly all values are zero, or normal and far from overflow. Rounding those is an addition and a shift.
template <class Word>
void store_as(Format format, std::span<const double> row, std::byte* destination) {
  const int shift = 52 - info(format).mantissa_bits;
  const auto bias = static_cast<std::uint64_t>(info(format).bias);
  const auto rebiased = [=](double value) {
    return (std::bit_cast<std::uint64_t>(value) << 1 >> 1) - ((1023 - bias) << 52);
  };
  const auto is_rare = [=](double value) { return (value != 0) & ((rebiased(value) >> 52) - 1 >= 2 * bias - 1); };
  Word* const __restrict words = new (destination) Word[row.size()];
  std::uint64_t rare = 0;
#pragma omp simd reduction(+ : rare)
  for (std::size_t i = 0; i < row.size(); ++i) {
    const std::uint64_t bits = rebiased(row[i]);
    const std::uint64_t size = (bits + (std::uint64_t{1} << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
    words[i] = static_cast<Word>((row[i] != 0 ? size : 0) |
                                 std::bit_cast<std::uint64_t>(row[i]) >> 63 << (8 * sizeof(Word) - 1));
    rare += is_rare(row[i]) ? 1 : 0;
  }
  for (std::size_t i = 0; rare > 0; ++i) {
    if (!is_rare(row[i])) continue;
    words[i] = static_cast<Word>(encode(format, row[i]));
    --rare;
  }
}

}  // namespace

void store_row(Format format, std::span<const double> row, std::byte* destination) {
  if (format == Format::bf16 || format == Format::f16) return store_as<std::uint16_t>(format, row, destination);
  if (format == Format::f32) return store_as<std::uint32_t>(format, row, destination);
  encode_all(format, row, destination);
}

void draw_normals(Random& random, double scale, std::span<double> row) {
  const Random start = random;
#pragma omp simd
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = scale * start.after(i).normal();
  random = start.after(row.size());
}

}  // namespace radiance::fills
