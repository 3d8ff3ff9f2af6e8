#if defined(__x86_64__)
#include <immintrin.h>

#include "kernel.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define LANES 8
#include "vectors.h"

namespace {

Floats square_root(Floats values) { return _mm256_sqrt_ps(values); }
Ints nearest_integers(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
Ints load_int8(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
Words load_uint8(const void* from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
Ints load_int16(const void* from) { return (Ints)_mm256_cvtepi16_epi32(load<__m128i>(from)); }
Words load_uint16(const void* from) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
Floats load_fp16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
void store_fp16(void* to, Floats values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

// Packing stays inside each half of a register, so a shuffle puts the bytes back in order.
template <bool kSigned>
INLINE void store_bytes(void* to, const Ints (&values)[kGroup]) {
    const __m256i low = _mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]);
    const __m256i high = _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]);
    const __m256i bytes = kSigned ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    store(to, _mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
}

void store_int8(void* to, const Ints (&values)[kGroup]) { store_bytes<true>(to, values); }
void store_uint8(void* to, const Ints (&values)[kGroup]) { store_bytes<false>(to, values); }

void store_high_16_bits(void* to, Words words) {
    const __m256i halves = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi64x(0x0f0e0b0a07060302));
    store(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0b1000)));
}

void store_halves(void* low, void* high, Words words) {
    const __m256i by_half = _mm256_setr_epi64x(0x0d0c090805040100, 0x0f0e0b0a07060302, 0x0d0c090805040100,
                                               0x0f0e0b0a07060302);
    const __m256i halves = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, by_half), 0b11011000);
    store(low, _mm256_castsi256_si128(halves));
    store(high, _mm256_extracti128_si256(halves, 1));
}

}  // namespace

#include "squares.h"
#include "update.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Implementation avx2 = {update_blocks, sum_squares};
#endif
