// How the kernels that are bound by memory share out their work.
#pragma once

#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

// One thread gets through this many floats in about the time that it takes to start another.
constexpr Index kBandFloats = 16384;

// Calls body(range) for consecutive bands of `items`, which read and write `floats` in all.
template <class Body>
void for_each_band(Threads threads, Index items, Index floats, Body body) {
  const Index per_thread = floats >= 8 * kBandFloats * threads.count ? 4 : 1;
  const Index bands = min(min(items, max(floats / kBandFloats, 1)), per_thread * threads.count);
  for_each_task(threads, bands, [&](Index band, Index) { body(part({0, items}, band, bands)); });
}

}  // namespace torchplan::TORCHPLAN_ISA
