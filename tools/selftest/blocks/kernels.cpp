#include "blocks.hpp"
#include "radiance/device/elements.hpp"

namespace radiance::selftest {
namespace {

using namespace gpu;

// The wave size that the kernel believes in. Its shuffles span the real one.
RADIANCE_DEVICE int believed_wave(Slip slip) {
  return slip == Slip::assumes_waves_of_32 ? 32 : slip == Slip::assumes_waves_of_64 ? 64 : wave_size();
}

RADIANCE_DEVICE void barrier_unless(bool is_forgotten) {
  if (!is_forgotten) sync_block();
}

struct Norm {
  static constexpr int threads = 128;
  static constexpr int rows_per_block = 4;
  struct Shared {
    float wave_sums[threads / 32];
    float surplus;
  };
  struct alignas(16) Vector {
    float values[4];
  };

  View x, out;
  int rows, channels;
  float eps;
  Slip slip;

  RADIANCE_DEVICE float load(int row, int channel) const {
    if (slip != Slip::offsets_in_i32) return x(row, channel);
    View flat = x;
    flat.strides[0] = 1;
    return flat(static_cast<int>(x.offset(row)), channel);
  }

  RADIANCE_DEVICE float sum_of_squares(Shared& shared, int row) const {
    const int wave = believed_wave(slip);
    float sum = 0;
    for (int c = thread_index(); c < channels; c += threads) sum += load(row, c) * load(row, c);
    if (slip == Slip::reads_past_the_row) shared.surplus = x(row, channels / threads * threads + thread_index());
    if (slip == Slip::loads_unaligned_vectors && channels >= 8) {
      const Vector first = *reinterpret_cast<const Vector*>(x.data + x.offset(row) * (x.format == Format::f32 ? 4 : 2));
      shared.surplus = first.values[0] + first.values[1] + first.values[2] + first.values[3];
    }
    sum = lane_sum(sum);
    if (wave_size() == 64) sum += shuffle_xor(sum, 32, 64);
    const bool is_idle = slip == Slip::idle_waves_write_nothing && thread_index() >= channels;
    if (thread_index() % wave == 0 && !is_idle) shared.wave_sums[thread_index() / wave] = sum;
    barrier_unless(slip == Slip::no_barrier_before_reading ||
                   (slip == Slip::barrier_under_a_branch && thread_index() >= channels));
    sum = 0;
    for (int i = 0; i < threads / wave; ++i) sum += shared.wave_sums[i];
    barrier_unless(slip == Slip::no_barrier_before_reuse);
    return sum;
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const int first = block_index().x * rows_per_block;
    for (int row = first; row < rows && row < first + rows_per_block; ++row) {
      const float factor = fast_rsqrt(sum_of_squares(shared, row) + eps);
      for (int c = thread_index(); c < channels; c += threads) out.store(load(row, c) * factor, row, c);
    }
  }
};

// One block per sequence and head, and one thread per place in a chunk.
struct Scan {
  static constexpr int threads = 64;
  struct Shared {
    float carry;
  };

  View g, cu_seqlens, out;
  Slip slip;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const int head = block_index().y;
    const int end = *cu_seqlens.at<int>(block_index().x + 1);
    const int lane = thread_index() % wave_size();
    const Index begin = *cu_seqlens.at<int>(block_index().x);
    const auto chunks = static_cast<unsigned>(ceil_div(end - begin, threads));
    // A do-while loop takes 2^32 turns over an empty sequence.
    const Index turns = slip == Slip::tests_the_length_last ? Index{chunks - 1} + 1 : chunks;
    for (Index turn = 0; turn < turns; ++turn) {
      const Index token = begin + turn * threads + thread_index();
      float sum = token < end ? g(token, head) : 0;
      for (int distance = 1; distance < wave_size(); distance *= 2) {
        const float before = shuffle(sum, lane - distance, wave_size());
        if (lane >= distance) sum += before;
      }
      if (thread_index() == 31) shared.carry = sum;
      barrier_unless(slip == Slip::no_barrier_before_reading);
      if (thread_index() >= believed_wave(slip)) sum += shared.carry;
      barrier_unless(slip == Slip::no_barrier_before_reuse);
      if (token < end) out.store(sum, token, head);
    }
  }
};

struct Gemm {
  static constexpr int threads = 32;
  enum class Phase : std::uint8_t { clear, multiply, reduce };

  View x, weight, bias, out;
  float* partials;
  int m, n, k;
  Slip slip;
  Phase phase = Phase::clear;

  RADIANCE_DEVICE float& partial(int cell, int split) const { return partials[split * m * n + cell]; }

  RADIANCE_DEVICE void multiply(int cell, int split) const {
    const int stretch = (k + 16 * gemm_splits - 1) / (16 * gemm_splits) * 16;
    if (slip == Slip::empty_splits_write_nothing && split * stretch >= k) return;
    float sum = 0;
    for (int i = split * stretch; i < k && i < (split + 1) * stretch; ++i) sum += x(cell / n, i) * weight(cell % n, i);
    if (slip == Slip::adds_atomically || slip == Slip::adds_into_scratch) {
      atomic_add(&partial(cell, 0), sum);
    } else {
      partial(cell, split) = sum;
    }
  }

  RADIANCE_DEVICE void reduce(int cell) const {
    float sum = bias ? bias(cell % n) : 0;
    for (int split = 0; split < gemm_splits; ++split) sum += partial(cell, split);
    out.store(sum, cell / n, cell % n);
  }

  RADIANCE_DEVICE void operator()() const {
    const int cell = block_index().x * threads + thread_index();
    const int split = block_index().y;
    if (cell >= m * n) return;
    if (phase == Phase::clear) partial(cell, split) = 0;
    if (phase == Phase::multiply) multiply(cell, split);
    // The slip is harmless only while blocks finish in the order of their indices.
    if (phase == Phase::reduce || (slip == Slip::last_block_reduces && split == gemm_splits - 1)) reduce(cell);
  }
};

int size(const Launch& call, const char* operand, int axis) { return static_cast<int>(call[operand].shape[axis]); }
int blocks_for(int items, int per_block) { return static_cast<int>(ceil_div(items, per_block)); }

void launch_norm(const Launch& call, Slip slip) {
  const Norm norm{View(call["x"]),
                  View(call["out"]),
                  size(call, "x", 0),
                  size(call, "x", 1),
                  static_cast<float>(call.real("eps")),
                  slip};
  launch(call.stream, {blocks_for(norm.rows, Norm::rows_per_block)}, norm);
}

void launch_scan(const Launch& call, Slip slip) {
  launch(call.stream, {size(call, "cu_seqlens", 0) - 1, size(call, "g", 1)},
         Scan{View(call["g"]), View(call["cu_seqlens"]), View(call["out"]), slip});
}

void launch_gemm(const Launch& call, Slip slip) {
  Gemm gemm{View(call["x"]),
            View(call["weight"]),
            View(call.find("bias")),
            View(call["out"]),
            reinterpret_cast<float*>(call.scratch),
            size(call, "out", 0),
            size(call, "out", 1),
            size(call, "x", 1),
            slip};
  const int blocks = blocks_for(gemm.m * gemm.n, Gemm::threads);
  if (slip == Slip::adds_atomically) launch(call.stream, {blocks, gemm_splits}, gemm);
  gemm.phase = Gemm::Phase::multiply;
  launch(call.stream, {blocks, gemm_splits}, gemm);
  if (slip == Slip::last_block_reduces) return;
  gemm.phase = Gemm::Phase::reduce;
  launch(slip == Slip::reduces_on_the_default_stream ? nullptr : call.stream, {blocks}, gemm);
}

}  // namespace

const BlockKernels* radiance_block_kernels() {
  static const BlockKernels kernels{launch_norm, launch_scan, launch_gemm};
  return &kernels;
}

}  // namespace radiance::selftest
