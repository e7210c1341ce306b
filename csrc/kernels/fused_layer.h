// How a fused layer's work is cut up. All of it but `is_parallel` follows from the shape alone.
//
//   band    pixels of one image, with rows of sums of their own
//   chunk   bands that go through all of the layer's parts while they are in a cache
//   split   chunks whose weight gradients are added up in one place
//
// Where the weights are small, each thread takes whole splits. Otherwise all share each chunk.
#pragma once

#include "fused_passes.h"

namespace torchplan::TORCHPLAN_ISA {

struct Bands {
  Index images, pixels, channels, each;  // `pixels` and `each` are for one image

  Bands(Index images, Index pixels, Index channels, Index widest);

  Index count() const { return images * each; }
  Index first_pixel(Index band) const {
    return band / each * pixels + pixels * (band % each) / each;
  }
  Range pixels_of(Range bands) const { return {first_pixel(bands.begin), first_pixel(bands.end)}; }
  Index stride() const { return round_up(channels, kLineFloats); }
};

struct Chunk {
  Range in, out;  // bands
  Index units;    // its images, or if the layer is pointwise, its pixels
};

class Chunks {
 public:
  explicit Chunks(const FusedLayer&);

  Chunk operator[](Index) const;
  Range of_split(Index split) const { return part({0, count}, split, splits); }
  bool is_parallel(int threads) const;
  ConvShape shape_for(ConvShape whole, const Chunk&) const;

  const bool is_pointwise;  // so that a chunk may be any pixels
  const Bands in, out;
  Index count, splits;

 private:
  Index units() const { return is_pointwise ? in.count() : in.images; }
};

constexpr bool convolves(const FusedLayer& layer) {
  return layer.kernel == FusedLayer::Kernel::kConv ||
         layer.kernel == FusedLayer::Kernel::kTransposedConv;
}

constexpr Index weight_floats(const ConvShape& s) {
  return s.out_channels * (s.in_channels / s.groups) * s.filter.h * s.filter.w;
}

}  // namespace torchplan::TORCHPLAN_ISA
