// The stages of the chunked delta rule, one launch each.
#include "gdn_chunks.hpp"
#include "kernels.hpp"

namespace radiance::kernels {
namespace {

using namespace chunked;

struct Cumsum {
  static constexpr int threads = team_lanes;

  Batch batch;
  View g, out;

  RADIANCE_DEVICE void operator()() const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    const DecaySums decay(g, chunk);
    RADIANCE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (2 * lane() + i < chunk.count) out.store(decay.sums[i], chunk.first + 2 * lane() + i, chunk.head);
    }
  }
};

template <class T>
struct Kkt {
  static constexpr int threads = chunk_threads;
  static constexpr int depth = 128;

  struct Shared {
    Panel<T, chunk_tokens, depth> keys;
    float decay_sums[chunk_tokens];
    float beta[chunk_tokens];
  };

  Batch batch;
  Matrices<T> k;
  View g, beta;
  Matrices<float> out;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    if (const int place = thread_index(); place < chunk_tokens) {
      shared.decay_sums[place] = chunk.gate(g, place);
      shared.beta[place] = chunk.gate(beta, place);
    }
    const bool has_rows = side * team() < chunk.count;
    TriangleRow products{team()};
    for (int key = 0; key < k.columns; key += depth) {
      if (key > 0) sync_block();
      shared.keys.template fetch<threads>(chunk.of_keys(k).from(0, key));
      await_copies();
      if (has_rows) products.add_products(shared.keys, shared.keys, k.columns - key);
    }
    if (!has_rows) return;
    RADIANCE_UNROLL
    for (int across = 0; across < chunk_tiles; ++across) {
      const Accumulator tile =
          across <= team() ? products.mixing(across, shared.decay_sums, shared.beta) : Accumulator{};
      chunk.of_values(out).from(side * team(), side * across).write(tile);
    }
  }
};

struct SolveTril {
  static constexpr int threads = chunk_tokens;

  struct Shared {
    Square mixing, inverse;
  };

  Batch batch;
  Matrices<float> mixing;
  View out;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    const int column = thread_index();
    const Window<float> source = chunk.of_values(mixing);
    for (int top = 0; top < chunk.count; top += side) {
      float rows[side];
      RADIANCE_UNROLL
      for (int i = 0; i < side; ++i)
        rows[i] = column < top + i && top + i < chunk.count ? *source.at(top + i, column) : 0;
      RADIANCE_UNROLL
      for (int i = 0; i < side; ++i) shared.mixing.cells[top + i][column] = rows[i];
    }
    sync_block();
    invert_column(shared.mixing, shared.inverse, column, chunk.count);
    for (int row = 0; row < chunk.count; ++row)
      out.store(shared.inverse.lower(row, column, chunk.count), chunk.first + row, chunk.head, column);
  }
};

// A block takes one panel of columns, of the keys or of the values.
template <class T>
struct Wu {
  static constexpr int threads = chunk_threads;
  static constexpr int width = 128;

  struct Shared {
    Panel<T, chunk_tokens, chunk_tokens> inverse;
    Panel<T, chunk_tokens, width> source;
    float beta[chunk_tokens];
    float decay[chunk_tokens];
  };

  Batch batch;
  Matrices<T> k, v, inverse, w, u;
  View g, beta;
  int key_panels;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    const bool mixes_keys = block_index().y < key_panels;
    const int first = width * (block_index().y - (mixes_keys ? 0 : key_panels));
    const Window<T> target = (mixes_keys ? chunk.of_values(w) : chunk.of_values(u)).from(0, first);
    shared.inverse.template fetch<threads>(chunk.of_values(inverse));
    shared.source.template fetch<threads>((mixes_keys ? chunk.of_keys(k) : chunk.of_values(v)).from(0, first));
    if (const int place = thread_index(); place < chunk_tokens) {
      shared.beta[place] = chunk.gate(beta, place);
      shared.decay[place] = mixes_keys ? fast_exp(chunk.gate(g, place)) : 1;
    }
    await_copies();

    for (int across = team(); side * across < least(target.columns, width); across += chunk_tiles) {
      Fragment<T> scaled[chunk_tiles];
      RADIANCE_UNROLL
      for (int down = 0; down < chunk_tiles; ++down) {
        if (side * down >= chunk.count) continue;
        scaled[down] = narrowed<T>(map(widened(shared.source.transposed_tile(down, across)), [&](float x, int, int j) {
          return x * shared.beta[side * down + j] * shared.decay[side * down + j];
        }));
        Accumulator sums;
        RADIANCE_UNROLL
        for (int j = 0; j < down; ++j) multiply(sums, shared.inverse.tile(down, j), scaled[j]);
        const Accumulator diagonal =
            map(widened(shared.inverse.tile(down, down)), [](float y, int i, int j) { return j <= i ? y : 0.0F; });
        multiply(sums, narrowed<T>(diagonal), scaled[down]);
        target.from(side * down, side * across).write(sums);
      }
    }
  }
};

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
    Parked<T> snapshot[most_keys / side];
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
        for (int i = 0; side * i < least(k.columns - key, depth) && side * team() < chunk.count; ++i)
          multiply(writes, mixed_keys.tile(team(), i), shared.snapshot[key / side + i].get());
      }
      Accumulator decayed;
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements; ++i) {
        writes.values[i] = values.values[i] - writes.values[i];
        const bool is_live = side * team() + row_of(i) < chunk.count;
        decayed.values[i] = is_live ? writes.values[i] * fast_exp(last - sums.values[i]) : 0;
      }
      chunk.of_values(v_new).from(side * team(), first_value).write(writes);
      shared.decayed_writes.window().from(side * team(), 0).write(decayed);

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
            multiply(tile, shared.decayed_writes.transposed_tile(j, 0), keys.transposed_tile(j, own_tile(i)));
        }
      }
    }
    RADIANCE_UNROLL
    for (int i = 0; i < own_tiles; ++i)
      final.item(sequence.sequence, sequence.head).from(first_value, side * own_tile(i)).write(state[i]);
  }
};

// A team takes 16 tokens, and a block one panel of value columns.
template <class T>
struct ChunkO {
  static constexpr int threads = chunk_threads;
  static constexpr int depth = 64;
  static constexpr int width = 128;
  static constexpr int width_tiles = width / side;

  struct Shared {
    Panel<T, chunk_tokens, depth> queries, keys;
    Panel<T, width, depth> state;
    Panel<T, chunk_tokens, width> values;
    float decay_sums[chunk_tokens];
  };

  Batch batch;
  Matrices<T> q, k, v, h;
  View g;
  Matrices<T> out;  // One of the two is present.
  Matrices<float> wide_out;
  float scale;

  template <class Out>
  RADIANCE_DEVICE void write(const Window<Out>& target, const Accumulator (&sums)[width_tiles]) const {
    RADIANCE_UNROLL
    for (int i = 0; i < width_tiles; ++i)
      target.from(0, side * i).write(map(sums[i], [&](float sum, int, int) { return sum * scale; }));
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    const int first_value = width * block_index().y;
    const int columns = v.columns - first_value;
    const bool has_rows = side * team() < chunk.count;
    const Window<T> snapshot = h.item(batch.number_of(chunk), chunk.head);
    const float decay_sum = chunk.gate(g, thread_index());
    shared.values.template fetch<threads>(chunk.of_values(v).from(0, first_value));

    TriangleRow scores{team()};
    Accumulator sums[width_tiles];
    for (int key = 0; key < k.columns; key += depth) {
      if (key > 0) sync_block();
      shared.state.template fetch<threads>(snapshot.from(first_value, key));
      shared.queries.template fetch<threads>(chunk.of_keys(q).from(0, key));
      shared.keys.template fetch<threads>(chunk.of_keys(k).from(0, key));
      if (thread_index() < chunk_tokens) shared.decay_sums[thread_index()] = decay_sum;
      await_copies();
      if (!has_rows) continue;
      scores.add_products(shared.queries, shared.keys, k.columns - key);
      for (int j = 0; side * j < least(k.columns - key, depth); ++j) {
        const Fragment<T> queries = shared.queries.tile(team(), j);
        RADIANCE_UNROLL
        for (int i = 0; i < width_tiles; ++i) {
          if (side * i < columns) multiply(sums[i], queries, shared.state.tile(i, j));
        }
      }
    }
    if (!has_rows) return;

    const Accumulator decays =
        map({}, [&](float, int row, int) { return fast_exp(shared.decay_sums[side * team() + row]); });
    RADIANCE_UNROLL
    for (Accumulator& tile : sums) {
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements; ++i) tile.values[i] *= decays.values[i];
    }
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      if (j > team()) continue;
      const Fragment<T> weights = narrowed<T>(scores.decayed(j, shared.decay_sums));
      RADIANCE_UNROLL
      for (int i = 0; i < width_tiles; ++i) {
        if (side * i < columns) multiply(sums[i], weights, shared.values.transposed_tile(j, i));
      }
    }
    if (out.data != nullptr) return write(chunk.of_values(out).from(side * team(), first_value), sums);
    write(chunk.of_values(wide_out).from(side * team(), first_value), sums);
  }
};

void launch_cumsum(const Launch& call) {
  const Batch batch(call, "g", "g");
  launch(call.stream, batch.chunk_grid(), Cumsum{batch, View(call["g"]), View(call["out"])});
}

void launch_kkt(const Launch& call) {
  require_f32(call, {"out"});
  const Batch batch(call, "g", "k");
  with_matrix_type(call, {"k"}, [&]<class T>(T) {
    launch(call.stream, batch.chunk_grid(),
           Kkt<T>{batch, Matrices<T>(call["k"]), View(call["g"]), View(call["beta"]), Matrices<float>(call["out"])});
  });
}

void launch_solve_tril(const Launch& call) {
  require_f32(call, {"A"});
  const Batch batch(call, "A", "A");
  launch(call.stream, batch.chunk_grid(), SolveTril{batch, Matrices<float>(call["A"]), View(call["out"])});
}

void launch_wu(const Launch& call) {
  const Batch batch(call, "g", "k");
  with_matrix_type(call, {"k", "v", "A", "w", "u"}, [&]<class T>(T) {
    using Operand = Matrices<T>;
    const Index key_panels = ceil_div(call["k"].shape[2], Wu<T>::width);
    launch(call.stream, batch.chunk_grid(key_panels + ceil_div(call["v"].shape[2], Wu<T>::width)),
           Wu<T>{batch, Operand(call["k"]), Operand(call["v"]), Operand(call["A"]), Operand(call["w"]),
                 Operand(call["u"]), View(call["g"]), View(call["beta"]), static_cast<int>(key_panels)});
  });
}

void launch_chunk_h(const Launch& call) {
  require_f32(call, {"initial_state", "final_state"});
  require_state_to_fit(call["k"]);
  const Batch batch(call, "g", "k");
  with_matrix_type(call, {"k", "w", "u", "h", "v_new"}, [&]<class T>(T) {
    using Operand = Matrices<T>;
    launch(call.stream, batch.sequence_grid(ceil_div(call["u"].shape[2], side)),
           ChunkH<T>{batch, Operand(call["k"]), Operand(call["w"]), Operand(call["u"]), Operand(call["h"]),
                     Operand(call["v_new"]), View(call["g"]), Matrices<float>(call.find("initial_state")),
                     Matrices<float>(call["final_state"])});
  });
}

void launch_chunk_o(const Launch& call) {
  const Batch batch(call, "g", "k");
  const Tensor& out = call["out"];
  const bool is_wide = out.format == Format::f32;
  with_matrix_type(call, {"q", "k", "v", "h", is_wide ? "v" : "out"}, [&]<class T>(T) {
    using Operand = Matrices<T>;
    launch(call.stream, batch.chunk_grid(ceil_div(out.shape[2], ChunkO<T>::width)),
           ChunkO<T>{batch, Operand(call["q"]), Operand(call["k"]), Operand(call["v"]), Operand(call["h"]),
                     View(call["g"]), Operand(is_wide ? nullptr : &out), Matrices<float>(is_wide ? &out : nullptr),
                     static_cast<float>(call.real("scale"))});
  });
}

}  // namespace

void add_gdn_stages(std::vector<Kernel>& kernels) {
  const auto add = [&](const char* op, void (*launcher)(const Launch&), const char* recipe) {
    kernels.push_back({.name = op, .op = op, .launch = launcher, .recipe = recipe});
  };
  add("gdn_cumsum", launch_cumsum, "plain");
  add("gdn_kkt", launch_kkt, "plain");
  add("gdn_solve_tril", launch_solve_tril, "plain");
  add("gdn_wu", launch_wu, "narrow-operands");
  add("gdn_chunk_h", launch_chunk_h, "narrow-operands");
  add("gdn_chunk_o", launch_chunk_o, "narrow-scores");
}

}  // namespace radiance::kernels
