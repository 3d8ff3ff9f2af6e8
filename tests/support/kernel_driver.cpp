// Runs the kernel without Python, for builds that Python cannot load, and prints its best instruction set to stderr.
// Reads segments, each followed by the sizes and bytes of its eight tensors, and writes the tensors back in that order.
#include <cstdio>
#include <cstring>
#include <vector>

#include "kernel.h"

int main() {
    std::vector<Segment> segments;
    std::vector<std::vector<char>> tensors;
    for (Segment segment; std::fread(&segment, sizeof segment, 1, stdin) == 1; segments.push_back(segment)) {
        void* pointers[8] = {};
        for (void*& pointer : pointers) {
            int64_t size;
            if (std::fread(&size, sizeof size, 1, stdin) != 1) return 1;
            if (size == 0) continue;
            pointer = tensors.emplace_back(size).data();
            if (std::fread(pointer, size, 1, stdin) != 1) return 1;
        }
        std::memcpy(&segment, pointers, sizeof pointers);
    }
    int best = kAvx512;
    while (!dstrainer_supports(InstructionSet(best))) --best;
    dstrainer_adamw(segments.data(), segments.size(), InstructionSet(best), 2);
    for (const auto& tensor : tensors) std::fwrite(tensor.data(), tensor.size(), 1, stdout);
    std::fprintf(stderr, "%d\n", best);
}
