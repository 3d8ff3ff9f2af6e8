#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernel.h"

#define LANES 4
#include "vectors.h"

namespace {

INLINE uint8x8_t load_four_bytes(const void* from) { return vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(from))); }

Floats square_root(Floats values) { return vsqrtq_f32(values); }
Ints nearest_integers(Floats values) { return vcvtnq_s32_f32(values); }
Ints load_int8(const void* from) { return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_four_bytes(from)))); }
Words load_uint8(const void* from) { return vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(from)))); }
Words load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
Floats load_fp16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
void store_high_16_bits(void* to, Words words) { store(to, vshrn_n_u32(words, 16)); }
void store_fp16(void* to, Floats values) { store(to, vcvt_f16_f32(values)); }

INLINE int16x8_t narrow_pair(const Ints* values) { return vqmovn_high_s32(vqmovn_s32(values[0]), values[1]); }

void store_int8(void* to, const Ints (&values)[kGroup]) {
    store(to, vqmovn_high_s16(vqmovn_s16(narrow_pair(values)), narrow_pair(values + 2)));
}

void store_uint8(void* to, const Ints (&values)[kGroup]) {
    store(to, vqmovun_high_s16(vqmovun_s16(narrow_pair(values)), narrow_pair(values + 2)));
}

Ints load_int16(const void* from) { return (Ints)vmovl_s16(load<int16x4_t>(from)); }

void store_halves(void* low, void* high, Words words) {
    store_high_16_bits(low, words << 16);
    store_high_16_bits(high, words);
}

}  // namespace

#include "squares.h"
#include "update.h"

const Implementation neon = {update_blocks, sum_squares};
#endif
