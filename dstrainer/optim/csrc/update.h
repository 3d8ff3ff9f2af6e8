// The AdamW step over blocks, written once for every instruction set.
#pragma once

#include "encoding.h"

namespace {

// The passes over a block take turns at each tensor, which the hardware prefetcher does not follow well.
constexpr int kPrefetchElements = 2 * kBlock;
constexpr int kCacheLine = 64;

constexpr int64_t bytes_of(Format format) { return format == kAbsent ? 0 : format == kFp32 ? 4 : 2; }
INLINE int64_t moment_bytes(const Segment& segment) { return segment.exp_avg_scales ? 1 : 4; }
INLINE int64_t weight_bytes(const Segment& segment) { return segment.low ? 2 : 4; }
INLINE void* at(void* start, int64_t bytes) { return (char*)start + bytes; }

INLINE void prefetch_ahead(const void* start, int64_t element_bytes, int64_t group) {
    // An integer, because the address may lie beyond the tensor.
    const uintptr_t ahead = (uintptr_t)start + element_bytes * (group * LANES + kPrefetchElements);
    UNROLLED for (int offset = 0; offset < element_bytes * kGroup * LANES; offset += kCacheLine) {
        __builtin_prefetch((const void*)(ahead + offset));
    }
}

INLINE Floats load_gradient(void* start, Format format, int64_t i) {
    const void* from = at(start, bytes_of(format) * i * LANES);
    if (format == kBf16) return (Floats)(load_uint16(from) << 16);
    return format == kFp16 ? load_fp16(from) : load<Floats>(from);
}

INLINE void store_bf16(void* to, Floats values) {
    const Words bits = (Words)values, to_nearest_even = (bits >> 16 & 1) + 0x7fff;
    // A NaN that arithmetic gave is quiet, so its upper half is a NaN too. Rounding might carry it over to zero.
    store_high_16_bits(to, bits + (to_nearest_even & (Words)(values == values)));
}

INLINE void store_bf16_ties_away(void* to, Floats values) {
    store_high_16_bits(to, (Words)values + (0x8000 & (Words)(values == values)));
}

INLINE Moments advance(Moments old, Floats unscaled_grad, const Coefficients& c) {
    const Floats grad = unscaled_grad * c.grad_scale;
    return {old.first * c.beta1 + grad * c.one_minus_beta1, old.second * c.beta2 + grad * c.one_minus_beta2 * grad};
}

INLINE void update_weights(const Segment& block, int64_t i, Moments moments) {
    const Coefficients& c = block.coefficients;
    void* weights = at(block.weight, i * sizeof(Floats));
    const Floats change = moments.first * c.step_size / (square_root(moments.second) + c.eps);
    store(weights, load<Floats>(weights) * c.weight_factor - change);
}

template <Format kFormat>
INLINE void write_output_as(const Segment& block) {
    for (int64_t group = 0; group < kVectors; group += kGroup) {
        prefetch_ahead(block.output, 2, group);
        UNROLLED for (int i = 0; i < kGroup; ++i) {
            const Floats weights = load<Floats>(at(block.weight, (group + i) * sizeof(Floats)));
            void* to = at(block.output, 2 * (group + i) * LANES);
            if constexpr (kFormat == kBf16) store_bf16(to, weights);
            else if constexpr (kFormat == kFp16) store_fp16(to, weights);
            else store_bf16_ties_away(to, weights);
        }
    }
}

INLINE void write_output(const Segment& block) {
    if (block.output_format == kBf16) write_output_as<kBf16>(block);
    if (block.output_format == kFp16) write_output_as<kFp16>(block);
    if (block.output_format == kBf16TiesAway) write_output_as<kBf16TiesAway>(block);
}

INLINE void update_fp32_block(const Segment& block) {
    for (int64_t i = 0; i < kVectors; ++i) {
        void *first = at(block.exp_avg, i * sizeof(Floats)), *second = at(block.exp_avg_sq, i * sizeof(Floats));
        const Floats grad = load_gradient(block.grad, block.grad_format, i);
        const Moments moments = advance({load<Floats>(first), load<Floats>(second)}, grad, block.coefficients);
        update_weights(block, i, moments);
        store(first, moments.first);
        store(second, moments.second);
    }
    write_output(block);
}

template <Format kGradFormat>
INLINE void advance_encoded(const Segment& block, BlockMoments& to) {
    const float first_scale = *block.exp_avg_scales;
    const Grid grid = Grid::from_scale(*block.exp_avg_sq_scales);
    Words low = ~Words{}, high = {};
    for (int64_t group = 0; group < kVectors; group += kGroup) {
        prefetch_ahead(block.grad, bytes_of(kGradFormat), group);
        prefetch_ahead(block.exp_avg, 1, group);
        prefetch_ahead(block.exp_avg_sq, 1, group);
        UNROLLED for (int member = 0; member < kGroup; ++member) {
            const int64_t i = group + member;
            const Ints first_codes = load_int8(at(block.exp_avg, i * LANES));
            const Words second_codes = load_uint8(at(block.exp_avg_sq, i * LANES));
            const Moments old = decode(first_codes, second_codes, first_scale, grid);
            const Moments moments = advance(old, load_gradient(block.grad, kGradFormat, i), block.coefficients);
            to.first[i] = moments.first;
            to.second[i] = (Words)moments.second;
            low = smaller(low, to.second[i]);
            high = larger(high, to.second[i]);
        }
    }
    to.low = smallest_lane(low);
    to.high = largest_lane(high);
}

// Several short passes beat one long one, whose chain of dependent operations the processor cannot overlap.
INLINE void update_8bit_block(const Segment& block) {
    BlockMoments moments, confined;
    if (block.grad_format == kFp32) advance_encoded<kFp32>(block, moments);
    else if (block.grad_format == kBf16) advance_encoded<kBf16>(block, moments);
    else advance_encoded<kFp16>(block, moments);

    Floats ratios[kVectors];
    Encoder encoder(block, moments.encodable() ? moments : confined.confine_from(moments), ratios);
    for (int64_t group = 0; group < kVectors; group += kGroup) {
        prefetch_ahead(block.weight, 4, group);
        UNROLLED for (int i = 0; i < kGroup; ++i) {
            update_weights(block, group + i, {moments.first[group + i], (Floats)moments.second[group + i]});
        }
        encoder.encode_second(group);  // while the divider is busy with the weights
    }
    write_output(block);
    encoder.encode_first();
}

// The rest of a segment, from one of its blocks on.
INLINE Segment from_block(Segment segment, int64_t block) {
    const int64_t start = block * kBlock;
    segment.weight = at(segment.weight, weight_bytes(segment) * start);
    if (segment.low) segment.low = at(segment.low, 2 * start);
    segment.grad = at(segment.grad, bytes_of(segment.grad_format) * start);
    segment.output = at(segment.output, bytes_of(segment.output_format) * start);
    segment.exp_avg = at(segment.exp_avg, moment_bytes(segment) * start);
    segment.exp_avg_sq = at(segment.exp_avg_sq, moment_bytes(segment) * start);
    if (segment.exp_avg_scales) {
        segment.exp_avg_scales += block;
        segment.exp_avg_sq_scales += block;
    }
    segment.length -= start;
    segment.noise_origin += start;
    return segment;
}

INLINE void update_block(const Segment& block) {
    block.exp_avg_scales ? update_8bit_block(block) : update_fp32_block(block);
}

// The halves are joined into a block that stays in the first cache, so memory sees one pass all the same.
INLINE void update_split_block(const Segment& block) {
    Floats masters[kVectors];
    for (int64_t group = 0; group < kVectors; group += kGroup) {
        prefetch_ahead(block.weight, 2, group);
        prefetch_ahead(block.low, 2, group);
        UNROLLED for (int64_t i = group; i < group + kGroup; ++i) {
            const Words high = load_uint16(at(block.weight, 2 * i * LANES)) << 16;
            const Floats joined = (Floats)(high + (Words)load_int16(at(block.low, 2 * i * LANES)));
            // A weight that the user has set to zero would wrap around to a NaN with its old low half.
            masters[i] = joined == joined ? joined : (Floats)high;
        }
    }
    Segment whole = block;
    whole.weight = masters;
    whole.output_format = kAbsent;
    update_block(whole);
    UNROLLED for (int64_t i = 0; i < kVectors; ++i) {
        // The sum rounds the high half, and the XOR gives the low half its bit back.
        const Words halves = ((Words)masters[i] + 0x8000) ^ 0x8000;
        store_halves(at(block.low, 2 * i * LANES), at(block.output, 2 * i * LANES), halves);
    }
}

// Takes a copy, which the compiler knows that no store can alter.
void update_whole_blocks(const Segment segment, int64_t first, int64_t last) {
    if (segment.low) {
        for (int64_t block = first; block < last; ++block) update_split_block(from_block(segment, block));
    } else if (segment.exp_avg_scales) {
        for (int64_t block = first; block < last; ++block) update_8bit_block(from_block(segment, block));
    } else {
        for (int64_t block = first; block < last; ++block) update_fp32_block(from_block(segment, block));
    }
}

// A short last block is updated in a copy padded with zeros, which stay zero and do not affect the scales.
void update_short_block(const Segment& block) {
    float weight[kBlock] = {}, grad[kBlock] = {}, exp_avg[kBlock] = {}, exp_avg_sq[kBlock] = {};
    uint16_t low[kBlock] = {}, output[kBlock];
    const int64_t state_bytes = moment_bytes(block) * block.length;
    Segment padded = block;
    padded.weight = __builtin_memcpy(weight, block.weight, weight_bytes(block) * block.length);
    if (block.low) padded.low = __builtin_memcpy(low, block.low, 2 * block.length);
    padded.grad = __builtin_memcpy(grad, block.grad, bytes_of(block.grad_format) * block.length);
    padded.exp_avg = __builtin_memcpy(exp_avg, block.exp_avg, state_bytes);
    padded.exp_avg_sq = __builtin_memcpy(exp_avg_sq, block.exp_avg_sq, state_bytes);
    padded.output = output;
    update_whole_blocks(padded, 0, 1);
    if (block.low) __builtin_memcpy(block.low, low, 2 * block.length);
    else __builtin_memcpy(block.weight, weight, 4 * block.length);
    __builtin_memcpy(block.exp_avg, exp_avg, state_bytes);
    __builtin_memcpy(block.exp_avg_sq, exp_avg_sq, state_bytes);
    if (block.output) __builtin_memcpy(block.output, output, 2 * block.length);
}

void update_blocks(const Segment& segment, int64_t first, int64_t last) {
    const int64_t whole_blocks = segment.length / kBlock;
    update_whole_blocks(segment, first, smaller(last, whole_blocks));
    if (last > whole_blocks) update_short_block(from_block(segment, whole_blocks));
}

}  // namespace
