// Cuts images into Winograd's tiles and transforms them. Tiles are numbered by image, row and
// column. NCHW images and recipes pass through a small NHWC window.
#pragma once

#include "pointwise.h"
#include "transpose.h"
#include "winograd_transforms.h"

namespace torchplan::TORCHPLAN_ISA {

constexpr Index kRunTiles = 12;      // the most tiles that one NHWC window holds
constexpr Index kRunChannels = 128;  // and the most channels

// Neighbouring tiles in one row of one image. y and x are the first one's first output pixel.
struct Run {
  Index image, y, x, first, tiles;
};

// Part of an image in NHWC order, starting at pixel (y, x).
template <class Float>
struct Window {
  Float* data;
  Index y, x, row_stride, pixel_stride;

  Float* at(Index row, Index column) const {
    return data + (row - y) * row_stride + (column - x) * pixel_stride;
  }
};

// H x W outputs to a tile.
template <int H, int W>
struct Tiling {
  Index batch, down, across;

  Tiling(Index batch, Extent output)
      : batch(batch), down(ceil_div(output.h, H)), across(ceil_div(output.w, W)) {}

  Index count() const { return batch * down * across; }

  template <class Body>
  TORCHPLAN_INLINE void for_each_run(Range tiles, Body body) const {
    Index column = tiles.begin % across, row = tiles.begin / across % down;
    Index image = tiles.begin / (across * down);
    for (Index first = 0; first < tiles.size();) {
      const Index count = min(min(across - column, tiles.size() - first), kRunTiles);
      body(Run{image, row * H, column * W, first, count});
      first += count, column += count;
      if (column == across) column = 0, ++row;
      if (row == down) row = 0, ++image;
    }
  }
};

struct Images {
  const float* data;
  bool channels_last;
  const Gather* gather;  // if not null, it takes the place of `data`
  Extent size;
  Index channels;
  Extent padding;
  Index stride = channels;  // between NHWC pixels
};

// Down and Across are the 1-D transforms, and say how many pixels a tile reads.
template <int H, int W, auto Down, auto Across, int Stride = 1>
struct TileReader {
  static constexpr int kRows = lengths_of(Down).h, kColumns = lengths_of(Across).h;
  static constexpr Index kWindowFloats =
      kRows * ((kRunTiles - 1) * W * Stride + kColumns) * kRunChannels;

  Tiling<H, W> tiling;
  Images images;

  // Writes one chunk of channels to [point][tile][channel], in whole vectors.
  void transform(Range tiles, Index chunk, Pixels<float> to, Index point_stride,
                 float* buffer) const {
    alignas(64) static constexpr float kZeros[kRunChannels] = {};
    const Range channels = piece({0, images.channels}, chunk, kRunChannels);
    const Extent size = images.size;
    tiling.for_each_run(tiles, [&](const Run& run) {
      const Window<const float> window = window_of(run, channels, buffer);
      for (Index tile = 0; tile < run.tiles; ++tile) {
        const Index top = run.y * Stride - images.padding.h;
        const Index left = (run.x + tile * W) * Stride - images.padding.w;
        const float* pixels[kRows][kColumns];
        for (Index row = top; row < top + kRows; ++row) {
          for (Index column = left; column < left + kColumns; ++column) {
            const bool inside = row >= 0 && row < size.h && column >= 0 && column < size.w;
            pixels[row - top][column - left] = inside ? window.at(row, column) : kZeros;
          }
        }
        float* first = to.data + (run.first + tile) * to.stride + channels.begin;
        transform_one(pixels, channels.size(), first, point_stride);
      }
    });
  }

  static void transform_one(const float* const (&pixels)[kRows][kColumns], Index channels,
                            float* to, Index stride) {
    const auto step = [&](Index channel, Index count) __attribute__((always_inline)) {
      Strided<float> points{to + channel, stride};
      transform_tile<Down, Across>(
          [&](int row, int column) { return load_up_to(pixels[row][column] + channel, count); },
          [&](int, int, Vec value) { store(points.next(), value); });
    };
    Index channel = 0;
    for (; channel + kLanes <= channels; channel += kLanes) step(channel, kLanes);
    if (channel < channels) step(channel, channels - channel);
  }

 private:
  Window<const float> window_of(const Run& run, Range channels, float* buffer) const {
    const Extent size = images.size;
    const Index depth = images.channels_last ? images.stride : images.channels,
                plane = size.h * size.w;
    const float* image = images.gather ? nullptr : images.data + run.image * depth * plane;
    if (image && images.channels_last) return {image + channels.begin, 0, 0, size.w * depth, depth};
    const Index top = run.y * Stride - images.padding.h, left = run.x * Stride - images.padding.w;
    const Range rows = {max(top, 0), min(top + kRows, size.h)};
    const Range columns = {max(left, 0),
                           min(left + (run.tiles - 1) * W * Stride + kColumns, size.w)};
    const Index row_stride = columns.size() * channels.size();
    for (Index row = rows.begin; row < rows.end && columns.size() > 0; ++row) {
      const Index pixel = row * size.w + columns.begin;
      float* to = buffer + (row - rows.begin) * row_stride;
      if (images.gather) {
        const Index first = run.image * plane + pixel;
        gather_block(*images.gather, {first, first + columns.size()}, channels,
                     {to, channels.size()});
      } else {
        transpose_block(image + channels.begin * plane + pixel, plane, to, channels.size(),
                        channels.size(), columns.size());
      }
    }
    return {buffer, rows.begin, columns.begin, row_stride, channels.size()};
  }
};

}  // namespace torchplan::TORCHPLAN_ISA
