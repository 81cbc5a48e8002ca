// Attention for nodes on different branches, as in decoding. Each reads the keys and values of its own path.
//
// The heads that share a key head are its rows. They are too few to fill a vector, so vectors run along a head's width.
#include <cmath>
#include <vector>

#include "attention.h"
#include "multiply.h"

constexpr int GROUP = 4;   // of keys, which every row reads before the next are loaded
constexpr int AHEAD = 8;   // keys that are being fetched. A path lies scattered, so the processor cannot foresee it

struct Group {
    const Number* at[GROUP];

    Group(const Heads& heads, Int head, const Int* nodes) {
        for (int k = 0; k < GROUP; k++)
            at[k] = heads.at(head, nodes[k]), prefetch(heads.at(head, nodes[k + AHEAD]), heads.width);
    }

    void dot(const float* query, Int width, float* products) const {
        Vector<LANES> sums[GROUP] = {};
        Int i = 0;
        for (; i + LANES <= width; i += LANES)
#pragma GCC unroll 4
            for (int k = 0; k < GROUP; k++) sums[k] += load(query + i) * load(at[k] + i);
#pragma GCC unroll 4
        for (int k = 0; k < GROUP; k++) products[k] = sum_of_lanes<LANES>(sums[k]);
        for (; i < width; i++)
            for (int k = 0; k < GROUP; k++) products[k] += query[i] * read(at[k][i]);
    }

    void add_weighted(const float* weights, Int width, float* sums) const {
        const float a = weights[0], b = weights[1], c = weights[2], d = weights[3];
#pragma omp simd
        for (Int i = 0; i < width; i++)
            sums[i] = sums[i] + a * read(at[0][i]) + b * read(at[1][i]) + c * read(at[2][i]) + d * read(at[3][i]);
    }
};

// Turns products into weights that are not yet divided by their total. Returns it, and the score that has weight 1.
static std::pair<float, float> soften(const Problem& p, Int head, float* scores, Int count) {
    const float scale = p.scale, cap = p.cap;
    if (cap)
#pragma omp simd
        for (Int k = 0; k < count; k++) scores[k] = (2 * sigmoid(scores[k] * (2 * scale / cap)) - 1) * (cap / scale);
    float highest = p.sinks ? p.sinks[head] : UNSEEN, total = 0;
#pragma omp simd reduction(max : highest)
    for (Int k = 0; k < count; k++) highest = larger(highest, scores[k] *= scale);
#pragma omp simd reduction(+ : total)
    for (Int k = 0; k < count; k++) total += scores[k] = exp_of_negative(scores[k] - highest);
    std::fill_n(scores + count, GROUP, 0.f);  // for the rest of the last group
    return {total + (p.sinks ? exp_of_negative(p.sinks[head] - highest) : 0), highest};
}

void attend_by_node(const Problem& p) {
    const Int longest = *std::max_element(p.depths + p.first, p.depths + p.first + p.count) + 1;
    const Int width = p.keys.width, value_width = p.values.width, rows = p.sharing;
    Buffer queries(rows, width), scores(rows, longest + GROUP), sums(rows, value_width);
    std::vector<Int> path(longest + GROUP + AHEAD);
    std::vector<float> totals(rows);
#pragma omp for schedule(static) nowait
    for (Int job = 0; job < p.kv_heads * p.count; job++) {
        const Int kv_head = job / p.count, node = job % p.count, head = kv_head * rows;
        const Int count = std::min(p.depths[p.first + node] + 1, p.window ? p.window : longest);
        for (Int k = 0, key = p.first + node; k < count; key = p.parents[key]) path[k++] = key;
        std::fill_n(&path[count], GROUP + AHEAD, path[0]);

        for (Int row = 0; row < rows; row++) copy(&queries(row, 0), p.queries.at(head + row, node), width);
        for (Int k = 0; k < count; k += GROUP) {
            const Group keys(p.keys, kv_head, &path[k]);
            for (Int row = 0; row < rows; row++) keys.dot(&queries(row, 0), width, &scores(row, k));
        }
        for (Int row = 0; row < rows; row++) {
            auto [total, highest] = soften(p, head + row, &scores(row, 0), count);
            totals[row] = total, p.log_sums[job * rows + row] = highest + std::log(total);
        }
        sums.clear();
        for (Int k = 0; k < count; k += GROUP) {
            const Group values(p.values, kv_head, &path[k]);
            for (Int row = 0; row < rows; row++) values.add_weighted(&scores(row, k), value_width, &sums(row, 0));
        }
        for (Int row = 0; row < rows; row++) {
            Number* output = p.outputs.at(head + row, node);
            const float *sum = &sums(row, 0), share = 1 / totals[row];
#pragma omp simd
            for (Int i = 0; i < value_width; i++) write(output[i], sum[i] * share);
        }
    }
}
