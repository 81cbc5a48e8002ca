// outputs += inputs @ down @ up, a few rows at a time, so that each row is read from memory once.
#include <omp.h>

#include "kernels.h"
#include "multiply.h"

constexpr Int TILE_ROWS = 48;

// Some rows of a tensor, in float. If it is stored so, they are the tensor itself.
struct Rows : Matrix {
    static constexpr bool COPIED = sizeof(Number) != sizeof(float);
    Number* tensor;
    Buffer buffer;

    Rows(Number* tensor, Int width) : Matrix{nullptr, width}, tensor(tensor), buffer(COPIED * TILE_ROWS, width) {}
    void move_to(Int row) { data = COPIED ? buffer.data : (float*)tensor + row * row_stride; }
    void load(Int row, Int count) {
        move_to(row);
        if (COPIED) copy(data, tensor + row * row_stride, count * row_stride);
    }
    void store(Int row, Int count) {
        if (COPIED) copy(tensor + row * row_stride, data, count * row_stride);
    }
};

// Calls `work` on this thread's share of the rows, a tile at a time.
template <class Work>
void for_own_tiles(Int rows, Work work) {
    Int share = (rows + omp_get_num_threads() - 1) / omp_get_num_threads(), first = share * omp_get_thread_num();
    for (Int row = first, end = std::min(rows, first + share); row < end; row += TILE_ROWS)
        work(row, std::min(TILE_ROWS, end - row));
}

extern "C" void lora(int threads, Int rows, Int in, Int rank, Int out, Number* inputs, float* down, float* up,
                     float* narrow, Number* outputs) {
#pragma omp parallel num_threads(threads)
    {
        Rows x(inputs, in), y(outputs, out);
        prefetch(up, rank * out);  // it is read in strips, which the processor does not foresee
        for_own_tiles(rows, [&](Int row, Int count) {
            Matrix between{narrow + row * rank, rank};
            x.load(row, count);
            y.load(row, count);
            multiply(between, x, {down, rank}, count, in, rank, false);
            multiply(y, between, {up, out}, count, rank, out, true);
            y.store(row, count);
        });
    }
}

// `down` is [rank, in] here, and `up` is [out, rank]. Each thread sums its own [rank, in + out] of `matrix_grads`.
extern "C" void lora_backward(int threads, Int rows, Int in, Int rank, Int out, Number* inputs, float* down, float* up,
                              float* narrow, Number* output_grads, Number* input_grads, float* matrix_grads) {
#pragma omp parallel num_threads(threads)
    {
        Rows x(inputs, in), dx(input_grads, in), dy(output_grads, out);
        Buffer narrow_grad(TILE_ROWS, rank);
        Matrix sums{matrix_grads + omp_get_thread_num() * rank * (in + out), in + out};
        for_own_tiles(rows, [&](Int row, Int count) {
            x.load(row, count);
            dy.load(row, count);
            dx.move_to(row);
            multiply(narrow_grad, dy, {up, rank}, count, out, rank, false);
            multiply(sums.from(0, in), Matrix{narrow + row * rank, rank}.transposed(), dy, rank, count, out, true);
            prefetch(x.data, count * in);  // the next product reads it in strips
            multiply(sums, narrow_grad.transposed(), x, rank, count, in, true);
            multiply(dx, narrow_grad, {down, in}, count, rank, in, false);
            dx.store(row, count);
        });
    }
}
