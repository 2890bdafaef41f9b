// A delta-net library in the style of libr4d: C entry points on dense buffers, built for one geometry. These
// declarations are our own. To bind the real library, include its header and reorder the arguments in binding.cpp.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef uint16_t bf16;
enum { dn_head_size = 128, dn_chunk = 64 };

typedef struct {
  int sequences, key_heads, value_heads;
  const int32_t* starts;  // [sequences + 1]
  void* stream;
} dn_batch;

// Each returns 0 once its work is enqueued. `g` is the log decay, summed within each chunk.
int dn_kkt_solve(dn_batch batch, const bf16* k, const float* beta, const float* g, bf16* inverse);
int dn_chunk_scan(dn_batch batch, const bf16* q, const bf16* k, const bf16* v, const bf16* inverse, const float* beta,
                  const float* g, float scale, const float* first_state, float* last_state, bf16* out);

// One token of each sequence, and then the gated norm. `starts` is not read, and a negative slot skips its sequence.
int dn_recurrent_update(dn_batch batch, const bf16* q, const bf16* k, const bf16* v, const bf16* a, const bf16* b,
                        const float* log_rate, const float* dt_bias, float scale, const int32_t* slots, float* states,
                        const bf16* z, const bf16* norm_weight, float norm_eps, bf16* out);

#ifdef __cplusplus
}
#endif
