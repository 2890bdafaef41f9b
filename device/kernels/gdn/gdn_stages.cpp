// The stages of the chunked delta rule, one launch each, and the ops that chain some of them.
#include <algorithm>

#include "../kernels.hpp"
#include "../scratch.hpp"
#include "gdn_stages_output.hpp"
#include "gdn_stages_state.hpp"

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

// A block multiplies the keys of one key head, and then weighs the products for each of up to four value heads.
template <class T>
struct Kkt {
  static constexpr int threads = chunk_threads;
  static constexpr int depth = 128;
  static constexpr int most_heads = 4;

  struct Shared {
    Panel<T, chunk_tokens, depth> keys;
    float decay_sums[most_heads][chunk_tokens];
    float beta[most_heads][chunk_tokens];
  };

  Batch batch;  // Of key heads.
  Matrices<T> k;
  View g, beta;
  Matrices<float> out;
  int ratio;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    shared.keys.template fetch<threads>(chunk.of_keys(k));
    const int first_head = chunk.key_head * ratio + most_heads * block_index().y;
    const int heads = smaller(ratio - most_heads * block_index().y, most_heads);
    if (team() < heads) {
      Chunk own = chunk;
      own.head = first_head + team();
      const int place = 2 * lane();
      const float gates[] = {own.gate(g, place), own.gate(g, place + 1), own.gate(beta, place),
                             own.gate(beta, place + 1)};
      RADIANCE_UNROLL
      for (int i = 0; i < 2; ++i) {
        shared.decay_sums[team()][place + i] = gates[i];
        shared.beta[team()][place + i] = gates[2 + i];
      }
    }
    const bool has_rows = side * team() < chunk.count;
    TriangleRow products;
    for (int key = 0; key < k.columns; key += depth) {
      if (key > 0) {
        sync_block();
        shared.keys.template fetch<threads>(chunk.of_keys(k).from(0, key));
      }
      await_copies();
      for (int j = 0; has_rows && side * j < smaller(k.columns - key, depth); ++j)
        products.add(shared.keys.tile(as_left, team(), j), [&](int i) { return shared.keys.tile(as_right, i, j); });
    }
    for (int i = 0; has_rows && i < heads; ++i) {
      Accumulator tiles[chunk_tiles];
      RADIANCE_UNROLL
      for (int across = 0; across < chunk_tiles; ++across) {
        if (across <= team())
          tiles[across] = mixing(products.tiles[across], team(), across, shared.decay_sums[i], shared.beta[i]);
      }
      out.window(chunk.first, first_head + i, chunk.count).from(side * team(), 0).write(tiles);
    }
  }
};

// A thread solves for one column by forward substitution in f32, 16 rows at a time. The lanes of a team all read the
// same elements of A.
struct SolveTril {
  static constexpr int threads = chunk_tokens;

  struct alignas(16) Shared {
    float mixing[chunk_tokens][chunk_tokens];
    float inverse[chunk_tokens][chunk_tokens];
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
      for (int i = 0; i < side; ++i) shared.mixing[top + i][column] = rows[i];
    }
    sync_block();

    const int start = team() * team_lanes;
    for (int top = start; top < chunk.count; top += side) {
      float rows[side];
      RADIANCE_UNROLL
      for (int i = 0; i < side; ++i) rows[i] = top + i == column ? 1 : 0;
      for (int j = start; j < top; j += 4) {
        RADIANCE_UNROLL
        for (int i = 0; i < side; ++i) {
          const auto factors = *reinterpret_cast<const Floats<4>*>(&shared.mixing[top + i][j]);
          RADIANCE_UNROLL
          for (int m = 0; m < 4; ++m) rows[i] -= factors[m] * shared.inverse[j + m][column];
        }
      }
      substitute(&shared.mixing[top][top], chunk_tokens, rows);
      RADIANCE_UNROLL
      for (int i = 0; i < side; ++i) shared.inverse[top + i][column] = rows[i];
    }
    for (int row = 0; row < chunk.count; ++row)
      out.store(column <= row ? shared.inverse[row][column] : 0, chunk.first + row, chunk.head, column);
  }
};

// A block takes one panel of columns, of the keys or of the values. Neighbours find their inverse in the cache.
template <class T>
struct Wu {
  static constexpr int threads = chunk_threads;
  static constexpr int width = 128;
  static constexpr int own_tiles = width / side / chunk_tiles;

  struct Shared {
    Panel<T, chunk_tokens, chunk_tokens> inverse;
    Panel<T, chunk_tokens, width> source;
    float factors[chunk_tokens];
  };

  Batch batch;
  Matrices<T> k, v, inverse, w, u;
  View g, beta;
  int key_panels, panels;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk chunk = batch.find_chunk(block_index().x / panels);
    if (chunk.count <= 0) return;
    const int panel = block_index().x % panels;
    const bool mixes_keys = panel < key_panels;
    const int first = width * (panel - (mixes_keys ? 0 : key_panels));
    const Window<T> target = (mixes_keys ? chunk.of_values(w) : chunk.of_values(u)).from(0, first);
    shared.inverse.template fetch<threads>(chunk.of_values(inverse));
    shared.source.template fetch<threads>((mixes_keys ? chunk.of_keys(k) : chunk.of_values(v)).from(0, first));
    if (const int place = thread_index(); place < chunk_tokens)
      shared.factors[place] = chunk.gate(beta, place) * (mixes_keys ? fast_exp(chunk.gate(g, place)) : 1);
    await_copies();

    const int across = own_tiles * team();
    if (side * across >= target.columns) return;
    Fragment<T> scaled[chunk_tiles][own_tiles];
    RADIANCE_UNROLL
    for (int down = 0; down < chunk_tiles && is_worth_multiplying(side * down < chunk.count); ++down) {
      Accumulator sums[own_tiles];
      RADIANCE_UNROLL
      for (int i = 0; i < own_tiles; ++i) {
        const Accumulator source = widened(shared.source.transposed_tile(as_right, down, across + i));
        scaled[down][i] =
            narrowed<T>(map(source, [&](float x, int, int j) { return x * shared.factors[side * down + j]; }));
      }
      RADIANCE_UNROLL
      for (int j = 0; j <= down; ++j) {
        Fragment<T> left = shared.inverse.tile(as_left, down, j);
        if (j == down)
          left = narrowed<T>(map(widened(left), [](float y, int row, int column) { return column <= row ? y : 0.0F; }));
        RADIANCE_UNROLL
        for (int i = 0; i < own_tiles; ++i) multiply(sums[i], left, scaled[j][i]);
      }
      target.from(side * down, side * across).write(sums);
    }
  }
};

void launch_cumsum(const Launch& call) {
  const Batch batch(call, "g", "g");
  launch(call.stream, batch.chunk_grid(), Cumsum{batch, View(call["g"]), View(call["out"])});
}

void launch_kkt(const Launch& call) {
  require_f32(call, {"out"});
  const Batch batch(call, "k", "k");
  const int ratio = extent(call, "g", 1) / extent(call, "k", 1);
  with_matrix_type(call, {"k"}, [&]<class T>(T) {
    launch(call.stream, batch.chunk_grid(ceil_div(ratio, Kkt<T>::most_heads)),
           Kkt<T>{batch, Matrices<T>(call["k"]), View(call["g"]), View(call["beta"]), Matrices<float>(call["out"]),
                  ratio});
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
    const int key_panels = blocks_for(call["k"].shape[2], Wu<T>::width);
    const int panels = key_panels + blocks_for(call["v"].shape[2], Wu<T>::width);
    launch(call.stream, {batch.chunk_grid().x * panels},
           Wu<T>{batch, Operand(call["k"]), Operand(call["v"]), Operand(call["A"]), Operand(call["w"]),
                 Operand(call["u"]), View(call["g"]), View(call["beta"]), key_panels, panels});
  });
}

template <class T>
bool have_whole_runs(const Launch& call, std::initializer_list<const char*> operands) {
  return std::ranges::all_of(operands,
                             [&](const char* name) { return holds_packs(&call[name], format_of<T>, lane_elements); });
}

template <class T, bool IsServed>
void launch_chunk_h_as(const Launch& call) {
  using Kernel = ChunkH<T, IsServed>;
  using Operand = Matrices<T>;
  const Batch batch(call, "g", "k");
  launch(call.stream, batch.sequence_grid(ceil_div(call["u"].shape[2], side * Kernel::value_tiles)),
         Kernel{batch, Operand(call["k"]), Operand(call["w"]), Operand(call["u"]), Operand(call["h"]),
                Operand(call["v_new"]), View(call["g"]), Matrices<float>(call.find("initial_state")),
                Matrices<float>(call["final_state"])});
}

void launch_chunk_h(const Launch& call) {
  require_f32(call, {"g", "initial_state", "final_state"});
  require_state_to_fit(call["k"]);
  with_matrix_type(call, {"k", "w", "u", "h", "v_new"}, [&]<class T>(T) {
    if (extent(call, "k", 2) <= ChunkH<T, true>::depth && have_whole_runs<T>(call, {"k", "w", "u", "h", "v_new"}))
      return launch_chunk_h_as<T, true>(call);
    launch_chunk_h_as<T, false>(call);
  });
}

// A last, partial wave of blocks would leave multiprocessors idle, so each of them is cut into equal pieces. Every
// piece reads the queries and keys again, which takes about as long as one and a half steps.
int pieces_for_last_wave(int blocks, int wave, int steps) {
  const auto duration = [&](int pieces) {
    return blocks_for(Index{blocks} * pieces, wave) * (1.5 + steps / static_cast<double>(pieces));
  };
  int best = 1;
  for (int pieces = 2; pieces <= steps; ++pieces) {
    if (steps % pieces == 0 && duration(pieces) < duration(best)) best = pieces;
  }
  return best;
}

template <class T, bool IsDeep, bool IsAligned>
void launch_chunk_o_as(const Launch& call) {
  using Kernel = ChunkO<T, IsDeep, IsAligned>;
  using Operand = Matrices<T>;
  constexpr int wave = multiprocessors * Kernel::resident_blocks;
  const Batch batch(call, "k", "k");
  const Tensor& out = call["out"];
  const bool is_wide = out.format == Format::f32;
  const int ratio = extent(call, "v", 1) / extent(call, "k", 1);
  const int head_steps = blocks_for(out.shape[2], Kernel::width);
  const int steps = ratio * head_steps;
  if (steps == 0) return;
  const int rest = batch.chunk_grid().x % wave;
  const int whole_blocks = batch.chunk_grid().x - rest;
  const int pieces = pieces_for_last_wave(rest, wave, steps);
  launch(call.stream, {whole_blocks + rest * pieces},
         Kernel{batch, Operand(call["q"]), Operand(call["k"]), Operand(call["v"]), Operand(call["h"]), View(call["g"]),
                Operand(is_wide ? nullptr : &out), Matrices<float>(is_wide ? &out : nullptr),
                static_cast<float>(call.real("scale")), extent(call, "h", 0), ratio, head_steps, whole_blocks, pieces,
                steps / pieces});
}

void launch_chunk_o(const Launch& call) {
  require_f32(call, {"g"});
  with_matrix_type(call, {"q", "k", "v", "h", call["out"].format == Format::f32 ? "v" : "out"}, [&]<class T>(T) {
    if (extent(call, "k", 2) > ChunkO<T, false, false>::depth) return launch_chunk_o_as<T, true, false>(call);
    if (have_whole_runs<T>(call, {"q", "k", "v", "h", "out"})) return launch_chunk_o_as<T, false, true>(call);
    launch_chunk_o_as<T, false, false>(call);
  });
}

// The two ops that join stages are plain subjects for the oracle: they run those stages, which meet in scratch.

Launch with_operands(Launch call, const Tensors& operands) {
  for (const auto& [name, tensor] : operands) call.operands[name] = tensor;
  return call;
}

Tensor mixing_between(const Launch& call, ScratchTensors& scratch) {
  return scratch.take(Format::f32, call["out"].shape);
}

void launch_kkt_solve(const Launch& call) {
  ScratchTensors scratch(call);
  const Tensor mixing = mixing_between(call, scratch);
  launch_kkt(with_operands(call, {{"out", mixing}}));
  launch_solve_tril(with_operands(call, {{"A", mixing}}));
}

Tensors scan_intermediates(const Launch& call, ScratchTensors& scratch) {
  const Shape& v = call["v"].shape;
  const Format format = call["k"].format;
  const Index key_size = call["k"].shape[2];
  const Index most_chunks = v[0] / chunk_tokens + call["final_state"].shape[0];
  return {{"w", scratch.take(format, {v[0], v[1], key_size})},
          {"u", scratch.take(format, v)},
          {"v_new", scratch.take(format, v)},
          {"h", scratch.take(format, {most_chunks, v[1], v[2], key_size})}};
}

void launch_chunk_scan(const Launch& call) {
  ScratchTensors scratch(call);
  const Launch stages = with_operands(call, scan_intermediates(call, scratch));
  launch_wu(stages);
  launch_chunk_h(stages);
  launch_chunk_o(with_operands(stages, {{"v", stages["v_new"]}}));
}

}  // namespace

void add_gdn_stages(std::vector<Kernel>& kernels) {
  const auto add = [&](const char* op, void (*launcher)(const Launch&), const char* recipe) {
    kernels.push_back({.name = op, .op = op, .launch = launcher, .recipe = recipe, .laws = law::all()});
  };
  add("gdn_cumsum", launch_cumsum, "plain");
  add("gdn_kkt", launch_kkt, "plain");
  add("gdn_solve_tril", launch_solve_tril, "plain");
  add("gdn_wu", launch_wu, "narrow-operands");
  add("gdn_chunk_h", launch_chunk_h, "narrow-operands");
  add("gdn_chunk_o", launch_chunk_o, "narrow-scores");
  add("gdn_kkt_solve", launch_kkt_solve, "plain");
  kernels.back().scratch_bytes = scratch_for(mixing_between);
  add("gdn_chunk_scan", launch_chunk_scan, "plain");
  kernels.back().scratch_bytes = scratch_for(scan_intermediates);
}

}  // namespace radiance::kernels
