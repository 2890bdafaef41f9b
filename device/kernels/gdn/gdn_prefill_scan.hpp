// The second launch of the chunked prefill, which walks each sequence.
#pragma once

#include "gdn_prefill_prepare.hpp"

namespace radiance::kernels::chunked {

// A block carries a few rows of one state through a sequence. Four teams compute, each with 16 tokens of the chunk and
// a quarter of the state's columns. Four more fetch the chunks ahead and store the one behind. Every tile that is
// computed has a row for each value column. Unless it is roomy, it fits in 64 KiB of shared memory.
template <class T, bool IsRoomy>
struct Scan {
  static constexpr int threads = 2 * chunk_threads;
  static constexpr int resident_blocks = 1;
  static constexpr int ahead = IsRoomy ? 2 : 0;
  static constexpr int value_tiles = IsRoomy ? 2 : 1;
  static constexpr int key_tiles = chunked_keys / side;
  static constexpr int own_tiles = key_tiles / chunk_tiles;

  struct Stage {
    Panel<T, chunk_tokens, chunked_keys> queries, keys;
    Panel<T, chunk_tokens, side * value_tiles> values;
    Prepared<T> prepared;
  };
  using PerToken = Parked<T, as_left>[value_tiles][chunk_tiles];
  struct Shared {
    Stage ring[ahead + 1];
    Parked<T, as_left> state[value_tiles][key_tiles];
    PerToken residuals, writes, decayed_writes;
    Panel<T, side * value_tiles, chunk_tokens> outputs;
  };
  using State = Accumulator[value_tiles][own_tiles];
  using Tiles = Accumulator[value_tiles];
  using TriangleTiles = Parked<T, as_right>[Prepared<T>::triangle_tiles];

  Batch batch;
  Matrices<T> q, k, v, out;
  Matrices<float> initial, final;
  const Prepared<T>* records;
  float scale;

  static RADIANCE_DEVICE int first_value() { return side * value_tiles * block_index().y; }
  static RADIANCE_DEVICE int own_tile(int i) { return own_tiles * team() + i; }

  template <class Visit>
  static RADIANCE_DEVICE void for_own_tiles(Visit visit) {
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles * own_tiles; ++i) visit(i / own_tiles, i % own_tiles);
  }

  RADIANCE_DEVICE void fetch_keys(Stage& stage, const Chunk& chunk) const {
    if (chunk.count <= 0) return;
    stage.keys.template fetch<chunk_threads>(chunk.of_keys(k));
    stage.queries.template fetch<chunk_threads>(chunk.of_keys(q));
  }

  RADIANCE_DEVICE void fetch_rest(Stage& stage, const Chunk& chunk) const {
    if (chunk.count > 0) {
      stage.values.template fetch<chunk_threads>(chunk.of_values(v).from(0, first_value()));
      const int thread = thread_index() & (chunk_threads - 1);
      const auto* const source = reinterpret_cast<const Fragment<T>*>(records + batch.block_of(chunk)) + thread;
      auto* const target = reinterpret_cast<Fragment<T>*>(&stage.prepared) + thread;
      constexpr int runs = sizeof(Prepared<T>) / sizeof(Fragment<T>);
      RADIANCE_UNROLL
      for (int i = 0; i < runs; i += chunk_threads) {
        if (i + thread < runs) start_copy(target + i, source + i);
      }
    }
  }

  RADIANCE_DEVICE void store_outputs(const Shared& shared, const Chunk& chunk) const {
    const int tokens = team() - chunk_tiles;
    const Window<T> target = chunk.of_values(out).from(side * tokens, first_value());
    Tiles tiles;
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) tiles[i] = widened(shared.outputs.transposed_tile(as_left, i, tokens));
    target.write(tiles);
  }

  // sums += left * transpose(this team's row of the triangle). Each length has its own code, whose loads can overlap.
  template <int Row = chunk_tiles - 1>
  static RADIANCE_DEVICE void multiply_by_row(Tiles& sums, const PerToken& left, const TriangleTiles& triangle) {
    if constexpr (Row > 0) {
      if (team() < Row) return multiply_by_row<Row - 1>(sums, left, triangle);
    }
    RADIANCE_UNROLL
    for (int j = 0; j <= Row; ++j) {
      const Fragment<T> right = triangle[triangle_index(Row, j)].get();
      RADIANCE_UNROLL
      for (int i = 0; i < value_tiles; ++i) multiply(sums[i], left[i][j].get(), right);
    }
  }

  // Reads the state with this team's keys and queries.
  static RADIANCE_DEVICE void recall(Shared& shared, const Stage& stage, Tiles& outputs) {
    const float* const beta = stage.prepared.beta + side * team();
    const float* const decay = stage.prepared.since_start + side * team();
    Tiles recalled;
    Fragment<T> state[value_tiles][key_tiles];
    RADIANCE_UNROLL
    for (int j = 0; j < key_tiles; ++j) {
      const Fragment<T> keys = stage.keys.tile(as_right, team(), j);
      RADIANCE_UNROLL
      for (int i = 0; i < value_tiles; ++i) multiply(recalled[i], state[i][j] = shared.state[i][j].get(), keys);
    }
    Tiles values;
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) values[i] = widened(stage.values.transposed_tile(as_left, team(), i));
    RADIANCE_UNROLL
    for (int j = 0; j < key_tiles; ++j) {
      const Fragment<T> queries = stage.queries.tile(as_right, team(), j);
      RADIANCE_UNROLL
      for (int i = 0; i < value_tiles; ++i) multiply(outputs[i], state[i][j], queries);
    }
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) {
      RADIANCE_UNROLL
      for (int e = 0; e < lane_elements; ++e)
        values[i].values[e] = beta[column_of(e)] * (values[i].values[e] - decay[column_of(e)] * recalled[i].values[e]);
      outputs[i] = map(outputs[i], [&](float value, int, int j) { return value * decay[j]; });
    }
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) shared.residuals[i][team()].put(values[i]);
  }

  static RADIANCE_DEVICE void solve(Shared& shared, const Stage& stage) {
    const Accumulator decay = map({}, [&](float, int, int j) { return stage.prepared.until_end[side * team() + j]; });
    Tiles writes;
    multiply_by_row(writes, shared.residuals, stage.prepared.inverse);
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) {
      shared.writes[i][team()].put(writes[i]);
      RADIANCE_UNROLL
      for (int e = 0; e < lane_elements; ++e) writes[i].values[e] *= decay.values[e];
      shared.decayed_writes[i][team()].put(writes[i]);
    }
  }

  static RADIANCE_DEVICE void carry(const Shared& shared, const Stage& stage, State& state) {
    const float kept = stage.prepared.since_start[chunk_tokens - 1];
    for_own_tiles([&](int i, int m) { state[i][m] = map(state[i][m], [=](float x, int, int) { return x * kept; }); });
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      Fragment<T> keys[own_tiles];
      RADIANCE_UNROLL
      for (int m = 0; m < own_tiles; ++m) keys[m] = stage.keys.transposed_tile(as_right, j, own_tile(m));
      for_own_tiles([&](int i, int m) { multiply(state[i][m], shared.decayed_writes[i][j].get(), keys[m]); });
    }
  }

  static RADIANCE_DEVICE Window<float> state_tile(const Matrices<float>& states, const Chunk& sequence, int i, int m) {
    return states.item(sequence.sequence, sequence.head).from(first_value() + side * i, side * own_tile(m));
  }

  // Both kinds of team pass the same barriers, in the same order.
  RADIANCE_DEVICE void compute(Shared& shared, const Chunk& sequence) const {
    State state;
    const auto publish = [&](int i, int m) { shared.state[i][own_tile(m)].put(state[i][m]); };
    for_own_tiles([&](int i, int m) { state[i][m] = state_tile(initial, sequence, i, m).read(); });
    for_own_tiles(publish);
    for (int index = 0; index * chunk_tokens < sequence.count; ++index) {
      const Stage& stage = shared.ring[index % (ahead + 1)];
      Tiles outputs;
      if constexpr (ahead == 0) sync_roles();
      sync_roles();
      recall(shared, stage, outputs);
      sync_roles();
      solve(shared, stage);
      sync_roles();
      carry(shared, stage, state);
      multiply_by_row(outputs, shared.writes, stage.prepared.scores);
      for_own_tiles(publish);
      RADIANCE_UNROLL
      for (int i = 0; i < value_tiles; ++i)
        shared.outputs.put(i, team(), map(outputs[i], [&](float value, int, int) { return value * scale; }));
    }
    sync_roles();
    for_own_tiles([&](int i, int m) { state_tile(final, sequence, i, m).write(state[i][m]); });
  }

  RADIANCE_DEVICE void move(Shared& shared, const Chunk& sequence) const {
    RADIANCE_NO_UNROLL
    for (int index = 0; index < ahead; ++index) {
      fetch_keys(shared.ring[index], Batch::part(sequence, index));
      fetch_rest(shared.ring[index], Batch::part(sequence, index));
      close_copies();
    }
    int index = 0;
    for (; index * chunk_tokens < sequence.count; ++index) {
      Stage& stage = shared.ring[(index + ahead) % (ahead + 1)];
      const Chunk coming = Batch::part(sequence, index + ahead);
      if constexpr (ahead == 0) {
        sync_roles();
        fetch_keys(stage, coming);
        fetch_rest(stage, coming);
        close_copies();
      }
      await_own_copies<(ahead > 0 ? ahead - 1 : 0)>();
      sync_roles();
      if constexpr (ahead > 0) fetch_rest(stage, coming);
      sync_roles();
      if (index > 0) store_outputs(shared, Batch::part(sequence, index - 1));
      sync_roles();
      if constexpr (ahead > 0) fetch_keys(stage, coming);
      close_copies();
    }
    sync_roles();
    if (index > 0) store_outputs(shared, Batch::part(sequence, index - 1));
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk sequence = batch.find_sequence();
    if (team() < chunk_tiles) return compute(shared, sequence);
    move(shared, sequence);
  }
};

}  // namespace radiance::kernels::chunked
