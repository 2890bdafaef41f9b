#pragma once

#include "radiance/reference/balls.hpp"

namespace radiance {

/// How much work a noise envelope takes.
enum class Effort : std::uint8_t {
  screen,    ///< Few probes, and products in f32 where outputs have 16 bits. It can only settle a clear pass.
  exact,     ///< Few probes, and all in fp64.
  thorough,  ///< Many probes, and all in fp64.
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
  Noise noise;
  /// For the test of the gain, if the tile takes part: rows with equal keys may share a relative error.
  std::vector<double> row_keys;
  double bias = 0;         ///< The most that a right kernel's gain differs from one, on average.
  bool fills_f32 = false;  ///< Whether a right kernel's values need more bits than bf16 has.
};

/// The queries and keys of one chunk, which the value heads of a key head share.
struct DeltaKeys {
  DeltaKeys(const Balls& queries, const Balls& keys);

  Balls stacked;  ///< Keys above queries.
  Balls gram;     ///< stacked * transpose(keys)
  bool are_fine;  ///< Whether the keys have too many bits for any sum of them to be exact.
};

/// Where a chunked kernel narrows.
struct DeltaFormats {
  Format operands;  ///< Of every matrix product. f32 stands for TF32.
  Format out;
  Format state;
};

/// The chunked gated delta rule for one value head in fp64, with an estimate of a right kernel's noise.
class DeltaScan {
 public:
  /// `state` is [K, V].
  DeltaScan(const Balls& state, double scale, DeltaFormats formats, Effort effort);

  /// `v` is [tokens, V]; `g` and `beta` hold one value per token. Returns the chunk's output.
  NoisyTile advance(const DeltaKeys& keys, const Balls& v, const Balls& g, const Balls& beta);
  /// Of all outputs so far.
  Noise output_noise() const;
  /// [K, V]
  NoisyTile state() const;

 private:
  class Head;
  std::shared_ptr<Head> head_;
};

}  // namespace radiance
