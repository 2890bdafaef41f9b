// The delta rule on a few tokens per sequence. `Source` supplies q, k and v, from memory or from a fused convolution.
#pragma once

#include "gates.hpp"

namespace radiance::kernels {

/// The state rows of all value heads of one key head are numbered in one series, and are independent of each other.
/// A block takes a share of them in passes. In a pass 8 lanes keep a row in registers while they walk the tokens.
///
/// For each token the block first stages its inputs in shared memory, one item per thread: the key head's q and k, then
/// the v of each row of the pass, then the gates of each value head that the pass meets.
template <class Source, class State>
struct Decode {
  static constexpr bool is_general = gpu::is_any<State>;
  static constexpr int threads = 384;
  static constexpr int resident_blocks = is_general ? 1 : 2;
  static constexpr int lanes = 8;
  static constexpr int width = 4;
  static constexpr int most_keys = is_general ? 256 : 128;
  static constexpr int packs = most_keys / (lanes * width);
  static constexpr int groups = threads / lanes;
  static constexpr int group_rows = is_general ? 1 : 2;
  static constexpr int pass_rows = groups * group_rows;

  using Row = gpu::Vector<gpu::Floats<width>, packs>;
  struct Staged {
    gpu::Floats<width> q[most_keys / width], k[most_keys / width];
    float v[pass_rows];
    float decay[pass_rows], beta[pass_rows];
  };
  /// Tokens take turns, so that one barrier per token is enough.
  struct Shared {
    Staged turns[2];
  };

  Source source;
  Sequences sequences;
  Gates gates;
  gpu::View state, out;
  Heads heads;
  int head_rows;   ///< Of a key head.
  int block_rows;  ///< Of those, in each block.
  float scale;
  bool normalizes;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    gpu::admit_next_kernel();
    const int n = gpu::block_index().x;
    const Sequence sequence = sequences[n];
    const int base = gpu::block_index().z * head_rows;
    const int begin = base + gpu::block_index().y * block_rows;
    const int end = gpu::smaller(begin + block_rows, base + head_rows);
    if (n == sequences.count) return zero_rows(sequence, begin, end);
    const Sequence history = source.history(n, sequence);
    if (sequence.length == 0) return;
    if (sequence.is_padded) return zero_rows(sequence, begin, sequences.zeroes_pad_rows ? end : begin);

    int turn = 0;
    RADIANCE_NO_UNROLL
    for (int first = begin; first < end; first += pass_rows) {
      const int last = gpu::smaller(first + pass_rows, end);
      Place places[group_rows];
      gpu::Pack<State, width> loaded[group_rows][packs] = {};
      RADIANCE_UNROLL
      for (int r = 0; r < group_rows; ++r) {
        places[r] = place(first, last, r);
        if (places[r].exists)
          for_each_pack([&](int p) { loaded[r][p] = run(sequence.slot, places[r], p).template load<State, width>(); });
      }
      Row rows[group_rows];
      RADIANCE_NO_UNROLL
      for (int position = 0; position < sequence.length; ++position, turn ^= 1) {
        const int slot = destination(n, sequence, position);
        stage(shared.turns[turn], history, position, first, last);
        gpu::sync_block();
        if (last == end && position + 1 == sequence.length) source.done_reading();
        if (position == 0) widen(loaded, rows);
        step(shared.turns[turn], places, last - first, rows, sequence.begin + position, slot);
      }
    }
    source.finish(history, heads, begin, end);
  }

 private:
  /// Where one of a lane's rows lies.
  struct Place {
    int index;  ///< Within the pass.
    int gate;   ///< Its value head, counted from the first of the pass.
    int head, value;
    bool exists;
  };

  RADIANCE_DEVICE int key_size() const { return is_general ? heads.key_size : most_keys; }
  RADIANCE_DEVICE int value_size() const { return is_general ? heads.value_size : most_keys; }
  static RADIANCE_DEVICE int pack_index(int p) { return p * lanes + gpu::thread_index() % lanes; }

  template <class Visit>
  RADIANCE_DEVICE void for_each_pack(const Visit& visit) const {
    RADIANCE_UNROLL
    for (int p = 0; p < packs; ++p) {
      if (p * lanes * width < key_size()) visit(p);
    }
  }

  RADIANCE_DEVICE Place place(int first, int last, int r) const {
    const int index = r * groups + gpu::thread_index() / lanes;
    const int row = gpu::smaller(first + index, last - 1);
    const int head = row / value_size();
    return {row - first, head - first / value_size(), head, row % value_size(), first + index < last};
  }

  RADIANCE_DEVICE gpu::Run run(int slot, const Place& at, int p) const {
    const int key = pack_index(p) * width;
    const Index row = state.offset(slot, at.head, at.value);
    return {state, 3, row + (is_general ? key * state.strides[3] : key), key_size() - key};
  }

  /// With one slot per sequence, only the last state is kept.
  RADIANCE_DEVICE int destination(int n, const Sequence& sequence, int position) const {
    if (sequences.slots.column_bytes != 0) return sequences.slots(n, position);
    return position + 1 == sequence.length ? sequence.slot : sequences.null_slot;
  }

  RADIANCE_DEVICE void zero_rows(const Sequence& sequence, int begin, int end) const {
    RADIANCE_NO_UNROLL
    for (int row = begin + gpu::thread_index(); row < end; row += threads) {
      RADIANCE_NO_UNROLL
      for (int i = 0; i < sequence.length; ++i)
        out.store(0, sequence.begin + i, row / value_size(), row % value_size());
    }
  }

  RADIANCE_DEVICE void widen(const gpu::Pack<State, width> (&loaded)[group_rows][packs],
                             Row (&rows)[group_rows]) const {
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      for_each_pack([&](int p) {
        RADIANCE_UNROLL
        for (int i = 0; i < width; ++i) rows[r][p][i] = loaded[r][p][i];
      });
    }
  }

  RADIANCE_DEVICE void stage(Staged& staged, const Sequence& history, int position, int first, int last) const {
    // q and k are padded with zeros to whole packs in every lane.
    const int keys = (key_size() + lanes * width - 1) / (lanes * width) * (lanes * width);
    const int first_head = first / value_size();
    const int values_end = 2 * keys + pass_rows;
    const int items = values_end + (last - 1) / value_size() - first_head + 1;
    RADIANCE_NO_UNROLL
    for (int item = gpu::thread_index(); item < items; item += threads) {
      if (item >= values_end) {
        const Gate gate = gates(history.begin + position, first_head + item - values_end);
        staged.decay[item - values_end] = gpu::fast_exp(gate.log_decay);
        staged.beta[item - values_end] = gate.beta;
        continue;
      }
      const int part = item < keys ? 0 : item < 2 * keys ? 1 : 2;
      const int i = item - part * keys;
      const int head = part < 2 ? gpu::block_index().z : (first + i) / value_size();
      const int element = part < 2 ? i : (first + i) % value_size();
      const bool exists = part < 2 ? i < key_size() : first + i < last;
      const float value = exists ? source(history, position, heads, part, head, element) : 0;
      (part == 2 ? staged.v[i] : (part == 0 ? staged.q : staged.k)[i / width][i % width]) = value;
    }
  }

  /// A lane's share of q or k, after the norm.
  RADIANCE_DEVICE Row direction(const gpu::Floats<width>* staged, float factor) const {
    Row row;
    float squares = 0;
    for_each_pack([&](int p) {
      row[p] = staged[pack_index(p)];
      squares = add_squares(squares, row[p], width);
    });
    if (normalizes) factor *= gpu::fast_rsqrt(gpu::lane_sum<lanes>(squares) + fused_eps);
    multiply(row, factor);
    return row;
  }

  RADIANCE_DEVICE void multiply(Row& row, float factor) const {
    for_each_pack([&](int p) {
      RADIANCE_UNROLL
      for (int i = 0; i < width; ++i) row[p][i] *= factor;
    });
  }

  RADIANCE_DEVICE float dot(const Row& left, const Row& right) const {
    gpu::Floats<width> sums{};
    for_each_pack([&](int p) {
      RADIANCE_UNROLL
      for (int i = 0; i < width; ++i) sums[i] = gpu::multiply_add(left[p][i], right[p][i], sums[i]);
    });
    return gpu::lane_sum<lanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  RADIANCE_DEVICE void step(const Staged& staged, const Place (&places)[group_rows], int count, Row (&rows)[group_rows],
                            int token, int slot) const {
    // Lanes that shuffle together skip together.
    const auto is_needed = [&](int r) { return r * groups + gpu::thread_index() / 32 * (32 / lanes) < count; };
    if (!is_needed(0)) return;
    const Row k = direction(staged.k, 1);
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      if (!is_needed(r)) break;
      const Place& at = places[r];
      multiply(rows[r], staged.decay[at.gate]);
      const float update = (staged.v[at.index] - dot(rows[r], k)) * staged.beta[at.gate];
      for_each_pack([&](int p) {
        RADIANCE_UNROLL
        for (int i = 0; i < width; ++i) rows[r][p][i] = gpu::multiply_add(update, k[p][i], rows[r][p][i]);
        if (at.exists && slot != sequences.null_slot) run(slot, at, p).template store<State>(rows[r][p]);
      });
    }
    const Row q = direction(staged.q, scale);
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      if (!is_needed(r)) break;
      const float read = dot(rows[r], q);
      if (places[r].exists && pack_index(0) == 0) out.store(read, token, places[r].head, places[r].value);
    }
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
    const int head_rows = heads.value_heads / key_heads * heads.value_size;
    // A small batch is spread over more blocks, with one row for each group of lanes.
    constexpr Index small_grid = 132;
    const bool is_small = Index{sequences.count} * key_heads * blocks_for(head_rows, Chosen::groups) <= small_grid;
    int parts = blocks_for(head_rows, is_small ? Chosen::groups : Chosen::pass_rows);
    if (Source<T>::needs_cluster) parts = std::min(parts, gpu::largest_cluster<Chosen>());
    const int block_rows = blocks_for(head_rows, parts);
    parts = blocks_for(head_rows, block_rows);
    gpu::launch(call.stream, {sequences.to_cover(call.word("pad_rows") != "untouched"), parts, key_heads},
                Chosen{Source<T>(call), sequences, Gates(call), gpu::View(state), gpu::View(call["out"]), heads,
                       head_rows, block_rows, static_cast<float>(call.real("scale")), call.word("l2norm") == "1"},
                Source<T>::needs_cluster ? parts : 1);
  };
  const bool is_served = is_typed && heads.key_size == 128 && heads.value_size == 128;
  if (is_served && gpu::holds_packs(&state, Format::f32, 4)) return launch_as(gpu::Bf16{}, float{});
  if (is_served && gpu::holds_packs(&state, Format::bf16, 4)) return launch_as(gpu::Bf16{}, gpu::Bf16{});
  launch_as(gpu::Any{}, gpu::Any{});
}

}  // namespace radiance::kernels
