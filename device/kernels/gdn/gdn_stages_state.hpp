// The stage that carries the state from chunk to chunk.
#pragma once

#include "gdn_chunks.hpp"

namespace radiance::kernels::chunked {

// A block carries 16 rows of one state through a sequence, in the accumulators of its teams. Two panels take turns: one
// is multiplied while the next, of w or of k, arrives.
template <class T>
struct ChunkH {
  static constexpr int threads = chunk_threads;
  static constexpr int depth = 128;
  static constexpr int panel_tiles = depth / side;
  static constexpr int own_tiles = most_keys / side / chunk_tiles;
  static constexpr int own_panel_tiles = panel_tiles / chunk_tiles;

  struct Shared {
    Panel<T, chunk_tokens, depth> panels[2];
    Panel<T, chunk_tokens, side> decayed_writes;
    Parked<T, as_right> snapshot[most_keys / side];
  };

  Batch batch;
  Matrices<T> k, w, u, h, v_new;
  View g;
  Matrices<float> initial, final;

  static RADIANCE_DEVICE int own_tile(int i) { return i * chunk_tiles + team(); }

  // A chunk's steps are the panels of w, then those of k. Returns this step's panel, and starts to fetch the next.
  RADIANCE_DEVICE const auto& advance(Shared& shared, const Chunk& sequence, int& step) const {
    await_copies();
    fetch(shared, sequence, ++step);
    return shared.panels[(step - 1) & 1];
  }

  RADIANCE_DEVICE void fetch(Shared& shared, const Chunk& sequence, int step) const {
    const int shift = k.columns > depth ? 1 : 0;
    const Chunk chunk = Batch::part(sequence, step >> (shift + 1));
    if (chunk.count <= 0) return;
    const Window<T> source = (step >> shift & 1) != 0 ? chunk.of_keys(k) : chunk.of_values(w);
    shared.panels[step & 1].template fetch<threads>(source.from(0, (step & shift) * depth));
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk sequence = batch.find_sequence();
    const int first_value = side * block_index().y;
    const int first_number = batch.number_of(sequence);
    int step = 0;
    fetch(shared, sequence, step);
    Accumulator state[own_tiles];
    RADIANCE_UNROLL
    for (int i = 0; i < own_tiles; ++i)
      state[i] = initial.item(sequence.sequence, sequence.head).from(first_value, side * own_tile(i)).read();

    for (int index = 0; index * chunk_tokens < sequence.count; ++index) {
      const Chunk chunk = Batch::part(sequence, index);
      const Accumulator values = chunk.of_values(u).from(side * team(), first_value).read();
      const float last = chunk.gate(g, chunk_tokens);
      const Accumulator sums = map({}, [&](float, int row, int) { return chunk.gate(g, side * team() + row); });
      RADIANCE_UNROLL
      for (int i = 0; i < own_tiles; ++i) {
        if (side * own_tile(i) >= k.columns) continue;
        shared.snapshot[own_tile(i)].put(state[i]);
        h.item(first_number + index, chunk.head).from(first_value, side * own_tile(i)).write(state[i]);
      }

      Accumulator writes;
      for (int key = 0; key < k.columns; key += depth) {
        const auto& mixed_keys = advance(shared, sequence, step);
        for (int i = 0; side * i < smaller(k.columns - key, depth) && side * team() < chunk.count; ++i)
          multiply(writes, mixed_keys.tile(as_left, team(), i), shared.snapshot[key / side + i].get());
      }
      Accumulator decayed_writes;
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements; ++i) {
        writes.values[i] = values.values[i] - writes.values[i];
        const bool is_live = side * team() + row_of(i) < chunk.count;
        decayed_writes.values[i] = is_live ? writes.values[i] * fast_exp(last - sums.values[i]) : 0;
      }
      chunk.of_values(v_new).from(side * team(), first_value).write(writes);
      shared.decayed_writes.put(team(), 0, decayed_writes);

      RADIANCE_UNROLL
      for (int panel = 0; panel < most_keys / depth; ++panel) {
        if (panel * depth >= k.columns) continue;
        const auto& keys = advance(shared, sequence, step);
        RADIANCE_UNROLL
        for (int i = 0; i < own_panel_tiles; ++i) {
          Accumulator& tile = state[panel * own_panel_tiles + i];
          if (panel * depth + side * own_tile(i) >= k.columns) continue;
          tile = map(tile, [kept = fast_exp(last)](float value, int, int) { return value * kept; });
          for (int j = 0; side * j < chunk.count; ++j)
            multiply(tile, shared.decayed_writes.transposed_tile(as_left, j, 0),
                     keys.transposed_tile(as_right, j, own_tile(i)));
        }
      }
    }
    RADIANCE_UNROLL
    for (int i = 0; i < own_tiles; ++i)
      final.item(sequence.sequence, sequence.head).from(first_value, side * own_tile(i)).write(state[i]);
  }
};

}  // namespace radiance::kernels::chunked
