// The small matrix products of attention, summed in fp32 in registers.
//
// A Factor is 32 bits of an operand: one fp32, or with PAIRS two bf16s that are neighbours in the sum.
#pragma once
#include "basics.h"

#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#elif defined(__AVX2__)
constexpr int LANES = 8, VECTORS = 2;
#else
constexpr int LANES = 4, VECTORS = 2;
#endif
constexpr int TILE = LANES * VECTORS;  // six rows of this width fill most of the registers

using Vector = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef PAIRS
constexpr int PACK = 2;
using Factor = unsigned;
INLINE Factor factor(float first, float second) {
    return (same_bits<unsigned>(first) + 0x8000) >> 16 | ((same_bits<unsigned>(second) + 0x8000) & 0xffff0000);
}
INLINE Factor factor_at(const Stored* at) { return at[0] | unsigned(at[1]) << 16; }
INLINE void add_product(Vector& sum, Factor a, Vector b) {
    using Factors = Factor __attribute__((vector_size(4 * LANES)));
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(Factors{} + a), "v"(b));
}
#else
constexpr int PACK = 1;
using Factor = float;
INLINE Factor factor(float first, float) { return first; }
INLINE Factor factor_at(const Stored* at) { return widened(*at); }
INLINE void add_product(Vector& sum, Factor a, Vector b) { sum += a * b; }
#endif

struct Matrix {
    const Factor* at;
    Size down, across;
};

template <class T, int ROWS> struct alignas(64) Block {
    T at[ROWS * TILE];
    T* operator[](Size row) { return at + row * TILE; }
};

// A block's first rows as factors, for a sum over those rows. A missing last row counts as zero.
template <int ROWS> INLINE const Factor* packed_down(Block<float, ROWS>& from, int rows, Block<Factor, ROWS>& to) {
    if (PACK == 1) return reinterpret_cast<Factor*>(from.at);
    for (int row = 0; row < rows; row += 2)
        EACH_LANE for (int n = 0; n < TILE; n++)
            to[row / 2][n] = factor(from[row][n], row + 1 < rows ? from[row + 1][n] : 0);
    return to.at;
}

// The same, for a sum over the lanes.
template <int ROWS> INLINE Matrix packed_across(Block<float, ROWS>& from, int rows, Block<Factor, ROWS>& to) {
    if (PACK == 1) return {reinterpret_cast<Factor*>(from.at), TILE, 1};
    EACH_LANE for (int i = 0; i < rows * TILE / 2; i++) to.at[i] = factor(from.at[2 * i], from.at[2 * i + 1]);
    return {to.at, TILE / 2, 1};
}

template <int ROWS> INLINE void multiply_rows(float* c, Size c_down, Matrix a, const Factor* b, Size b_down,
                                              Size inner, bool add) {
    Vector sums[ROWS][VECTORS];
#define EACH_SUM _Pragma("GCC unroll 8") for (int m = 0; m < ROWS; m++) \
                 _Pragma("GCC unroll 8") for (int n = 0; n < VECTORS; n++)
    EACH_SUM sums[m][n] = add ? reinterpret_cast<Vector*>(c + m * c_down)[n] : Vector{};
    for (Size i = 0; i < inner; i += PACK, a.at += a.across, b += b_down)
        EACH_SUM add_product(sums[m][n], a.at[m * a.down], reinterpret_cast<const Vector*>(b)[n]);
    EACH_SUM reinterpret_cast<Vector*>(c + m * c_down)[n] = sums[m][n];
}

// c[rows, TILE] is, or has added to it, a[rows, inner] times b[inner, TILE]. Strides count factors.
static __attribute__((noinline)) void multiply(float* c, Size c_down, Matrix a, const Factor* b, Size b_down,
                                               Size rows, Size inner, bool add) {
    auto advance = [&](int done) { rows -= done, c += done * c_down, a.at += done * a.down; };
    for (; rows >= 6; advance(6)) multiply_rows<6>(c, c_down, a, b, b_down, inner, add);
    for (; rows >= 2; advance(2)) multiply_rows<2>(c, c_down, a, b, b_down, inner, add);
    if (rows) multiply_rows<1>(c, c_down, a, b, b_down, inner, add);
}
