// The whole delta rule over sequences. In chunks it takes two launches: Prepare does all that needs no state, for every
// chunk at once, and Scan then walks each sequence. No w, u, v_new or snapshot ever reaches global memory.
//
//   residuals = beta * (v - exp(g) * S k)    writes = Y residuals    out = scale * (exp(g) * S q + P writes)
#include "gdn_chunks.hpp"
#include "kernels.hpp"

namespace radiance::kernels {
namespace {

using namespace chunked;

constexpr int chunked_keys = 128;

RADIANCE_DEVICE int triangle_index(int down, int across) { return down * (down + 1) / 2 + across; }

// What Prepare leaves in scratch for one head of one chunk.
template <class T>
struct Prepared {
  static constexpr int triangle_tiles = chunk_tiles * (chunk_tiles + 1) / 2;

  Parked<T> inverse[triangle_tiles];  // Y
  Parked<T> scores[triangle_tiles];   // P
  float beta[chunk_tokens];
  float since_start[chunk_tokens];  // The decay.
  float until_end[chunk_tokens];
};

template <class T>
struct Prepare {
  static constexpr int threads = chunk_threads;

  struct Shared {
    union {
      Panel<T, chunk_tokens, chunked_keys> queries;
      Square inverse;
    };
    union {
      Panel<T, chunk_tokens, chunked_keys> keys;
      Square mixing;
    };
    float decay_sums[chunk_tokens];
    float beta[chunk_tokens];
  };

  Batch batch;
  Matrices<T> q, k;
  View g, beta;
  Prepared<T>* records;

  RADIANCE_DEVICE void prepare_gates(Shared& shared, const Chunk& chunk, Prepared<T>& record) const {
    const float strengths[] = {chunk.gate(beta, 2 * lane()), chunk.gate(beta, 2 * lane() + 1)};
    const DecaySums decay(g, chunk);
    const int last_place = chunk.count - 1;
    const float last = shuffle(last_place % 2 == 0 ? decay.sums[0] : decay.sums[1], last_place / 2);
    RADIANCE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int place = 2 * lane() + i;
      const float sum = place < chunk.count ? decay.sums[i] : last;
      shared.decay_sums[place] = sum;
      shared.beta[place] = record.beta[place] = place < chunk.count ? strengths[i] : 0;
      record.since_start[place] = fast_exp(sum);
      record.until_end[place] = fast_exp(last - sum);
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    Prepared<T>& record = records[batch.block_of(chunk)];
    shared.keys.template fetch<threads>(chunk.of_keys(k));
    shared.queries.template fetch<threads>(chunk.of_keys(q));
    if (team() == 0) prepare_gates(shared, chunk, record);
    await_copies();

    // A long row of one triangle goes with a short row of the other.
    TriangleRow scores{chunk_tiles - 1 - team()};
    TriangleRow gram{team()};
    if (side * scores.down < chunk.count) scores.add_products(shared.queries, shared.keys, k.columns);
    RADIANCE_UNROLL
    for (int across = 0; across < chunk_tiles; ++across) {
      if (across <= scores.down)
        record.scores[triangle_index(scores.down, across)].put(scores.decayed(across, shared.decay_sums));
    }
    if (side * gram.down < chunk.count) gram.add_products(shared.keys, shared.keys, k.columns);
    sync_block();
    RADIANCE_UNROLL
    for (int across = 0; across < chunk_tiles; ++across) {
      if (across <= gram.down)
        shared.mixing.window()
            .from(side * gram.down, side * across)
            .write(gram.mixing(across, shared.decay_sums, shared.beta));
    }
    sync_block();

    // Two teams invert. Which two changes from block to block, so that the work is spread over a core's schedulers.
    const int column = (thread_index() + team_lanes * (block_index().x % chunk_tiles)) % threads;
    if (column < chunk_tokens) invert_column(shared.mixing, shared.inverse, column, chunk.count);
    sync_block();
    for (int across = 0; across <= team(); ++across) {
      record.inverse[triangle_index(team(), across)].put(map({}, [&](float, int i, int j) {
        return shared.inverse.lower(side * team() + i, side * across + j, chunk.count);
      }));
    }
  }
};

// A block carries a few rows of one state through a sequence. Four teams compute, each with 16 tokens of the chunk and
// a quarter of the state's columns. Four more only fetch the chunks ahead.
template <class T>
struct Scan {
  static constexpr int threads = 2 * chunk_threads;
#ifdef RADIANCE_CUDA
  static constexpr int stages = 3;
  static constexpr int value_tiles = 2;
#else
  // This fits in 64 KiB of shared memory.
  static constexpr int stages = 1;
  static constexpr int value_tiles = 1;
#endif
  static constexpr int key_tiles = chunked_keys / side;
  static constexpr int own_tiles = key_tiles / chunk_tiles;

  struct Stage {
    Panel<T, chunk_tokens, chunked_keys> queries, keys;
    Panel<T, chunk_tokens, side * value_tiles> values;
    Prepared<T> prepared;
  };
  // Parked tiles have a row for each value column.
  struct Shared {
    Stage ring[stages];
    Parked<T> state[value_tiles][key_tiles];
    Parked<T> residuals[value_tiles][chunk_tiles];
    Parked<T> writes[value_tiles][chunk_tiles];
    Parked<T> decayed_writes[value_tiles][chunk_tiles];
  };
  using State = Accumulator[value_tiles][own_tiles];
  using Outputs = Accumulator[value_tiles];

  Batch batch;
  Matrices<T> q, k, v, out;
  Matrices<float> initial, final;
  const Prepared<T>* records;
  float scale;

  static RADIANCE_DEVICE int first_value() { return side * value_tiles * block_index().y; }
  static RADIANCE_DEVICE int own_tile(int i) { return own_tiles * team() + i; }

  RADIANCE_DEVICE void fetch(Shared& shared, const Chunk& sequence, int index) const {
    if (const Chunk chunk = Batch::part(sequence, index); chunk.count > 0) {
      Stage& stage = shared.ring[index % stages];
      stage.keys.template fetch<chunk_threads>(chunk.of_keys(k));
      stage.queries.template fetch<chunk_threads>(chunk.of_keys(q));
      stage.values.template fetch<chunk_threads>(chunk.of_values(v).from(0, first_value()));
      const auto* const source = reinterpret_cast<const Fragment<T>*>(records + batch.block_of(chunk));
      auto* const target = reinterpret_cast<Fragment<T>*>(&stage.prepared);
      constexpr int runs = sizeof(Prepared<T>) / sizeof(Fragment<T>);
      RADIANCE_UNROLL
      for (int first = 0; first < runs; first += chunk_threads) {
        if (const int i = first + thread_index() - chunk_threads; i < runs) start_copy(target + i, source + i);
      }
    }
    close_copies();
  }

  // Reads the state with this team's keys and queries.
  static RADIANCE_DEVICE void recall(Shared& shared, const Stage& stage, Outputs& outputs) {
    Accumulator recalled[value_tiles];
    RADIANCE_UNROLL
    for (int j = 0; j < key_tiles; ++j) {
      const Fragment<T> keys = stage.keys.tile(team(), j);
      const Fragment<T> queries = stage.queries.tile(team(), j);
      RADIANCE_UNROLL
      for (int i = 0; i < value_tiles; ++i) {
        const Fragment<T> state = shared.state[i][j].get();
        multiply(recalled[i], state, keys);
        multiply(outputs[i], queries, state);
      }
    }
    const float* const beta = stage.prepared.beta + side * team();
    const float* const decay = stage.prepared.since_start + side * team();
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) {
      const Accumulator values = widened(stage.values.transposed_tile(team(), i));
      RADIANCE_UNROLL
      for (int e = 0; e < lane_elements; ++e)
        recalled[i].values[e] = beta[column_of(e)] * (values.values[e] - decay[column_of(e)] * recalled[i].values[e]);
      outputs[i] = map(outputs[i], [&](float value, int row, int) { return value * decay[row]; });
    }
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) shared.residuals[i][team()].put(recalled[i]);
  }

  static RADIANCE_DEVICE void solve(Shared& shared, const Stage& stage) {
    Accumulator writes[value_tiles];
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      if (j > team()) continue;
      const Fragment<T> inverse = stage.prepared.inverse[triangle_index(team(), j)].get();
      RADIANCE_UNROLL
      for (int i = 0; i < value_tiles; ++i) multiply(writes[i], shared.residuals[i][j].get(), inverse);
    }
    const float* const decay = stage.prepared.until_end + side * team();
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i) {
      shared.decayed_writes[i][team()].put(map(writes[i], [&](float value, int, int j) { return value * decay[j]; }));
      shared.writes[i][team()].put(writes[i]);
    }
  }

  static RADIANCE_DEVICE void carry(const Shared& shared, const Stage& stage, State& state) {
    const float kept = stage.prepared.since_start[chunk_tokens - 1];
    for_own_tiles([&](int i, int m) { state[i][m] = map(state[i][m], [=](float x, int, int) { return x * kept; }); });
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      Fragment<T> keys[own_tiles];
      RADIANCE_UNROLL
      for (int m = 0; m < own_tiles; ++m) keys[m] = stage.keys.transposed_tile(j, own_tile(m));
      for_own_tiles([&](int i, int m) { multiply(state[i][m], shared.decayed_writes[i][j].get(), keys[m]); });
    }
  }

  RADIANCE_DEVICE void attend(const Shared& shared, const Stage& stage, const Chunk& chunk, Outputs& outputs) const {
    RADIANCE_UNROLL
    for (int j = 0; j < chunk_tiles; ++j) {
      if (j > team()) continue;
      const Fragment<T> scores = stage.prepared.scores[triangle_index(team(), j)].get();
      RADIANCE_UNROLL
      for (int i = 0; i < value_tiles; ++i) multiply(outputs[i], scores, shared.writes[i][j].get());
    }
    const Window<T> target = chunk.of_values(out).from(side * team(), first_value());
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles; ++i)
      target.from(0, side * i).write(map(outputs[i], [&](float value, int, int) { return value * scale; }));
  }

  template <class Visit>
  static RADIANCE_DEVICE void for_own_tiles(Visit visit) {
    RADIANCE_UNROLL
    for (int i = 0; i < value_tiles * own_tiles; ++i) visit(i / own_tiles, i % own_tiles);
  }

  static RADIANCE_DEVICE Window<float> state_tile(const Matrices<float>& states, const Chunk& sequence, int i, int m) {
    return states.item(sequence.sequence, sequence.head).from(first_value() + side * i, side * own_tile(m));
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk sequence = batch.find_sequence();
    const bool computes = team() < chunk_tiles;
    State state;
    if (computes) {
      for_own_tiles([&](int i, int m) { state[i][m] = state_tile(initial, sequence, i, m).read(); });
      for_own_tiles([&](int i, int m) { shared.state[i][own_tile(m)].put(state[i][m]); });
    } else {
      for (int index = 0; index < stages - 1; ++index) fetch(shared, sequence, index);
    }
    for (int index = 0; index * chunk_tokens < sequence.count; ++index) {
      const Stage& stage = shared.ring[index % stages];
      if constexpr (stages == 1) {
        sync_block();
        if (!computes) fetch(shared, sequence, index);
      }
      await_groups<(stages > 1 ? stages - 2 : 0)>();
      Outputs outputs;
      if (computes) {
        recall(shared, stage, outputs);
      } else if (stages > 1) {
        fetch(shared, sequence, index + stages - 1);
      }
      sync_block();
      if (computes) solve(shared, stage);
      sync_block();
      if (!computes) continue;
      carry(shared, stage, state);
      for_own_tiles([&](int i, int m) { shared.state[i][own_tile(m)].put(state[i][m]); });
      attend(shared, stage, Batch::part(sequence, index), outputs);
    }
    if (computes) for_own_tiles([&](int i, int m) { state_tile(final, sequence, i, m).write(state[i][m]); });
  }
};

// Token by token in f32, for operands of any format. A thread keeps one row of the state in shared memory.
struct Recurrent {
  static constexpr int threads = 32;
  static constexpr int staged_tokens = 8;

  struct alignas(16) Four {
    float values[4];

    RADIANCE_DEVICE float total() const { return (values[0] + values[1]) + (values[2] + values[3]); }
  };
  struct Shared {
    Four state[most_keys / 4][threads];
    Four queries[staged_tokens][most_keys / 4];
    Four keys[staged_tokens][most_keys / 4];
  };

  Batch batch;
  View q, k, v, g, beta, initial, out, final;
  int key_size, value_size;
  float scale;

  RADIANCE_DEVICE float step(Shared& shared, int place, float value, float decay, float strength) const {
    const int thread = thread_index();
    Four recalled{};
    for (int i = 0; 4 * i < key_size; ++i) {
      const Four state = shared.state[i][thread];
      const Four key = shared.keys[place][i];
      RADIANCE_UNROLL
      for (int m = 0; m < 4; ++m) recalled.values[m] += state.values[m] * decay * key.values[m];
    }
    const float write = strength * (value - recalled.total());
    Four output{};
    for (int i = 0; 4 * i < key_size; ++i) {
      Four state = shared.state[i][thread];
      const Four key = shared.keys[place][i];
      const Four query = shared.queries[place][i];
      RADIANCE_UNROLL
      for (int m = 0; m < 4; ++m) {
        state.values[m] = state.values[m] * decay + write * key.values[m];
        output.values[m] += state.values[m] * query.values[m];
      }
      shared.state[i][thread] = state;
    }
    return output.total();
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk sequence = batch.find_sequence();
    const int head = sequence.head;
    const int row = threads * block_index().y + thread_index();
    const bool is_live = row < value_size;
    const int padded_keys = (key_size + 3) / 4 * 4;
    const auto state = [&](int key) -> float& { return shared.state[key / 4][thread_index()].values[key % 4]; };
    for (int key = 0; is_live && key < padded_keys; ++key)
      state(key) = initial && key < key_size ? initial(sequence.sequence, head, row, key) : 0;

    for (int done = 0; done < sequence.count; done += staged_tokens) {
      const int first = sequence.first + done;
      const int count = least(sequence.count - done, staged_tokens);
      sync_block();
      for (int place = 0; place < count; ++place) {
        for (int key = thread_index(); key < padded_keys; key += threads) {
          const bool is_key = key < key_size;
          shared.queries[place][key / 4].values[key % 4] =
              is_key ? q(first + place, sequence.key_head, key) * scale : 0;
          shared.keys[place][key / 4].values[key % 4] = is_key ? k(first + place, sequence.key_head, key) : 0;
        }
      }
      sync_block();
      for (int token = first; is_live && token < first + count; ++token)
        out.store(step(shared, token - first, v(token, head, row), fast_exp(g(token, head)), beta(token, head)), token,
                  head, row);
    }
    for (int key = 0; is_live && key < key_size; ++key) final.store(state(key), sequence.sequence, head, row, key);
  }
};

void launch_recurrent(const Launch& call) {
  require_state_to_fit(call["k"]);
  const Batch batch(call, "g", "k");
  const Index value_size = call["v"].shape[2];
  launch(call.stream, batch.sequence_grid(ceil_div(value_size, Recurrent::threads)),
         Recurrent{batch, View(call["q"]), View(call["k"]), View(call["v"]), View(call["g"]), View(call["beta"]),
                   View(call.find("initial_state")), View(call["out"]), View(call["final_state"]),
                   static_cast<int>(call["k"].shape[2]), static_cast<int>(value_size),
                   static_cast<float>(call.real("scale"))});
}

bool suits_matrix_units(const Launch& call) {
  return call["k"].format != Format::f32 && call["k"].shape[2] <= chunked_keys;
}

Index scratch_bytes(const Launch& call) {
  const Shape& gates = call["g"].shape;
  const Index slots = Batch::most_slots(gates[0], call["cu_seqlens"].shape[0] - 1);
  return suits_matrix_units(call) ? slots * gates[1] * Index{sizeof(Prepared<Bf16>)} : 0;
}

void launch_prefill(const Launch& call) {
  if (!suits_matrix_units(call)) return launch_recurrent(call);
  require_f32(call, {"initial_state", "final_state"});
  const Batch batch(call, "g", "k");
  with_matrix_type(call, {"q", "k", "v", "out"}, [&]<class T>(T) {
    const Matrices<T> q(call["q"]);
    const Matrices<T> k(call["k"]);
    const Matrices<T> v(call["v"]);
    auto* const records = reinterpret_cast<Prepared<T>*>(call.scratch);
    launch(call.stream, batch.chunk_grid(), Prepare<T>{batch, q, k, View(call["g"]), View(call["beta"]), records});
    launch(call.stream, batch.sequence_grid(ceil_div(v.columns, side * Scan<T>::value_tiles)),
           Scan<T>{batch, q, k, v, Matrices<T>(call["out"]), Matrices<float>(call.find("initial_state")),
                   Matrices<float>(call["final_state"]), records, static_cast<float>(call.real("scale"))});
  });
}

}  // namespace

void add_gdn_prefill(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "gdn_prefill",
                     .op = "gdn_prefill",
                     .launch = launch_prefill,
                     .scratch_bytes = scratch_bytes,
                     .recipe = "chunked"});
  kernels.push_back(
      {.name = "gdn_prefill_recurrent", .op = "gdn_prefill", .launch = launch_recurrent, .recipe = "plain"});
}

}  // namespace radiance::kernels
