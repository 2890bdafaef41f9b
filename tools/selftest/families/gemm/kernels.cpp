// The two matrix products.
#include <cmath>

#include "../../kernels/task.hpp"

namespace radiance::selftest {
namespace {

constexpr Index block_codes = 16;

// One operand of one batch of nvfp4_gemv. The vector is a matrix of one row.
class Fp4Operand {
 public:
  Fp4Operand(const Task& task, std::string_view codes, std::string_view scales, Index batch)
      : task_(task), bytes_(task[codes][batch].read()), scales_(task[scales][batch].read()) {
    for (unsigned code = 0; code < values_.size(); ++code) values_.at(code) = task.design.e2m1(code);
  }

  Index rows() const { return bytes_.rows; }

  Matrix codes(Index row) const {
    return tabulate(bytes_.columns * 2 / block_codes, block_codes, [&](Index block, Index i) {
      return values_[static_cast<unsigned>(bytes_(row, (block * block_codes + i) / 2)) >> (i % 2 * 4) & 15];
    });
  }

  Matrix scales(Index row, Index count) const {
    const bool is_blocked = task_.launch.word("scale_layout") == "blocked";
    const Index blocks = bytes_.columns * 2 / block_codes;
    return tabulate(count, 1, [&](Index block, Index) {
      const Index offset = is_blocked ? task_.design.scale_offset(row, block, blocks) : row * blocks + block;
      return offset < std::ssize(scales_.values) ? task_.design.e4m3(static_cast<unsigned>(scales_[offset])) : 0;
    });
  }

 private:
  const Task& task_;
  Matrix bytes_;
  Matrix scales_;
  std::array<float, 16> values_{};
};

float dot_of(const Task& task, const Matrix& left, const Matrix& right) {
  return task.design.dot({left.row(0), right.row(0), std::ssize(left.values), Format::f16}, 0);
}

}  // namespace

float e2m1_value(unsigned code) {
  constexpr std::array<float, 8> magnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8) != 0 ? -magnitudes.at(code & 7) : magnitudes.at(code & 7);
}

float e4m3_value(unsigned code) {
  if ((code & 0x7F) == 0x7F) return NAN;
  const unsigned exponent = code >> 3 & 15;
  const unsigned units = exponent == 0 ? code & 7 : (8 + (code & 7)) << (exponent - 1);
  return static_cast<float>(units) * ((code & 0x80) != 0 ? -0x1p-9F : 0x1p-9F);
}

Index blocked_scale_offset(Index row, Index block, Index blocks) {
  return 512 * (row / 128 * ceil_div(blocks, 4) + block / 4) + 16 * (row % 32) + 4 * (row % 128 / 32) + block % 4;
}

void skinny_gemm(Task& task) {
  const Matrix x = task["x"][task.tokens].read();
  const Matrix weights = task["weight"].read();
  const Matrix bias = task.has("bias") ? task["bias"].read() : Matrix(1, weights.rows);
  task["out"][task.tokens].write(tabulate(x.rows, weights.rows, [&](Index i, Index j) {
    const Terms terms{x.row(i), weights.row(j), x.columns, task.dtype};
    return task.design.starts_from_bias ? task.design.dot(terms, bias[j]) : task.design.dot(terms, 0) + bias[j];
  }));
}

void nvfp4_gemv(Task& task) {
  const Design& design = task.design;
  // A kernel that masks by multiplying takes whole tiles of four scales, and zeros for the codes that are not there.
  const Index blocks = round_up(task.size("b", 1) * 2 / block_codes, design.masks_by_multiplying ? 4 : 1);
  for (Index batch = task.tokens.begin; batch < task.tokens.end(); ++batch) {
    const Fp4Operand matrix(task, "a", "sfa", batch);
    const Fp4Operand vector(task, "b", "sfb", batch);
    const Matrix vector_codes = vector.codes(0).block({0, blocks});
    const Matrix vector_scales = vector.scales(0, blocks);
    const Matrix scaled_vector = vector_codes.scaled(vector_scales);
    task["out"][batch].write(tabulate(1, matrix.rows(), [&](Index, Index row) {
      const Matrix codes = task.through(design.codes, matrix.codes(row)).block({0, blocks});
      const Matrix scales = matrix.scales(row, blocks);
      if (!design.scales_block_sums) return dot_of(task, codes.scaled(scales), scaled_vector);
      const Matrix sums = tabulate(blocks, 1, [&](Index block, Index) {
        return in_lanes({codes.row(block), vector_codes.row(block), block_codes}, 0);
      });
      return dot_of(task, sums, scales.scaled(vector_scales));
    }));
  }
}

}  // namespace radiance::selftest
