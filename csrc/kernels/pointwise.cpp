#include "pointwise.h"

#include "bands.h"
#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr int kMostAbreast = kTileRows;

// `Count` pixels side by side.
template <Activation Kind, int Count>
__attribute__((noinline)) void apply_as(const Pointwise& step, Range channels,
                                        const Pixels<const float>& from,
                                        const Pixels<const float>& residual,
                                        const Pixels<float>& to) {
  const Vec low = splat(step.low), high = splat(step.high);
  for (Index at = 0; at < channels.size(); at += kLanes) {
    const Lanes lanes(channels.size() - at);
    const Vec scale = load(step.scale + channels.begin + at);
    const Vec shift = load(step.shift + channels.begin + at);
    Abreast<Count> x;
    const auto visit = [&](auto pixels, auto body) __attribute__((always_inline)) {
      Strided rows{pixels.data + at, pixels.stride};
      TORCHPLAN_UNROLL
      for (int n = 0; n < Count; ++n) body(x.at[n], rows.next());
    };
    const auto add = [&](Vec& x, const float* from) { x += lanes.read(from); };
    visit(from, [&](Vec& x, const float* from) { x = lanes.read(from) * scale + shift; });
    if (residual.data && !step.adds_last) visit(residual, add);
    x = activate<Kind>(x, low, high);
    if (residual.data && step.adds_last) visit(residual, add);
    visit(to, [&](Vec x, float* to) { lanes.write(to, x); });
  }
}

// Which of `size` elements stands at a position that is less than `size` outside them.
Index source_of(Fill fill, Index at, Index size) {
  if (at >= 0 && at < size) return at;
  if (fill == Fill::kReplicate) return at < 0 ? 0 : size - 1;
  if (fill == Fill::kReflect) return at < 0 ? -at : 2 * size - 2 - at;
  return at < 0 ? at + size : at - size;
}

void gather_bordered(const Gather& gather, Range pixels, Range channels, Pixels<float> to) {
  const auto& [fill, inner, outer, corner] = *gather.border;
  for (Index pixel = pixels.begin, count; pixel < pixels.end; pixel += count) {
    const Index row = pixel / outer.w, x = pixel % outer.w - corner.w;
    const Index y = source_of(fill, row % outer.h - corner.h, inner.h);
    const Index first = (row / outer.h * inner.h + y) * inner.w + source_of(fill, x, inner.w);
    count = x >= 0 && x < inner.w ? min(inner.w - x, pixels.end - pixel) : 1;
    gather_block({gather.sources, gather.count, gather.step, nullptr, gather.by_image},
                 {first, first + count}, channels, to);
    to.data += count * to.stride;
  }
}

void gather_by_image(const Gather& gather, Range pixels, Range channels, Pixels<float> to,
                     Pixels<const float> residual) {
  const auto [plane, stride] = gather.by_image;
  for (Index pixel = pixels.begin, end; pixel < pixels.end; pixel = end) {
    const Index image = pixel / plane, done = pixel - pixels.begin;
    end = min((image + 1) * plane, pixels.end);
    Pointwise step = *gather.step;
    step.scale += image * stride;
    gather_block({gather.sources, gather.count, &step}, {pixel, end}, channels,
                 from_pixel(to, done), from_pixel(residual, done));
  }
}

}  // namespace

void apply_step(const Pointwise& step, Range channels, Index pixels, Pixels<const float> from,
                Pixels<const float> residual, Pixels<float> to) {
  constexpr int kKinds = int(Activation::kHalf) + 1;
  with_constant<kKinds>(int(step.activation) + 1, [&](auto kind) __attribute__((always_inline)) {
    for (Index count; pixels > 0; pixels -= count) {
      count = next_group(pixels, kMostAbreast);
      with_constant<kMostAbreast>(count, [&](auto abreast) __attribute__((always_inline)) {
        apply_as<Activation(kind.value - 1), abreast.value>(step, channels, from, residual, to);
      });
      from = from_pixel(from, count), to = from_pixel(to, count);
      residual = from_pixel(residual, count);
    }
  });
}

void gather_block(const Gather& gather, Range pixels, Range channels, Pixels<float> to,
                  Pixels<const float> residual) {
  if (gather.border) return gather_bordered(gather, pixels, channels, to);
  if (gather.by_image.pixels) return gather_by_image(gather, pixels, channels, to, residual);
  Index first = 0;
  for (const Source* source = gather.sources; source < gather.sources + gather.count; ++source) {
    const Range mine = {max(first, channels.begin), min(first + source->channels, channels.end)};
    if (mine.size() > 0) {
      const Index offset = mine.begin - channels.begin;
      const Index stride = source->stride ? source->stride : source->channels;
      const float* from = source->data + pixels.begin * stride + (mine.begin - first);
      if (gather.step) {
        apply_step(*gather.step, mine, pixels.size(), {from, stride},
                   from_pixel(residual, 0, offset), from_pixel(to, 0, offset));
      } else {
        for (Index pixel = 0; pixel < pixels.size(); ++pixel, from += stride) {
          float* target = to.data + offset + pixel * to.stride;
          for_each_vector(mine.size(), [&](Index at, Index count) __attribute__((always_inline)) {
            store_up_to(target + at, load_up_to(from + at, count), count);
          });
        }
      }
    }
    first += source->channels;
  }
}

void gather_all(const Gather& gather, const float* residual, float* output, Index pixels,
                Threads threads) {
  constexpr Index kBlockFloats = 4 << 10;
  Index channels = 0;
  for (Index at = 0; at < gather.count; ++at) channels += gather.sources[at].channels;
  const Index block = max(kBlockFloats / channels, 4);
  const PixelStrides strides = resolved(gather.strides, channels, channels);
  for_each_band(threads, pixels, 2 * pixels * channels, [&](Range mine) {
    for (Index index = 0; index * block < mine.size(); ++index) {
      const Range some = piece(mine, index, block);
      gather_block(gather, some, {0, channels},
                   from_pixel<float>({output, strides.output}, some.begin),
                   from_pixel<const float>({residual, strides.residual}, some.begin));
    }
  });
}

bool look_up(const Lookup& it, Pixels<const float> residual, Pixels<float> output,
             Threads threads) {
  bool inside = true;
  for_each_band(threads, it.pixels, 2 * it.pixels * it.channels, [&](Range mine) {
    for (Index pixel = mine.begin; pixel < mine.end; ++pixel) {
      const Index entry = it.indices[pixel];
      if (entry < 0 || entry >= it.entries)
        return __atomic_store_n(&inside, false, __ATOMIC_RELAXED);
      apply_step(it.step, {0, it.channels}, 1, from_pixel(it.table, entry),
                 from_pixel(residual, pixel), from_pixel(output, pixel));
    }
  });
  return inside;
}

}  // namespace torchplan::TORCHPLAN_ISA
