// No intrinsics: the compiler lowers these vectors to whatever the baseline processor has.
#include "kernel.h"

#define LANES 4
#include "vectors.h"

namespace {

typedef int8_t SignedBytes __attribute__((vector_size(LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));
typedef uint16_t HalfWords __attribute__((vector_size(2 * LANES)));

constexpr uint32_t kFp16Infinity = 0x7c00, kFp16Nan = 0x7e00, kFp16SmallestNormal = 0x0400;
constexpr uint32_t kExponentBiasGap = (127 - 15) << 23;
constexpr int kMantissaGap = 23 - 10;
// Floats from 0.5 on are as far apart as fp16's denormals, so adding or subtracting it converts those.
constexpr uint32_t kOneHalf = 0x3f000000;

Floats square_root(Floats values) {
    for (int lane = 0; lane < LANES; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
    return values;
}

// Floats near 1.5 * 2^23 are whole numbers, and count up in their bits.
Ints nearest_integers(Floats values) { return (Ints)((Words)(values + 0x1.8p23f) - bit_cast<uint32_t>(0x1.8p23f)); }

Ints load_int8(const void* from) { return __builtin_convertvector(load<SignedBytes>(from), Ints); }
Words load_uint8(const void* from) { return __builtin_convertvector(load<Bytes>(from), Words); }
Words load_uint16(const void* from) { return __builtin_convertvector(load<HalfWords>(from), Words); }
void store_high_16_bits(void* to, Words words) { store(to, __builtin_convertvector(words >> 16, HalfWords)); }

INLINE void store_clamped(void* to, const Ints (&values)[kGroup], int32_t lowest) {
    for (int i = 0; i < kGroup; ++i) {
        const Ints clamped = smaller(larger(values[i], Ints{} + lowest), Ints{} + lowest + 255);
        store((char*)to + i * LANES, __builtin_convertvector(clamped, Bytes));
    }
}

void store_int8(void* to, const Ints (&values)[kGroup]) { store_clamped(to, values, -128); }
void store_uint8(void* to, const Ints (&values)[kGroup]) { store_clamped(to, values, 0); }

Floats load_fp16(const void* from) {
    const Words half = load_uint16(from), magnitude = half & 0x7fff;
    const Words normal = (magnitude << kMantissaGap) + kExponentBiasGap;
    const Words denormal = (Words)((Floats)(magnitude + kOneHalf) - 0.5f);
    const Words finite = magnitude < kFp16SmallestNormal ? denormal : normal;
    return (Floats)((magnitude < kFp16Infinity ? finite : normal + kExponentBiasGap) | (half >> 15 << 31));
}

void store_fp16(void* to, Floats values) {
    const Words magnitude = (Words)values & 0x7fffffff;
    const Words to_nearest_even = (magnitude >> kMantissaGap & 1) + ((1 << (kMantissaGap - 1)) - 1);
    const Words normal = (magnitude - kExponentBiasGap + to_nearest_even) >> kMantissaGap;
    const Words denormal = (Words)((Floats)magnitude + 0.5f) - kOneHalf;
    const Words number = (Floats)magnitude < 0x1p-14f ? denormal : smaller(normal, broadcast(kFp16Infinity));
    const Words half = values == values ? number : broadcast(kFp16Nan);
    store_high_16_bits(to, half << 16 | ((Words)values ^ magnitude));
}

Ints load_int16(const void* from) { return (Ints)(load_uint16(from) << 16) >> 16; }

void store_halves(void* low, void* high, Words words) {
    store_high_16_bits(low, words << 16);
    store_high_16_bits(high, words);
}

}  // namespace

#include "squares.h"
#include "update.h"

const Implementation portable = {update_blocks, sum_squares};
