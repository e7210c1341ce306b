// What pooling is in either layout.
#pragma once

#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

// A window along one axis.
struct Span {
  Index first, taps, padded_taps;

  Span(Index start, Index filter, Index dilation, Index size, Index padding) {
    const Index skipped = start < 0 ? ceil_div(-start, dilation) : 0;
    const bool whole = start + (filter - 1) * dilation < size;
    first = start + skipped * dilation;
    taps = max((whole ? filter : ceil_div(size - start, dilation)) - skipped, 0);
    padded_taps = min(filter, size + padding - start);
  }
};

// In a maximum, a NaN is kept or becomes all ones, which is a NaN too. No later value is greater.
template <bool Maximum>
TORCHPLAN_INLINE Vec combine(Vec result, Vec value) {
  if (!Maximum) return result + value;
#if defined(__AVX512F__)
  return _mm512_mask_max_ps(value, _mm512_cmpord_ps_mask(value, value), value, result);
#else
  return (Vec)((IntVec)(value > result ? value : result) | (value != value));
#endif
}

}  // namespace torchplan::TORCHPLAN_ISA
