// The stage that carries the state from chunk to chunk.
#pragma once

#include "gdn_chunks.hpp"

namespace radiance::kernels::chunked {

// A block carries 32 rows of one state through a sequence, in the accumulators of its teams. A team has 16 of the rows,
// and a quarter of the tokens or of the keys. A chunk's steps are its panels of w and then those of k, which arrive in
// a ring. `IsServed`: the keys fit in one panel, and the 16-bit operands have whole runs.
template <class T, bool IsServed>
struct ChunkH {
  static constexpr int value_tiles = 2;
  static constexpr int threads = value_tiles * chunk_threads;
  static constexpr int resident_blocks = IsServed ? 2 : 1;
  static constexpr int depth = 128;
  static constexpr int most_panels = IsServed ? 1 : most_keys / depth;
  static constexpr int panel_tiles = depth / side;
  static constexpr int own_tiles = panel_tiles / chunk_tiles;  // Of a panel.
#ifdef RADIANCE_HIP
  static constexpr int stages = 2;  // This fits in 64 KiB of shared memory.
#else
  static constexpr int stages = 4;
#endif

  using Keys = Panel<T, chunk_tokens, depth>;
  using Values = Panel<T, chunk_tokens, side * value_tiles>;
  using State = Accumulator[most_panels][own_tiles];
  struct Shared {
    Keys ring[stages];
    Values values[2];
    float decay_sums[2][chunk_tokens];
    Values decayed_writes;
    Parked<T, as_right> snapshot[value_tiles][most_panels * panel_tiles];
  };

  Batch batch;
  Matrices<T> k, w, u, h, v_new;
  View g;
  Matrices<float> initial, final;

  static RADIANCE_DEVICE int half() { return team() / chunk_tiles; }
  static RADIANCE_DEVICE int quarter() { return team() % chunk_tiles; }
  static RADIANCE_DEVICE int first_value() { return side * (value_tiles * block_index().y + half()); }
  static RADIANCE_DEVICE int own_tile(int panel, int i) { return panel * panel_tiles + quarter() * own_tiles + i; }
  static RADIANCE_DEVICE Window<T> known(const Window<T>& window) { return window.template known<IsServed>(); }
  RADIANCE_DEVICE int panels() const { return IsServed || k.columns <= depth ? 1 : 2; }
  RADIANCE_DEVICE bool has_keys(int tile) const { return is_worth_multiplying(side * tile < k.columns); }

  template <class Visit>
  static RADIANCE_DEVICE void for_own_tiles(State& state, Visit visit) {
    RADIANCE_UNROLL
    for (int i = 0; i < most_panels * own_tiles; ++i)
      visit(state[i / own_tiles][i % own_tiles], own_tile(i / own_tiles, i % own_tiles));
  }

  // A thread's share of what is still to be fetched of a sequence.
  struct Coming {
    Window<T> w, k, u;
    int step = 0;
  };

  // `place` is that of the step within its chunk.
  RADIANCE_DEVICE void fetch(Shared& shared, const Chunk& sequence, Coming& coming, int place) const {
    const int index = coming.step >> panels();
    Keys& target = shared.ring[coming.step++ & (stages - 1)];
    if (index * chunk_tokens < sequence.count) {
      const Window<T> source = place < panels() ? coming.w : coming.k;
      target.template fetch_share<threads>(known(source).from(0, (place & (panels() - 1)) * depth));
      if (place == 0) {
        shared.values[index & 1].template fetch_share<threads>(known(coming.u));
        const int token = sequence.first + smaller(index * chunk_tokens + thread_index(), sequence.count - 1);
        if (thread_index() < chunk_tokens)
          start_copy(shared.decay_sums[index & 1][thread_index()], *g.at<float>(token, sequence.head));
      }
    }
    close_copies();
    if (place < 2 * panels() - 1) return;
    coming.w = coming.w.from(chunk_tokens, 0);
    coming.k = coming.k.from(chunk_tokens, 0);
    coming.u = coming.u.from(chunk_tokens, 0);
  }

  // Returns a step's panel, and starts to fetch into that of the step before.
  RADIANCE_DEVICE const Keys& advance(Shared& shared, const Chunk& sequence, Coming& coming, int place) const {
    await_own_copies<stages - 2>();
    sync_block();
    fetch(shared, sequence, coming, (place + stages - 1) & (2 * panels() - 1));
    return shared.ring[coming.step & (stages - 1)];
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk sequence = batch.find_sequence();
    Coming coming{
        Keys::template share_of<threads>(known(sequence.of_values(w))),
        Keys::template share_of<threads>(known(sequence.of_keys(k))),
        Values::template share_of<threads>(known(sequence.of_values(u)).from(0, side * value_tiles * block_index().y))};
    RADIANCE_UNROLL
    for (int step = 0; step < stages - 1; ++step) fetch(shared, sequence, coming, step & (2 * panels() - 1));
    Window<T> snapshot = known(h.item(batch.number_of(sequence), sequence.head)).from(first_value(), 0);
    Window<T> written = known(sequence.of_values(v_new)).from(side * quarter(), first_value());
    State state;
    for_own_tiles(state, [&](Accumulator& tile, int across) {
      tile = initial.item(sequence.sequence, sequence.head).from(first_value(), side * across).read();
    });

    for (int index = 0; index * chunk_tokens < sequence.count; ++index) {
      const bool has_values = is_worth_multiplying(snapshot.rows > 0);
      for_own_tiles(state, [&](const Accumulator& tile, int across) {
        shared.snapshot[half()][across].put(tile);
        snapshot.from(0, side * across).write(tile);
      });
      snapshot.corner += h.outer_stride;

      Accumulator recalled;
      for (int panel = 0; panel < panels(); ++panel) {
        const Keys& mixed_keys = advance(shared, sequence, coming, panel);
        if (!has_values || !is_worth_multiplying(written.rows > 0)) continue;
        RADIANCE_UNROLL
        for (int i = 0; i < panel_tiles && has_keys(panel * panel_tiles + i); ++i)
          multiply(recalled, mixed_keys.tile(as_left, quarter(), i),
                   shared.snapshot[half()][panel * panel_tiles + i].get());
      }
      const float* const decay_sums = shared.decay_sums[index & 1];
      const float last = decay_sums[chunk_tokens - 1];
      Accumulator writes = widened(shared.values[index & 1].tile(as_left, quarter(), half()));
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements; ++i) writes.values[i] -= recalled.values[i];
      shared.decayed_writes.put(quarter(), half(), map(writes, [&](float value, int row, int) {
                                  const float decay = fast_exp(last - decay_sums[side * quarter() + row]);
                                  return row < written.rows ? value * decay : 0;
                                }));
      written.write(writes);
      written = written.from(chunk_tokens, 0);

      for_own_tiles(state, [kept = fast_exp(last)](Accumulator& tile, int) {
        tile = map(tile, [=](float value, int, int) { return value * kept; });
      });
      RADIANCE_UNROLL
      for (int panel = 0; panel < most_panels && panel < panels(); ++panel) {
        const Keys& keys = advance(shared, sequence, coming, panels() + panel);
        RADIANCE_UNROLL
        for (int j = 0; j < chunk_tiles; ++j) {
          if (!has_values || !is_worth_multiplying(index * chunk_tokens + side * j < sequence.count)) break;
          const Fragment<T> left = shared.decayed_writes.transposed_tile(as_left, j, half());
          RADIANCE_UNROLL
          for (int i = 0; i < own_tiles && has_keys(own_tile(panel, i)); ++i)
            multiply(state[panel][i], left, keys.transposed_tile(as_right, j, own_tile(0, i)));
        }
      }
    }
    for_own_tiles(state, [&](const Accumulator& tile, int across) {
      final.item(sequence.sequence, sequence.head).from(first_value(), side * across).write(tile);
    });
  }
};

}  // namespace radiance::kernels::chunked
