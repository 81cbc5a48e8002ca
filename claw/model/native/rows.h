// A layer's small operations, on one row. The output may be the input.
#pragma once
#include <cmath>

#include "numbers.h"

inline float inverse_rms(const Number* x, Int width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Int i = 0; i < width; i++) squares += read(x[i]) * read(x[i]);
    return 1 / std::sqrt(squares / width + epsilon);
}

inline void norm_row(Int width, float epsilon, const Number* weight, const Number* x, Number* y) {
    const float scale = inverse_rms(x, width, epsilon);
#pragma omp simd
    for (Int i = 0; i < width; i++) write(y[i], read(x[i]) * scale * read(weight[i]));
}

// Rotary position embeddings. `direction` is -1 for the backward pass.
inline void rotate_row(Int width, float direction, const Number* cosines, const Number* sines, const Number* x,
                       Number* y) {
    const Int half = width / 2;
#pragma omp simd
    for (Int i = 0; i < half; i++) {
        float cos = read(cosines[i]), sin = read(sines[i]) * direction, first = read(x[i]), second = read(x[half + i]);
        write(y[i], first * cos - second * sin);
        write(y[half + i], second * cos + first * sin);
    }
}

inline float gated(float gate, float value) { return gate * sigmoid(gate) * value; }
