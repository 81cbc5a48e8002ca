// The kernels that layer.cpp calls. The files that define them include this too, so the compiler compares the two.
#pragma once
#include "numbers.h"

extern "C" {
void frozen_product(int threads, Int rows, Int in, Int out, float* inputs, const uint32_t* weight, float* bias,
                    float* outputs);
void lora(int threads, Int rows, Int in, Int rank, Int out, Number* inputs, float* down, float* up, float* narrow,
          Number* outputs);
void rms_norm(int threads, Int rows, Int width, float epsilon, const Number* weight, const Number* inputs,
              Number* outputs);
}
