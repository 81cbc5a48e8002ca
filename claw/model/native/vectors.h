// The processor's vectors, for loops that the compiler does not vectorise well by itself.
#pragma once
#include "numbers.h"

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

template <class Lane, int WIDTH>
struct Lanes {
    typedef Lane Type __attribute__((vector_size(sizeof(Lane) * WIDTH)));
};
template <int WIDTH, class Lane = float>
using Vector = typename Lanes<Lane, WIDTH>::Type;

template <class To>
inline To from_bytes(const void* from) {
    To to;
    __builtin_memcpy(&to, from, sizeof to);
    return to;
}

inline Vector<LANES> load(const float* from) { return from_bytes<Vector<LANES>>(from); }
inline Vector<LANES> load(const BFloat16* from) {
    auto halves = from_bytes<Vector<LANES, uint16_t>>(from);
    return Vector<LANES>(__builtin_convertvector(halves, Vector<LANES, uint32_t>) << 16);
}

template <int WIDTH>
inline float sum_of_lanes(Vector<WIDTH> lanes) {
    using Half = Vector<WIDTH / 2>;
    if constexpr (WIDTH == 2) return lanes[0] + lanes[1];
    else return sum_of_lanes<WIDTH / 2>(from_bytes<Half>(&lanes) + from_bytes<Half>((Half*)&lanes + 1));
}
