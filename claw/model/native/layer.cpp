// A whole Llama-like layer without gradients. It gives what FusedLayer in fused.py gives, by the same kernels.
#include "attention.h"
#include "kernels.h"
#include "multiply.h"
#include "rows.h"

struct Projection {  // as in layer.py
    Int in, out;
    const uint32_t* strips;
    float* bias;
    Int rank;
    float *down, *up;

    void operator()(int threads, Int rows, float* inputs, float* outputs) const {
        frozen_product(threads, rows, in, out, inputs, strips, bias, outputs);
        if (rank) lora(threads, rows, in, rank, out, inputs, down, up, Buffer(rows, rank).data, outputs);
    }
};

struct Layer {  // as in layer.py
    Int heads, kv_heads;
    float scale, residual_scale, epsilon;
    const float *first_norm, *second_norm, *query_norm, *key_norm;  // the last two may be null
    Projection qkv, output, narrow, gates, values;  // without `values`, each row of `gates` ends with them
};

static void add_residual(int threads, Int count, const float* residual, float scale, float* outputs) {
#pragma omp parallel for simd num_threads(threads)
    for (Int i = 0; i < count; i++) outputs[i] = residual[i] + scale * outputs[i];
}

// Normalises and rotates a row's queries and keys, and stores its keys and values.
static void prepare_heads(const Layer& l, const Problem& p, Int row, const float* cosines, const float* sines) {
    const Int width = p.keys.width;
    for (Int head = 0; head < l.heads + l.kv_heads; head++) {
        float* x = p.queries.at(head, row);  // the keys follow the queries, and the values follow them
        if (l.query_norm) norm_row(width, l.epsilon, head < l.heads ? l.query_norm : l.key_norm, x, x);
        if (cosines) rotate_row(width, 1, cosines + row * width, sines + row * width, x, x);
    }
    for (Int head = 0; head < l.kv_heads; head++) {
        copy(p.keys.at(head, p.first + row), p.queries.at(l.heads + head, row), width);
        copy(p.values.at(head, p.first + row), p.queries.at(l.heads + l.kv_heads + head, row), width);
    }
}

static void feed_forward(int threads, const Layer& l, Int rows, float* states, float* outputs) {
    const Int hidden = l.narrow.out, inner = l.narrow.in;
    Buffer normed(rows, hidden), wide(rows, 2 * inner), products(rows, inner);
    const Matrix gates{wide.data, l.gates.out}, values{wide.data + (l.values.out ? rows : 1) * inner, l.gates.out};
    rms_norm(threads, rows, hidden, l.epsilon, l.second_norm, states, normed.data);
    l.gates(threads, rows, normed.data, gates.data);
    if (l.values.out) l.values(threads, rows, normed.data, values.data);
#pragma omp parallel for num_threads(threads)
    for (Int row = 0; row < rows; row++) {
        float *gate = &gates(row, 0), *value = &values(row, 0), *product = &products(row, 0);
#pragma omp simd
        for (Int i = 0; i < inner; i++) product[i] = gated(gate[i], value[i]);
    }
    l.narrow(threads, rows, products.data, outputs);
    add_residual(threads, rows * hidden, states, l.residual_scale, outputs);
}

// `keys` and `values` are [kv_heads, room, width].
extern "C" void whole_layer(int threads, const Layer& l, const Int* parents, const Int* depths, Int first, Int rows,
                            Int window, Int room, float* keys, float* values, const float* cosines, const float* sines,
                            float* states, float* outputs) {
    const Int hidden = l.qkv.in, width = l.output.in / l.heads;
    Buffer normed(rows, hidden), projected(rows, l.qkv.out), attended(rows, l.output.in), middle(rows, hidden);
    Buffer log_sums(rows, l.heads);
    const Problem p{parents, depths, first, rows, l.kv_heads, l.heads / l.kv_heads, window, l.scale, 0, nullptr,
                    {projected.data, width, l.qkv.out, width}, {keys, room * width, width, width},
                    {values, room * width, width, width}, {attended.data, width, l.output.in, width}, log_sums.data};
    rms_norm(threads, rows, hidden, l.epsilon, l.first_norm, states, normed.data);
    l.qkv(threads, rows, normed.data, projected.data);
#pragma omp parallel for num_threads(threads)
    for (Int row = 0; row < rows; row++) prepare_heads(l, p, row, cosines, sines);
    attention(threads, &p);
    l.output(threads, rows, attended.data, middle.data);
    add_residual(threads, rows * hidden, states, l.residual_scale, middle.data);
    feed_forward(threads, l, rows, middle.data, outputs);
}
