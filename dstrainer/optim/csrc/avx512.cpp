#if defined(__x86_64__)
// GCC 12 takes the undefined operands inside its own AVX-512 intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernel.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
#else
#pragma GCC target("avx512f")
#endif

#define LANES 16
#include "vectors.h"

namespace {

Floats square_root(Floats values) { return _mm512_sqrt_ps(values); }
Ints nearest_integers(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }
Ints load_int8(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
Words load_uint8(const void* from) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
Words load_uint16(const void* from) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
Floats load_fp16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
void store_high_16_bits(void* to, Words words) { store(to, _mm512_cvtepi32_epi16((__m512i)(words >> 16))); }
void store_fp16(void* to, Floats values) { store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

void store_int8(void* to, const Ints (&values)[kGroup]) {
    UNROLLED for (int i = 0; i < kGroup; ++i) store((char*)to + i * LANES, _mm512_cvtsepi32_epi8((__m512i)values[i]));
}

void store_uint8(void* to, const Ints (&values)[kGroup]) {
    UNROLLED for (int i = 0; i < kGroup; ++i) {
        store((char*)to + i * LANES, _mm512_cvtusepi32_epi8((__m512i)larger(values[i], Ints{})));
    }
}

Ints load_int16(const void* from) { return (Ints)_mm512_cvtepi16_epi32(load<__m256i>(from)); }

void store_halves(void* low, void* high, Words words) {
    store_high_16_bits(low, words << 16);
    store_high_16_bits(high, words);
}

}  // namespace

#include "squares.h"
#include "update.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Implementation avx512 = {update_blocks, sum_squares};
#endif
