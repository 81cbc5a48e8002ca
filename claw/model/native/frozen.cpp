// outputs = inputs @ weight.T + bias in float, for a frozen weight that bf16 holds exactly.
//
// The weight is packed in strips of 16 outputs, and widened in registers. The inputs are read where they lie.
#include "kernels.h"
#include "multiply.h"

constexpr Int STRIP = 16, TILE_ROWS = 6;             // AVX2's registers hold one such tile
constexpr Int BLOCK_ROWS = 48, BLOCK_INPUTS = 1024;  // of the inputs, which stay in a core's cache

typedef float Floats __attribute__((vector_size(2 * STRIP), aligned(4), may_alias));
typedef uint32_t Pairs __attribute__((vector_size(2 * STRIP), aligned(4), may_alias));  // of outputs i and i + 8

// Fetches the next strip a little with each product. In one burst, the fetches would stall them.
struct Prefetcher {
    uintptr_t address;
    Int pace;

    void advance() { __builtin_prefetch((void*)address, 0, 2), address += pace; }
};

// out = start + in @ strip
template <int ROWS = TILE_ROWS>
inline void multiply_strip(Matrix out, Matrix start, Matrix in, const Pairs* strip, Int rows, Int inner,
                           Prefetcher& next) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return multiply_strip<ROWS - 1>(out, start, in, strip, rows, inner, next);
    Floats sums[ROWS][2];
#pragma GCC unroll 32
    for (int i = 0; i < 2 * ROWS; i++) sums[i / 2][i % 2] = ((Floats*)&start(i / 2, 0))[i % 2];
    for (Int k = 0; k < inner; k++) {
        next.advance();
        Floats first = Floats(strip[k] << 16), second = Floats(strip[k] & 0xffff0000);
#pragma GCC unroll 32
        for (int row = 0; row < ROWS; row++) sums[row][0] += in(row, k) * first, sums[row][1] += in(row, k) * second;
    }
#pragma GCC unroll 32
    for (int i = 0; i < 2 * ROWS; i++) ((Floats*)&out(i / 2, 0))[i % 2] = sums[i / 2][i % 2];
}

// A length, cut into nearly equal parts.
struct Parts {
    Int length, count;

    Parts(Int length, Int at_most) : length(length), count((length + at_most - 1) / at_most) {}
    Int start(Int part) const { return part * length / count; }
    Int size(Int part) const { return start(part + 1) - start(part); }
};

extern "C" void frozen_product(int threads, Int rows, Int in, Int out, float* inputs, const uint32_t* weight,
                               float* bias, float* outputs) {
    const Matrix x{inputs, in}, y{outputs, out}, biases{bias, 0};
    const Int strips = out / STRIP;
    const Parts blocks(rows, BLOCK_ROWS), terms(in, BLOCK_INPUTS);
#pragma omp parallel num_threads(threads)
    for (Int term = 0; term < terms.count; term++)
#pragma omp for schedule(static) nowait  // a static schedule gives a thread the same outputs for each term
        for (Int job = 0; job < blocks.count * strips; job++) {
            const Int block = job / strips, column = job % strips * STRIP, first = terms.start(term);
            const Parts tiles(blocks.size(block), TILE_ROWS);
            const Pairs* strip = (const Pairs*)weight + job % strips * in + first;
            Prefetcher next{uintptr_t(strip + in), (Int(sizeof(Pairs)) + tiles.count - 1) / tiles.count};
            for (Int tile = 0; tile < tiles.count; tile++) {
                const Int row = blocks.start(block) + tiles.start(tile);
                multiply_strip(y.from(row, column), (term ? y : biases).from(row, column), x.from(row, first), strip,
                               tiles.size(tile), terms.size(term), next);
            }
        }
}
