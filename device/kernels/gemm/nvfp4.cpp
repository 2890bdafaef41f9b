#include "../batch.hpp"
#include "../kernels.hpp"
#include "radiance/device/fp4.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// Blocked scales come in tiles of 128 rows by 4 blocks. 16 bytes of a tile serve four rows that lie 32 apart, so those
// make up a quad. 32, 64 or 128 lanes take a quad, and a lane takes pairs of blocks: 16 bytes of codes from each row.
// Both paths add in the same order.
template <bool IsVector, bool IsBlocked>
struct Nvfp4Gemv {
  static constexpr int threads = 128;
  static constexpr int resident_blocks = IsVector ? 8 : 1;
  static constexpr int quad = 4;
  static constexpr int tile_rows = 32 * quad;
  static constexpr int tile_bytes = 512;
  using Codes = Vector<std::uint32_t, 4>;

  struct Shared {
    float sums[threads / 32][quad];
  };

  View a, sfa, b, sfb, out;
  int rows, blocks, quads;
  int lanes_log2;  // Of the lanes that take a quad.

  struct Task {
    unsigned batch, first_row, first_pair;
  };

  RADIANCE_DEVICE Task task() const {
    const unsigned item = block_index().x * (threads >> lanes_log2) + (thread_index() >> lanes_log2);
    return {item / quads, item % quads / 32 * tile_rows + item % 32, thread_index() & ((1U << lanes_log2) - 1)};
  }
  RADIANCE_DEVICE unsigned row(const Task& at, int r) const {
    return smaller<unsigned>(at.first_row + 32 * r, rows - 1);
  }

  // The bytes of one row of an operand.
  struct Line {
    const std::uint8_t* data;
    Index stride;

    // The missing half of a last pair is zero.
    template <class T>
    RADIANCE_DEVICE T load(Index index, bool is_whole) const {
      if constexpr (IsVector) {
        return *reinterpret_cast<const T*>(data + index);
      } else {
        constexpr int size = sizeof(T);
        Vector<std::uint8_t, size> gathered;
        RADIANCE_UNROLL
        for (int i = 0; i < size; ++i) gathered[i] = i < size / 2 || is_whole ? data[(index + i) * stride] : 0;
        return bit_cast<T>(gathered);
      }
    }
  };
  struct Lines {
    Line a[quad], sfa, b, sfb;
  };

  RADIANCE_DEVICE Lines lines(const Task& at) const {
    using Byte = const std::uint8_t;
    Lines found{.b = {b.at<Byte>(at.batch), b.strides[1]}, .sfb = {sfb.at<Byte>(at.batch), sfb.strides[1]}};
    RADIANCE_UNROLL
    for (int r = 0; r < quad; ++r) found.a[r] = {a.at<Byte>(at.batch, row(at, r)), a.strides[2]};
    const Index tiles = Index{at.first_row / tile_rows} * ((blocks + 3) / 4);
    found.sfa = {sfa.at<Byte>(at.batch, IsBlocked ? tiles * tile_bytes + at.first_row % 32 * 16 : 0),
                 sfa.strides[IsBlocked ? 1 : 2]};
    return found;
  }

  struct Pair {
    Codes a[quad], b;
    Vector<std::uint32_t, quad> sfa;  // Blocked scales are loaded for both pairs of their tile.
    std::uint16_t sfb;
  };

  RADIANCE_DEVICE Pair load_pair(const Task& at, const Lines& from, unsigned pair) const {
    const bool is_whole = static_cast<int>(2 * pair + 1) < blocks;
    const Index tile = Index{pair / 2} * tile_bytes;
    Pair loaded;
    RADIANCE_UNROLL
    for (int r = 0; r < quad; ++r) loaded.a[r] = from.a[r].template load<Codes>(16 * pair, is_whole);
    loaded.b = from.b.template load<Codes>(16 * pair, is_whole);
    loaded.sfb = from.sfb.template load<std::uint16_t>(IsBlocked ? tile + pair % 2 * 2 : 2 * pair, is_whole);
    if constexpr (IsBlocked) {
      loaded.sfa = from.sfa.template load<Codes>(tile, true);
    } else {
      RADIANCE_UNROLL
      for (int r = 0; r < quad; ++r)
        loaded.sfa[r] = Line{from.sfa.data + sfa.offset(0, row(at, r)), from.sfa.stride}.template load<std::uint16_t>(
            2 * pair, is_whole);
    }
    return loaded;
  }

  // A block's sum has 12 bits and the product of its scales 8, so only the additions to `sums` can round.
  RADIANCE_DEVICE void accumulate(const E2m1Decoder& decoder, const Pair& loaded, bool is_whole,
                                  Floats<quad>& sums) const {
    std::uint32_t vector[8];
    RADIANCE_UNROLL
    for (int i = 0; i < 8; ++i) vector[i] = decoder.signed_bytes(loaded.b[i / 2] >> i % 2 * 16);
    const Floats<2> vector_scales = widen_e4m3_pair(loaded.sfb);
    const int shift = IsBlocked ? thread_index() % 2 * 16 : 0;
    RADIANCE_UNROLL
    for (int r = 0; r < quad; ++r) {
      const Floats<2> scales = widen_e4m3_pair(static_cast<std::uint16_t>(loaded.sfa[r] >> shift));
      RADIANCE_UNROLL
      for (int block = 0; block < 2; ++block) {
        if (block == 1 && !is_whole) break;
        int positive = 0;
        int negative = 0;
        RADIANCE_UNROLL
        for (int i = 4 * block; i < 4 * block + 4; ++i) {
          const std::uint32_t codes = loaded.a[r][i / 2] >> i % 2 * 16;
          positive = dot_bytes(decoder.positive_parts(codes), vector[i], positive);
          negative = dot_bytes(decoder.negative_parts(codes), vector[i], negative);
        }
        sums[r] = multiply_add(static_cast<float>(positive - negative), scales[block] * vector_scales[block], sums[r]);
      }
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    const Task at = task();
    const Lines from = lines(at);
    const int pairs = static_cast<int>(at.first_row) < rows ? (blocks + 1) / 2 : 0;
    const E2m1Decoder decoder;
    Floats<quad> sums{};
    RADIANCE_NO_UNROLL
    for (int pair = at.first_pair; pair < pairs; pair += 1 << lanes_log2) {
      const Pair loaded = load_pair(at, from, pair);
      accumulate(decoder, loaded, IsVector || 2 * pair + 1 < blocks, sums);
    }
    // Each group of 8 lanes ends up with one row's sum.
    const int lane = thread_index() % 32;
    const auto fold = [&](float low, float high, int mask) {
      return ((lane & mask) != 0 ? high : low) + shuffle_xor((lane & mask) != 0 ? low : high, mask);
    };
    const float even = fold(sums[0], sums[2], 16);
    const float odd = fold(sums[1], sums[3], 16);
    float total = lane_sum<8>(fold(even, odd, 8));
    if (lanes_log2 > 5) {
      if (lane % 8 == 0) shared.sums[thread_index() / 32][lane / 8] = total;
      sync_block();
      for (int i = 1; at.first_pair < 32 && i < 1 << (lanes_log2 - 5); ++i)
        total += shared.sums[thread_index() / 32 + i][lane / 8];
    }
    // Both factors were doubled.
    const int own_row = at.first_row + lane / 8 * 32;
    if (at.first_pair < 32 && lane % 8 == 0 && own_row < rows) out.store(total / 4, at.batch, own_row);
  }
};

template <bool IsVector, bool IsBlocked>
void launch_as(const Launch& call) {
  using Gemv = Nvfp4Gemv<IsVector, IsBlocked>;
  const int rows = extent(call, "a", 1);
  const int blocks = extent(call, "a", 2) / 8;
  const int quads = 32 * blocks_for(rows, Gemv::tile_rows);
  const Index all_quads = Index{quads} * extent(call, "a", 0);
  // Long rows are split until there are enough threads to fill a large GPU.
  constexpr Index enough_threads = 100'000;
  int lanes_log2 = 5;
  while (1 << lanes_log2 < Gemv::threads && all_quads << lanes_log2 < enough_threads && blocks >= 8 << lanes_log2)
    ++lanes_log2;
  launch(call.stream, {blocks_for(all_quads << lanes_log2, Gemv::threads)},
         Gemv{View(call["a"]), View(call["sfa"]), View(call["b"]), View(call["sfb"]), View(call["out"]), rows, blocks,
              quads, lanes_log2});
}

void launch_gemv(const Launch& call) {
  const bool is_blocked = call.word("scale_layout") == "blocked";
  const auto holds = [&](const char* name, Index bytes) { return holds_packs(&call[name], call[name].format, bytes); };
  const bool is_vector = holds("a", 16) && holds("b", 16) && holds("sfa", is_blocked ? 16 : 2) && holds("sfb", 2);
  if (is_blocked) return is_vector ? launch_as<true, true>(call) : launch_as<false, true>(call);
  is_vector ? launch_as<true, false>(call) : launch_as<false, false>(call);
}

}  // namespace

void add_nvfp4(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "nvfp4_gemv",
                     .op = "nvfp4_gemv",
                     .launch = launch_gemv,
                     .recipe = "plain",
                     .laws = {law::rerun, law::graph, law::layout, law::padding}});
}

}  // namespace radiance::kernels
