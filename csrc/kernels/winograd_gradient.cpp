// The filters' gradient by the transpose of Winograd's F(M x M, 3 x 3): transform tiles of the
// input and of grad_output, sum their products over tiles for each point, and transform that back.
//
//   transformed tiles   [point][tile][in channel], then [point][tile][out channel]
//   products            [point][kSliceOuts][kPanelWidth]
#include "gemm.h"
#include "kernels.h"
#include "partials.h"
#include "winograd_tiles.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kSliceOuts = 8 * kTileRows;

template <int H, int M>
class WinogradGradient {
  using Down = Transforms<H>;
  using Across = Transforms<M>;
  using Inputs = TileReader<H, M, Down::input, Across::input>;
  using Grads = TileReader<H, M, Down::spread, Across::spread>;
  static constexpr int kTilePoints = Down::kSide * Across::kSide;
  static constexpr Index kProductStride = stagger(kSliceOuts * kPanelWidth);

 public:
  static Index workspace_size(const ConvShape& shape, Schedule schedule, int threads) {
    const WinogradGradient plan(shape, schedule, {});
    return plan.sum_floats() + plan.shared_floats() + threads * plan.private_floats();
  }

  static void run(const ConvShape& shape, Schedule schedule, const GradientOperands& operands,
                  Threads threads) {
    const WinogradGradient plan(shape, schedule, operands);
    schedule.shared ? plan.run_shared(threads) : plan.run_apart(threads);
    if (plan.is_one_block()) return;
    plan.partials_.reduce(operands.workspace, operands.gradient, operands.gradient_channels_last,
                          threads);
  }

 private:
  WinogradGradient(const ConvShape& shape, Schedule schedule, const GradientOperands& operands)
      : workspace_(operands.workspace),
        gradient_(operands.gradient),
        channels_last_(operands.gradient_channels_last),
        shared_(schedule.shared),
        inputs_{{shape.batch, shape.output},
                {operands.input, operands.input_channels_last, nullptr, shape.input,
                 shape.in_channels, shape.padding}},
        grads_{{shape.batch, shape.output},
               {operands.grad_output,
                operands.grad_output_channels_last,
                nullptr,
                shape.output,
                shape.out_channels,
                {0, 0}}},
        tiles_(inputs_.tiling.count()),
        block_(min(schedule.block, tiles_)),
        in_stride_(stagger(shape.in_channels)),
        out_stride_(stagger(shape.out_channels)),
        in_chunks_(ceil_div(shape.in_channels, kRunChannels)),
        chunks_(in_chunks_ + ceil_div(shape.out_channels, kRunChannels)),
        panels_(ceil_div(shape.in_channels, kPanelWidth)),
        slices_(ceil_div(shape.out_channels, kSliceOuts)),
        point_stride_(stagger(block_ * (in_stride_ + out_stride_))),
        partials_(shape.out_channels, Down::kTaps * 3, shape.in_channels,
                  round_up(shape.in_channels, kLanes), shared_ ? 1 : ceil_div(tiles_, block_), 1) {}

  // Then nothing is added up, and each result goes straight into the gradient.
  bool is_one_block() const { return block_ == tiles_; }

  // The workspace is [partial sums][shared tiles], then for each worker [window][products][tiles].
  Index sum_floats() const { return is_one_block() ? 0 : partials_.floats(); }
  Index shared_floats() const { return shared_ ? kTilePoints * point_stride_ : 0; }
  Index private_floats() const {
    return Inputs::kWindowFloats + kTilePoints * (kProductStride + (shared_ ? 0 : point_stride_));
  }
  float* scratch_of(Index worker) const {
    return workspace_ + sum_floats() + shared_floats() + worker * private_floats();
  }

  // Each thread takes a split through all three steps.
  void run_apart(Threads threads) const {
    for_each_task(threads, partials_.splits, [&](Index split, Index worker) {
      const Range mine = part({0, tiles_}, split, partials_.splits);
      float* scratch = scratch_of(worker);
      float* transformed = scratch + Inputs::kWindowFloats + kTilePoints * kProductStride;
      const Index blocks = ceil_div(mine.size(), block_);
      for (Index index = 0; index < blocks; ++index) {
        const Range block = part(mine, index, blocks);
        for (Index chunk = 0; chunk < chunks_; ++chunk)
          transform(block, 0, chunk, transformed, scratch);
        for (Index task = 0; task < slices_ * panels_; ++task) {
          add_products(task, block.size(), transformed, split, index > 0, scratch);
        }
      }
    });
  }

  // All threads transform a block, then divide the gradient.
  void run_shared(Threads threads) const {
    float* transformed = workspace_ + sum_floats();
    const Index blocks = ceil_div(tiles_, block_);
    for (Index index = 0; index < blocks; ++index) {
      const Range block = part({0, tiles_}, index, blocks);
      const Index shares = min(block.size(), ceil_div(4 * threads.count, chunks_));
      for_each_task(threads, shares * chunks_, [&](Index task, Index worker) {
        const Range share = part(block, task / chunks_, shares);
        transform(share, share.begin - block.begin, task % chunks_, transformed,
                  scratch_of(worker));
      });
      for_each_task(threads, slices_ * panels_, [&](Index task, Index worker) {
        add_products(task, block.size(), transformed, 0, index > 0, scratch_of(worker));
      });
    }
  }

  // `first` is the place of the first of `tiles` in its block.
  void transform(Range tiles, Index first, Index chunk, float* transformed, float* window) const {
    if (chunk < in_chunks_) {
      const Pixels<float> to = {transformed + first * in_stride_, in_stride_};
      inputs_.transform(tiles, chunk, to, point_stride_, window);
    } else {
      const Pixels<float> to = {transformed + block_ * in_stride_ + first * out_stride_,
                                out_stride_};
      grads_.transform(tiles, chunk - in_chunks_, to, point_stride_, window);
    }
  }

  void add_products(Index task, Index tiles, const float* transformed, Index split, bool adds,
                    float* scratch) const {
    const Range outs = part({0, partials_.outs}, task / panels_, slices_, kTileRows);
    const Range ins = piece({0, partials_.ins}, task % panels_, kPanelWidth);
    float* products = scratch + Inputs::kWindowFloats;
    for (int point = 0; point < kTilePoints; ++point, transformed += point_stride_) {
      multiply_transposed({transformed + block_ * in_stride_ + outs.begin, out_stride_},
                          outs.size(), {transformed + ins.begin, in_stride_}, ins.size(), tiles,
                          {products + point * kProductStride, kPanelWidth}, false);
    }
    alignas(64) float own[Down::kTaps * 3 * kPanelWidth];
    const bool finishes = is_one_block();
    const Index stride = finishes ? kPanelWidth : partials_.tap_stride;
    const Index first = split * partials_.split_floats() + ins.begin;
    for (Index out = outs.begin; out < outs.end; ++out, products += kPanelWidth) {
      float* sums = finishes ? own : workspace_ + first + out * partials_.row_stride;
      for (Index in = 0; in < ins.size(); in += kLanes) {
        // Points are read in memory order, so the result comes out transposed.
        transform_tile<Across::collect, Down::collect>(
            [&](int j, int i) {
              return load(products + (i * Across::kSide + j) * kProductStride + in);
            },
            [&](int column, int row, Vec value) {
              float* to = sums + (3 * row + column) * stride + in;
              store(to, adds ? load(to) + value : value);
            });
      }
      if (finishes) partials_.write(own, stride, out, ins, gradient_, channels_last_);
    }
  }

  float *const workspace_, *const gradient_;
  const bool channels_last_, shared_;
  const Inputs inputs_;
  const Grads grads_;
  const Index tiles_, block_, in_stride_, out_stride_, in_chunks_, chunks_, panels_, slices_;
  const Index point_stride_;
  const Partials partials_;
};

template <int H, int M, class Kernel = WinogradGradient<H, M>>
constexpr GradientKernel kGradient = {Kernel::workspace_size, Kernel::run};

}  // namespace

const GradientKernel kWinograd2Gradient = kGradient<2, 2>, kWinograd2RowGradient = kGradient<1, 2>;
const GradientKernel kWinograd4Gradient = kGradient<4, 4>, kWinograd4RowGradient = kGradient<1, 4>;
const GradientKernel kWinograd6Gradient = kGradient<6, 6>, kWinograd6RowGradient = kGradient<1, 6>;

}  // namespace torchplan::TORCHPLAN_ISA
