// The chunked delta rule, with its noise. docs/numerics.md derives the model.
//
// The rule is linear in (v, state) and treats every value column alike, so a rounding error travels through it as a
// value does. A few probe columns ride beside the real ones. They start at zero, and at each point where a kernel may
// narrow they receive random noise with the variance of that narrowing, summed over the real columns. Their mean square
// is then the expected squared error of a row, at a small part of the cost of a rerun.
#include "radiance/reference/envelope.hpp"

#include <algorithm>

#include "matrix.hpp"
#include "noise.hpp"

namespace radiance {
namespace {

using namespace numerics;
using Vector = std::vector<double>;

double* row(const Balls& matrix, Index index) { return matrix.mid + index * matrix.columns; }
double squares(const double* values, Index count) {
  return total(count, [=](Index i) { return values[i] * values[i]; });
}

// The effective number of columns that hold a tile's energy.
double column_spread(const Balls& tile) {
  Vector energy(tile.columns);
  for (Index i = 0; i < tile.rows; ++i) {
    const double* const values = row(tile, i);
    for (Index j = 0; j < tile.columns; ++j) energy[j] += values[j] * values[j];
  }
  const double sum = total(tile.columns, [&](Index j) { return energy[j]; });
  return larger(sum * sum / squares(energy.data(), tile.columns), 1);
}

// The gates of one chunk, and the matrices that follow from them.
struct Chunk {
  Chunk(const DeltaKeys& keys, const Balls& g, const Balls& beta)
      : tokens(g.size()),
        beta(beta.mid),
        decay(Balls::allocate(tokens + 1, tokens, 1)),
        decay_noise(tokens),
        mixing(Balls::filled(tokens, tokens, 0)),
        scores(Balls::filled(tokens, tokens, 0)) {
    // Exponents are summed from their own first token, so that one huge gate does not blur the others.
    double* const from_start = row(decay, tokens);
    std::fill_n(decay.mid, decay.size(), 0.0);
    for (Index i = 0; i < tokens; ++i) {
      from_start[i] = g.mid[i] + (i > 0 ? from_start[i - 1] : 0);
      for (Index j = 0; j < i; ++j) row(decay, i)[j] = row(decay, i - 1)[j] + g.mid[i];
      // A kernel sums the gates in f32, in order or as a tree, and subtracts two sums: about 4 u of their size. A
      // token-by-token kernel instead multiplies by a fast exponential, off by up to 6 u, for every token.
      const double error = u * (4 * std::abs(from_start[i]) + 6 * static_cast<double>(i + 1));
      decay_noise[i] = smaller(error * error, 1);
    }
    for (Index i = 0; i < decay.size(); ++i) decay.mid[i] = larger(-110, decay.mid[i]);
    exp_in_place(decay);
    for (Index i = 0; i < decay.size(); ++i) decay.mid[i] = decay.mid[i] < 0x1p-150 ? 0 : decay.mid[i];
    for (Index i = 0; i < tokens; ++i) {
      const double* const between = row(decay, i);
      const double strength = beta.mid[i];
      for (Index j = 0; j < i; ++j) row(mixing, i)[j] = strength * row(keys.gram, i)[j] * between[j];
      for (Index j = 0; j <= i; ++j) row(scores, i)[j] = row(keys.gram, tokens + i)[j] * between[j];
    }
    inverse = invert_unit_lower(mixing);
    for (Index i = 0; i < inverse.size(); ++i)
      inverse.mid[i] = std::abs(inverse.mid[i]) < 0x1p-150 ? 0 : inverse.mid[i];
  }

  double since_start(Index i) const { return row(decay, tokens)[i]; }
  double until_end(Index i) const { return row(decay, tokens - 1)[i]; }
  // Takes in row i of a triangle, whose further cells are zero, in whole vectors.
  Index through(Index i) const { return std::min(round_up(i + 1, 8), tokens); }

  Index tokens;
  const double* beta;
  Balls decay;         // Row i: from each earlier token to i. The last row: from the chunk's start.
  Vector decay_noise;  // The relative variance of a decay that ends at each token.
  Balls mixing;        // A
  Balls scores;        // P
  Balls inverse;       // (I + A)^-1
};

// Injected variance, by kind.
struct Shares {
  double elements = 0;
  double coefficients = 0;

  double of_coefficients() const { return coefficients > 0 ? coefficients / (elements + coefficients) : 0; }
};

}  // namespace

class DeltaScan::Head {
 public:
  Head(const Balls& state, double scale, DeltaFormats formats, Index probes, bool is_rough)
      : values_(state.columns),
        probes_(probes),
        accumulate_(is_rough ? add_rough_product : add_product),
        scale_(scale),
        operands_(formats.operands),
        narrowing_(formats.operands == Format::f32 ? RoundingNoise::tf32() : RoundingNoise::nearest(formats.operands)),
        out_rounding_(RoundingNoise::nearest(formats.out)),
        state_rounding_(RoundingNoise::nearest(formats.state)),
        state_(Balls::filled(state.rows, values_ + probes, 0)),
        outputs_(probes),
        directions_(Balls::filled(probes, values_ + probes, 0)) {
    paste(state, state_, 0, 0);
    for (Index i = 0; i < probes * values_; ++i) row(directions_, i / values_)[i % values_] = *normals(random_, 1);
  }

  NoisyTile advance(const DeltaKeys& keys, const Balls& v, const Balls& g, const Balls& beta) {
    const Chunk chunk(keys, g, beta);
    has_fine_keys_ = keys.are_fine;
    shares_ = {};
    const Balls recalled = recall(keys);
    const Balls updates = solve(chunk, keys, v, recalled.slice({0, chunk.tokens}));
    NoisyTile out = attend(chunk, keys, v, updates, recalled.slice({chunk.tokens, chunk.tokens}));
    carry(chunk, keys, updates);
    describe_gain(chunk, keys, out);
    return out;
  }

  Noise output_noise() const { return outputs_.noise(); }

  NoisyTile state() const {
    NoisyTile tile{block(state_, all, {0, values_})};
    Steadiness steadiness(probes_);
    for (Index k = 0; k < state_.rows; ++k) {
      // Every row holds the same tokens' errors, so the rows count as alike.
      const double local = rounding(state_rounding_, row(state_, k)) + floor();
      tile.row_variance.push_back(steadiness.add_row(row(state_, k) + values_, local, 0));
    }
    steadiness.weigh(most_coefficient_share_, column_spread(tile.values));
    // The state sums products with the keys. Only coarse keys, such as one-hot ones, can keep those short.
    tile.fills_f32 = has_fine_keys_;
    tile.noise = steadiness.noise();
    return tile;
  }

 private:
  // A kernel's values include its earlier errors, and it rounds those too. That matters where the true value is zero.
  double error_energy(const double* matrix_row) const {
    return squares(matrix_row + values_, probes_) / static_cast<double>(probes_);
  }
  double energy(const double* matrix_row) const { return squares(matrix_row, values_) + error_energy(matrix_row); }
  double rounding(const RoundingNoise& noise, const double* matrix_row) const {
    return total(values_, [=](Index j) { return noise(matrix_row[j]); }) + noise.relative() * error_energy(matrix_row);
  }
  Balls times(const Balls& left, const Balls& right, Transpose which = Transpose::neither) const {
    Balls result = zeros_for(left, right, which);
    accumulate_(result, left, right, which);
    return result;
  }

  // Flushed values, with room for the factors that follow them.
  double floor() const { return static_cast<double>(values_) * 0x1p20 * flushed * flushed; }

  void inject(double* matrix_row, double variance) {
    const double deviation = std::sqrt(variance);
    const double* const noise = normals(random_, probes_);
    for (Index i = 0; i < probes_; ++i) matrix_row[values_ + i] += deviation * noise[i];
  }

  // (keys, queries) * state, where the kernel uses a narrowed snapshot of the state and carries the state itself.
  Balls recall(const DeltaKeys& keys) {
    const Balls carried = block(state_, all, {values_, probes_});
    state_energy_.resize(state_.rows);
    for (Index k = 0; k < state_.rows; ++k) {
      state_energy_[k] = energy(row(state_, k));
      inject(row(state_, k), rounding(narrowing_, row(state_, k)));
    }
    Balls recalled = times(keys.stacked, state_);
    paste(carried, state_, 0, values_);
    return recalled;
  }

  // The updates d = (I + A)^-1 beta (v - decay * recalled).
  Balls solve(const Chunk& chunk, const DeltaKeys& keys, const Balls& v, const Balls& residuals) {
    const Index key_size = state_.rows;
    Vector operand_noise(chunk.tokens);
    Vector key_noise(chunk.tokens);
    Vector residual_energy(chunk.tokens);
    Vector key_peak(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) {
      const double beta = chunk.beta[i];
      const double gate = beta * chunk.since_start(i);
      const double* const value = row(v, i);
      const double* const key = row(keys.stacked, i);
      double* const residual = row(residuals, i);
      for (Index j = 0; j < residuals.columns; ++j) residual[j] *= -gate;
      const double decay_noise = chunk.decay_noise[i] * squares(residual, values_);
      for (Index j = 0; j < values_; ++j) residual[j] += beta * value[j];
      residual_energy[i] = squares(residual, values_);
      operand_noise[i] = total(values_, [&](Index j) { return narrowing_(beta * value[j]); });
      key_noise[i] =
          decay_noise + total(key_size, [&](Index k) { return narrowing_(gate * key[k]) * state_energy_[k]; });
      key_peak[i] = std::sqrt(total(key_size, [=](Index k) { return key[k] * key[k] * key[k] * key[k]; }));
    }
    Balls updates = times(chunk.inverse, residuals);

    // The errors of A depend on the updates, so the probes are solved for in a second, narrow product.
    update_energy_.resize(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) {
      update_energy_[i] = energy(row(updates, i));
      const double* const mixing = row(chunk.mixing, i);
      const double* const decay = row(chunk.decay, i);
      // Narrowing beta k moves k . k' by a share of the 2-norm of their elementwise product, which 4-norms bound.
      const double scaled_key = narrowing_.relative() * chunk.beta[i] * chunk.beta[i] * key_peak[i];
      const double mixing_noise = total(i, [&](Index j) {
        const double cell = narrowing_(mixing[j]) + chunk.decay_noise[i] * mixing[j] * mixing[j];
        return (cell + scaled_key * key_peak[j] * decay[j] * decay[j]) * update_energy_[j];
      });
      inject(row(residuals, i), operand_noise[i] + key_noise[i] + mixing_noise);
      shares_.elements += operand_noise[i];
      shares_.coefficients += key_noise[i] + mixing_noise;
    }
    paste(product(chunk.inverse, block(residuals, all, {values_, probes_})), updates, 0, values_);

    // The inverse is narrowed, and so are its products with the scaled values and keys (u and w).
    for (Index i = 0; i < chunk.tokens; ++i) {
      const double* const inverse = row(chunk.inverse, i);
      const double of_u = total(chunk.through(i), [&](Index j) { return inverse[j] * inverse[j] * operand_noise[j]; });
      const double of_w = total(chunk.through(i), [&](Index j) { return inverse[j] * inverse[j] * key_noise[j]; });
      const double of_inverse = total(i, [&](Index j) { return narrowing_(inverse[j]) * residual_energy[j]; });
      inject(row(updates, i), of_u + of_w);
      shares_.elements += of_u;
      shares_.coefficients += of_w + of_inverse;
    }
    narrow_inverse(chunk, residuals, updates);
    return updates;
  }

  // The inverse's errors are not independent. With repeated keys and beta constant, or on the format's own grid, its
  // rows round alike, and their errors add up over the chunk instead of averaging out. So the probes get its real
  // rounding errors, applied to a combination of the real residuals. A kernel's inverse differs from ours by a
  // fraction of a ULP, so each group of probes rounds at another phase.
  void narrow_inverse(const Chunk& chunk, const Balls& residuals, const Balls& updates) const {
    const Balls combined = product(directions_, residuals, Transpose::right);
    const auto phases = static_cast<Index>(std::sqrt(probes_));
    Vector errors(chunk.tokens);
    for (Index phase = 0; phase < phases; ++phase) {
      const double shift = static_cast<double>(phase) / static_cast<double>(phases);
      for (Index i = 1; i < chunk.tokens; ++i) {
        const double* const inverse = row(chunk.inverse, i);
        const Index count = chunk.through(i);
        for (Index j = 0; j < count; ++j) errors[j] = j < i ? narrowing_.error(inverse[j], shift) : 0;
        for (Index probe = phase; probe < probes_; probe += phases) {
          row(updates, i)[values_ + probe] +=
              total(count, [&, mixed = row(combined, probe)](Index j) { return errors[j] * mixed[j]; });
        }
      }
    }
  }

  // out = scale (decay * recalled + P d), with P and d narrowed.
  NoisyTile attend(const Chunk& chunk, const DeltaKeys& keys, const Balls& v, const Balls& updates,
                   const Balls& recalled) {
    const Balls unnarrowed = block(updates, all, {values_, probes_});
    for (Index i = 0; i < chunk.tokens; ++i) {
      const double noise = rounding(narrowing_, row(updates, i));
      inject(row(updates, i), noise);
      shares_.elements += noise;
    }
    const Balls out = times(chunk.scores, updates);
    paste(unnarrowed, updates, 0, values_);

    const double propagated_share = shares_.of_coefficients();
    most_coefficient_share_ = std::max(most_coefficient_share_, propagated_share);
    Random fixed(0);
    const double* const weights = normals(fixed, 1024);
    const Index key_size = state_.rows;
    const double state_energy = total(key_size, [&](Index k) { return state_energy_[k]; });
    Vector write_energy(chunk.tokens);
    for (Index i = 0; i < chunk.tokens; ++i) write_energy[i] = row(keys.gram, i)[i] * update_energy_[i];
    // A kernel may scale the scores before it narrows them, and then they underflow sooner.
    const double scaled_underflow = narrowing_.underflow() / (scale_ * scale_);
    NoisyTile tile;
    Steadiness steadiness(probes_);
    Shares shares;
    for (Index i = 0; i < chunk.tokens; ++i) {
      double* const result = row(out, i);
      const double* const scores = row(chunk.scores, i);
      const double* const inter = row(recalled, i);
      const double gate = chunk.since_start(i);
      // Equal scores round alike, and then their errors add up as their terms do.
      const double of_scores = std::max(
          narrowing_.relative() * squares(result, values_), total(chunk.through(i), [&](Index j) {
            return larger(narrowing_(scores[j]), smaller(scores[j] * scores[j], scaled_underflow)) * update_energy_[j];
          }));
      const double of_decay = chunk.decay_noise[i] * (gate * gate * squares(inter, values_) + total(i, [&](Index j) {
                                                        return scores[j] * scores[j] * update_energy_[j];
                                                      }));
      // f32 errs against the terms of q . state, however they cancel: by a few u, and by the drift of K truncations.
      const double* const decay = row(chunk.decay, i);
      const double held =
          gate * gate * state_energy + total(i + 1, [&](Index j) { return decay[j] * decay[j] * write_energy[j]; });
      const double of_f32 = std::pow(u * (4 + static_cast<double>(key_size) / 4), 2) *
                            squares(row(keys.stacked, chunk.tokens + i), key_size) * held;
      for (Index j = 0; j < out.columns; ++j) result[j] = scale_ * (result[j] + gate * inter[j]);
      // One more narrowing of the whole row stands for a scaled query, and for errors that repeated tokens share.
      const double coefficients =
          scale_ * scale_ * (of_scores + of_decay + of_f32) + narrowing_.relative() * squares(result, values_);
      const double elements = rounding(out_rounding_, result) + floor();
      const double identity =
          total(values_, [value = row(v, i), weights](Index j) { return value[j] * weights[j & 1023]; });
      tile.row_variance.push_back(steadiness.add_row(result + values_, coefficients + elements, identity));
      const double propagated = tile.row_variance.back() - coefficients - elements;
      shares.coefficients += coefficients + propagated * propagated_share;
      shares.elements += elements + propagated * (1 - propagated_share);
    }
    tile.values = block(out, all, {0, values_});
    steadiness.weigh(shares.of_coefficients(), column_spread(tile.values));
    tile.noise = steadiness.noise();
    outputs_.merge(steadiness);
    return tile;
  }

  // A rounded coefficient scales a whole row, and rows share it where the coefficient repeats: the token's own score,
  // a constant beta, or the few values of coarse queries. Truncation to TF32 is the one biased rounding of right
  // kernels. It shrinks a factor by 0.035% on average; three may be in series, or a dozen if the inputs are f32.
  void describe_gain(const Chunk& chunk, const DeltaKeys& keys, NoisyTile& tile) const {
    for (Index i = 0; i < chunk.tokens; ++i) {
      const double beta = chunk.beta[i];
      const bool repeats =
          chunk.tokens > 1 && beta == chunk.beta[i > 0 ? i - 1 : 1] && beta != round_to(operands_, beta);
      tile.row_keys.push_back(keys.stacked.grain != 0 ? 0 : repeats ? beta : std::abs(row(chunk.scores, i)[i]));
    }
    tile.bias = 0.00035 * (operands_ == Format::f32 ? 12 : 3);
  }

  // state = decay * state + transpose(keys) * (decay * d), with the last factor narrowed.
  void carry(const Chunk& chunk, const DeltaKeys& keys, const Balls& updates) {
    const Index last = chunk.tokens - 1;
    Vector key_noise(state_.rows);
    for (Index i = 0; i <= last; ++i) {
      double* const update = row(updates, i);
      const double gate = chunk.until_end(i);
      for (Index j = 0; j < updates.columns; ++j) update[j] *= gate;
      inject(update, rounding(narrowing_, update) + chunk.decay_noise[last] * gate * gate * update_energy_[i]);
      // A kernel may narrow the decayed key instead, or as well.
      const double* const key = row(keys.stacked, i);
      const double written = update_energy_[i];
      const RoundingNoise narrowing = narrowing_;
      for (Index k = 0; k < state_.rows; ++k) key_noise[k] += narrowing(gate * key[k]) * written;
    }
    const double gate = chunk.since_start(last);
    const double* const common = normals(random_, probes_);
    for (Index k = 0; k < state_.rows; ++k) {
      double* const values = row(state_, k);
      const double deviation = std::sqrt(chunk.decay_noise[last] * state_energy_[k]);
      for (Index i = 0; i < probes_; ++i) values[values_ + i] += deviation * common[i];
      for (Index j = 0; j < state_.columns; ++j) values[j] *= gate;
      inject(values, key_noise[k]);
    }
    accumulate_(state_, keys.stacked.slice({0, chunk.tokens}), updates, Transpose::left);
  }

  Index values_;
  Index probes_;
  void (*accumulate_)(const Balls&, const Balls&, const Balls&, Transpose);
  double scale_;
  Format operands_;
  RoundingNoise narrowing_;
  RoundingNoise out_rounding_;
  RoundingNoise state_rounding_;
  Balls state_;  // [K, V + probes]
  Steadiness outputs_;
  Balls directions_;  // For each probe, a random combination of the value columns.
  Random random_{1};
  Vector state_energy_;   // Per row of the state, at the chunk's start.
  Vector update_energy_;  // Per token of the chunk.
  Shares shares_;
  double most_coefficient_share_ = 0;
  bool has_fine_keys_ = false;  // In the last chunk.
};

DeltaKeys::DeltaKeys(const Balls& queries, const Balls& keys)
    : stacked(stack(keys.midpoints(), queries.midpoints())),
      gram(product(stacked, keys, Transpose::right)),
      are_fine(keys.grain == 0) {}

DeltaScan::DeltaScan(const Balls& state, double scale, DeltaFormats formats, Effort effort)
    : head_(std::make_shared<Head>(
          state, scale, formats, effort == Effort::thorough ? 256 : 16,
          effort == Effort::screen && formats.operands != Format::f32 && formats.out != Format::f32)) {}

NoisyTile DeltaScan::advance(const DeltaKeys& keys, const Balls& v, const Balls& g, const Balls& beta) {
  return head_->advance(keys, v, g, beta);
}

Noise DeltaScan::output_noise() const { return head_->output_noise(); }
NoisyTile DeltaScan::state() const { return head_->state(); }

}  // namespace radiance
