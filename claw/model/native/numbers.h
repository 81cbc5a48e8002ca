// The model's numbers are stored as NUMBER, which is float or BFloat16. All arithmetic is in float.
#pragma once
#include <algorithm>
#include <cstdint>

using Int = int64_t;

union Word {
    float value;
    uint32_t bits;
};
inline float from_bits(uint32_t bits) { return Word{.bits = bits}.value; }
inline uint32_t bits_of(float value) { return Word{.value = value}.bits; }

enum class BFloat16 : uint16_t {};
using Number = NUMBER;

inline float read(float stored) { return stored; }
inline float read(BFloat16 stored) { return from_bits(uint32_t(stored) << 16); }

inline void write(float& stored, float value) { stored = value; }
inline void write(BFloat16& stored, float value) {
    uint32_t bits = bits_of(value);
    stored = BFloat16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);  // to the nearest, and a tie to the even one
}

template <class To, class From>
inline void copy(To* to, const From* from, Int count) {
#pragma omp simd
    for (Int i = 0; i < count; i++) write(to[i], read(from[i]));
}

template <class Stored>
inline void prefetch(const Stored* from, Int count) {
    for (Int i = 0; i < count; i += 64 / sizeof(Stored)) __builtin_prefetch(from + i, 0, 2);
}

inline float larger(float a, float b) { return a < b ? b : a; }  // std::max takes references, and is not vectorised

// e^x for x <= 0. Unlike libm's it is vectorised, and it gives 0 where products could be subnormal, which is slow.
inline float exp_of_negative(float x) {
    const float round = 3 << 22;  // adding this leaves a whole number, in the lowest bits
    float shifted = x * 1.44269504f + round, twos = shifted - round;
    float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts, of which the first is exact
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return x < -50 ? 0 : series * from_bits((bits_of(shifted) + 127) << 23);
}

inline float sigmoid(float x) {
    float small = exp_of_negative(-__builtin_fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}
