#include "batch.hpp"
#include "kernels.hpp"
#include "radiance/device/fp4.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// Blocked scales come in tiles of 128 rows by 4 blocks. 16 bytes of a tile serve four rows that lie 32 apart, so those
// make up a quad, and 32 lanes take a quad. A lane takes pairs of blocks: 16 bytes of codes from each row.
// Both paths add in the same order.
template <bool IsVector>
struct Nvfp4Gemv {
  static constexpr int threads = 64;
  static constexpr int block_quads = threads / 32;
  static constexpr int quad = 4;
  static constexpr int tile_rows = 32 * quad;
  static constexpr int tile_bytes = 512;
  static constexpr int pairs_in_flight = IsVector ? 2 : 1;
  using Codes = Vector<std::uint32_t, 4>;

  View a, sfa, b, sfb, out;
  int rows, blocks, quads;
  bool is_blocked;

  struct Pair {
    Codes a[quad], b;
    Vector<std::uint32_t, quad> sfa;  // On the vector path with blocked scales, all four of the tile.
    std::uint16_t sfb;
  };

  // The missing half of a last pair is zero.
  template <class T>
  RADIANCE_DEVICE T load(const View& view, Index offset, int axis, int pair) const {
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(view.data) + offset;
    if constexpr (IsVector) {
      return *reinterpret_cast<const T*>(bytes);
    } else {
      constexpr int size = sizeof(T);
      Vector<std::uint8_t, size> gathered;
      RADIANCE_UNROLL
      for (int i = 0; i < size; ++i)
        gathered[i] = i < size / 2 || 2 * pair + 1 < blocks ? bytes[i * view.strides[axis]] : 0;
      return bit_cast<T>(gathered);
    }
  }

  RADIANCE_DEVICE Index blocked_offset(int row, int pair) const {
    return (Index{row / tile_rows} * ((blocks + 3) / 4) + pair / 2) * tile_bytes + row % 32 * 16 +
           row % tile_rows / 32 * 4 + pair % 2 * 2;
  }

  RADIANCE_DEVICE Pair load_pair(int batch, int first_row, int pair) const {
    const auto along = [](const View& view, int axis, Index index) {
      return IsVector ? index : index * view.strides[axis];
    };
    Pair loaded;
    RADIANCE_UNROLL
    for (int r = 0; r < quad; ++r) {
      const int row = smaller(first_row + 32 * r, rows - 1);
      loaded.a[r] = load<Codes>(a, a.offset(batch, row) + along(a, 2, 16 * pair), 2, pair);
      if (!is_blocked) {
        loaded.sfa[r] = load<std::uint16_t>(sfa, sfa.offset(batch, row) + along(sfa, 2, 2 * pair), 2, pair);
      } else if (!IsVector) {
        loaded.sfa[r] = load<std::uint16_t>(sfa, sfa.offset(batch, blocked_offset(row, pair)), 1, pair);
      }
    }
    if (IsVector && is_blocked)
      loaded.sfa = load<Codes>(sfa, sfa.offset(batch) + blocked_offset(first_row, pair & ~1), 1, pair);
    loaded.b = load<Codes>(b, b.offset(batch) + along(b, 1, 16 * pair), 1, pair);
    const Index scale = is_blocked ? blocked_offset(0, pair) : 2 * pair;
    loaded.sfb = load<std::uint16_t>(sfb, sfb.offset(batch) + along(sfb, 1, scale), 1, pair);
    return loaded;
  }

  // A block's sum has 12 bits and the product of its scales 8, so only the additions to `sums` can round.
  RADIANCE_DEVICE void accumulate(const Pair& loaded, Floats<quad>& sums) const {
    std::uint32_t vector[8];
    RADIANCE_UNROLL
    for (int i = 0; i < 8; ++i) vector[i] = signed_bytes(loaded.b[i / 2] >> i % 2 * 16);
    const Floats<2> vector_scales = widen_e4m3_pair(loaded.sfb);
    const int shift = IsVector && is_blocked ? thread_index() % 2 * 16 : 0;
    RADIANCE_UNROLL
    for (int r = 0; r < quad; ++r) {
      const Floats<2> scales = widen_e4m3_pair(static_cast<std::uint16_t>(loaded.sfa[r] >> shift));
      RADIANCE_UNROLL
      for (int block = 0; block < 2; ++block) {
        int positive = 0;
        int negative = 0;
        RADIANCE_UNROLL
        for (int i = 4 * block; i < 4 * block + 4; ++i) {
          const std::uint32_t codes = loaded.a[r][i / 2] >> i % 2 * 16;
          positive = dot_bytes(positive_parts(codes), vector[i], positive);
          negative = dot_bytes(negative_parts(codes), vector[i], negative);
        }
        sums[r] = multiply_add(static_cast<float>(positive - negative), scales[block] * vector_scales[block], sums[r]);
      }
    }
  }

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const int item = block_index().x * block_quads + thread_index() / 32;
    const int batch = item / quads;
    const int first_row = item % quads / 32 * tile_rows + item % 32;
    if (first_row >= rows) return;
    const int pairs = (blocks + 1) / 2;
    Floats<quad> sums{};
    RADIANCE_NO_UNROLL
    for (int first = thread_index() % 32; first < pairs; first += 32 * pairs_in_flight) {
      Pair loaded[pairs_in_flight];
      RADIANCE_UNROLL
      for (int i = 0; i < pairs_in_flight; ++i)
        loaded[i] = load_pair(batch, first_row, first + 32 * i < pairs ? first + 32 * i : first);
      RADIANCE_UNROLL
      for (int i = 0; i < pairs_in_flight; ++i) {
        Floats<quad> next = sums;
        accumulate(loaded[i], next);
        if (first + 32 * i < pairs) sums = next;
      }
    }
    RADIANCE_UNROLL
    for (int r = 0; r < quad; ++r) {
      // Both factors were doubled.
      const float total = lane_sum(sums[r]) / 4;
      if (thread_index() % 32 == 0 && first_row + 32 * r < rows) out.store(total, batch, first_row + 32 * r);
    }
  }
};

template <bool IsVector>
void launch_as(const Launch& call, bool is_blocked) {
  using Gemv = Nvfp4Gemv<IsVector>;
  const int rows = extent(call, "a", 1);
  const int quads = 32 * blocks_for(rows, Gemv::tile_rows);
  launch(call.stream, {extent(call, "a", 0) * (quads / Gemv::block_quads)},
         Gemv{View(call["a"]), View(call["sfa"]), View(call["b"]), View(call["sfb"]), View(call["out"]), rows,
              extent(call, "a", 2) / 8, quads, is_blocked});
}

void launch_gemv(const Launch& call) {
  const bool is_blocked = call.word("scale_layout") == "blocked";
  const auto holds = [&](const char* name, Index bytes) { return holds_packs(&call[name], call[name].format, bytes); };
  const bool is_vector = holds("a", 16) && holds("b", 16) && holds("sfa", is_blocked ? 16 : 2) && holds("sfb", 2);
  is_vector ? launch_as<true>(call, is_blocked) : launch_as<false>(call, is_blocked);
}

}  // namespace

void add_nvfp4(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "nvfp4_gemv", .op = "nvfp4_gemv", .launch = launch_gemv, .recipe = "plain"});
}

}  // namespace radiance::kernels
