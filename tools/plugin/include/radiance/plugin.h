/* The plug-in ABI of radiance-oracle. A plug-in is a shared library that defines radiance_plugin_entry and links
 * nothing of the oracle. This header is C99; radiance/plugin.hpp is a C++ layer over it. */
#ifndef RADIANCE_PLUGIN_H
#define RADIANCE_PLUGIN_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): C has none of the alternatives. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises whenever a struct below changes. */
#define RADIANCE_PLUGIN_ABI 1

/* One operand, named and shaped as `radiance-diff ops OP` says. A state is updated in place. */
typedef struct radiance_buffer {
  const char* name;
  void* data;        /* The first element, in the memory of the kernel's back end. It may be unaligned for vectors. */
  const char* dtype; /* "bf16", "f16", "f32", "e4m3fn", "e2m1x2", "i32", "bool", ... */
  int32_t element_bytes;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In elements. */
} radiance_buffer;

/* One parameter of the op. Every one is present. */
typedef struct radiance_scalar {
  const char* name;
  const char* word; /* "silu", "1e-06" */
  double number;    /* NaN if the word is not a number. */
} radiance_scalar;

/* The arguments of one call. The descriptions last until the function returns; the memory that they describe lasts
 * until the stream has run the work. */
typedef struct radiance_call {
  const radiance_buffer* buffers; /* Without the optional operands that are absent. */
  size_t buffer_count;
  const radiance_scalar* scalars;
  size_t scalar_count;
  void* stream;  /* A cudaStream_t or a hipStream_t; NULL on the host. */
  void* scratch; /* Dirty, aligned to 256 bytes, and as large as scratch_bytes asked. */
  void* user;    /* The kernel's own pointer. */
  char* message; /* For the reason of a decline or an error. */
  size_t message_size;
} radiance_call;

enum {
  RADIANCE_DONE = 0,
  RADIANCE_DECLINED = 1, /* The kernel does not serve this call, and touched nothing. Neither a pass nor a failure. */
  RADIANCE_ERROR = 2     /* The case fails. */
};

/* The first four fields are required; the others may be NULL. */
typedef struct radiance_kernel {
  const char* name;    /* Letters, digits and any of _-./: */
  const char* op;      /* One that `radiance-diff ops` lists. */
  const char* backend; /* Whose pointers `launch` takes: "host", "cuda" or "hip". */
  /* On a GPU: enqueues any number of launches on the call's stream, without waiting. On the host: does the work. */
  int (*launch)(const radiance_call* call);
  /* Stores the bytes of scratch that the call needs. It must not touch the buffers' data. */
  int (*scratch_bytes)(const radiance_call* call, int64_t* bytes);
  const char* serves; /* What cases keep to: "dtype=bf16 dtype=f16 null_slot=-1 where=k%64==0". */
  const char* recipe; /* The only arithmetic to accept: "round-products". By default, any that is mainstream. */
  const char* laws;   /* The laws that the kernel claims, separated by spaces. */
  void* user;
} radiance_kernel;

typedef struct radiance_plugin {
  uint32_t abi; /* RADIANCE_PLUGIN_ABI. It is the first field in every version. */
  const radiance_kernel* kernels;
  size_t kernel_count;
  const char* error; /* If not NULL, why the plug-in cannot be used. */
} radiance_plugin;

/* What a plug-in defines. The result, and all that it points to, must stay valid. It must not start the GPU runtime. */
__attribute__((visibility("default"))) const radiance_plugin* radiance_plugin_entry(void);

/* Defines radiance_plugin_entry from the initialisers of one or more radiance_kernel. */
#define RADIANCE_KERNELS(...)                                                                                  \
  const radiance_plugin* radiance_plugin_entry(void) {                                                         \
    static const radiance_kernel kernels[] = {__VA_ARGS__};                                                    \
    static const radiance_plugin plugin = {RADIANCE_PLUGIN_ABI, kernels, sizeof kernels / sizeof *kernels, 0}; \
    return &plugin;                                                                                            \
  }

/* NULL if the operand is absent. */
static inline const radiance_buffer* radiance_find_buffer(const radiance_call* call, const char* name) {
  for (size_t i = 0; i < call->buffer_count; ++i) {
    if (strcmp(call->buffers[i].name, name) == 0) return &call->buffers[i];
  }
  return NULL;
}

/* NULL if the op has no such parameter. */
static inline const radiance_scalar* radiance_find_scalar(const radiance_call* call, const char* name) {
  for (size_t i = 0; i < call->scalar_count; ++i) {
    if (strcmp(call->scalars[i].name, name) == 0) return &call->scalars[i];
  }
  return NULL;
}

/* return radiance_stop(call, RADIANCE_DECLINED, "128 channels only"); */
static inline int radiance_stop(const radiance_call* call, int status, const char* reason) {
  snprintf(call->message, call->message_size, "%s", reason);
  return status;
}

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
