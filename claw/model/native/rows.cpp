// A layer's small operations. Each reads its rows once, where torch takes a pass through memory for every term.
#include <cmath>

#include "kernels.h"

constexpr Int SHARED_FROM = 16384;  // numbers. Fewer are not worth waking the other threads for

static float inverse_rms(const Number* x, Int width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Int i = 0; i < width; i++) squares += read(x[i]) * read(x[i]);
    return 1 / std::sqrt(squares / width + epsilon);
}

extern "C" void rms_norm(int threads, Int rows, Int width, float epsilon, const Number* weight, const Number* inputs,
                         Number* outputs) {
#pragma omp parallel for num_threads(threads) if (rows * width >= SHARED_FROM)
    for (Int at = 0; at < rows * width; at += width) {
        float scale = inverse_rms(inputs + at, width, epsilon);
#pragma omp simd
        for (Int i = 0; i < width; i++) write(outputs[at + i], read(inputs[at + i]) * scale * read(weight[i]));
    }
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

// Rotary position embeddings, from [rows, heads, width] with strides. `direction` is -1 for the backward pass.
extern "C" void rotate(int threads, Int rows, Int heads, Int width, Int row_stride, Int head_stride, float direction,
                       const Number* cosines, const Number* sines, const Number* inputs, Number* outputs) {
#pragma omp parallel for num_threads(threads) if (rows * heads * width >= SHARED_FROM)
    for (Int row = 0; row < rows; row++)
        for (Int head = 0, half = width / 2; head < heads; head++) {
            const Number* x = inputs + row * row_stride + head * head_stride;
            Number* y = outputs + (row * heads + head) * width;
#pragma omp simd
            for (Int i = 0; i < half; i++) {
                float cos = read(cosines[row * width + i]), sin = read(sines[row * width + i]) * direction;
                float first = read(x[i]), second = read(x[half + i]);  // y may be x
                write(y[i], first * cos - second * sin);
                write(y[half + i], second * cos + first * sin);
            }
        }
}

extern "C" void swiglu(int threads, Int count, const Number* gates, const Number* values, Number* outputs) {
#pragma omp parallel for simd num_threads(threads) if (parallel : count >= SHARED_FROM)
    for (Int i = 0; i < count; i++) write(outputs[i], read(gates[i]) * sigmoid(read(gates[i])) * read(values[i]));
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
