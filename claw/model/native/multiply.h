// A product of matrices that are small enough to stay in a core's cache. BLAS would spend longer packing them.
#pragma once
#include <memory>

#include "vectors.h"

struct Matrix {
    float* data;
    Int row_stride, column_stride = 1;

    float& operator()(Int row, Int column) const { return data[row * row_stride + column * column_stride]; }
    Matrix from(Int row, Int column) const { return {&(*this)(row, column), row_stride, column_stride}; }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// A matrix with memory of its own.
struct Buffer : Matrix {
    Int size;
    std::unique_ptr<float[]> memory;

    Buffer(Int rows, Int columns) : Matrix{nullptr, columns}, size(rows * columns), memory(new float[size + 16]) {
        data = memory.get() + -uintptr_t(memory.get()) % 64 / sizeof(float);  // at the start of a cache line
    }
    void clear() { std::fill_n(data, size, 0.f); }
};

constexpr int MOST_VECTORS = LANES == 16 ? 4 : 2;  // AVX-512 has twice the registers

// Sums ROWS x VECTORS vectors of the result in registers.
template <int ROWS, int VECTORS, int WIDTH>
inline void multiply_tile(Matrix out, Matrix left, Matrix right, Int inner, bool add) {
    typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
    Vector sums[ROWS][VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] = add ? ((Vector*)&out(i / VECTORS, 0))[i % VECTORS] : Vector{};
    for (Int k = 0; k < inner; k++)
#pragma GCC unroll 32
        for (int i = 0; i < ROWS * VECTORS; i++)
            sums[i / VECTORS][i % VECTORS] += left(i / VECTORS, k) * ((Vector*)&right(k, 0))[i % VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++)
        ((Vector*)&out(i / VECTORS, 0))[i % VECTORS] = sums[i / VECTORS][i % VECTORS];
}

// out = left @ right, or with `add`, out += left @ right. Only `left` may be transposed.
template <int VECTORS = MOST_VECTORS, int WIDTH = LANES>
void multiply(Matrix out, Matrix left, Matrix right, Int rows, Int inner, Int columns, bool add) {
    constexpr int ROWS = VECTORS == MOST_VECTORS ? 6 : 8;
    Int column = 0;
    for (; column + VECTORS * WIDTH <= columns; column += VECTORS * WIDTH) {
        Matrix strip = right.from(0, column);
        Int row = 0;
        for (; row + ROWS <= rows; row += ROWS)
            multiply_tile<ROWS, VECTORS, WIDTH>(out.from(row, column), left.from(row, 0), strip, inner, add);
        for (; row + 4 <= rows; row += 4)
            multiply_tile<4, VECTORS, WIDTH>(out.from(row, column), left.from(row, 0), strip, inner, add);
        for (; row + 2 <= rows; row += 2)
            multiply_tile<2, VECTORS, WIDTH>(out.from(row, column), left.from(row, 0), strip, inner, add);
        if (row < rows) multiply_tile<1, VECTORS, WIDTH>(out.from(row, column), left.from(row, 0), strip, inner, add);
    }
    if constexpr (WIDTH > 1)
        if (column < columns)  // the rest in narrower strips
            multiply<std::max(VECTORS - 1, 1), (VECTORS > 1 ? WIDTH : WIDTH > 4 ? 4 : 1)>(
                out.from(0, column), left, right.from(0, column), rows, inner, columns - column, add);
}
