// A layer's small operations. Each reads its rows once, where torch takes a pass through memory for every term.
#include "rows.h"

#include "kernels.h"

constexpr Int SHARED_FROM = 16384;  // numbers. Fewer are not worth waking the other threads for

extern "C" void rms_norm(int threads, Int rows, Int width, float epsilon, const Number* weight, const Number* inputs,
                         Number* outputs) {
#pragma omp parallel for num_threads(threads) if (rows * width >= SHARED_FROM)
    for (Int at = 0; at < rows * width; at += width) norm_row(width, epsilon, weight, inputs + at, outputs + at);
}

extern "C" void rms_norm_backward(int threads, Int rows, Int width, float epsilon, const Number* weight,
                                  const Number* inputs, const Number* output_grads, Number* input_grads) {
#pragma omp parallel for num_threads(threads) if (rows * width >= SHARED_FROM)
    for (Int at = 0; at < rows * width; at += width) {
        const Number *x = inputs + at, *dy = output_grads + at;
        float scale = inverse_rms(x, width, epsilon), along = 0;  // the gradient's part along x, which the norm undoes
#pragma omp simd reduction(+ : along)
        for (Int i = 0; i < width; i++) along += read(dy[i]) * read(weight[i]) * read(x[i]);
        along *= scale * scale / width;
#pragma omp simd
        for (Int i = 0; i < width; i++)
            write(input_grads[at + i], (read(dy[i]) * read(weight[i]) - along * read(x[i])) * scale);
    }
}

// From [rows, heads, width] with strides.
extern "C" void rotate(int threads, Int rows, Int heads, Int width, Int row_stride, Int head_stride, float direction,
                       const Number* cosines, const Number* sines, const Number* inputs, Number* outputs) {
#pragma omp parallel for num_threads(threads) if (rows * heads * width >= SHARED_FROM)
    for (Int row = 0; row < rows; row++)
        for (Int head = 0; head < heads; head++)
            rotate_row(width, direction, cosines + row * width, sines + row * width,
                       inputs + row * row_stride + head * head_stride, outputs + (row * heads + head) * width);
}

extern "C" void swiglu(int threads, Int count, const Number* gates, const Number* values, Number* outputs) {
#pragma omp parallel for simd num_threads(threads) if (parallel : count >= SHARED_FROM)
    for (Int i = 0; i < count; i++) write(outputs[i], gated(read(gates[i]), read(values[i])));
}

extern "C" void swiglu_backward(int threads, Int count, const Number* gates, const Number* values,
                                const Number* output_grads, Number* gate_grads, Number* value_grads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : count >= SHARED_FROM)
    for (Int i = 0; i < count; i++) {
        float gate = read(gates[i]), open = sigmoid(gate), grad = read(output_grads[i]) * open;
        write(gate_grads[i], grad * read(values[i]) * (1 + gate * (1 - open)));
        write(value_grads[i], grad * gate);
    }
}
