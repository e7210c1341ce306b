// What Winograd's and Strassen's algorithms share: transform tiles of the input, multiply them by
// the transformed filters with one small GEMM for each of a tile's points, transform back.
//
// Vectors run along channels. Tiles are taken a block at a time, so that the three steps meet in
// the cache.
//
//   packed filters   [panel][filter point][depth][panel's columns]
//   inputs           [point][tile][depth]
//   products         [point][tile][panel's columns]
#pragma once

#include "gemm.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {

constexpr Index kProductTiles = 96;  // the most tiles whose products are kept at once

// A point of the tile, and the point of the filters that it is multiplied by.
struct Term {
  int point, filter;
};

// The lines of memory that some tiles' results go to. While the products are worked out, there is
// time for them to arrive.
struct Destination {
  static constexpr int kMostOffsets = 36;
  Index corners[kProductTiles], count = 0;  // the first pixel of each tile
  struct Offset {
    Index pixel, channel;
  } offsets[kMostOffsets];
};

// An Algorithm is made from a shape and operands, and has:
//
//   kPoints, kFilterPoints, term(number)   the products
//   depth(shape), columns(shape)           the sides of one point's filters
//   block(blocking, a tile's floats, threads that share it)
//   pack(shape, filters, columns, to, stride between points)
//   tiles(), chunks()                      a chunk is a part of the depth
//   transform_inputs(tiles, chunk, to, stride between points, buffer)
//   transform_outputs(tiles, columns, products, stride between points, buffer)
//   locate(tiles, columns, destination)
//   kBufferFloats
template <class Algorithm>
class Tiled {
  static constexpr int kPoints = Algorithm::kPoints, kFilterPoints = Algorithm::kFilterPoints;
  static constexpr Index kBufferFloats = Algorithm::kBufferFloats;

 public:
  static Index panel_size(const ConvShape& shape) {
    return kFilterPoints * point_floats(shape, kPanelWidth);
  }

  static Index packed_size(const ConvShape& shape) {
    const Index columns = Algorithm::columns(shape), rest = columns % kPanelWidth;
    return columns / kPanelWidth * panel_size(shape) +
           (rest ? kFilterPoints * point_floats(shape, rest) : 0);
  }

  static void pack(const ConvShape& shape, Filters filters, float* packed, Threads threads) {
    for_each_task(threads, ceil_div(Algorithm::columns(shape), kPanelWidth),
                  [&](Index panel, Index) {
                    pack_panel(shape, filters, panel, packed + panel * panel_size(shape));
                  });
  }

  static Index workspace_size(const ConvShape& shape, Schedule schedule, int threads) {
    const Tiled plan(shape, schedule, {}, threads);
    return plan.shared_floats() + threads * plan.private_floats();
  }

  static void run(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
                  Threads threads) {
    const Tiled plan(shape, schedule, operands, threads.count);
    schedule.shared ? plan.run_shared(threads) : plan.run_apart(threads);
  }

  static Schedule schedule(const ConvShape& shape, Blocking blocking, int threads) {
    constexpr Index kMostInputs = 3 << 18;  // floats for each thread, which bounds the workspace
    const Index sharers = blocking == Blocking::kShared ? threads : 1;
    const Index tile = kPoints * stagger(Algorithm::depth(shape));
    return {clamp(sharers * kMostInputs / tile, 1, Algorithm::block(blocking, tile, sharers)),
            blocking == Blocking::kShared};
  }

 private:
  static Index point_floats(const ConvShape& shape, Index columns) {
    return stagger(Algorithm::depth(shape) * round_up(columns, kLanes));
  }

  static void pack_panel(const ConvShape& shape, Filters filters, Index panel, float* to) {
    const Range columns = piece({0, Algorithm::columns(shape)}, panel, kPanelWidth);
    Algorithm::pack(shape, filters, columns, to, point_floats(shape, columns.size()));
  }

  Tiled(const ConvShape& shape, Schedule schedule, const ConvOperands& operands, int threads)
      : shape_(shape),
        operands_(resolved(operands, shape)),
        algorithm_(shape_, operands_),
        shared_(schedule.shared),
        threads_(threads),
        tiles_(algorithm_.tiles()),
        chunks_(algorithm_.chunks()),
        depth_(Algorithm::depth(shape)),
        panels_(ceil_div(Algorithm::columns(shape), kPanelWidth)) {
    // Whole register tiles, unless blocks are too small for that; and as many for each thread.
    unit_ = schedule.block >= kTileRows ? kTileRows : 1;
    const Index units = ceil_div(tiles_, unit_);
    blocks_ = ceil_div(units, schedule.block / unit_);
    if (!shared_) blocks_ = min(round_up(blocks_, threads), units);
    const Index block = min(ceil_div(units, blocks_) * unit_, tiles_);
    tile_stride_ = stagger(depth_);
    input_stride_ = stagger(block * tile_stride_);
    product_stride_ = stagger(min(block, kProductTiles) * kPanelWidth);
  }

  // The workspace is [shared inputs], then for each worker [buffer][products][own inputs].
  Index shared_floats() const { return shared_ ? kPoints * input_stride_ : 0; }
  Index private_floats() const {
    return kBufferFloats + kPoints * (product_stride_ + (shared_ ? 0 : input_stride_));
  }
  float* scratch_of(Index worker) const {
    return scratch_in(operands_, shared_floats(), private_floats(), worker, threads_);
  }

  // Each thread takes a block through all three steps.
  void run_apart(Threads threads) const {
    for_each_task(threads, blocks_, [&](Index index, Index worker) {
      const Range block = part({0, tiles_}, index, blocks_, unit_);
      float* scratch = scratch_of(worker);
      float* inputs = scratch + kBufferFloats + kPoints * product_stride_;
      for (Index chunk = 0; chunk < chunks_; ++chunk) {
        transform_inputs(block, chunk, inputs, scratch);
      }
      const Index slices = ceil_div(block.size(), kProductTiles);
      for (Index task = 0; task < slices * panels_; ++task) {
        finish_slice(block, task % slices, slices, task / slices, inputs, worker);
      }
    });
  }

  // All threads transform a block, then divide its output channels: each filter is read once.
  void run_shared(Threads threads) const {
    float* inputs = operands_.workspace;
    for (Index index = 0; index < blocks_; ++index) {
      const Range block = part({0, tiles_}, index, blocks_, unit_);
      const Index shares = min(block.size(), ceil_div(2 * threads.count, chunks_));
      for_each_task(threads, shares * chunks_, [&](Index task, Index worker) {
        const Range share = part(block, task / chunks_, shares);
        transform_inputs(share, task % chunks_, inputs + (share.begin - block.begin) * tile_stride_,
                         scratch_of(worker));
      });
      const Index slices =
          max(ceil_div(block.size(), kProductTiles),
              min(ceil_div(threads.count, panels_), ceil_div(block.size(), kTileRows)));
      for_each_task(threads, slices * panels_, [&](Index task, Index worker) {
        finish_slice(block, task % slices, slices, task / slices, inputs, worker);
      });
    }
  }

  // One copy of the code for both schedules, so that the compiler fuses the same products.
  __attribute__((noinline)) void transform_inputs(Range tiles, Index chunk, float* inputs,
                                                  float* buffer) const {
    algorithm_.transform_inputs(tiles, chunk, {inputs, tile_stride_}, input_stride_, buffer);
  }

  const float* filters_of(Index panel, Index worker) const {
    if (!operands_.filters) return operands_.packed + panel * panel_size(shape_);
    float* own = operands_.panels + worker * panel_size(shape_);
    pack_panel(shape_, *operands_.filters, panel, own);
    return own;
  }

  // Multiplies one slice of a block by one panel of filters, and writes those outputs.
  __attribute__((noinline)) void finish_slice(Range block, Index slice, Index slices, Index panel,
                                              const float* inputs, Index worker) const {
    const Range tiles = part(block, slice, slices, kTileRows);
    const Range columns = piece({0, Algorithm::columns(shape_)}, panel, kPanelWidth);
    const Index stride = point_floats(shape_, columns.size());
    const float* filters = filters_of(panel, worker);
    float *scratch = scratch_of(worker), *products = scratch + kBufferFloats;
    inputs += (tiles.begin - block.begin) * tile_stride_;
    Destination destination;
    if (operands_.output_channels_last) algorithm_.locate(tiles, columns, destination);
    with_constant<kTileVecs>(ceil_div(columns.size(), kLanes), [&](auto constant) {
      constexpr int kVecs = decltype(constant)::value;
      for (int number = 0; number < kPoints; ++number) {
        if (const Index at = destination.count - (kPoints - number); at >= 0) {
          prefetch<kVecs>(destination, tiles.size(), destination.offsets[at]);
        }
        const auto [point, filter] = Algorithm::term(number);
        multiply_panel<kVecs>(inputs + point * input_stride_, tile_stride_, tiles.size(),
                              filters + filter * stride, depth_, products + point * product_stride_,
                              kPanelWidth);
      }
    });
    algorithm_.transform_outputs(tiles, columns, products, product_stride_, scratch);
  }

  // At an image's edge, some of these addresses are not the output's.
  template <int Vecs>
  TORCHPLAN_INLINE void prefetch(const Destination& to, Index tiles,
                                 Destination::Offset offset) const {
    const auto line = [](const float* data, Index at) {
      return reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(data) +
                                           at * sizeof(float));
    };
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index pixel = to.corners[tile] + offset.pixel;
      TORCHPLAN_UNROLL
      for (int at = 0; at < Vecs * kLanes; at += kLineFloats) {
        __builtin_prefetch(
            line(operands_.output, pixel * operands_.strides.output + offset.channel + at), 1);
        if (operands_.residual)
          __builtin_prefetch(
              line(operands_.residual, pixel * operands_.strides.residual + offset.channel + at));
      }
    }
  }

  const ConvShape shape_;
  const ConvOperands operands_;
  const Algorithm algorithm_;
  const bool shared_;
  const int threads_;
  const Index tiles_, chunks_, depth_, panels_;
  Index unit_, blocks_, tile_stride_, input_stride_, product_stride_;
};

template <class Algorithm, class Kernel = Tiled<Algorithm>>
constexpr ConvKernel kTiled = {Kernel::packed_size, Kernel::pack,     Kernel::workspace_size,
                               Kernel::run,         Kernel::schedule, Kernel::panel_size};

}  // namespace torchplan::TORCHPLAN_ISA
