// The delta rule on a few tokens per sequence. `Source` supplies q, k and v, from memory or from a fused convolution.
#pragma once

#include "arrivals.hpp"
#include "gates.hpp"

namespace radiance::kernels {

/// What one thread supplies for each token.
struct Item {
  int index;  ///< Its place in shared memory.
  int part;   ///< 0 for q, 1 for k and 2 for v.
  unsigned head, element;
};

/// Rows of the state are independent of each other. A block takes a band of them within one value head, and a few
/// lanes keep each row in registers while they walk the tokens.
///
/// For each token the block first stages its items in shared memory: q, k, the v of each row, and the gates.
template <class Source, class State>
struct Decode {
  static constexpr bool is_general = gpu::is_any<State>;
  static constexpr int threads = is_general ? 256 : 128;
  static constexpr int resident_blocks = is_general ? 1 : 3;
  static constexpr int lanes = 8;
  static constexpr int width = 4;
  static constexpr int served_size = 128;
  static constexpr int most_keys = is_general ? 256 : served_size;
  static constexpr int packs = most_keys / (lanes * width);
  static constexpr int groups = threads / lanes;
  static constexpr int group_rows = is_general ? 1 : 4;
  static constexpr int band_rows = groups * group_rows;
  static constexpr int elements = 2 * most_keys + band_rows;
  static constexpr int rounds = elements / threads + 1;

  using Output = std::conditional_t<is_general, gpu::Any, gpu::Bf16>;
  using Row = gpu::Vector<gpu::Floats<width>, packs>;
  struct Staged {
    alignas(16) float parts[elements];
    float decay, beta;
  };
  /// Tokens take turns, so that one barrier per token is enough.
  struct Shared {
    Staged turns[2];
    bool keeps_keys;
  };

  Source source;
  Sequences sequences;
  Gates gates;
  gpu::View state, out;
  Heads heads;
  int ratio;
  int head_bands;  ///< In a value head.
  int slots;
  float scale;
  bool normalizes;
  Arrivals::Word* counters;  ///< One for each sequence and key head, if the source has history.

  RADIANCE_DEVICE void warm_cache() const {
    if constexpr (!is_general) {
      // The last wave has the fewest items. Each of its lanes asks for a sector's worth.
      const int lane = gpu::thread_index() - (threads - 32);
      const int n = gpu::block_index().x;
      if (lane < 0 || slots == 0 || n >= gpu::smaller(sequences.count, sequences.rows)) return;
      const Band band = own_band();
      const unsigned slot = sequences.slots.guess(n, slots);
      visit_item(
          band, 16 * lane, [&](const Item& item) { source.prefetch(n, heads, item); },
          [&] { gates.prefetch(n, band.head); });
      if (Source::has_history && lane == 31) gpu::prefetch(counter());
      if (lane == 0)
        gpu::prefetch(state.at<State>(slot, band.head, band.value), band_rows * served_size * sizeof(State));
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    gpu::admit_next_kernel();
    const int n = gpu::block_index().x;
    const bool is_trailing = n == sequences.count;
    const int source_slot = is_trailing ? 0 : source.slot(n);
    const Sequence sequence = sequences[n];
    if (sequence.length == 0 || (sequence.is_padded && !is_trailing && !sequences.zeroes_pad_rows)) return;
    Sequence history = sequence;  // The same sequence, as the source's own pool knows it.
    history.slot = source_slot;
    sequence.is_padded ? zero_rows(sequence, own_band()) : walk(shared, sequence, history, own_band());
  }

 private:
  struct Band {
    unsigned head, value;  ///< Of its first row.
    int rows;
  };
  /// What a thread holds of its items.
  struct Supply {
    typename Source::Stream streams[rounds];
    Gates::Loaded gates;
  };

  RADIANCE_DEVICE int key_size() const { return is_general ? heads.key_size : served_size; }
  RADIANCE_DEVICE Arrivals::Word* counter() const {
    return counters + gpu::block_index().x * heads.key_heads + gpu::block_index().z;
  }
  RADIANCE_DEVICE Band own_band() const {
    const unsigned index = gpu::block_index().y;
    const unsigned count = is_general ? head_bands : served_size / band_rows;
    const unsigned value = index % count * band_rows;
    return {gpu::block_index().z * ratio + index / count, value,
            is_general ? gpu::smaller<int>(band_rows, heads.value_size - value) : band_rows};
  }
  static RADIANCE_DEVICE unsigned group() { return static_cast<unsigned>(gpu::thread_index()) / lanes; }
  static RADIANCE_DEVICE int first_key(int pack) {
    return (pack * lanes + (gpu::thread_index() & (lanes - 1))) * width;
  }
  static RADIANCE_DEVICE bool has_row(const Band& band) { return !is_general || static_cast<int>(group()) < band.rows; }

  RADIANCE_DEVICE void walk(Shared& shared, const Sequence& sequence, const Sequence& history, const Band& band) const {
    // These few loads go first. Behind the state's, they would hold up every row until the last had arrived.
    Supply supply{};
    for_each_item(
        band, [&](int round, const Item& item) { supply.streams[round] = source.open(history, heads, item); },
        [&] { supply.gates = gates.load(sequence.begin, band.head); });
    Row rows[group_rows] = {};
    if (has_row(band)) {
      for_each_run(sequence.slot, band, [&](int r, int p, const gpu::Run& run) {
        const gpu::Pack<State, width> pack = run.load<State, width>();
        RADIANCE_UNROLL
        for (int i = 0; i < width; ++i) rows[r][p][i] = pack[i];
      });
    }
    RADIANCE_NO_UNROLL
    for (int position = 0; position < sequence.length; ++position) {
      Staged& staged = shared.turns[position % 2];
      const int slot = destination(sequence, position);
      if (position > 0) {
        for_each_item(
            band,
            [&](int round, const Item& item) { source.advance(supply.streams[round], history, position, heads, item); },
            [&] { supply.gates = gates.load(sequence.begin + position, band.head); });
      }
      stage(staged, supply, band);
      gpu::sync_block();
      // Every block of a key head reads the history of its q and k. The last to have done so overwrites it.
      const bool meets = Source::has_history && position == 0;
      const bool arrives = meets && gpu::thread_index() == 0;
      const Arrivals arrivals(meets ? counter() : nullptr, gpu::grid_size().y);
      const Arrivals::Word found = arrives ? arrivals.arrive() : 0;
      // Lanes that shuffle together skip together.
      if (!is_general || gpu::thread_index() / 32 * (32 / lanes) < band.rows)
        step(staged, band, rows, sequence.begin + position, slot);
      if (arrives) shared.keeps_keys = arrivals.was_last(found);
      if (meets) gpu::sync_block();
      if constexpr (Source::has_history) {
        const auto keep = [&](int round, const Item& item) {
          if (item.part == 2 || shared.keeps_keys) source.keep(supply.streams[round], history, position, heads, item);
        };
        for_each_item(band, keep, [] {});
      }
    }
  }

  template <class Element, class Gate>
  RADIANCE_DEVICE void visit_item(const Band& band, int index, const Element& element, const Gate& gate) const {
    const int part = index < most_keys ? 0 : index < 2 * most_keys ? 1 : 2;
    const int place = index - part * most_keys;
    if (index == elements) gate();
    if (place < (part < 2 ? key_size() : band.rows))
      element(Item{index, part, part < 2 ? gpu::block_index().z : band.head, place + (part < 2 ? 0 : band.value)});
  }

  /// Deals out the items to the threads.
  template <class Element, class Gate>
  RADIANCE_DEVICE void for_each_item(const Band& band, const Element& element, const Gate& gate) const {
    RADIANCE_UNROLL
    for (int round = 0; round < rounds; ++round)
      visit_item(
          band, round * threads + (gpu::thread_index() & (threads - 1)),
          [&](const Item& item) { element(round, item); }, gate);
  }

  template <class Visit>
  RADIANCE_DEVICE void for_each_pack(const Visit& visit) const {
    RADIANCE_UNROLL
    for (int p = 0; p < packs; ++p) {
      if (p * lanes * width < key_size()) visit(p);
    }
  }

  /// Calls `visit(row, pack, run)` for this lane's share of a slot. On the vector path they lie at constant distances.
  template <class Visit>
  RADIANCE_DEVICE void for_each_run(unsigned slot, const Band& band, const Visit& visit) const {
    const Index key_stride = is_general ? state.strides[3] : 1;
    const Index row_stride = is_general ? state.strides[2] : served_size;
    const Index first = state.offset(slot, band.head) + (band.value + group()) * row_stride + first_key(0) * key_stride;
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      for_each_pack([&](int p) {
        visit(r, p,
              gpu::Run(state, 3, first, key_size() - first_key(p)) +
                  (r * groups * row_stride + p * lanes * width * key_stride));
      });
    }
  }

  /// With one slot per sequence, only the last state is kept.
  RADIANCE_DEVICE int destination(const Sequence& sequence, int position) const {
    if (sequences.slots.column_bytes != 0) return sequences.slots(gpu::block_index().x, position);
    return position + 1 == sequence.length ? sequence.slot : sequences.null_slot;
  }

  RADIANCE_DEVICE gpu::Run output(unsigned token, const Band& band, unsigned row) const {
    return {out, 2, out.offset(token, band.head, band.value + row), 1};
  }

  RADIANCE_DEVICE void zero_rows(const Sequence& sequence, const Band& band) const {
    RADIANCE_NO_UNROLL
    for (int i = 0; gpu::thread_index() < band.rows && i < sequence.length; ++i)
      output(sequence.begin + i, band, gpu::thread_index()).template store<Output>(gpu::Floats<1>{});
  }

  RADIANCE_DEVICE void stage(Staged& staged, const Supply& supply, const Band& band) const {
    for_each_item(
        band, [&](int round, const Item& item) { staged.parts[item.index] = source.value(supply.streams[round]); },
        [&] {
          const Gate gate = gates(supply.gates);
          staged.decay = gpu::fast_exp(gate.log_decay);
          staged.beta = gate.beta;
        });
  }

  /// A lane's share of q or k, after the norm.
  RADIANCE_DEVICE Row direction(const float* staged, float factor) const {
    Row row;
    for_each_pack([&](int p) {
      row[p] = *reinterpret_cast<const gpu::Floats<width>*>(staged + first_key(p));
      RADIANCE_UNROLL
      for (int i = 0; i < width; ++i) {
        if (is_general && first_key(p) + i >= key_size()) row[p][i] = 0;
      }
    });
    const float norm = gpu::fast_rsqrt(dot(row, row) + fused_eps);
    multiply(row, normalizes ? factor * norm : factor);
    return row;
  }

  RADIANCE_DEVICE void multiply(Row& row, float factor) const {
    for_each_pack([&](int p) {
      RADIANCE_UNROLL
      for (int i = 0; i < width; ++i) row[p][i] *= factor;
    });
  }

  RADIANCE_DEVICE float dot(const Row& left, const Row& right) const {
    gpu::Floats<2> sums{};
    for_each_pack([&](int p) {
      RADIANCE_UNROLL
      for (int i = 0; i < width; ++i) sums[i % 2] = gpu::multiply_add(left[p][i], right[p][i], sums[i % 2]);
    });
    return gpu::lane_sum<lanes>(sums[0] + sums[1]);
  }

  RADIANCE_DEVICE void step(const Staged& staged, const Band& band, Row (&rows)[group_rows], int token,
                            int slot) const {
    const Row k = direction(staged.parts + most_keys, 1);
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      multiply(rows[r], staged.decay);
      const float update = (staged.parts[2 * most_keys + r * groups + group()] - dot(rows[r], k)) * staged.beta;
      for_each_pack([&](int p) {
        RADIANCE_UNROLL
        for (int i = 0; i < width; ++i) rows[r][p][i] = gpu::multiply_add(update, k[p][i], rows[r][p][i]);
      });
    }
    if (has_row(band) && slot != sequences.null_slot)
      for_each_run(slot, band, [&](int r, int p, const gpu::Run& run) { run.store<State>(rows[r][p]); });
    const Row q = direction(staged.parts, scale);
    // Lane r of a group writes its row r.
    const int lane = first_key(0) / width;
    float read = 0;
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      const float sum = dot(rows[r], q);
      if (lane == r) read = sum;
    }
    if (has_row(band) && lane < group_rows)
      output(token, band, lane * groups + group()).template store<Output>(gpu::Floats<1>{read});
  }
};

/// `Source<T>` is built from the launch, and `is_typed` says whether it can have bf16 elements.
template <template <class> class Source>
void launch_decode(const Launch& call, int key_heads, bool is_typed) {
  const Tensor& state = call["state"];
  const Heads heads{key_heads, extent(call, "state", 3), extent(call, "state", 1), extent(call, "state", 2)};
  const auto launch_as = [&]<class T, class State>(T, State) {
    using Chosen = Decode<Source<T>, State>;
    if (heads.key_size > Chosen::most_keys) throw Decline("key_size is at most 256");
    const Sequences sequences(call, "out");
    const int ratio = heads.value_heads / key_heads;
    const int head_bands = blocks_for(heads.value_size, Chosen::band_rows);
    gpu::launch(call.stream, {sequences.to_cover(call.word("pad_rows") != "untouched"), ratio * head_bands, key_heads},
                Chosen{Source<T>(call), sequences, Gates(call), gpu::View(state), gpu::View(call["out"]), heads, ratio,
                       head_bands, extent(call, "state", 0), static_cast<float>(call.real("scale")),
                       call.word("l2norm") == "1", reinterpret_cast<Arrivals::Word*>(call.scratch)});
  };
  constexpr int size = Decode<Source<gpu::Any>, gpu::Any>::served_size;
  const bool is_served = is_typed && call["out"].format == Format::bf16 && heads.key_size == size &&
                         heads.value_size == size && state.strides[2] == size;
  if (is_served && gpu::holds_packs(&state, Format::f32, 4)) return launch_as(gpu::Bf16{}, float{});
  if (is_served && gpu::holds_packs(&state, Format::bf16, 8)) return launch_as(gpu::Bf16{}, gpu::Bf16{});
  launch_as(gpu::Any{}, gpu::Any{});
}

}  // namespace radiance::kernels
