// The stage that reads each chunk's output.
#pragma once

#include "gdn_chunks.hpp"

namespace radiance::kernels::chunked {

// A block takes one key head of a chunk, and a team 16 tokens, whose queries and scores stay in its registers. The
// snapshots and values of the value heads then stream past, 64 value columns to a step. The blocks after `whole_blocks`
// take only some of the steps each.
// `IsAligned`: q, k, v, h and the output are all of T, and have whole runs.
template <class T, bool IsDeep, bool IsAligned>
struct ChunkO {
  static constexpr int threads = chunk_threads;
  // A third block would leave too few registers to load tiles ahead of their products.
  static constexpr int resident_blocks = 2;
  // A deep kernel reads further keys straight from global memory, which takes the registers of some staged ones.
  static constexpr int depth = IsDeep ? 64 : 128;
  static constexpr int width = chunk_tokens;
#ifdef RADIANCE_HIP
  static constexpr int stages = 2;  // This fits in 64 KiB of shared memory.
#else
  static constexpr int stages = 3;
#endif

  using State = Panel<T, width, depth>;
  using Values = Panel<T, chunk_tokens, width>;
  struct Stage {
    State state;
    Values values;
    float decay_sums[chunk_tokens];
  };
  struct Start {
    Panel<T, chunk_tokens, depth> queries, keys;
  };
  union Shared {
    Start start;
    Stage ring[stages];
  };
  // The first steps go to the stages that the queries and keys leave free.
  static constexpr int early_steps = stages - ceil_div(sizeof(Start), sizeof(Stage));
  struct Queries {
    Fragment<T> tiles[depth / side];
    TriangleRow scores;
  };
  using Weights = Fragment<T>[chunk_tiles];  // The scores with one value head's decay.
  struct Step {
    int head;
    int first_value;
  };
  struct Task {
    Chunk chunk;
    Step first;
    int steps;
  };

  Batch batch;  // Of key heads.
  Matrices<T> q, k, v, h;
  View g;
  Matrices<T> out;  // One of the two is present.
  Matrices<float> wide_out;
  float scale;
  int snapshots;
  int ratio;
  int head_steps;
  int whole_blocks;
  int pieces;
  int piece_steps;

  template <bool IsGuess>
  RADIANCE_DEVICE Task find_task() const {
    const int piece = block_index().x - whole_blocks;
    const Chunk chunk = batch.find_chunk<IsGuess>(piece < 0 ? block_index().x : whole_blocks + piece / pieces);
    if (piece < 0) return {chunk, {chunk.key_head * ratio, 0}, ratio * head_steps};
    const int first = piece % pieces * piece_steps;
    return {chunk, {chunk.key_head * ratio + first / head_steps, first % head_steps * width}, piece_steps};
  }

  RADIANCE_DEVICE Step after(Step step) const {
    return step.first_value + width < v.columns ? Step{step.head, step.first_value + width} : Step{step.head + 1, 0};
  }

  template <class Element>
  static RADIANCE_DEVICE Window<Element> known(const Window<Element>& window) {
    return window.template known<IsAligned>();
  }

  // A step's part of an operand, given the chunk's window on head 0.
  template <class Element>
  static RADIANCE_DEVICE Window<Element> columns_of(const Matrices<Element>& operand, Window<Element> start,
                                                    Step step) {
    start.corner += step.head * operand.head_stride;
    return known(start).from(0, step.first_value);
  }
  RADIANCE_DEVICE Window<T> state_of(Window<T> start, Step step) const {
    start.corner += step.head * h.head_stride;
    return known(start).from(step.first_value, 0);
  }

  // Only the first wave of blocks can start while the kernel before drains.
  RADIANCE_DEVICE void warm_cache() const {
    if (block_index().x >= multiprocessors * resident_blocks) return;
    const auto [chunk, first, steps] = find_task<true>();
    if (chunk.count <= 0) return;
    chunk.of_keys(q).prefetch_rows(2);
    chunk.of_keys(k).prefetch_rows(2);
    if (thread_index() < chunk.count) prefetch(g.at<float>(chunk.first + thread_index(), first.head));
    const int number = batch.number_of<true>(chunk);
    if (number < 0 || number >= snapshots) return;
    state_of(h.item(number, 0), first).prefetch_rows(2);
    columns_of(v, v.window(chunk.first, 0, chunk.count), first).prefetch_rows(1);
  }

  static RADIANCE_DEVICE Fragment<T> unstaged(const Window<T>& source, int row, int key) {
    return narrowed<T>(source.from(row, key).read());
  }

  RADIANCE_DEVICE void read_queries(const Shared& shared, const Chunk& chunk, Queries& queries) const {
    RADIANCE_UNROLL
    for (int j = 0; j < depth / side && is_worth_multiplying(side * j < k.columns); ++j) {
      queries.tiles[j] = shared.start.queries.tile(as_left, team(), j);
      queries.scores.add(queries.tiles[j], [&](int i) { return shared.start.keys.tile(as_right, i, j); });
    }
    for (int key = depth; IsDeep && key < k.columns; key += side) {
      queries.scores.add(unstaged(chunk.of_keys(q), side * team(), key),
                         [&](int i) { return unstaged(chunk.of_keys(k), side * i, key); });
    }
  }

  static RADIANCE_DEVICE void weigh(Weights& weights, const Stage& stage, const Queries& queries) {
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      if (j > team()) break;
      weights[j] = narrowed<T>(decayed(queries.scores.tiles[j], team(), j, stage.decay_sums));
    }
  }

  RADIANCE_DEVICE void attend(Accumulator (&sums)[width / side], const Stage& stage, const Chunk& chunk,
                              const Window<T>& state, const Queries& queries, const Weights& weights) const {
    const auto for_tiles = [&](auto visit) {
      RADIANCE_UNROLL
      for (int i = 0; i < width / side; ++i) {
        if (is_worth_multiplying(side * i < state.rows)) visit(i);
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
        multiply(more, unstaged(chunk.of_keys(q), side * team(), key), unstaged(state, side * i, key));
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
      for_tiles([&](int i) { multiply(sums[i], weights[j], stage.values.transposed_tile(as_right, j, i)); });
    }
  }

  template <class Element>
  RADIANCE_DEVICE void write(const Matrices<Element>& operand, const Chunk& chunk, Step step,
                             Accumulator (&sums)[width / side]) const {
    RADIANCE_UNROLL
    for (Accumulator& tile : sums) tile = map(tile, [&](float sum, int, int) { return sum * scale; });
    columns_of(operand, operand.window(chunk.first, 0, chunk.count).from(side * team(), 0), step).write(sums);
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    const Task task = find_task<false>();
    const Chunk& chunk = task.chunk;
    if (chunk.count <= 0) return;
    const bool has_rows = is_worth_multiplying(side * team() < chunk.count);
    shared.start.queries.template fetch<threads>(known(chunk.of_keys(q)));
    shared.start.keys.template fetch<threads>(known(chunk.of_keys(k)));
    close_copies();

    const Window<T> states = known(h.item(batch.number_of(chunk), 0));
    const Window<T> own_states = State::template share_of<threads>(states);
    const Window<T> own_values = Values::template share_of<threads>(known(v.window(chunk.first, 0, chunk.count)));
    const float* const own_decay = g.at<float>(chunk.first + smaller(thread_index(), chunk.count - 1));
    Step coming = task.first;
    const auto fetch = [&](Stage& stage, int index) {
      if (index < task.steps) {
        stage.state.template fetch_share<threads>(state_of(own_states, coming));
        stage.values.template fetch_share<threads>(columns_of(v, own_values, coming));
        if (thread_index() < chunk_tokens)
          start_copy(stage.decay_sums[thread_index()], own_decay[g.offset(0, coming.head)]);
        coming = after(coming);
      }
      close_copies();
    };
    for (int index = 0; index < early_steps; ++index) fetch(shared.ring[stages - early_steps + index], index);
    await_own_copies<early_steps>();
    sync_block();
    Queries queries;
    if (has_rows) read_queries(shared, chunk, queries);
    sync_block();
    RADIANCE_NO_UNROLL
    for (int index = early_steps; index < stages; ++index) fetch(shared.ring[index - early_steps], index);

    Weights weights;
    Step step = task.first;
    RADIANCE_NO_UNROLL
    for (int index = 0, slot = (stages - early_steps) % stages; index < task.steps; ++index, step = after(step)) {
      Stage& stage = shared.ring[slot];
      slot = slot + 1 < stages ? slot + 1 : 0;
      await_own_copies<stages - 1>();
      sync_block();
      Accumulator sums[width / side];
      if (has_rows) {
        if (index == 0 || step.first_value == 0) weigh(weights, stage, queries);
        attend(sums, stage, chunk, state_of(states, step), queries, weights);
      }
      sync_block();
      fetch(stage, index + stages);
      if (!has_rows) continue;
      if (IsAligned || out.data != nullptr) {
        write(out, chunk, step, sums);
      } else {
        write(wide_out, chunk, step, sums);
      }
    }
  }
};

}  // namespace radiance::kernels::chunked
