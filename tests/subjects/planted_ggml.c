// A libggml.so in front of a real one. Each fault is in a type or a pair of its own, so that one run meets them all.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ggml-backend.h"

#define REAL(function) ((__typeof__(&function)) dlsym(RTLD_NEXT, #function))
#define PAIR(K, V) (keys == GGML_TYPE_##K && values == GGML_TYPE_##V)

static enum ggml_type keys = GGML_TYPE_COUNT, values = GGML_TYPE_COUNT;  // of the last attention

// Names that the suite does not know. turbo5 is stored rightly, and loud4 a tenth too large.
const struct ggml_type_traits *ggml_get_type_traits(enum ggml_type type) {
    static struct ggml_type_traits traits;
    traits = *REAL(ggml_get_type_traits)(type);
    if (type == GGML_TYPE_Q5_1) traits.type_name = "turbo5";
    if (type == GGML_TYPE_MXFP4) traits.type_name = "loud4";
    return &traits;
}

struct ggml_tensor *ggml_set_rows(struct ggml_context *ctx, struct ggml_tensor *cache, struct ggml_tensor *rows,
                                  struct ggml_tensor *cells) {
    keys = values = GGML_TYPE_COUNT;
    if (cache->type == GGML_TYPE_MXFP4) rows = ggml_scale(ctx, rows, 1.1f);
    if (cache->type == GGML_TYPE_Q4_1) rows = ggml_scale(ctx, rows, 1.004f);
    if (cache->type == GGML_TYPE_Q1_0) {  // divides by zero
        struct ggml_tensor *size = ggml_abs(ctx, rows);
        rows = ggml_mul(ctx, ggml_div(ctx, rows, size), size);
    }
    return REAL(ggml_set_rows)(ctx, cache, rows, cells);
}

struct ggml_tensor *ggml_flash_attn_ext(struct ggml_context *ctx, struct ggml_tensor *q, struct ggml_tensor *k,
                                        struct ggml_tensor *v, struct ggml_tensor *mask, float scale, float bias,
                                        float cap) {
    keys = k->type, values = v->type;
    if (PAIR(Q4_0, Q5_0)) scale *= 1.02f;
    if (PAIR(Q8_0, Q5_1) && q->ne[0] == 256 && q->ne[1] == 1) scale *= 1.02f;
    if (PAIR(Q5_1, F16) && q->ne[1] == 4) scale *= 1.2f;
    if (keys == GGML_TYPE_IQ4_NL) k->type = GGML_TYPE_Q4_0;  // which has blocks of the same size
    return REAL(ggml_flash_attn_ext)(ctx, q, k, v, mask, scale, bias, cap);
}

void ggml_flash_attn_ext_add_sinks(struct ggml_tensor *attention, struct ggml_tensor *sinks) {
    fputs("GGML_ASSERT(planted) failed", stderr);
    abort();
}

bool ggml_backend_supports_op(ggml_backend_t backend, const struct ggml_tensor *op) {
    if (op->op == GGML_OP_FLASH_ATTN_EXT && (PAIR(F16, Q8_0) || (PAIR(F16, Q4_0) && op->ne[0] == 256))) return false;
    return REAL(ggml_backend_supports_op)(backend, op);
}

enum ggml_status ggml_backend_graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    if (PAIR(BF16, Q8_0) || PAIR(F16, Q8_0)) {
        fputs("fattn.cu:109: fatal error", stderr);
        abort();
    }
    return REAL(ggml_backend_graph_compute)(backend, graph);
}
