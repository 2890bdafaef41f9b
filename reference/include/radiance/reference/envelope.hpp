#pragma once

#include "radiance/reference/balls.hpp"

namespace radiance {

/// How much work a reference does.
enum class Effort : std::uint8_t {
  screen,    ///< With first passes in f32, which can only accept, and few probes in a noise envelope.
  exact,     ///< All in fp64, with few probes.
  thorough,  ///< All in fp64, with many probes.
};

/// The squared error that rounding gives a right kernel, over some set of elements.
struct Noise {
  double variance = 0;  ///< Its expected value.
  double terms = 1;     ///< How many independent terms it is effectively made of.

  /// The largest ratio of a right kernel's error to the root of `variance`.
  double limit() const;
};

/// Exact values, and a right kernel's noise around them.
struct NoisyTile {
  Balls values;
  std::vector<double> row_variance;
  Noise noise;                      ///< Of the rows whose variance is finite.
  std::vector<Index> lost_columns;  ///< Their values are NaN, and the variances are those of the other columns.
  /// For the test of the gain, if the tile takes part: rows with equal keys may share a relative error.
  std::vector<double> row_keys;
  double bias = 0;          ///< The most that a right kernel's gain differs from one, on average.
  bool fills_f32 = false;   ///< Whether a right kernel's values need more bits than bf16 has.
  bool may_be_nan = false;  ///< Whether a later token's NaN may have reached any row, through a product with a mask.
  bool is_rough = false;    ///< Whether it was computed in f32.
};

/// Where a chunked kernel narrows.
struct DeltaFormats {
  Format operands;  ///< Of every matrix product. f32 stands for TF32.
  Format out;
  Format state;
  bool snapshots_anywhere = false;  ///< Whether the kernel's own chunks may begin at any token.
  bool merges_in_tf32 = false;      ///< The blocks of the inverse.
};

/// The chunked gated delta rule for value heads that share their keys, with an estimate of a right kernel's noise.
class DeltaScan {
 public:
  /// Each head's state is [V, K].
  static std::unique_ptr<DeltaScan> start(std::span<const Balls> states, double scale, DeltaFormats formats,
                                          Effort effort);
  virtual ~DeltaScan() = default;

  virtual void start_chunk(const Balls& queries, const Balls& keys) = 0;
  /// `v` is [tokens, V]; `g` and `beta` hold one value per token. Returns the chunk's output.
  /// `inverse` is the lower triangular inverse(I + A) if the kernel is given one, and else has no rows.
  virtual NoisyTile advance(Index head, const Balls& v, const Balls& g, const Balls& beta, const Balls& inverse) = 0;
  /// Of all outputs so far.
  virtual Noise output_noise(Index head) const = 0;
  /// [K, V]
  virtual NoisyTile state(Index head) const = 0;
};

}  // namespace radiance
