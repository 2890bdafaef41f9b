// The chunked delta rule, with its noise. docs/numerics.md derives the model.
//
// The rule is linear in (v, state) and treats every value column alike, so a rounding error travels through it as a
// value does. A few probe columns ride beside the real ones. They start at zero, and at each point where a kernel may
// narrow they receive random noise with the variance of that narrowing, summed over the real columns. Their mean square
// is then the expected squared error of a row, at a small part of the cost of a rerun.
#include "radiance/reference/envelope.hpp"

#include "delta_chunk.hpp"
#include "radiance/reference/leeway.hpp"

namespace radiance {
namespace {

using namespace numerics;

// The effective number of columns that hold the energy of a tile's bounded rows.
double column_spread(const NoisyTile& noisy) {
  const Balls& tile = noisy.values;
  std::vector<double> energy(tile.columns);
  for (Index i = 0; i < tile.rows; ++i) {
    if (!std::isfinite(noisy.row_variance[i])) continue;
    const double* const values = tile.mid + i * tile.columns;
    for (Index j = 0; j < tile.columns; ++j) energy[j] += values[j] * values[j];
  }
  const double sum = total(tile.columns, [&](Index j) { return energy[j]; });
  return larger(sum * sum / squares(energy.data(), tile.columns), 1);
}

bool is_finite(const Balls& values) {
  // Only a full exponent field carries into the sign bit.
  std::uint64_t carries = 0;
  for (const double value : std::span(values.mid, values.size()))
    carries |= (std::bit_cast<std::uint64_t>(value) & 0x7FF0000000000000) + (std::uint64_t{1} << 52);
  return carries >> 63 == 0;
}

// How many rows come before the first that is not finite.
Index finite_rows(const Balls& values) {
  if (is_finite(values)) return values.rows;
  Index row = 0;
  while (is_finite(values.slice({row, 1}))) ++row;
  return row;
}

Balls zero_from(const Balls& values, Index row) {
  return row == values.rows ? values
                            : stack(values.slice({0, row}), Balls::filled(values.rows - row, values.columns, 0));
}

// Injected variance, by kind.
struct Shares {
  double elements = 0;
  double coefficients = 0;

  double of_coefficients() const { return coefficients > 0 ? coefficients / (elements + coefficients) : 0; }
};

// One value head, computed in T.
template <class T>
class Head {
 public:
  Head(const Balls& state, double scale, DeltaFormats formats, Index probes)
      : values_(state.rows),
        probes_(probes),
        scale_(scale),
        operands_(formats.operands),
        snapshots_anywhere_(formats.snapshots_anywhere),
        // Truncating to TF32 loses more than a rounding to f16 does, and less than one to bf16.
        merges_in_tf32_(formats.merges_in_tf32 && formats.operands == Format::f16),
        narrowing_(formats.operands == Format::f32 ? Rounding::tf32() : Rounding::nearest(formats.operands)),
        out_rounding_(Rounding::nearest(formats.out)),
        state_rounding_(Rounding::nearest(formats.state)),
        state_(Matrix::zeros(state.columns, values_ + probes)),
        outputs_(probes),
        directions_(Matrix::allocate(values_, probes)) {
    transpose(copy_as<T>(dense(state)), real(state_));
    if (!is_finite(state)) lose_columns(transpose(state));
    for (Index i = 0; i < probes * values_; ++i)
      directions_[i % values_][i / values_] = static_cast<T>(*normals(random_, 1));
  }

  // The keys are zero from token `sound_keys` on, since that one was not finite.
  NoisyTile advance(const ChunkKeys<T>& keys, Index sound_keys, const Balls& given, const Balls& g, const Balls& beta,
                    const Balls& inverse) {
    const Index tokens = given.rows;
    const Balls gates = g.reshaped(tokens, 1);
    const Balls strengths = beta.reshaped(tokens, 1);
    const bool has_finite_values = is_finite(given);
    sound_ = is_spoilt_ ? 0 : std::min({sound_keys, finite_rows(gates), finite_rows(strengths)});
    if (inverse.rows > 0) sound_ = std::min(sound_, finite_rows(inverse));
    for (Index i = 0; !has_finite_values && i < sound_; ++i) {
      const double* const row = given.mid + i * values_;
      if (std::none_of(row, row + values_, [](double value) { return std::isfinite(value); })) sound_ = i;
    }
    is_spoilt_ = sound_ < tokens;
    if (!has_finite_values) lose_columns(given.slice({0, sound_}));
    const Balls v = zero_from(lost_.empty() ? given : with_columns(given, lost_, 0), sound_);
    const Balls sound_strengths = zero_from(strengths, sound_);
    const Chunk<T> chunk(keys, zero_from(gates, sound_), sound_strengths,
                         inverse.rows > 0 ? zero_from(inverse, sound_) : inverse);
    has_fine_keys_ = keys.are_fine;
    shares_ = {};
    const Matrix recalled = recall(keys);
    const Matrix updates = solve(chunk, keys, v, recalled.part({0, chunk.tokens}));
    NoisyTile out = attend(chunk, keys, v, updates, recalled.part({chunk.tokens, chunk.tokens}));
    carry(chunk, keys, updates);
    describe_gain(chunk, keys, out);
    out.may_be_nan = is_spoilt_;
    return with_losses(std::move(out), sound_);
  }

  Noise output_noise() const { return outputs_.noise(); }

  NoisyTile state() const {
    NoisyTile tile = tile_of(state_);
    Steadiness steadiness(probes_);
    for (Index k = 0; k < state_.rows; ++k) {
      // Every row holds the same tokens' errors, so the rows count as alike.
      const double local = rounding(state_rounding_, state_[k]) + floor();
      tile.row_variance.push_back(steadiness.add_row(state_[k] + values_, local, 0));
    }
    steadiness.weigh(most_coefficient_share_, column_spread(tile));
    // The state sums products with the keys. Only coarse keys, such as one-hot ones, can keep those short.
    tile.fills_f32 = has_fine_keys_ && !is_coarse_;
    tile.noise = steadiness.noise();
    return with_losses(std::move(tile), is_spoilt_ ? 0 : state_.rows);
  }

 private:
  using Matrix = Dense<T>;
  using Vector = std::vector<T>;
  using Rounding = RoundingNoise<T>;

  Matrix real(const Matrix& matrix) const { return matrix.part(all, {0, values_}); }
  Matrix probed(const Matrix& matrix) const { return matrix.part(all, {values_, probes_}); }
  NoisyTile tile_of(const Matrix& matrix) const {
    return {.values = as_balls(copy_as<double>(real(matrix))), .is_rough = std::is_same_v<T, float>};
  }

  // Columns never mix, so a value that is not finite spoils only its own. That one is zero here from then on.
  void lose_columns(const Balls& values) {
    for (Index i = 0; i < values.size(); ++i) {
      const Index column = i % values_;
      if (std::isfinite(values.mid[i]) || std::ranges::count(lost_, column) > 0) continue;
      lost_.push_back(column);
      for (Index k = 0; k < state_.rows; ++k) state_[k][column] = 0;
    }
  }
  NoisyTile with_losses(NoisyTile tile, Index sound_rows) const {
    std::fill(tile.values.mid + sound_rows * values_, tile.values.mid + tile.values.size(), NAN);
    if (!lost_.empty()) tile.values = with_columns(tile.values, lost_, NAN);
    tile.lost_columns = lost_;
    return tile;
  }

  // A kernel's values include its earlier errors, and it rounds those too. That matters where the true value is zero.
  T error_energy(const T* row) const { return squares(row + values_, probes_) / static_cast<T>(probes_); }
  T energy(const T* row) const { return squares(row, values_) + error_energy(row); }
  T rounding(const Rounding noise, const T* row) const {
    return total(values_, [=](Index j) { return noise(row[j]); }) + noise.relative() * error_energy(row);
  }

  // Flushed values, with room for the factors that follow them.
  double floor() const { return static_cast<double>(values_) * 0x1p20 * flushed * flushed; }

  // Rows do not wait for each other's roots and random numbers if all get their noise at once.
  void inject(const Matrix& matrix, const Vector& variances) {
    const Matrix probes = probed(matrix);
    for (Index row = 0; row < probes.rows; ++row) add_noise(probes[row], variances[row], normals(random_, probes_));
  }
  void add_noise(T* __restrict probes, T variance, const double* noise) const {
    const T deviation = std::sqrt(variance);
    for (Index i = 0; i < probes_; ++i) probes[i] += deviation * static_cast<T>(noise[i]);
  }

  // (keys, queries) * state, where the kernel uses a narrowed snapshot of the state and carries the state itself.
  // A coarse one carries the snapshot.
  Matrix recall(const ChunkKeys<T>& keys) {
    const Matrix carried = copy_as<T>(probed(state_));
    state_energy_.resize(state_.rows);
    Vector noise(state_.rows);
    for (Index k = 0; k < state_.rows; ++k) {
      state_energy_[k] = energy(state_[k]);
      // A kernel's state stops shrinking once its snapshot is zero, which is at up to half the smallest value.
      stalled_[k] =
          std::min(std::max(stalled_[k], state_energy_[k]), static_cast<T>(3 * narrowing_.underflow()) * values_);
      noise[k] = std::max(rounding(narrowing_, state_[k]), stalled_[k]);
    }
    inject(state_, noise);
    Matrix recalled = product(keys.stacked, state_);
    if (!is_coarse_) copy(carried, probed(state_));
    return recalled;
  }

  // The updates d = (I + A)^-1 beta (v - decay * recalled).
  Matrix solve(const Chunk<T>& chunk, const ChunkKeys<T>& keys, const Balls& v, const Matrix& residuals) {
    const Rounding narrowing = narrowing_;
    Vector operand_noise(chunk.tokens);
    Vector key_noise(chunk.tokens);
    Vector residual_energy(chunk.tokens);
    Vector scaled(values_);
    for (Index i = 0; i < chunk.tokens; ++i) {
      const auto beta = static_cast<T>(chunk.beta[i]);
      const T gate = beta * chunk.since_start[i];
      const double* const value = v.mid + i * values_;
      const T* const key = keys.keys[i];
      T* const residual = residuals[i];
      for (Index j = 0; j < residuals.columns; ++j) residual[j] *= -gate;
      const T decay_noise = chunk.decay_noise[i] * squares(residual, values_);
      for (Index j = 0; j < values_; ++j) scaled[j] = beta * static_cast<T>(value[j]);
      for (Index j = 0; j < values_; ++j) residual[j] += scaled[j];
      residual_energy[i] = squares(residual, values_);
      operand_noise[i] = total(values_, [&](Index j) { return narrowing(scaled[j]); });
      key_noise[i] =
          decay_noise + total(state_.rows, [&](Index k) { return narrowing(gate * key[k]) * state_energy_[k]; });
    }
    Matrix updates = product(chunk.inverse, residuals);

    // The errors of A depend on the updates, so the probes are solved for in a second, narrow product.
    update_energy_.resize(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) update_energy_[i] = energy(updates[i]);
    Vector noise(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) {
      const T* const mixing = chunk.mixing[i];
      const T* const decay = chunk.decay[i];
      // Narrowing beta k moves k . k' by a share of the 2-norm of their elementwise product, which 4-norms bound.
      const T scaled_key = narrowing.relative() * static_cast<T>(chunk.beta[i] * chunk.beta[i]) * keys.key_peaks[i];
      const T mixing_noise = chunk.over_tokens(chunk.is_solved ? 0 : i, [&](Index j) {
        const T cell = narrowing(mixing[j]) + chunk.decay_noise[i] * mixing[j] * mixing[j];
        return (cell + scaled_key * keys.key_peaks[j] * decay[j] * decay[j]) * update_energy_[j];
      });
      noise[i] = operand_noise[i] + key_noise[i] + mixing_noise;
      shares_.elements += operand_noise[i];
      shares_.coefficients += key_noise[i] + mixing_noise;
    }
    inject(residuals, noise);
    multiply(probed(updates), chunk.inverse, probed(residuals), Transpose::neither, Write::replace);

    // The inverse is narrowed, and so are its products with the scaled values and keys (u and w).
    for (Index i = 0; i < chunk.tokens; ++i) {
      const T* const inverse = chunk.inverse[i];
      const T of_u = chunk.over_tokens(i + 1, [&](Index j) { return inverse[j] * inverse[j] * operand_noise[j]; });
      const T of_w = chunk.over_tokens(i + 1, [&](Index j) { return inverse[j] * inverse[j] * key_noise[j]; });
      const T of_inverse = chunk.over_tokens(i, [&](Index j) { return narrowing(inverse[j]) * residual_energy[j]; });
      noise[i] = of_u + of_w;
      shares_.elements += of_u;
      shares_.coefficients += of_w + of_inverse;
    }
    inject(updates, noise);
    narrow_inverse(chunk, residuals, updates);
    return updates;
  }

  // The inverse's errors are not independent. With repeated keys and beta constant, or on the format's own grid, its
  // rows round alike, and their errors add up over the chunk instead of averaging out. So the probes get its real
  // rounding errors, applied to a combination of the real residuals. A kernel's inverse differs from ours by a
  // fraction of a ULP, so each group of probes rounds at another phase.
  void narrow_inverse(const Chunk<T>& chunk, const Matrix& residuals, const Matrix& updates) const {
    const Rounding narrowing = merges_in_tf32_ ? Rounding::tf32() : narrowing_;
    const Matrix combined = product(real(residuals), directions_);
    const auto phases = static_cast<Index>(std::sqrt(probes_));
    const Matrix errors = Matrix::zeros(chunk.tokens, chunk.tokens);
    for (Index phase = 0; phase < phases; ++phase) {
      const T shift = static_cast<T>(phase) / static_cast<T>(phases);
      for (int i = 1; i < chunk.tokens; ++i) {
        const T* const inverse = chunk.inverse[i];
        T* __restrict const error = errors[i];
        for (int j = 0, end = static_cast<int>(chunk.through(i)); j < end; ++j) {
          const T lost = narrowing.error(inverse[j], shift);
          error[j] = j < i ? lost : 0;
        }
      }
      const Matrix spread = product(errors, combined);
      for (Index i = 0; i < chunk.tokens; ++i) {
        for (Index probe = phase; probe < probes_; probe += phases) updates[i][values_ + probe] += spread[i][probe];
      }
    }
  }

  // out = scale (decay * recalled + P d), with P and d narrowed.
  NoisyTile attend(const Chunk<T>& chunk, const ChunkKeys<T>& keys, const Balls& v, const Matrix& updates,
                   const Matrix& recalled) {
    const Rounding narrowing = narrowing_;
    const Matrix unnarrowed = copy_as<T>(probed(updates));
    Vector noise(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) {
      noise[i] = rounding(narrowing, updates[i]);
      shares_.elements += noise[i];
    }
    inject(updates, noise);
    const Matrix out = product(chunk.scores, updates);
    copy(unnarrowed, probed(updates));

    const Vector of_elements = elementwise_noise(chunk, keys);
    const double propagated_share = shares_.of_coefficients();
    most_coefficient_share_ = std::max(most_coefficient_share_, propagated_share);
    Random fixed(0);
    const double* const weights = normals(fixed, 1024);
    const double state_energy = total(state_.rows, [&](Index k) { return state_energy_[k]; });
    Vector write_energy(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) write_energy[i] = keys.key_products[i][i] * update_energy_[i];
    // A kernel may scale the scores before it narrows them, and then they underflow sooner.
    const auto scaled_underflow = static_cast<T>(narrowing.underflow() / (scale_ * scale_));
    // f32 errs against the terms of q . state, however they cancel: by a few u, and by the drift of K truncations.
    const double f32_error = u * (4 + static_cast<double>(state_.rows) / 4);
    std::vector<double> row_variance;
    row_variance.reserve(chunk.tokens);
    Steadiness steadiness(probes_);
    Shares shares;
    for (Index i = 0; i < chunk.tokens; ++i) {
      T* const result = out[i];
      const T* const scores = chunk.scores[i];
      const T* const inter = recalled[i];
      const T* const decay = chunk.decay[i];
      const T gate = chunk.since_start[i];
      // Equal scores round alike, and then their errors add up as their terms do.
      const T apart = chunk.over_tokens(i + 1, [&](Index j) {
        return std::max(narrowing(scores[j]), std::min(scores[j] * scores[j], scaled_underflow)) * update_energy_[j];
      });
      const double of_scores = std::max(narrowing.relative() * squares(result, values_), apart);
      const T earlier = chunk.over_tokens(i, [&](Index j) { return scores[j] * scores[j] * update_energy_[j]; });
      const double of_decay = chunk.decay_noise[i] * (gate * gate * squares(inter, values_) + earlier);
      const double held = gate * gate * state_energy +
                          chunk.over_tokens(i + 1, [&](Index j) { return decay[j] * decay[j] * write_energy[j]; });
      const double of_f32 = f32_error * f32_error * keys.query_energies[i] * held;
      // In a chunk that began before this one, no update corrects the error that ours starts with.
      const double of_other_chunks = snapshots_anywhere_ ? gate * gate * error_energy(inter) : 0;
      const auto scale = static_cast<T>(scale_);
      for (Index j = 0; j < out.columns; ++j) result[j] = scale * (result[j] + gate * inter[j]);
      // One more narrowing of the whole row stands for a scaled query, and for errors that repeated tokens share.
      const double coefficients = scale_ * scale_ * (of_scores + of_elements[i] + of_other_chunks + of_decay + of_f32) +
                                  narrowing.relative() * squares(result, values_);
      const double elements = i < sound_ ? rounding(out_rounding_, result) + floor() : infinity;
      double identity = 0;
      for (Index first = 0; first < values_; first += 1024) {
        identity += total(std::min<Index>(1024, values_ - first),
                          [value = v.mid + i * values_ + first, weights](Index j) { return value[j] * weights[j]; });
      }
      row_variance.push_back(steadiness.add_row(result + values_, coefficients + elements, identity));
      if (!std::isfinite(row_variance.back())) continue;
      const double propagated = row_variance.back() - coefficients - elements;
      shares.coefficients += coefficients + propagated * propagated_share;
      shares.elements += elements + propagated * (1 - propagated_share);
    }
    NoisyTile tile = tile_of(out);
    tile.row_variance = std::move(row_variance);
    steadiness.weigh(shares.of_coefficients(), column_spread(tile));
    tile.noise = steadiness.noise();
    outputs_.merge(steadiness);
    return tile;
  }

  // A chunk that began just before token i would read the earlier writes k d from a narrowed state. Each element of
  // that errs on its own, so the query meets them squared, and gets noise even from keys that it is orthogonal to.
  // Queries and keys of f32 are narrowed themselves, so each adds as much again, for the token's own write too, and the
  // query meets the chunk's first state likewise.
  Vector elementwise_noise(const Chunk<T>& chunk, const ChunkKeys<T>& keys) const {
    Vector noise(chunk.tokens);
    if (!snapshots_anywhere_ && operands_ != Format::f32) return noise;
    const Matrix squared = copy_as<T>(keys.stacked);
    std::for_each_n(squared.data, squared.rows * squared.columns, [](T& value) { value *= value; });
    const Matrix overlaps =
        product(squared.part({chunk.tokens, chunk.tokens}), squared.part({0, chunk.tokens}), Transpose::right);
    for (Index i = 0; i < chunk.tokens; ++i) {
      const T* const decay = chunk.decay[i];
      const T* const overlap = overlaps[i];
      const T earlier = total(i, [&](Index j) { return overlap[j] * decay[j] * decay[j] * update_energy_[j]; });
      T energy = snapshots_anywhere_ ? earlier : 0;
      if (operands_ == Format::f32) {
        const T* const query = squared[chunk.tokens + i];
        const T first = total(state_.rows, [&](Index k) { return query[k] * state_energy_[k]; });
        energy += 2 * (earlier + overlap[i] * update_energy_[i]) + chunk.since_start[i] * chunk.since_start[i] * first;
      }
      noise[i] = narrowing_.relative() * energy;
    }
    return noise;
  }

  // A rounded coefficient scales a whole row, and rows share it where the coefficient repeats: the token's own score,
  // a constant beta, or the few values of coarse queries. Truncation to TF32 is the one biased rounding of right
  // kernels. It shrinks a factor by 0.035% on average; three may be in series, or a dozen if the inputs are f32.
  void describe_gain(const Chunk<T>& chunk, const ChunkKeys<T>& keys, NoisyTile& tile) const {
    tile.row_keys.reserve(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) {
      const double beta = chunk.beta[i];
      const bool repeats =
          chunk.tokens > 1 && beta == chunk.beta[i > 0 ? i - 1 : 1] && beta != round_to(operands_, beta);
      tile.row_keys.push_back(keys.are_coarse ? 0 : repeats ? beta : std::abs(chunk.scores[i][i]));
    }
    tile.bias = 0.00035 * (operands_ == Format::f32 ? 12 : 3);
    // Truncation to 16 bits takes 0.36 of its largest loss on average, from the state and from the output.
    tile.bias += 2 * 0.36 * leeway().share;
  }

  // state = decay * state + transpose(keys) * (decay * d), with the last factor narrowed.
  void carry(const Chunk<T>& chunk, const ChunkKeys<T>& keys, const Matrix& updates) {
    const Rounding narrowing = narrowing_;
    const Index last = chunk.tokens - 1;
    Vector noise(chunk.tokens);
    Vector key_noise(state_.rows);
    for (Index i = 0; i <= last; ++i) {
      T* const update = updates[i];
      const T gate = chunk.until_end(i);
      const T written = update_energy_[i];
      for (Index j = 0; j < updates.columns; ++j) update[j] *= gate;
      noise[i] = rounding(narrowing, update) + chunk.decay_noise[last] * gate * gate * written;
      // A kernel may narrow the decayed key instead, or as well.
      const T* const key = keys.keys[i];
      for (Index k = 0; k < state_.rows; ++k) key_noise[k] += narrowing(gate * key[k]) * written;
    }
    inject(updates, noise);
    const T gate = chunk.since_start[last];
    const double* const common = normals(random_, probes_);
    for (Index k = 0; k < state_.rows; ++k)
      add_noise(state_[k] + values_, chunk.decay_noise[last] * state_energy_[k], common);
    std::for_each_n(state_.data, state_.rows * state_.columns, [gate](T& value) { value *= gate; });
    for (T& energy : stalled_) energy *= gate * gate;
    inject(state_, key_noise);
    multiply(state_, keys.keys, updates, Transpose::left, Write::add);
  }

  Index values_;
  Index probes_;
  double scale_;
  Format operands_;
  bool snapshots_anywhere_;
  bool merges_in_tf32_;
  bool is_coarse_ = leeway().share > 0;
  Rounding narrowing_;
  Rounding out_rounding_;
  Rounding state_rounding_;
  Matrix state_;  // [K, V + probes]
  Steadiness outputs_;
  Matrix directions_;  // A column for each probe: a random combination of the value columns.
  Random random_{1};
  Vector state_energy_;                   // Per row of the state, at the chunk's start.
  Vector stalled_ = Vector(state_.rows);  // Likewise, what may have been too small to correct.
  Vector update_energy_;                  // Per token of the chunk.
  Shares shares_;
  std::vector<Index> lost_;  // Value columns.
  Index sound_ = 0;          // The tokens of this chunk before a key, a gate or a whole value that is not finite.
  bool is_spoilt_ = false;   // Whether there has been such a token.
  double most_coefficient_share_ = 0;
  bool has_fine_keys_ = false;  // In the last chunk.
};

template <class T>
class Scan final : public DeltaScan {
 public:
  Scan(std::span<const Balls> states, double scale, DeltaFormats formats, Index probes) {
    for (const Balls& state : states) heads_.emplace_back(state, scale, formats, probes);
  }

  void start_chunk(const Balls& queries, const Balls& keys) override {
    [[maybe_unused]] const FlushingSubnormals flushing;
    sound_keys_ = finite_rows(keys);
    keys_ = {queries, zero_from(keys, sound_keys_)};
  }
  NoisyTile advance(Index head, const Balls& v, const Balls& g, const Balls& beta, const Balls& inverse) override {
    [[maybe_unused]] const FlushingSubnormals flushing;
    return heads_[head].advance(keys_, sound_keys_, v, g, beta, inverse);
  }
  Noise output_noise(Index head) const override { return heads_[head].output_noise(); }
  NoisyTile state(Index head) const override { return heads_[head].state(); }

 private:
  std::vector<Head<T>> heads_;
  ChunkKeys<T> keys_;
  Index sound_keys_ = 0;
};

}  // namespace

std::unique_ptr<DeltaScan> DeltaScan::start(std::span<const Balls> states, double scale, DeltaFormats formats,
                                            Effort effort) {
  const Index probes = effort == Effort::thorough ? 256 : 16;
  if (leeway().share > 0) {
    formats.operands = formats.state = Format::bf16;
    if (formats.out == Format::f32) formats.out = Format::bf16;
  }
  if (effort == Effort::screen && formats.operands != Format::f32 && formats.out != Format::f32)
    return std::make_unique<Scan<float>>(states, scale, formats, probes);
  return std::make_unique<Scan<double>>(states, scale, formats, probes);
}

}  // namespace radiance
