#pragma once

#include "design.hpp"

namespace radiance::selftest {

/// The work of one emulated block, which has a single thread: a sequence, or a tile of rows.
struct Task {
  const Launch& launch;
  const Design& design;
  Format dtype;  ///< Of the activations.
  Index block;
  Sequence sequence;
  // Where the kernel is just now.
  Span tokens{0, 0};
  Index chunk = 0;
  Index head = 0;

  Array operator[](std::string_view operand) const;
  bool has(std::string_view operand) const { return launch.find(operand) != nullptr; }
  Index size(std::string_view operand, Index axis) const { return launch[operand].shape[axis]; }
  float real(std::string_view param) const { return static_cast<float>(launch.real(param)); }
  /// The current tokens of one head.
  Array of_head(std::string_view operand, Index which) const { return (*this)[operand][tokens].at(1, which); }

  Matrix through(Hook hook, Matrix values) const;
  /// start + left * transpose(right)
  Matrix product(const Matrix& left, const Matrix& right, const Matrix* start = nullptr) const;
  /// Moves `tokens` and `chunk` along the sequence.
  void for_chunks(const std::function<void()>& visit);
};

/// Stages that several kernels share. The convolution also updates its state.
Matrix convolve(Task& task, Index slot);
Matrix l2_normalized(const Task& task, const Matrix& rows, float eps);
Matrix gated_norm(const Task& task, const Matrix& rows, const Matrix& weights, const Matrix& z, float eps,
                  const std::string& activation);
struct Gates {
  Matrix g;
  Matrix beta;
};
Gates gates_of(const Task& task);
/// Down each column.
Matrix running_sums(const Task& task, Matrix values);

/// One row per token of one value head.
struct HeadInputs {
  Matrix q, k, v, g, beta;
};
/// Takes one token, whose q is scaled already, and returns its output.
Matrix recur(const Task& task, Matrix& state, const HeadInputs& inputs, Index token);

void causal_conv1d(Task& task);
void skinny_gemm(Task& task);
void nvfp4_gemv(Task& task);
void gdn_gating(Task& task);
void l2norm(Task& task);
void gated_rmsnorm(Task& task);
void gdn_decode(Task& task);
void gdn_fused_update(Task& task);
void gdn_conv_prep(Task& task);
void gdn_cumsum(Task& task);
void gdn_kkt(Task& task);
void gdn_solve_tril(Task& task);
void gdn_wu(Task& task);
void gdn_chunk_h(Task& task);
void gdn_chunk_o(Task& task);
void gdn_kkt_solve(Task& task);
void gdn_chunk_scan(Task& task);
void gdn_prefill(Task& task);

}  // namespace radiance::selftest
