#include "fused_layer.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kSmallWeights = 64 << 10, kMostSplits = 16;
// Floats of input and output: for one core's second cache, and for the one that all share.
constexpr Index kOwnChunk = 64 << 10, kSharedChunk = 4 << 20;

bool takes_each_pixel_alone(const FusedLayer& layer) {
  const ConvShape& s = layer.forward.shape;
  return !convolves(layer) || (s.filter.h * s.filter.w * s.stride.h * s.stride.w == 1 &&
                               !s.padding.h && !s.padding.w && layer.in.pixels == layer.out.pixels);
}

Bands bands_of(const FusedLayer& layer, FusedLayer::Side side) {
  if (!takes_each_pixel_alone(layer))
    return {layer.images, side.pixels, side.channels, side.channels};
  const bool by_image = layer.has_gate || layer.statistics == FusedLayer::Statistics::kMeans;
  const Index images = by_image ? layer.images : 1;
  return {images, layer.images / images * side.pixels, side.channels,
          max(layer.in.channels, layer.out.channels)};
}

}  // namespace

Bands::Bands(Index images, Index pixels, Index channels, Index widest)
    : images(images),
      pixels(pixels),
      channels(channels),
      each(max(min(pixels * widest >> 14, pixels / 32), ceil_div(pixels, 1024))) {}

Chunks::Chunks(const FusedLayer& layer)
    : is_pointwise(takes_each_pixel_alone(layer)),
      in(bands_of(layer, layer.in)),
      out(bands_of(layer, layer.out)) {
  const Index weights =
      convolves(layer) ? layer.forward.kernel->packed_size(layer.forward.shape) : 0;
  const Index floats = in.images * (in.pixels * in.channels + out.pixels * out.channels);
  const bool small = weights <= kSmallWeights;
  // Each chunk costs a few passes over the weights.
  count = clamp(floats / max(small ? kOwnChunk : kSharedChunk, 4 * weights), 1, units());
  for (splits = 1; small && 2 * splits <= min(count, kMostSplits);) splits *= 2;
  if (units() > count + splits) count = count / splits * splits;
}

Chunk Chunks::operator[](Index index) const {
  const Range mine = part({0, units()}, index, count);
  if (is_pointwise) return {mine, mine, in.pixels_of(mine).size()};
  return {{mine.begin * in.each, mine.end * in.each},
          {mine.begin * out.each, mine.end * out.each},
          mine.size()};
}

bool Chunks::is_parallel(int threads) const {
  const Index busiest = ceil_div(splits, threads) * ceil_div(units(), splits);
  return 4 * busiest * threads <= 5 * units() || splits >= 4 * threads;
}

ConvShape Chunks::shape_for(ConvShape shape, const Chunk& chunk) const {
  shape.batch = is_pointwise ? 1 : chunk.units;
  if (is_pointwise) shape.input = shape.output = {1, chunk.units};
  return shape;
}

}  // namespace torchplan::TORCHPLAN_ISA
