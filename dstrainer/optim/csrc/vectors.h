// Vectors of LANES elements, and what the compiler can do with them on any instruction set.
// Each instruction set has a file that defines LANES, includes this, defines the functions declared at the end, and
// includes update.h and squares.h. All of it is local to that file, so no wide instruction can leak into
// another's code.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")

namespace {

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

// So many vectors narrow to one vector of bytes.
constexpr int kGroup = 4;
constexpr int kVectors = kBlock / LANES;

template <class To, class From>
INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <class Value>
INLINE Value load(const void* from) {
    Value value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class Value>
INLINE void store(void* to, Value value) {
    __builtin_memcpy(to, &value, sizeof value);
}

template <class Value>
INLINE Value smaller(Value a, Value b) {
    return a < b ? a : b;
}

template <class Value>
INLINE Value larger(Value a, Value b) {
    return a > b ? a : b;
}

INLINE Words broadcast(uint32_t word) { return Words{} + word; }

// Hides that the lanes are equal: x86 shifts by a count for each lane in half the operations of one count for all.
INLINE Words per_lane(uint32_t count) {
    Words counts = broadcast(count);
#if LANES >= 8
    asm("" : "+v"(counts));
#endif
    return counts;
}

INLINE uint32_t largest_lane(Words words) {
    uint32_t lanes[LANES], largest = 0;
    store(lanes, words);
#pragma omp simd reduction(max : largest)
    for (int lane = 0; lane < LANES; ++lane) largest = larger(largest, lanes[lane]);
    return largest;
}

INLINE uint32_t smallest_lane(Words words) { return ~largest_lane(~words); }

// Correctly rounded, like all arithmetic here: that is why every instruction set gives the same bits.
INLINE Floats square_root(Floats values);
INLINE Ints nearest_integers(Floats values);  // any result beyond 2^22 or for NaN, but no undefined behaviour
INLINE Ints load_int8(const void* from);
INLINE Words load_uint8(const void* from);
INLINE Ints load_int16(const void* from);
INLINE Words load_uint16(const void* from);
INLINE Floats load_fp16(const void* from);
INLINE void store_int8(void* to, const Ints (&values)[kGroup]);   // saturating
INLINE void store_uint8(void* to, const Ints (&values)[kGroup]);  // saturating
INLINE void store_high_16_bits(void* to, Words words);
INLINE void store_halves(void* low, void* high, Words words);
INLINE void store_fp16(void* to, Floats values);

}  // namespace
