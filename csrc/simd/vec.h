// The vector type and everything that differs between instruction sets.
//
// The build defines TORCHPLAN_ISA, the namespace of this copy of the kernels. Kernel files use no
// standard-library function, because those live outside it and the linker would merge them.
#pragma once

#include <utility>

#include "../core.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TORCHPLAN_INLINE inline __attribute__((always_inline))
#define TORCHPLAN_UNROLL _Pragma("GCC unroll 16")

namespace torchplan::TORCHPLAN_ISA {

// The GEMM's register tile is kTileRows x kTileVecs vectors: 12 of 16 registers, or 24 of 32.
constexpr int kTileRows = 6;
// TORCHPLAN_WIDE gives any processor AVX-512's geometry, so that it can be tested anywhere.
#if defined(__AVX512F__) || defined(TORCHPLAN_WIDE)
constexpr char kIsaName[] = "avx512";
constexpr int kLanes = 16, kTileVecs = 4;
#elif defined(__AVX2__)
constexpr char kIsaName[] = "avx2";
constexpr int kLanes = 8, kTileVecs = 2;
#elif defined(__aarch64__)
constexpr char kIsaName[] = "neon";
constexpr int kLanes = 4, kTileVecs = 4;
#elif defined(__SSE2__)
constexpr char kIsaName[] = "sse2";
constexpr int kLanes = 4, kTileVecs = 2;
#else
constexpr char kIsaName[] = "portable";
constexpr int kLanes = 4, kTileVecs = 2;
#endif

constexpr int kLineFloats = 16;  // one cache line

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef std::int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

TORCHPLAN_INLINE Vec splat(float value) { return value - Vec{}; }
// Two floats in turn.
TORCHPLAN_INLINE Vec splat_pair(const float* from) {
  typedef std::uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  std::uint64_t pair;
  __builtin_memcpy(&pair, from, sizeof pair);
  return (Vec)(pair + Pairs{});
}
TORCHPLAN_INLINE Vec load(const float* from) {
  return *reinterpret_cast<const UnalignedVec*>(from);
}
TORCHPLAN_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// A byte for each lane.
TORCHPLAN_INLINE IntVec load_bytes(const unsigned char* from) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from));
#elif defined(__AVX2__) && !defined(TORCHPLAN_WIDE)
  return (IntVec)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
#else
  typedef unsigned char Bytes __attribute__((vector_size(kLanes), aligned(1), may_alias));
  return __builtin_convertvector(*reinterpret_cast<const Bytes*>(from), IntVec);
#endif
}

// Up to a vector of bools. Other lanes are zero.
TORCHPLAN_INLINE IntVec load_flags(const void* from, Index count) {
  const auto* bytes = static_cast<const unsigned char*>(from);
  if (count >= kLanes) return load_bytes(bytes);
  IntVec flags = {};
  for (int lane = 0; lane < count; ++lane) flags[lane] = bytes[lane];
  return flags;
}

// The first `count` lanes of a vector, or all if there are no more. Loads and stores touch not a
// byte beyond them, and other lanes load as zero.
class Lanes {
 public:
  TORCHPLAN_INLINE explicit Lanes(Index count) : count_(count < kLanes ? count : kLanes) {}

  TORCHPLAN_INLINE bool are_all() const { return __builtin_expect(count_ == kLanes, true); }

#if defined(__AVX512F__)
  TORCHPLAN_INLINE Vec read(const float* from) const { return _mm512_maskz_loadu_ps(mask(), from); }
  TORCHPLAN_INLINE void write(float* to, Vec x) const { _mm512_mask_storeu_ps(to, mask(), x); }
  TORCHPLAN_INLINE void write_some(float* to, Vec x) const { write(to, x); }

 private:
  TORCHPLAN_INLINE __mmask16 mask() const { return (1u << count_) - 1; }
#else
  TORCHPLAN_INLINE void write(float* to, Vec x) const {
    are_all() ? store(to, x) : write_some(to, x);
  }

#if defined(__AVX2__) && !defined(TORCHPLAN_WIDE)
  // The first Zen processors run a masked load in microcode.
  TORCHPLAN_INLINE Vec read(const float* from) const {
    if (are_all()) return load(from);
    return _mm256_maskload_ps(from, (__m256i)(IntVec{0, 1, 2, 3, 4, 5, 6, 7} < count_));
  }
  // For fewer than all. There is a masked store too, but AMD processors run it in microcode.
  TORCHPLAN_INLINE void write_some(float* to, Vec x) const {
    __m128 rest = _mm256_castps256_ps128(x);
    if (count_ & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(x, 1), to += 4;
    if (count_ & 2) _mm_storeu_si64(to, (__m128i)rest), rest = _mm_movehl_ps(rest, rest), to += 2;
    if (count_ & 1) *to = rest[0];
  }

 private:
#else
  TORCHPLAN_INLINE Vec read(const float* from) const {
    return are_all() ? load(from) : read_some(from);
  }
  __attribute__((noinline)) void write_some(float* to, Vec x) const {
    for (int lane = 0; lane < count_; ++lane) to[lane] = x[lane];
  }

 private:
  __attribute__((noinline)) Vec read_some(const float* from) const {
    Vec x = {};
    for (int lane = 0; lane < count_; ++lane) x[lane] = from[lane];
    return x;
  }
#endif
#endif

  int count_;
};

TORCHPLAN_INLINE Vec load_up_to(const float* from, Index count) {
  return count >= kLanes ? load(from) : Lanes(count).read(from);
}
TORCHPLAN_INLINE void store_up_to(float* to, Vec value, Index count) {
  count >= kLanes ? store(to, value) : Lanes(count).write(to, value);
}

// Left to itself, GCC moves sums from register to register, and with 16 of them it then spills.
TORCHPLAN_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(TORCHPLAN_WIDE)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum += a * b;
#endif
}

// These give `x` when it is NaN. With a constant bound, GCC would compare and blend.
#if defined(__AVX512F__)
constexpr __mmask16 kAllLanes = 0xffff;  // GCC 12 warns about the forms with no mask
TORCHPLAN_INLINE Vec at_least(Vec x, Vec low) { return _mm512_maskz_max_ps(kAllLanes, low, x); }
TORCHPLAN_INLINE Vec at_most(Vec x, Vec high) { return _mm512_maskz_min_ps(kAllLanes, high, x); }
#elif defined(__AVX2__) && !defined(TORCHPLAN_WIDE)
TORCHPLAN_INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
TORCHPLAN_INLINE Vec at_most(Vec x, Vec high) { return _mm256_min_ps(high, x); }
#else
TORCHPLAN_INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
TORCHPLAN_INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }
#endif

// Up to a vector of floats that lie `stride` apart.
TORCHPLAN_INLINE Vec gather(const float* from, Index stride, Index count) {
  if (stride == 1) return load_up_to(from, count);
  Vec value = {};
  TORCHPLAN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) value[lane] = from[lane * stride];
  }
  return value;
}

// Steps through memory in unrolled code. The empty asm stops the compiler from computing every
// address up front, which would spill them all.
template <class Float>
struct Strided {
  Float* pointer;
  Index stride;

  TORCHPLAN_INLINE Float* next() {
    Float* current = pointer;
    pointer += stride;
    asm("" : "+r"(pointer));
    return current;
  }
};
template <class Float>
Strided(Float*, Index) -> Strided<Float>;

// Every other run of `Run` lanes from a, then from b, in turn. `Skip` is 0 or Run.
template <int Run, int Skip, int... Lane>
TORCHPLAN_INLINE Vec alternate(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane + Skip + (Lane & Run ? kLanes - Run : 0))...);
#else
  return __builtin_shuffle(a, b, IntVec{(Lane + Skip + (Lane & Run ? kLanes - Run : 0))...});
#endif
}

// The lanes of a and b with even numbers.
template <int... Lane>
TORCHPLAN_INLINE Vec evens(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{(2 * Lane)...});
#endif
}
TORCHPLAN_INLINE Vec evens(Vec a, Vec b) {
  return evens(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Transposes a square by swapping the off-diagonal blocks at each scale.
template <int Run = kLanes / 2>
TORCHPLAN_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  TORCHPLAN_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & Run) continue;
    const Vec upper = rows[row], lower = rows[row + Run];
    rows[row] = alternate<Run, 0>(upper, lower, lanes);
    rows[row + Run] = alternate<Run, Run>(upper, lower, lanes);
  }
  if constexpr (Run > 1) transpose_square<Run / 2>(rows);
}

}  // namespace torchplan::TORCHPLAN_ISA
