// What a chunk of the delta rule needs besides its values and the state.
#pragma once

#include "lanes.hpp"
#include "matrix.hpp"
#include "noise.hpp"

namespace radiance::numerics {

/// The queries and keys of one chunk, which the value heads of a key head share.
template <class T>
struct ChunkKeys {
  ChunkKeys() = default;
  ChunkKeys(const Balls& query_balls, const Balls& key_balls)
      : stacked(Dense<T>::allocate(2 * key_balls.rows, key_balls.columns)),
        keys(stacked.part({0, key_balls.rows})),
        queries(stacked.part({key_balls.rows, key_balls.rows})),
        are_fine(key_balls.grain == 0),
        are_coarse(key_balls.grain != 0 && query_balls.grain != 0) {
    copy(dense(key_balls), keys);
    copy(dense(query_balls), queries);
    const Dense<T> columns = Dense<T>::allocate(keys.columns, keys.rows);
    transpose(keys, columns);
    key_products = product(keys, columns, Transpose::neither, Write::lower);
    query_products = product(queries, columns, Transpose::neither, Write::lower);
    for (Index i = 0; i < keys.rows; ++i) {
      const auto fourth_power = [key = keys[i]](Index k) { return key[k] * key[k] * key[k] * key[k]; };
      key_peaks.push_back(std::sqrt(total(keys.columns, fourth_power)));
      query_energies.push_back(squares(queries[i], queries.columns));
    }
  }

  Dense<T> stacked;  ///< Keys above queries.
  Dense<T> keys;
  Dense<T> queries;
  Dense<T> key_products;  ///< With each key up to their own.
  Dense<T> query_products;
  std::vector<T> key_peaks;  ///< Squared 4-norms.
  std::vector<T> query_energies;
  bool are_fine = false;    ///< Whether the keys have too many bits for any sum of them to be exact.
  bool are_coarse = false;  ///< Whether both keys and queries have few bits.
};

/// The gates of one chunk and head, and the triangles that follow from them.
template <class T>
struct Chunk {
  Chunk(const ChunkKeys<T>& keys, const Balls& g, const Balls& strengths, const Balls& given_inverse)
      : tokens(g.size()),
        is_solved(given_inverse.rows > 0),
        beta(strengths.mid),
        since_start(tokens),
        decay_noise(tokens),
        decay(Dense<T>::zeros(tokens, tokens)),
        mixing(Dense<T>::zeros(tokens, tokens)),
        scores(Dense<T>::zeros(tokens, tokens)) {
    // Each decay is a product from its own first token, so that one huge gate does not blur the others.
    std::vector<double> gates(tokens);
    for (Index i = 0; i < tokens; ++i) gates[i] = larger(-350, g.mid[i]);
    exp_in_place(gates);
    const auto times = [](double product, double gate) { return product < 0x1p-500 ? 0 : product * gate; };
    const auto audible = [](double value) { return static_cast<T>(std::abs(value) < 0x1p-150 ? 0 : value); };
    std::vector<double> running(tokens);
    double from_start = 1;
    double summed = 0;
    for (Index i = 0; i < tokens; ++i) {
      const double gate = gates[i];
      const auto strength = static_cast<T>(beta[i]);
      const auto last = static_cast<int>(i);
      const auto count = static_cast<int>(through(i));
      double* const products = running.data();
#pragma GCC ivdep
      for (int j = 0; j < count; ++j) {
        products[j] = j == last ? 1 : times(products[j], gate);
        const T between = j <= last ? audible(products[j]) : 0;
        const T mixed = strength * keys.key_products[i][j] * between;
        const T score = keys.query_products[i][j] * between;
        decay[i][j] = between;
        mixing[i][j] = j < last ? mixed : 0;
        scores[i][j] = j <= last ? score : 0;
      }
      from_start = times(from_start, gate);
      since_start[i] = audible(from_start);
      // A kernel sums the gates in f32, in order or as a tree, and subtracts two sums: about 4 u of their size. A
      // token-by-token kernel instead multiplies by a fast exponential, off by up to 6 u, for every token.
      summed += g.mid[i];
      const double error = u * (4 * std::abs(summed) + 6 * static_cast<double>(i + 1));
      decay_noise[i] = static_cast<T>(smaller(error * error, 1));
    }
    const Dense<double> exact = is_solved ? dense(given_inverse) : invert_unit_lower(copy_as<double>(mixing));
    inverse = Dense<T>::allocate(tokens, tokens);
    std::transform(exact.data, exact.data + tokens * tokens, inverse.data, audible);
  }

  T until_end(Index i) const { return decay[tokens - 1][i]; }
  /// Takes in row i of a triangle in whole vectors.
  Index through(Index i) const { return std::min(round_up(i + 1, width<float>), tokens); }
  /// The sum of term(j) over j < count.
  template <class Term>
  T over_tokens(Index count, Term term) const {
    return total(through(count - 1), [=, end = static_cast<int>(count)](int j) {
      const T value = term(j);
      return j < end ? value : T{0};
    });
  }

  Index tokens;
  bool is_solved;  ///< Whether the kernel is given the inverse, and so never forms A.
  const double* beta;
  std::vector<T> since_start;
  std::vector<T> decay_noise;  ///< The relative variance of a decay that ends at each token.
  Dense<T> decay;              ///< Row i: from each token up to i.
  Dense<T> mixing;             ///< A
  Dense<T> scores;             ///< P
  Dense<T> inverse;            ///< (I + A)^-1
};

}  // namespace radiance::numerics
