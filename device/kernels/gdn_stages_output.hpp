// The stage that reads each chunk's output.
#pragma once

#include "gdn_chunks.hpp"

namespace radiance::kernels::chunked {

// A block takes one key head of a chunk, and a team 16 tokens, whose queries and scores stay in its registers. The
// snapshots and values of all the value heads then stream past, 64 value columns to a step.
template <class T, bool IsDeep>
struct ChunkO {
  static constexpr int threads = chunk_threads;
  static constexpr int resident_blocks = IsDeep ? 2 : 4;
  static constexpr int depth = 128;  // A deep kernel reads further keys straight from global memory.
  static constexpr int width = chunk_tokens;

  struct Stage {
    Panel<T, width, depth> state;  // At first, the queries or the keys.
    Panel<T, chunk_tokens, width> values;
    float decay_sums[chunk_tokens];
  };
  struct Shared {
    Stage stages[2];
  };
  struct Queries {
    Fragment<T> tiles[depth / side];
    TriangleRow scores;
  };
  struct Step {
    Chunk chunk;
    int first_value;
  };

  Batch batch;  // Of key heads.
  Matrices<T> q, k, v, h;
  View g;
  Matrices<T> out;  // One of the two is present.
  Matrices<float> wide_out;
  float scale;
  int ratio;
  int head_steps;
  int block_steps;

  RADIANCE_DEVICE Step step_at(Chunk chunk, int index) const {
    chunk.head = chunk.key_head * ratio + index / head_steps;
    return {chunk, index % head_steps * width};
  }

  // Returns this thread's decay sum, which is not needed before the stage is.
  RADIANCE_DEVICE float fetch(Stage& stage, const Step& step, int number) const {
    stage.state.template fetch<threads>(h.item(number, step.chunk.head).from(step.first_value, 0));
    stage.values.template fetch<threads>(step.chunk.of_values(v).from(0, step.first_value));
    const int place = smaller(thread_index(), step.chunk.count - 1);
    return thread_index() < chunk_tokens ? *g.at<float>(step.chunk.first + place, step.chunk.head) : 0;
  }

  static RADIANCE_DEVICE Fragment<T> unstaged(const Window<T>& source, int row, int key) {
    return narrowed<T>(source.from(row, key).read());
  }

  RADIANCE_DEVICE void read_queries(const Shared& shared, const Chunk& chunk, Queries& queries) const {
    RADIANCE_UNROLL
    for (int j = 0; j < depth / side; ++j) {
      queries.tiles[j] = shared.stages[0].state.tile(as_left, team(), j);
      queries.scores.add(queries.tiles[j], [&](int i) { return shared.stages[1].state.tile(as_right, i, j); });
    }
    for (int key = depth; IsDeep && key < k.columns; key += side) {
      queries.scores.add(unstaged(chunk.of_keys(q), side * team(), key),
                         [&](int i) { return unstaged(chunk.of_keys(k), side * i, key); });
    }
  }

  RADIANCE_DEVICE void attend(const Stage& stage, const Step& step, int number, const Queries& queries) const {
    const Chunk& chunk = step.chunk;
    Fragment<T> weights[chunk_tiles];
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      if (j <= team()) weights[j] = narrowed<T>(decayed(queries.scores.tiles[j], team(), j, stage.decay_sums));
    }
    const Accumulator decays =
        map({}, [&](float, int row, int) { return fast_exp(stage.decay_sums[side * team() + row]); });
    RADIANCE_NO_UNROLL
    for (int i = 0; side * i < smaller(v.columns - step.first_value, width); ++i) {
      const int column = step.first_value + side * i;
      Accumulator sums;
      RADIANCE_UNROLL
      for (int j = 0; j < depth / side; ++j) multiply(sums, queries.tiles[j], stage.state.tile(as_right, i, j));
      RADIANCE_NO_UNROLL
      for (int key = depth; IsDeep && key < k.columns; key += side)
        multiply(sums, unstaged(chunk.of_keys(q), side * team(), key),
                 unstaged(h.item(number, chunk.head), column, key));
      RADIANCE_UNROLL
      for (int e = 0; e < lane_elements; ++e) sums.values[e] *= decays.values[e];
      RADIANCE_UNROLL
      for (int j = 0; j < chunk_tiles; ++j) {
        if (j <= team()) multiply(sums, weights[j], stage.values.transposed_tile(as_right, j, i));
      }
      sums = map(sums, [&](float sum, int, int) { return sum * scale; });
      if (out.data != nullptr) {
        chunk.of_values(out).from(side * team(), column).write(sums);
      } else {
        chunk.of_values(wide_out).from(side * team(), column).write(sums);
      }
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    const bool has_rows = side * team() < chunk.count;
    shared.stages[0].state.template fetch<threads>(chunk.of_keys(q));
    shared.stages[1].state.template fetch<threads>(chunk.of_keys(k));
    const int number = batch.number_of(chunk);
    await_copies();
    Queries queries;
    if (has_rows) read_queries(shared, chunk, queries);

    const int first = block_steps * block_index().y;
    const int end = smaller(first + block_steps, ratio * head_steps);
    for (int index = first; index <= end; ++index) {
      await_copies();
      const float decay_sum = index < end ? fetch(shared.stages[index & 1], step_at(chunk, index), number) : 0;
      if (index > first && has_rows) attend(shared.stages[~index & 1], step_at(chunk, index - 1), number, queries);
      if (thread_index() < chunk_tokens) shared.stages[index & 1].decay_sums[thread_index()] = decay_sum;
    }
  }
};

}  // namespace radiance::kernels::chunked
