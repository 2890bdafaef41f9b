// The GEMM for many weights. They must stream without a pause, which takes more loads in flight than registers can
// receive, so both operands pass through a ring of stages in shared memory.
#pragma once

#include "gemm_share.hpp"
#include "radiance/device/matrix_cluster.hpp"

namespace radiance::kernels::gemm {

/// How the teams of a block share a stage. It has no bearing on the order of the sums.
struct Tiling {
  int token_teams, feature_teams;
  int token_tiles, feature_tiles;  ///< Of each team.
  int columns, stages;
  /// The next kernel is admitted with this many stages left. Any sooner, its prefetches would hold up this one's loads.
  int last_stages;

  constexpr int tokens() const { return side * token_teams * token_tiles; }
  constexpr int features() const { return side * feature_teams * feature_tiles; }
};

// A cluster computes a group of features, and each of its blocks takes one part of K, so reads only that part of x.
// `IsAligned`: x and the weights have whole runs, and the rows of the output are contiguous.
template <class T, Tiling Shape, bool IsAligned>
struct StreamedGemm {
  static constexpr int teams = Shape.token_teams * Shape.feature_teams;
  static constexpr int threads = teams * team_lanes;
  static constexpr int pieces_across = 2 * Shape.features() / side;
  static constexpr int pieces = Shape.tokens() / side * pieces_across;

  using Tokens = Panel<T, Shape.tokens(), Shape.columns>;
  using Features = Panel<T, Shape.features(), Shape.columns>;
  using Sums = Accumulator[Shape.token_tiles][Shape.feature_tiles];
  struct Stage {
    Tokens tokens;
    Features features;
  };
  struct Shared {
    Stage ring[Shape.stages];
    Inbox<pieces> inbox;
    float bias[Shape.features()];
  };
  // The second is a block of the next kernel, which warms the cache.
  static constexpr int resident_blocks = 2;
  static_assert(sizeof(Shared) <= 113 << 10 && Shape.features() <= threads);

  Window<T> x, weight, out;
  View bias;
  int cluster_blocks;
  int part_columns;
  FeatureShare share;
  int prefetched_columns;

  static RADIANCE_DEVICE int token_tile(int i) {
    return static_cast<int>(static_cast<unsigned>(team()) % Shape.token_teams) * Shape.token_tiles + i;
  }
  static RADIANCE_DEVICE int feature_tile(int j) {
    return static_cast<int>(static_cast<unsigned>(team()) / Shape.token_teams) * Shape.feature_tiles + j;
  }
  static RADIANCE_DEVICE int piece_of(int i, int j, int half) {
    return token_tile(i) * pieces_across + 2 * feature_tile(j) + half;
  }

  RADIANCE_DEVICE Window<T> tokens_of(int part) const {
    return x.template known<IsAligned>()
        .from(token_block() * Shape.tokens(), part * part_columns)
        .first(Shape.tokens(), part_columns);
  }
  RADIANCE_DEVICE Window<T> features_of(const Cluster& cluster, int part) const {
    return weight.template known<IsAligned>()
        .from(share.first(cluster.index()), part * part_columns)
        .first(share.count(cluster.index()), part_columns);
  }
  RADIANCE_DEVICE Window<T> target_of(const Cluster& cluster) const {
    return out.template known<IsAligned>()
        .from(token_block() * Shape.tokens(), share.first(cluster.index()))
        .first(Shape.tokens(), share.count(cluster.index()));
  }

  // The first stages can be on their way while the kernel before drains.
  RADIANCE_DEVICE void warm_cache() const {
    if (block_index().x >= multiprocessors || token_block() > 0) return;
    const Cluster cluster(cluster_blocks);
    const Window<T> features = features_of(cluster, cluster.rank());
    constexpr int lines = Shape.columns / line_columns;
    RADIANCE_NO_UNROLL
    for (int row = thread_index() / lines; row < features.rows; row += threads / lines) {
      RADIANCE_NO_UNROLL
      for (int column = thread_index() % lines * line_columns; column < smaller(prefetched_columns, features.columns);
           column += Shape.columns)
        prefetch(features.at(row, column));
    }
    if (bias && thread_index() < features.rows) prefetch(bias.at<T>(share.first(cluster.index()) + thread_index()));
  }

  // Whether to compute one of this team's tiles. On Hopper, always.
  RADIANCE_DEVICE bool needs(const Cluster& cluster, int i, int j) const {
    return (cluster.contributes_to(piece_of(i, j, 0)) || cluster.contributes_to(piece_of(i, j, 1))) &&
           is_worth_multiplying(target_of(cluster).holds(side * token_tile(i), side * feature_tile(j)));
  }

  RADIANCE_DEVICE void add_stage(Sums& sums, const Stage& stage, const Cluster& cluster) const {
    bool needs_any = false;
    RADIANCE_UNROLL
    for (int n = 0; n < Shape.token_tiles * Shape.feature_tiles; ++n)
      needs_any |= needs(cluster, n / Shape.feature_tiles, n % Shape.feature_tiles);
    if (!needs_any) return;
    RADIANCE_UNROLL
    for (int k = 0; k < Shape.columns / side; ++k) {
      Fragment<T> tokens[Shape.token_tiles];
      RADIANCE_UNROLL
      for (int i = 0; i < Shape.token_tiles; ++i) tokens[i] = stage.tokens.tile(as_left, token_tile(i), k);
      RADIANCE_UNROLL
      for (int j = 0; j < Shape.feature_tiles; ++j) {
        const Fragment<T> features = stage.features.tile(as_right, feature_tile(j), k);
        RADIANCE_UNROLL
        for (int i = 0; i < Shape.token_tiles; ++i) {
          if (needs(cluster, i, j)) multiply(sums[i][j], tokens[i], features);
        }
      }
    }
  }

  RADIANCE_DEVICE void add_part(Shared& shared, const Cluster& cluster, int part) const {
    Window<T> tokens = tokens_of(part);
    Window<T> features = features_of(cluster, part);
    const int columns = tokens.columns;
    tokens = Tokens::template share_of<threads>(tokens);
    features = Features::template share_of<threads>(features);
    const auto fetch = [&](Stage& stage, int column) {
      if (column < columns) {
        stage.features.template fetch_share<threads, false>(features);
        stage.tokens.template fetch_share<threads, false>(tokens);
        tokens = tokens.from(0, Shape.columns);
        features = features.from(0, Shape.columns);
      }
      close_copies();
    };
    // Loaded first, or it would queue behind all the stages.
    const bool has_feature = thread_index() < share.count(cluster.index());
    const T addend = has_feature && bias ? *bias.at<T>(share.first(cluster.index()) + thread_index()) : T{};
    RADIANCE_NO_UNROLL
    for (int slot = 0; slot < Shape.stages - 1; ++slot) fetch(shared.ring[slot], slot * Shape.columns);
    shared.inbox.open(cluster);
    if (has_feature) shared.bias[thread_index()] = widen(addend);

    Sums sums;
    RADIANCE_NO_UNROLL
    for (int column = 0, slot = Shape.stages - 1; column < columns; column += Shape.columns) {
      if (columns - column <= Shape.last_stages * Shape.columns) admit_next_kernel();
      await_own_copies<Shape.stages - 2>();
      sync_block();
      fetch(shared.ring[slot], column + (Shape.stages - 1) * Shape.columns);
      slot = slot + 1 < Shape.stages ? slot + 1 : 0;
      add_stage(sums, shared.ring[slot], cluster);
    }
    // A part past the end of K sends zeros, and its block still needs the bias.
    if (columns <= 0) {
      admit_next_kernel();
      sync_block();
    }

    shared.inbox.await_opening();
    RADIANCE_UNROLL
    for (int n = 0; n < Shape.token_tiles * Shape.feature_tiles * 2; ++n) {
      const int i = n / 2 / Shape.feature_tiles;
      const int j = n / 2 % Shape.feature_tiles;
      const float* const half = sums[i][j].values + n % 2 * 4;
      shared.inbox.send(cluster, piece_of(i, j, n % 2), part, {half[0], half[1], half[2], half[3]});
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Cluster cluster(cluster_blocks);
    cluster.for_own_parts([&](int part) { add_part(shared, cluster, part); });

    const Window<T> target = target_of(cluster);
    RADIANCE_NO_UNROLL
    for (int slot = team(); cluster.piece_in(slot) < pieces; slot += teams) {
      const auto piece = static_cast<unsigned>(cluster.piece_in(slot));
      const int token = side * (piece / pieces_across) + row_of(0);
      const int feature = side * (piece % pieces_across / 2) + column_of(piece % 2 * 4);
      T* const first = target.at(token, feature);
      shared.inbox.await_parts();
      const Piece total = shared.inbox.total(cluster, slot);
      RADIANCE_UNROLL
      for (int e = 0; e < 4; ++e) {
        const int down = row_of(e) - row_of(0);
        const int across = column_of(e) - column_of(0);
        if (target.holds(token + down, feature + across))
          first[down * target.pitch + across * target.step] = narrow<T>(total[e] + shared.bias[feature + across]);
      }
    }
  }
};

}  // namespace radiance::kernels::gemm
