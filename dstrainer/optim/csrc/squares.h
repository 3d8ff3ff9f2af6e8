// The sum of a gradient's squares in fp64, written once for every instruction set.
#pragma once

#include "update.h"

namespace {

// The same for every instruction set, so that all add in one order.
constexpr int kPartialSums = 16;

template <Format kFormat>
INLINE void add_squares_of_block(const void* block, double (&sums)[kPartialSums]) {
    float values[kBlock];
    for (int i = 0; i < kVectors; ++i) store(values + i * LANES, load_gradient((void*)block, kFormat, i));
    for (int start = 0; start < kBlock; start += kPartialSums) {
#pragma omp simd
        for (int i = 0; i < kPartialSums; ++i) sums[i] += (double)values[start + i] * values[start + i];
    }
}

template <Format kFormat>
double sum_squares_as(const char* values, int64_t length) {
    constexpr int64_t kBlockBytes = bytes_of(kFormat) * kBlock;
    double sums[kPartialSums] = {};
    for (; length >= kBlock; length -= kBlock, values += kBlockBytes) add_squares_of_block<kFormat>(values, sums);

    char padded[kBlockBytes] = {};
    __builtin_memcpy(padded, values, bytes_of(kFormat) * length);
    add_squares_of_block<kFormat>(padded, sums);

    double total = 0;
    for (double sum : sums) total += sum;
    return total;
}

double sum_squares(const char* values, Format format, int64_t length) {
    if (format == kBf16) return sum_squares_as<kBf16>(values, length);
    return format == kFp16 ? sum_squares_as<kFp16>(values, length) : sum_squares_as<kFp32>(values, length);
}

}  // namespace
