// A linear layer's packed weights. One form serves every count of rows.
//
//   a cache line for the header, then [panel][in channel][kPanelWidth out channels]
//
// Columns that do not exist are zero. Weights that are all exact in 16 bits can be kept so.
#pragma once

#include "gemm.h"

namespace torchplan::TORCHPLAN_ISA {

// With kBfloat, two vectors share the lanes of one: the first has their low halves.
enum class Form { kFloat, kBfloat, kHalf };

typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

constexpr Index row_floats(Form form) { return kPanelWidth / (form == Form::kFloat ? 1 : 2); }

// Calls body(constant), whose value is the form's number plus one.
template <class Body>
TORCHPLAN_INLINE void with_form(Form form, Body&& body) {
  with_constant<3>(int(form) + 1, body);
}

TORCHPLAN_INLINE Vec widen_halves(const float* from) {
  const Halves halves = *reinterpret_cast<const Halves*>(from);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(kAllLanes, (__m256i)halves);
#elif defined(__F16C__) && !defined(TORCHPLAN_WIDE)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__) && !defined(TORCHPLAN_WIDE)
  return (Vec)vcvt_f32_f16((float16x4_t)halves);
#else
  // A denormal counts the last places of 0.5. No float is denormal on the way, to be flushed.
  const IntVec all = __builtin_convertvector(halves, IntVec), size = all & 0x7fff;
  const IntVec small = (IntVec)((Vec)(size | (IntVec)splat(0.5f)) - 0.5f);
  const IntVec usual = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
  return (Vec)((Bits)(size < 0x400 ? small : usual) | (Bits)(all ^ size) << 16);
#endif
}

// One in channel of a panel.
template <Form Kind>
TORCHPLAN_INLINE void read_row(const float* from, Vec* to) {
  TORCHPLAN_UNROLL
  for (int v = 0; v < kTileVecs; ++v) {
    if constexpr (Kind == Form::kFloat) {
      to[v] = load(from + v * kLanes);
    } else if constexpr (Kind == Form::kHalf) {
      to[v] = widen_halves(from + v * kLanes / 2);
    } else {
      const Bits both = (Bits)load(from + v / 2 * kLanes);
      to[v] = (Vec)(v % 2 ? both & 0xffff0000 : both << 16);
    }
  }
}

class Panels {
 public:
  static Index packed_size(const ConvShape&);
  static void pack(const ConvShape&, Filters, float* packed, Threads);
  static Index narrow_size(const ConvShape&);
  static bool pack_narrow(const ConvShape&, Filters, float* packed, Threads);

  static constexpr Index count(const ConvShape& s) { return ceil_div(s.out_channels, kPanelWidth); }

  Panels(const ConvShape& shape, const float* packed)
      : data_(packed + kLineFloats), depth_(shape.in_channels), count_(count(shape)) {
    __builtin_memcpy(&header_, packed, sizeof header_);
  }

  Form form() const { return header_.form; }
  // Whether the largest weight is so far from overflow and underflow that inputs may be scaled.
  bool are_tame() const { return header_.tame; }
  bool has(Index panel) const { return panel < count_; }
  Index panel_floats() const { return depth_ * row_floats(form()); }
  const float* at(Index panel, Index in = 0) const {
    return data_ + (panel * depth_ + in) * row_floats(form());
  }

 private:
  struct Header {
    Form form;
    bool tame;
  };

  template <Form Kind>
  static bool pack_as(const ConvShape&, Filters, float* packed, Threads);

  const float* data_;
  Index depth_, count_;
  Header header_;
};

}  // namespace torchplan::TORCHPLAN_ISA
