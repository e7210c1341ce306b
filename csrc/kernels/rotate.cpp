// Rotary position embeddings: each feature of a head turns together with the one half a head on.
#include "bands.h"
#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {

void rotate(const RotationShape& s, Heads<const float> input, Heads<const float> cosines,
            Heads<const float> sines, Heads<float> output, Threads threads) {
  const Index tokens = s.batch * s.positions, half = s.depth / 2;
  for_each_band(threads, tokens, 2 * tokens * s.heads * s.depth, [&](Range band) {
    for (Index token = band.begin; token < band.end; ++token) {
      const Index batch = token / s.positions, position = token % s.positions;
      for (Index head = 0; head < s.heads; ++head) {
        const auto row = [&](auto of) {
          return of.data + batch * of.batch + head * of.head + position * of.position;
        };
        const float *x = row(input), *cosine = row(cosines), *sine = row(sines);
        float* to = row(output);
        for_each_vector(half, [&](Index at, Index count) __attribute__((always_inline)) {
          const auto read = [&](const float* from) { return load_up_to(from + at, count); };
          const Vec low = read(x), high = read(x + half);
          store_up_to(to + at, low * read(cosine) - high * read(sine), count);
          store_up_to(to + half + at, high * read(cosine + half) + low * read(sine + half), count);
        });
      }
    }
  });
}

}  // namespace torchplan::TORCHPLAN_ISA
