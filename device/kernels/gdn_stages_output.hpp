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
  // A deep kernel reads further keys straight from global memory, which takes the registers of some staged ones.
  static constexpr int depth = IsDeep ? 64 : 128;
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
    int head;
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

  RADIANCE_DEVICE Step after(Step step) const {
    return step.first_value + width < v.columns ? Step{step.head, step.first_value + width} : Step{step.head + 1, 0};
  }

  template <class Element>
  static RADIANCE_DEVICE Window<Element> columns_of(const Matrices<Element>& operand, const Chunk& chunk, Step step) {
    return operand.window(chunk.first, step.head, chunk.count).from(0, step.first_value);
  }
  RADIANCE_DEVICE Window<T> state_of(int number, Step step) const {
    return h.item(number, step.head).from(step.first_value, 0);
  }

  // Returns this thread's decay sum, which is not needed before the stage is.
  RADIANCE_DEVICE float fetch(Stage& stage, const Chunk& chunk, int number, Step step) const {
    stage.state.template fetch<threads>(state_of(number, step));
    stage.values.template fetch<threads>(columns_of(v, chunk, step));
    const int place = smaller(thread_index(), chunk.count - 1);
    return thread_index() < chunk_tokens ? *g.at<float>(chunk.first + place, step.head) : 0;
  }

  // Keeps memory busy while the stages still hold the queries and keys.
  RADIANCE_DEVICE void prefetch_step(const Chunk& chunk, int number, Step step) const {
    state_of(number, step).prefetch_rows(2);
    columns_of(v, chunk, step).prefetch_rows(1);
  }

  static RADIANCE_DEVICE Fragment<T> unstaged(const Window<T>& source, int row, int key) {
    return narrowed<T>(source.from(row, key).read());
  }

  RADIANCE_DEVICE void read_queries(const Shared& shared, const Chunk& chunk, Queries& queries) const {
    RADIANCE_UNROLL
    for (int j = 0; j < depth / side && is_worth_multiplying(side * j < k.columns); ++j) {
      queries.tiles[j] = shared.stages[0].state.tile(as_left, team(), j);
      queries.scores.add(queries.tiles[j], [&](int i) { return shared.stages[1].state.tile(as_right, i, j); });
    }
    for (int key = depth; IsDeep && key < k.columns; key += side) {
      queries.scores.add(unstaged(chunk.of_keys(q), side * team(), key),
                         [&](int i) { return unstaged(chunk.of_keys(k), side * i, key); });
    }
  }

  RADIANCE_DEVICE void attend(const Stage& stage, const Chunk& chunk, int number, Step step,
                              const Queries& queries) const {
    Accumulator sums[width / side];
    const auto for_tiles = [&](auto visit) {
      RADIANCE_UNROLL
      for (int i = 0; i < width / side; ++i) {
        if (is_worth_multiplying(step.first_value + side * i < v.columns)) visit(i);
      }
    };
    RADIANCE_UNROLL
    for (int j = 0; j < depth / side && is_worth_multiplying(side * j < k.columns); ++j)
      for_tiles([&](int i) { multiply(sums[i], queries.tiles[j], stage.state.tile(as_right, i, j)); });
    RADIANCE_NO_UNROLL
    for (int i = 0; IsDeep && i < width / side; ++i) {
      Accumulator more;
      RADIANCE_NO_UNROLL
      for (int key = depth; key < k.columns; key += side)
        multiply(more, unstaged(chunk.of_keys(q), side * team(), key), unstaged(state_of(number, step), side * i, key));
      // Registers cannot be indexed.
      for_tiles([&](int j) {
        RADIANCE_UNROLL
        for (int e = 0; e < lane_elements; ++e) sums[j].values[e] += j == i ? more.values[e] : 0;
      });
    }
    for_tiles([&](int i) {
      sums[i] =
          map(sums[i], [&](float sum, int row, int) { return sum * fast_exp(stage.decay_sums[side * team() + row]); });
    });
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      if (j > team()) break;
      const Fragment<T> weights = narrowed<T>(decayed(queries.scores.tiles[j], team(), j, stage.decay_sums));
      for_tiles([&](int i) { multiply(sums[i], weights, stage.values.transposed_tile(as_right, j, i)); });
    }
    for_tiles([&](int i) { sums[i] = map(sums[i], [&](float sum, int, int) { return sum * scale; }); });
    if (out.data != nullptr) return columns_of(out, chunk, step).from(side * team(), 0).write(sums);
    columns_of(wide_out, chunk, step).from(side * team(), 0).write(sums);
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    const bool has_rows = side * team() < chunk.count;
    shared.stages[0].state.template fetch<threads>(chunk.of_keys(q));
    shared.stages[1].state.template fetch<threads>(chunk.of_keys(k));
    const int number = batch.number_of(chunk);
    const int first = block_steps * block_index().y;
    const int steps = smaller(block_steps, ratio * head_steps - first);
    Step coming{chunk.key_head * ratio + first / head_steps, first % head_steps * width};
    prefetch_step(chunk, number, coming);
    await_copies();
    Queries queries;
    if (has_rows) read_queries(shared, chunk, queries);

    Step current = coming;
    RADIANCE_NO_UNROLL
    for (int index = 0; index <= steps; ++index, current = coming, coming = after(coming)) {
      await_copies();
      const float decay_sum = index < steps ? fetch(shared.stages[index & 1], chunk, number, coming) : 0;
      if (index > 0 && has_rows) attend(shared.stages[~index & 1], chunk, number, current, queries);
      if (thread_index() < chunk_tokens) shared.stages[index & 1].decay_sums[thread_index()] = decay_sum;
    }
  }
};

}  // namespace radiance::kernels::chunked
