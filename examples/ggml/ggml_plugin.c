/* Binds ggml's CPU kernels. Each adapter copies its operands into a graph like the one that llama.cpp builds: the
 * activations are f32, and weights and caches keep their format. */
#include <ggml-cpu.h>
#include <math.h>
#include <radiance/plugin.h>

typedef struct ggml_context context;
typedef struct ggml_tensor tensor;

static double number(const radiance_call* call, const char* name) { return radiance_find_scalar(call, name)->number; }

static enum ggml_type type_of(const radiance_buffer* buffer) {
  return !strcmp(buffer->dtype, "f32") ? GGML_TYPE_F32 : !strcmp(buffer->dtype, "f16") ? GGML_TYPE_F16 : GGML_TYPE_BF16;
}

static int64_t size_of(const radiance_buffer* buffer) {
  int64_t size = 1;
  for (int axis = 0; axis < buffer->rank; ++axis) size *= buffer->shape[axis];
  return size;
}

/* Of the element that is `index` places on in C order. */
static char* address(const radiance_buffer* buffer, int64_t index) {
  int64_t offset = 0;
  for (int axis = buffer->rank - 1; axis >= 0; index /= buffer->shape[axis--])
    offset += index % buffer->shape[axis] * buffer->strides[axis];
  return (char*)buffer->data + offset * buffer->element_bytes;
}

static int32_t integer(const radiance_buffer* buffer, int64_t index) { return *(int32_t*)address(buffer, index); }

/* With room for several f32 copies of so many elements. */
static context* open_context(int64_t elements) {
  return ggml_init((struct ggml_init_params){.mem_size = (16 << 20) + 32 * elements});
}

/* Copies `count` elements, from `first` on, to the place `to` in a dense tensor. */
static void copy_in(const radiance_buffer* buffer, int64_t first, int64_t count, tensor* dense, int64_t to) {
  const int width = buffer->element_bytes;
  for (int64_t i = 0; i < count; ++i) memcpy((char*)dense->data + (to + i) * width, address(buffer, first + i), width);
}

/* A vector or a matrix. */
static tensor* load(context* graph, const radiance_buffer* buffer) {
  const int64_t columns = buffer->shape[buffer->rank - 1];
  tensor* dense = ggml_new_tensor_2d(graph, type_of(buffer), columns, size_of(buffer) / columns);
  copy_in(buffer, 0, size_of(buffer), dense, 0);
  return dense;
}

static tensor* load_f32(context* graph, const radiance_buffer* buffer) {
  return ggml_cast(graph, load(graph, buffer), GGML_TYPE_F32);
}

/* Runs the graph, rounds its result once, and stores that from the element `first` on. */
static int finish(const radiance_call* call, context* graph, tensor* result, int64_t first) {
  const radiance_buffer* out = radiance_find_buffer(call, "out");
  tensor* rounded = ggml_cast(graph, result, type_of(out));
  struct ggml_cgraph* nodes = ggml_new_graph(graph);
  ggml_build_forward_expand(nodes, rounded);
  const enum ggml_status status = ggml_graph_compute_with_ctx(graph, nodes, 1);
  for (int64_t i = 0, count = ggml_nelements(rounded); i < count; ++i)
    memcpy(address(out, first + i), (char*)rounded->data + i * out->element_bytes, out->element_bytes);
  ggml_free(graph);
  return status == GGML_STATUS_SUCCESS ? RADIANCE_DONE
                                       : radiance_stop(call, RADIANCE_ERROR, ggml_status_to_string(status));
}

static int rmsnorm(const radiance_call* call) {
  const radiance_buffer* x = radiance_find_buffer(call, "x");
  context* graph = open_context(size_of(x));
  tensor* normalized = ggml_rms_norm(graph, load_f32(graph, x), (float)number(call, "eps"));
  return finish(call, graph, ggml_mul(graph, normalized, load_f32(graph, radiance_find_buffer(call, "weight"))), 0);
}

static int l2norm(const radiance_call* call) {
  const radiance_buffer* x = radiance_find_buffer(call, "x");
  context* graph = open_context(size_of(x));
  return finish(call, graph, ggml_l2_norm(graph, load_f32(graph, x), (float)number(call, "eps")), 0);
}

static int act_and_mul(const radiance_call* call) {
  const radiance_buffer* up = radiance_find_buffer(call, "up");
  context* graph = open_context(size_of(up));
  const bool is_silu = !strcmp(radiance_find_scalar(call, "activation")->word, "silu");
  tensor* gate = load_f32(graph, radiance_find_buffer(call, "gate"));
  return finish(call, graph, (is_silu ? ggml_swiglu_split : ggml_geglu_split)(graph, gate, load_f32(graph, up)), 0);
}

static int gemm(const radiance_call* call) {
  const radiance_buffer* x = radiance_find_buffer(call, "x");
  const radiance_buffer* weight = radiance_find_buffer(call, "weight");
  const radiance_buffer* bias = radiance_find_buffer(call, "bias");
  context* graph = open_context(size_of(x) + size_of(weight) + x->shape[0] * weight->shape[0]);
  tensor* products = ggml_mul_mat(graph, load(graph, weight), load_f32(graph, x));
  return finish(call, graph, bias ? ggml_add(graph, products, load_f32(graph, bias)) : products, 0);
}

/* ggml has no block tables, so a sequence's pages are put end to end. Gives [head_size, keys, heads]. */
static tensor* gather(const radiance_call* call, context* graph, const char* name, int64_t sequence, int64_t keys) {
  const radiance_buffer* cache = radiance_find_buffer(call, name);
  const radiance_buffer* table = radiance_find_buffer(call, "block_table");
  const int64_t page = cache->shape[1], row = cache->shape[2] * cache->shape[3];
  tensor* rows = ggml_new_tensor_3d(graph, type_of(cache), cache->shape[3], cache->shape[2], keys);
  for (int64_t key = 0; key < keys; ++key) {
    const int64_t block = integer(table, sequence * table->shape[1] + key / page);
    copy_in(cache, (block * page + key % page) * row, row, rows, key * row);
  }
  return ggml_permute(graph, rows, 0, 2, 1, 3);
}

static int attend(const radiance_call* call, int64_t sequence, int64_t first, int64_t tokens, int64_t keys) {
  const radiance_buffer* q = radiance_find_buffer(call, "q");
  const int64_t row = q->shape[1] * q->shape[2];
  context* graph = open_context((tokens + keys) * row + tokens * keys);
  tensor* queries = ggml_new_tensor_3d(graph, type_of(q), q->shape[2], q->shape[1], tokens);
  copy_in(q, first * row, tokens * row, queries, 0);
  tensor* mask = ggml_new_tensor_2d(graph, GGML_TYPE_F16, keys, tokens);
  for (int64_t i = 0; i < tokens * keys; ++i)
    ((ggml_fp16_t*)mask->data)[i] = ggml_fp32_to_fp16(i % keys <= keys - tokens + i / keys ? 0 : -INFINITY);
  tensor* out = ggml_flash_attn_ext(graph, ggml_permute(graph, ggml_cast(graph, queries, GGML_TYPE_F32), 0, 2, 1, 3),
                                    gather(call, graph, "k_cache", sequence, keys),
                                    gather(call, graph, "v_cache", sequence, keys), mask, (float)number(call, "scale"),
                                    0, (float)number(call, "softcap"));
  ggml_flash_attn_ext_set_prec(out, GGML_PREC_F32);
  return finish(call, graph, out, first * row);
}

static int attention(const radiance_call* call) {
  const radiance_buffer* bounds = radiance_find_buffer(call, "cu_seqlens");
  const radiance_buffer* lengths = radiance_find_buffer(call, "kv_lengths");
  int status = RADIANCE_DONE;
  for (int64_t n = 0; n < lengths->shape[0] && status == RADIANCE_DONE; ++n) {
    const int64_t first = integer(bounds, n), tokens = integer(bounds, n + 1) - first;
    if (tokens > 0 && integer(lengths, n) > 0) status = attend(call, n, first, tokens, integer(lengths, n));
  }
  return status;
}

#define PLAIN_ATTENTION "cache_dtype=dtype q_dtype=dtype causal=1 window=0 sinks=no lse=no"
#define KERNEL(NAME, OP, LAUNCH, SERVES) {.name = NAME, .op = OP, .backend = "host", .launch = LAUNCH, .serves = SERVES}

RADIANCE_KERNELS(KERNEL("ggml_rms_norm", "rmsnorm", rmsnorm, "residual=no weight_offset=0"),
                 KERNEL("ggml_l2_norm", "l2norm", l2norm, NULL),
                 KERNEL("ggml_swiglu", "act_and_mul", act_and_mul, "activation=silu gate_per=channel"),
                 KERNEL("ggml_geglu", "act_and_mul", act_and_mul, "activation=gelu_tanh gate_per=channel"),
                 KERNEL("ggml_mul_mat", "skinny_gemm", gemm, NULL),
                 KERNEL("ggml_flash_attn_bf16", "paged_attention", attention, "dtype=bf16 " PLAIN_ATTENTION),
                 KERNEL("ggml_flash_attn_f16", "paged_attention", attention, "dtype=f16 " PLAIN_ATTENTION))
