// Chooses the instruction set, and shares the blocks of all segments among the threads.
#include "kernel.h"

#include <algorithm>
#include <cfenv>

namespace {

// Long enough to stream from memory, short enough that the threads end together.
constexpr int64_t kBlocksPerTask = 256;

// Enough parts of a sum for any number of threads to share.
constexpr int64_t kPartsOfSum = 1024;

const Implementation* implementation(InstructionSet instruction_set) {
#if defined(__x86_64__)
    // Every processor with AVX2 has F16C, which older compilers cannot ask about.
    if (instruction_set == kAvx2 && __builtin_cpu_supports("avx2")) return &avx2;
    if (instruction_set == kAvx512 && __builtin_cpu_supports("avx512f")) return &avx512;
#elif defined(__aarch64__)
    if (instruction_set == kNeon) return &neon;
#endif
    return instruction_set == kPortable ? &portable : nullptr;
}

int64_t block_count(const Segment& segment) { return (segment.length + kBlock - 1) / kBlock; }

// Flushing of denormals is set for each thread apart, and would make the bits depend on who took which task.
struct DefaultRounding {
    std::fenv_t before;

    DefaultRounding() {
        std::fegetenv(&before);
        std::fesetenv(FE_DFL_ENV);
    }
    ~DefaultRounding() { std::fesetenv(&before); }
};

// One thread's place in the blocks of all segments, laid end to end. It only moves forward.
struct Cursor {
    const Segment* segment;
    int64_t start = 0;

    void update(UpdateBlocks* update_blocks, int64_t first, int64_t last) {
        while (first < last) {
            const int64_t end = start + block_count(*segment);
            if (first < end) {
                const int64_t stop = std::min(last, end);
                update_blocks(*segment, first - start, stop - start);
                first = stop;
            } else {
                start = end;
                ++segment;
            }
        }
    }
};

}  // namespace

int32_t dstrainer_interface_version() { return kInterfaceVersion; }

int32_t dstrainer_supports(InstructionSet instruction_set) { return implementation(instruction_set) != nullptr; }

void dstrainer_adamw(const Segment* segments, int64_t count, InstructionSet instruction_set, int32_t threads) {
    UpdateBlocks* const update_blocks = implementation(instruction_set)->update_blocks;
    int64_t blocks = 0;
    for (int64_t i = 0; i < count; ++i) blocks += block_count(segments[i]);

#pragma omp parallel num_threads(threads) if (blocks > kBlocksPerTask)
    {
        const DefaultRounding rounding;
        Cursor cursor{segments};
#pragma omp for schedule(monotonic : dynamic) nowait
        for (int64_t first = 0; first < blocks; first += kBlocksPerTask) {
            cursor.update(update_blocks, first, std::min(first + kBlocksPerTask, blocks));
        }
    }
}

double dstrainer_sum_of_squares(const char* values, Format format, int64_t length, InstructionSet instruction_set,
                                int32_t threads) {
    SumSquares* const sum_squares = implementation(instruction_set)->sum_squares;
    const int64_t width = format == kFp32 ? 4 : 2;
    // The parts depend on the length alone, and are added in order, so the number of threads does not change the bits.
    const int64_t part_length = kBlock * std::max(kBlocksPerTask, length / kBlock / kPartsOfSum + 1);
    const int64_t parts = (length + part_length - 1) / part_length;
    double sums[kPartsOfSum];

#pragma omp parallel num_threads(threads) if (parts > 1)
    {
        const DefaultRounding rounding;
#pragma omp for schedule(dynamic) nowait
        for (int64_t part = 0; part < parts; ++part) {
            const int64_t start = part * part_length;
            sums[part] = sum_squares(values + width * start, format, std::min(part_length, length - start));
        }
    }
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) total += sums[part];
    return total;
}
