// Stands in for the library, on the host, so that the binding runs anywhere.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "entry_points.h"

namespace {

constexpr int64_t size = dn_head_size;
using Row = std::array<float, size>;

float widen(bf16 value) {
  const uint32_t bits = uint32_t{value} << 16;
  float wide = 0;
  std::memcpy(&wide, &bits, 4);
  return wide;
}

// Ties go away from zero.
bf16 narrow(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, 4);
  return static_cast<bf16>((bits + 0x8000) >> 16);
}

Row row_at(const bf16* rows, int64_t index) {
  Row row;
  std::transform(rows + index * size, rows + (index + 1) * size, row.begin(), widen);
  return row;
}

float dot(const float* left, const Row& right) { return std::inner_product(right.begin(), right.end(), left, 0.0F); }
float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// state = decay * state + write * key^T, and then out = state * query.
Row step(float* state, float decay, const Row& write, const Row& key, const Row& query) {
  Row out;
  for (int i = 0; i < size; ++i, state += size) {
    for (int j = 0; j < size; ++j) state[j] = decay * state[j] + write[i] * key[j];
    out[i] = dot(state, query);
  }
  return out;
}

// One value head of one chunk. Each function gives the place of a token's row in an operand.
struct Chunk {
  dn_batch batch;
  int sequence, head, first, count;

  int64_t value(int i) const { return int64_t{first + i} * batch.value_heads + head; }
  int64_t key(int i) const {
    return int64_t{first + i} * batch.key_heads + head / (batch.value_heads / batch.key_heads);
  }
};

std::vector<Chunk> chunks_of(const dn_batch& batch) {
  std::vector<Chunk> chunks;
  for (int n = 0; n < batch.sequences; ++n) {
    for (int first = batch.starts[n]; first < batch.starts[n + 1]; first += dn_chunk) {
      for (int head = 0; head < batch.value_heads; ++head)
        chunks.push_back({batch, n, head, first, std::min<int>(dn_chunk, batch.starts[n + 1] - first)});
    }
  }
  return chunks;
}

}  // namespace

int dn_kkt_solve(dn_batch batch, const bf16* k, const float* beta, const float* g, bf16* inverse) {
  for (const Chunk& at : chunks_of(batch)) {
    std::array<std::array<float, dn_chunk>, dn_chunk> rows{};
    for (int i = 0; i < at.count; ++i) {
      const Row key = row_at(k, at.key(i));
      rows[i][i] = 1;
      for (int m = 0; m < i; ++m) {
        const float decay = std::exp(g[at.value(i)] - g[at.value(m)]);
        const float mixing = widen(narrow(beta[at.value(i)] * decay * dot(key.data(), row_at(k, at.key(m)))));
        for (int j = 0; j <= m; ++j) rows[i][j] -= mixing * rows[m][j];
      }
      std::transform(rows[i].begin(), rows[i].end(), inverse + at.value(i) * dn_chunk, narrow);
    }
  }
  return 0;
}

int dn_chunk_scan(dn_batch batch, const bf16* q, const bf16* k, const bf16* v, const bf16* inverse, const float* beta,
                  const float* g, float scale, const float* first_state, float* last_state, bf16* out) {
  std::copy_n(first_state, size * size * batch.sequences * batch.value_heads, last_state);
  for (const Chunk& at : chunks_of(batch)) {
    float* const state = last_state + (int64_t{at.sequence} * batch.value_heads + at.head) * size * size;
    std::vector<Row> writes(at.count);
    for (int j = 0; j < at.count; ++j) {
      const Row key = row_at(k, at.key(j)), value = row_at(v, at.value(j));
      for (int c = 0; c < size; ++c) {
        const float residual = beta[at.value(j)] * (value[c] - std::exp(g[at.value(j)]) * dot(state + c * size, key));
        for (int i = j; i < at.count; ++i) writes[i][c] += widen(inverse[at.value(i) * dn_chunk + j]) * residual;
      }
    }
    for (int i = 0; i < at.count; ++i) {
      const float decay = std::exp(g[at.value(i)] - (i > 0 ? g[at.value(i - 1)] : 0));
      const Row read = step(state, decay, writes[i], row_at(k, at.key(i)), row_at(q, at.key(i)));
      for (int c = 0; c < size; ++c) out[at.value(i) * size + c] = narrow(scale * read[c]);
    }
  }
  return 0;
}

int dn_recurrent_update(dn_batch batch, const bf16* q, const bf16* k, const bf16* v, const bf16* a, const bf16* b,
                        const float* log_rate, const float* dt_bias, float scale, const int32_t* slots, float* states,
                        const bf16* z, const bf16* norm_weight, float norm_eps, bf16* out) {
  const auto scaled = [](Row row, float share, float eps, float gain) {
    const float factor = gain / std::sqrt(dot(row.data(), row) * share + eps);
    for (float& element : row) element *= factor;
    return row;
  };
  for (int n = 0; n < batch.sequences; ++n) {
    for (int head = 0; head < batch.value_heads && slots[n] >= 0; ++head) {
      const Chunk at{batch, n, head, n, 1};
      float* const state = states + (int64_t{slots[n]} * batch.value_heads + head) * size * size;
      const float x = widen(a[at.value(0)]) + dt_bias[head];
      const float decay = std::exp(-std::exp(log_rate[head]) * (x > 20 ? x : std::log1p(std::exp(x))));
      const Row key = scaled(row_at(k, at.key(0)), 1, 1e-6F, 1), gates = row_at(z, at.value(0));
      Row write = row_at(v, at.value(0));
      for (int c = 0; c < size; ++c)
        write[c] = (write[c] - decay * dot(state + c * size, key)) * sigmoid(widen(b[at.value(0)]));
      const Row read = step(state, decay, write, key, scaled(row_at(q, at.key(0)), 1, 1e-6F, scale));
      const Row unit = scaled(read, 1.0F / size, norm_eps, 1);
      for (int c = 0; c < size; ++c)
        out[at.value(0) * size + c] = narrow(unit[c] * widen(norm_weight[c]) * gates[c] * sigmoid(gates[c]));
    }
  }
  return 0;
}
