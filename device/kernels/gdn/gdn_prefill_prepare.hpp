// The first launch of the chunked prefill: all that needs no state, for every chunk at once.
#pragma once

#include "gdn_chunks.hpp"

namespace radiance::kernels::chunked {

inline constexpr int chunked_keys = 128;

RADIANCE_DEVICE int triangle_index(int down, int across) { return down * (down + 1) / 2 + across; }

// What Prepare leaves in scratch for one head of one chunk.
template <class T>
struct Prepared {
  static constexpr int triangle_tiles = chunk_tiles * (chunk_tiles + 1) / 2;

  Parked<T, as_right> inverse[triangle_tiles];  // Y
  Parked<T, as_right> scores[triangle_tiles];   // P
  float beta[chunk_tokens];
  float since_start[chunk_tokens];  // The decay.
  float until_end[chunk_tokens];
};

// A block multiplies the queries and keys of one key head. Each team then takes one of that head's value heads.
template <class T>
struct Prepare {
  static constexpr int threads = chunk_threads;
  static constexpr int resident_blocks = 4;
  static constexpr int diagonal_pitch = side + 4;

  struct Operands {
    Panel<T, chunk_tokens, chunked_keys> queries, keys;
  };
  // An accumulator, as its team holds it.
  struct Sums {
    Floats<4> halves[2][team_lanes];

    RADIANCE_DEVICE void put(const Accumulator& tile) {
      halves[0][lane()] = {tile.values[0], tile.values[1], tile.values[2], tile.values[3]};
      halves[1][lane()] = {tile.values[4], tile.values[5], tile.values[6], tile.values[7]};
    }
    RADIANCE_DEVICE Accumulator get() const {
      const Floats<4> low = halves[0][lane()];
      const Floats<4> high = halves[1][lane()];
      return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
    }
  };
  using Diagonals = float[chunk_tiles][side][diagonal_pitch];
  struct Products {
    Sums tiles[chunk_tiles][chunk_tiles];  // q . k below the diagonal; k . k on it and above.
    Sums diagonal_scores[chunk_tiles];
    Diagonals diagonals[chunk_tiles];  // For each team: the diagonal tiles of A, and then those of Y.
  };
  struct Gates {
    float decay_sums[chunk_tokens];
    float beta[chunk_tokens];
  };
  struct Shared {
    union {
      Operands operands;
      Products products;
    };
    Gates gates[chunk_tiles];
  };

  Batch batch;  // Of key heads.
  Matrices<T> q, k;
  View g, beta;
  Prepared<T>* records;
  int ratio;

  RADIANCE_DEVICE void prepare_gates(Gates& gates, const Chunk& chunk, Prepared<T>& record) const {
    const float strengths[] = {chunk.gate(beta, 2 * lane()), chunk.gate(beta, 2 * lane() + 1)};
    const DecaySums decay(g, chunk);
    const int last_place = chunk.count - 1;
    const float last = shuffle(last_place % 2 == 0 ? decay.sums[0] : decay.sums[1], last_place / 2);
    RADIANCE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int place = 2 * lane() + i;
      const float sum = place < chunk.count ? decay.sums[i] : last;
      gates.decay_sums[place] = sum;
      gates.beta[place] = record.beta[place] = place < chunk.count ? strengths[i] : 0;
      record.since_start[place] = fast_exp(sum);
      record.until_end[place] = fast_exp(last - sum);
    }
  }

  RADIANCE_DEVICE void multiply_keys(Shared& shared, const Chunk& chunk) const {
    const Operands& operands = shared.operands;
    Accumulator tiles[chunk_tiles];
    Accumulator diagonal_scores;
    for (int j = 0; side * j < k.columns && side * team() < chunk.count; ++j) {
      const Fragment<T> queries = operands.queries.tile(as_left, team(), j);
      const Fragment<T> keys = operands.keys.tile(as_left, team(), j);
      Fragment<T> others[chunk_tiles];
      RADIANCE_UNROLL
      for (int i = 0; i < chunk_tiles; ++i) others[i] = operands.keys.tile(as_right, i, j);
      multiply(diagonal_scores, queries, keys);
      RADIANCE_UNROLL
      for (int i = 0; i < chunk_tiles; ++i) {
        Fragment<T> rows = keys;
        if (i < team()) rows = queries;
        multiply(tiles[i], rows, others[i]);
      }
    }
    sync_block();
    shared.products.diagonal_scores[team()].put(diagonal_scores);
    RADIANCE_UNROLL
    for (int i = 0; i < chunk_tiles; ++i) shared.products.tiles[team()][i].put(tiles[i]);
    sync_block();
  }

  // In f32. Half a team takes a tile, and each lane a column.
  static RADIANCE_DEVICE void invert_diagonals(const Products& products, const Gates& gates, Diagonals& diagonals) {
    RADIANCE_UNROLL
    for (int i = 0; i < chunk_tiles; ++i) {
      const Accumulator tile = mixing(products.tiles[i][i].get(), i, i, gates.decay_sums, gates.beta);
      RADIANCE_UNROLL
      for (int e = 0; e < lane_elements; ++e) diagonals[i][row_of(e)][column_of(e)] = tile.values[e];
    }
    RADIANCE_NO_UNROLL
    for (int i = lane() / side; i < chunk_tiles; i += 2) {
      const int place = lane() % side;
      float column[side];
      RADIANCE_UNROLL
      for (int row = 0; row < side; ++row) column[row] = row == place ? 1 : 0;
      sync_team();
      substitute(&diagonals[i][0][0], diagonal_pitch, column);
      sync_team();
      RADIANCE_UNROLL
      for (int row = 0; row < side; ++row) diagonals[i][row][place] = column[row];
    }
    sync_team();
  }

  // From Y (I + A) = I:  Y[i][j] = -(sum over j < m <= i of Y[i][m] A[m][j]) Y[j][j], a column of tiles at a time.
  static RADIANCE_DEVICE void finish_inverse(const Products& products, const Gates& gates, const Diagonals& diagonals,
                                             Prepared<T>& record) {
    Split<T> inverse[chunk_tiles][chunk_tiles];
    const auto keep = [&](int i, int j, const Accumulator& tile) {
      record.inverse[triangle_index(i, j)].put(tile);
      inverse[i][j] = Split<T>(tile);
    };
    RADIANCE_UNROLL
    for (int j = chunk_tiles - 1; j >= 0; --j) {
      keep(j, j, map({}, [&](float, int row, int column) { return diagonals[j][row][column]; }));
      const Split<T> last_factor(map({}, [&](float, int row, int column) { return -diagonals[j][column][row]; }));
      Accumulator sums[chunk_tiles];
      RADIANCE_UNROLL
      for (int m = j + 1; m < chunk_tiles; ++m) {
        const Split<T> transposed_mixing(map(products.tiles[j][m].get(), [&](float product, int row, int column) {
          const int later = side * m + column;
          return product * fast_exp(gates.decay_sums[later] - gates.decay_sums[side * j + row]) * gates.beta[later];
        }));
        RADIANCE_UNROLL
        for (int i = m; i < chunk_tiles; ++i) multiply(sums[i], inverse[i][m], transposed_mixing);
      }
      RADIANCE_UNROLL
      for (int i = j + 1; i < chunk_tiles; ++i) {
        Accumulator tile;
        multiply(tile, Split<T>(sums[i]), last_factor);
        keep(i, j, tile);
      }
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    Chunk chunk = batch.find_chunk();
    if (chunk.count <= 0) return;
    shared.operands.keys.template fetch<threads>(chunk.of_keys(k));
    shared.operands.queries.template fetch<threads>(chunk.of_keys(q));
    const int member = chunk_tiles * block_index().y + team();
    Prepared<T>* const record = records + batch.block_of(chunk) * ratio + member;
    Gates& gates = shared.gates[team()];
    chunk.head = chunk.key_head * ratio + member;
    if (member < ratio) prepare_gates(gates, chunk, *record);
    await_copies();
    multiply_keys(shared, chunk);
    if (member >= ratio) return;

    Products& products = shared.products;
    RADIANCE_UNROLL
    for (int i = 0; i < chunk_tiles; ++i) {
      RADIANCE_UNROLL
      for (int j = 0; j <= i; ++j) {
        const Sums& scores = j < i ? products.tiles[i][j] : products.diagonal_scores[i];
        record->scores[triangle_index(i, j)].put(decayed(scores.get(), i, j, gates.decay_sums));
      }
    }
    invert_diagonals(products, gates, products.diagonals[team()]);
    finish_inverse(products, gates, products.diagonals[team()], *record);
  }
};

}  // namespace radiance::kernels::chunked
