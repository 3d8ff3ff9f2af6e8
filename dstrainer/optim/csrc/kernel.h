// The C interface of the fused AdamW step and of the gradient's norm. kernel.py mirrors it.
#pragma once

#include <stdint.h>

// Raise it with every change to the structure below or to the encoding, so that a stale build is refused.
constexpr int32_t kInterfaceVersion = 3;
constexpr int64_t kBlock = 256;

enum Format : int32_t { kAbsent, kFp32, kBf16, kFp16, kBf16TiesAway };
enum InstructionSet : int32_t { kPortable, kNeon, kAvx2, kAvx512 };

struct Coefficients {
    float grad_scale;
    float beta1, one_minus_beta1;
    float beta2, one_minus_beta2;
    float weight_factor;   // 1 - lr * weight_decay
    float step_size, eps;  // both with the bias corrections folded in
};

// One tensor. The moments are fp32 if the scales are null, and codes otherwise. The output may be the gradient.
//
// With `low` the weights are split: `weight` has their bf16 values, with ties rounded away from zero, and `low` the
// signed 16-bit rest. The new rest goes to `low`, and the new bf16 values to the output, which may be `weight`.
struct Segment {
    void* weight;
    void* grad;
    void* output;
    void* exp_avg;
    void* exp_avg_sq;
    float* exp_avg_scales;
    uint32_t* exp_avg_sq_scales;  // fp32 to Python, but only their bits matter
    void* low;
    int64_t length;
    Format grad_format, output_format;
    uint32_t noise_origin, step;  // modulo 2^32
    Coefficients coefficients;
};

// Updates the blocks of a segment from `first` up to, but without, `last`.
using UpdateBlocks = void(const Segment& segment, int64_t first, int64_t last);
using SumSquares = double(const char* values, Format format, int64_t length);

struct Implementation {
    UpdateBlocks* update_blocks;
    SumSquares* sum_squares;
};
extern const Implementation portable, neon, avx2, avx512;

#pragma GCC visibility push(default)
extern "C" {
int32_t dstrainer_interface_version();
int32_t dstrainer_supports(InstructionSet instruction_set);
void dstrainer_adamw(const Segment* segments, int64_t count, InstructionSet instruction_set, int32_t threads);
double dstrainer_sum_of_squares(const char* values, Format format, int64_t length, InstructionSet instruction_set,
                                int32_t threads);
}
#pragma GCC visibility pop
