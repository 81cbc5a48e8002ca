// What the attention kernels are given.
#pragma once
#include "numbers.h"

constexpr float UNSEEN = -1e30;  // as a score. Unlike infinity, it can be subtracted from itself

struct Heads {  // [heads, nodes, width]
    Number* data;
    Int head_stride, node_stride, width;

    Number* at(Int head, Int node) const { return data + head * head_stride + node * node_stride; }
};

struct Problem {  // as in attention.py
    const Int *parents, *depths;
    Int first, count, kv_heads, sharing, window;
    float scale, cap;
    const float* sinks;
    Heads queries, keys, values, outputs;
    float* log_sums;  // [kv_heads, count * sharing], of the softmax's denominators
};

extern "C" void attention(int threads, const Problem* p);
void attend_by_node(const Problem& p);
