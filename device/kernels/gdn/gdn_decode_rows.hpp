// The delta rule on rows of a state that stay in registers. Rows are independent of each other.
#pragma once

#include "gates.hpp"

namespace radiance::kernels {

/// The head size of the vector path.
inline constexpr int served_head_size = 128;

/// The l2norm of q and k. It is one word, since the general kernel has no scalar register to spare on RDNA.
struct KeyNorm {
  float eps;  ///< Negative if there is no norm.
};

/// One lane's share of a band of rows. A group of lanes takes a few of them, which lie `groups` apart. A row's bits
/// are the same for every size of band, and on both paths.
template <class State, int BandRows>
class StateRows {
 public:
  static constexpr bool is_general = gpu::is_any<State>;
  static constexpr int lanes = 8;
  static constexpr int threads = is_general ? BandRows * lanes : 128;
  static constexpr int groups = threads / lanes;
  static constexpr int group_rows = BandRows / groups;
  static constexpr int most_keys = is_general ? 256 : served_head_size;

  /// What a band needs of one token.
  struct Token {
    alignas(16) float parts[2 * most_keys + BandRows];  ///< q, k, and the v of each row.
    float decay, beta;
  };

  RADIANCE_DEVICE StateRows(const gpu::View& state, int key_size) : state_(state), key_size_(key_size) {
    // On the general path, lanes past the last row load nothing but take part in shuffles.
    if constexpr (is_general) rows_[0] = {};
  }

  static RADIANCE_DEVICE unsigned group() { return static_cast<unsigned>(gpu::thread_index()) / lanes; }
  /// Lane r of a group returns the output of its row r.
  static RADIANCE_DEVICE bool has_output() { return lane() < group_rows; }
  static RADIANCE_DEVICE unsigned output_row() { return lane() * groups + group(); }

  /// Of this lane's first element. On the vector path the others lie at constant distances.
  RADIANCE_DEVICE Index offset(unsigned slot, unsigned head, unsigned first_row) const {
    return state_.offset(slot, head) + (first_row + group()) * row_stride() + first_key(0) * key_stride();
  }

  RADIANCE_DEVICE void load(Index first) {
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r)
      for_each_pack([&](int p) { rows_[r][p] = widen(run(first, r, p).template load<State, width>()); });
  }

  /// If the state is kept, each row leaves as soon as it is done.
  RADIANCE_DEVICE void update(const Token& token, KeyNorm key_norm, bool is_kept, Index first) {
    const Row k = share(token.parts + most_keys);
    const float norm = norm_factor(k, key_norm);
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      Row& row = rows_[r];
      for_each_element([&](int p, int i) { row[p][i] *= token.decay; });
      const float error = gpu::multiply_add(dot(row, k), -norm, token.parts[2 * most_keys + r * groups + group()]);
      const float change = error * (token.beta * norm);
      for_each_element([&](int p, int i) { row[p][i] = gpu::multiply_add(change, k[p][i], row[p][i]); });
      if (is_kept) for_each_pack([&](int p) { run(first, r, p).template store<State>(row[p]); });
    }
  }

  RADIANCE_DEVICE float output(const Token& token, KeyNorm key_norm, float scale) const {
    const Row q = share(token.parts);
    float own = 0;
    RADIANCE_UNROLL
    for (int r = 0; r < group_rows; ++r) {
      const float sum = dot(rows_[r], q);
      if (lane() == r) own = sum;
    }
    return own * (scale * norm_factor(q, key_norm));
  }

 private:
  static constexpr int width = 4;
  static constexpr int packs = most_keys / (lanes * width);
  using Row = gpu::Vector<gpu::Floats<width>, packs>;

  static RADIANCE_DEVICE int lane() { return gpu::thread_index() & (lanes - 1); }
  static RADIANCE_DEVICE int first_key(int pack) { return (pack * lanes + lane()) * width; }
  RADIANCE_DEVICE int key_size() const { return is_general ? key_size_ : served_head_size; }
  RADIANCE_DEVICE Index key_stride() const { return is_general ? state_.strides[3] : 1; }
  RADIANCE_DEVICE Index row_stride() const { return is_general ? state_.strides[2] : served_head_size; }

  template <class Visit>
  RADIANCE_DEVICE void for_each_pack(const Visit& visit) const {
    RADIANCE_UNROLL
    for (int p = 0; p < packs; ++p) {
      if (p * lanes * width < key_size()) visit(p);
    }
  }

  template <class Visit>
  RADIANCE_DEVICE void for_each_element(const Visit& visit) const {
    for_each_pack([&](int p) {
      RADIANCE_UNROLL
      for (int i = 0; i < width; ++i) visit(p, i);
    });
  }

  RADIANCE_DEVICE gpu::Run run(Index first, int row, int pack) const {
    return gpu::Run(state_, 3, first, key_size() - first_key(pack)) +
           (row * groups * row_stride() + pack * lanes * width * key_stride());
  }

  /// This lane's share of q or k.
  RADIANCE_DEVICE Row share(const float* part) const {
    Row row;
    for_each_pack([&](int p) { row[p] = *reinterpret_cast<const gpu::Floats<width>*>(part + first_key(p)); });
    for_each_element([&](int p, int i) {
      if (is_general && first_key(p) + i >= key_size()) row[p][i] = 0;
    });
    return row;
  }

  /// It scales the products of q or k, which so need not wait for it.
  RADIANCE_DEVICE float norm_factor(const Row& row, KeyNorm key_norm) const {
    const float factor = gpu::fast_rsqrt(dot(row, row) + key_norm.eps);
    return key_norm.eps >= 0 ? factor : 1;
  }

  RADIANCE_DEVICE float dot(const Row& left, const Row& right) const {
    gpu::Floats<2> sums{};
    for_each_element([&](int p, int i) { sums[i % 2] = gpu::multiply_add(left[p][i], right[p][i], sums[i % 2]); });
    return gpu::lane_sum<lanes>(sums[0] + sums[1]);
  }

  const gpu::View& state_;
  int key_size_;
  Row rows_[group_rows];
};

}  // namespace radiance::kernels
