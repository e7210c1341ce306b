// Sums of products of the narrow numbers that share a lane of 32 bits.
//
// The instructions of Extensions are written in assembly, so that no further build of the kernels
// is needed. Where a build has no form of one, portable code gives the same sums.
#pragma once

#include "vec.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#if defined(__AVX2__) && !defined(TORCHPLAN_WIDE)
#define TORCHPLAN_DOT_ASSEMBLY
#endif

namespace torchplan::TORCHPLAN_ISA {

typedef std::int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t WrappingShorts __attribute__((vector_size(4 * kLanes)));

// The index-th signed field of `Width` bits in each lane.
template <int Width>
TORCHPLAN_INLINE IntVec field(IntVec all, int index) {
  return (IntVec)((Bits)all << (32 - Width - index * Width)) >> (32 - Width);
}

// a0 b0 + a1 b1, for signed halves.
TORCHPLAN_INLINE Bits short_products(IntVec a, IntVec b) {
#if defined(TORCHPLAN_DOT_ASSEMBLY)
  Bits both;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(both) : "v"(a), "v"(b));
  return both;
#elif defined(__SSE2__) && !defined(TORCHPLAN_WIDE)
  return (Bits)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return (Bits)(field<16>(a, 0) * field<16>(b, 0)) + (Bits)(field<16>(a, 1) * field<16>(b, 1));
#endif
}

// In each half, u0 s0 + u1 s1, for unsigned and signed bytes. That must fit in 16 signed bits.
TORCHPLAN_INLINE WrappingShorts byte_products(IntVec u, IntVec s) {
#if defined(TORCHPLAN_DOT_ASSEMBLY)
  WrappingShorts both;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(both) : "v"(u), "v"(s));
  return both;
#else
  const WrappingShorts left = (WrappingShorts)u, right = (WrappingShorts)s;
  return (left & 0xff) * (WrappingShorts)((Shorts)(right << 8) >> 8) +
         (left >> 8) * (WrappingShorts)((Shorts)right >> 8);
#endif
}

// Left to itself, GCC would put off these additions, and spill the products.
template <class Vector>
TORCHPLAN_INLINE void add_now(Vector& sum, Vector term) {
#if defined(TORCHPLAN_DOT_ASSEMBLY)
  if constexpr (sizeof sum[0] == 2) asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(term));
  if constexpr (sizeof sum[0] == 4) asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
#else
  sum += term;
#endif
}

#if defined(__AVX512F__)
#define TORCHPLAN_VNNI(instruction) instruction " %2, %1, %0"
#elif defined(TORCHPLAN_DOT_ASSEMBLY) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define TORCHPLAN_VNNI(instruction) "%{vex%} " instruction " %2, %1, %0"
#endif

// sum += short_products(a, b)
TORCHPLAN_INLINE void add_short_products_vnni(Bits& sum, IntVec a, IntVec b) {
#if defined(TORCHPLAN_VNNI)
  asm(TORCHPLAN_VNNI("vpdpwssd") : "+v"(sum) : "v"(a), "v"(b));
#else
  add_now(sum, short_products(a, b));
#endif
}

// sum += u0 s0 + u1 s1 + u2 s2 + u3 s3, for unsigned and signed bytes.
TORCHPLAN_INLINE void add_byte_products_vnni(Bits& sum, IntVec u, IntVec s) {
#if defined(TORCHPLAN_VNNI)
  asm(TORCHPLAN_VNNI("vpdpbusd") : "+v"(sum) : "v"(u), "v"(s));
#else
  for (int at = 0; at < 4; ++at) sum += (Bits)((field<8>(u, at) & 0xff) * field<8>(s, at));
#endif
}

// sum += a0 b0 + a1 b1, for halves that are bfloat16.
TORCHPLAN_INLINE void add_bfloat_products(Vec& sum, IntVec a, IntVec b) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
  sum += (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#endif
}

template <int Run, int... Lane>
TORCHPLAN_INLINE IntVec swap_runs(IntVec x, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (Lane ^ Run)...);
#else
  return __builtin_shuffle(x, IntVec{(Lane ^ Run)...});
#endif
}

// Combines all lanes of 32 bits, and gives the result in each.
template <int Run = kLanes / 2, class Vector, class Combine>
TORCHPLAN_INLINE Vector across_lanes(Vector x, Combine combine) {
  x = combine(x, (Vector)swap_runs<Run>((IntVec)x, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Run > 1) return across_lanes<Run / 2>(x, combine);
  return x;
}

}  // namespace torchplan::TORCHPLAN_ISA
