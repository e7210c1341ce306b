// Two convolutions in a row, with the image between them kept in each core's own cache: a thread
// slides down a strip of the result, and makes only the rows that its next band needs.
#include "kernels.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kBetweenFloats = 48 << 10;
constexpr Threads kAlone = {nullptr, 1};

class Pair {
 public:
  Pair(const ConvStage& first, const ConvStage& second)
      : first_(first),
        second_(second),
        row_floats_(first.shape.output.w * first.shape.out_channels),
        reach_((second.shape.filter.h - 1) * second.shape.dilation.h + 1),
        band_(max((kBetweenFloats / row_floats_ - reach_) / second.shape.stride.h + 1, 1)),
        most_rows_((band_ - 1) * second.shape.stride.h + reach_) {}

  // For each worker: [rows between][the stages' own workspace].
  Index private_floats() const {
    Index most = 0;
    for (Index rows = 1; rows <= min(most_rows_, first_.shape.output.h); ++rows) {
      most = max(most,
                 first_.kernel->workspace_size(some_rows(first_, {0, rows}), first_.schedule, 1));
    }
    const ConvShape band = some_rows(second_, {0, band_});
    most = max(most, second_.kernel->workspace_size(band, second_.schedule, 1));
    return stagger(between_floats() + most);
  }

  void run_strip(Index image, Range strip, float* between) const {
    const ConvShape& s = second_.shape;
    Range held = {0, 0};
    for (Index index = 0; index * band_ < strip.size(); ++index) {
      const Range band = piece(strip, index, band_);
      const Index top = band.begin * s.stride.h - s.padding.h;
      const Index end = min(top + (band.size() - 1) * s.stride.h + reach_, s.input.h);
      const Range needed = {max(top, 0), max(end, max(top, 0))};
      const Index kept = max(min(held.end, needed.end) - needed.begin, 0);
      if (kept > 0) {
        __builtin_memmove(between, between + (needed.begin - held.begin) * row_floats_,
                          kept * row_floats_ * sizeof(float));
      }
      held = needed;
      if (kept < needed.size()) {
        ConvOperands own = at_row(first_, image, needed.begin + kept, between);
        own.output = between + kept * row_floats_, own.strides.output = 0;
        first_.kernel->run(some_rows(first_, {needed.begin + kept, needed.end}), first_.schedule,
                           own, kAlone);
      }
      ConvShape shape = some_rows(second_, band);
      shape.input.h = held.size(), shape.padding.h += held.begin;
      ConvOperands own = at_row(second_, image, band.begin, between);
      own.input = between, own.strides.input = 0;
      second_.kernel->run(shape, second_.schedule, own, kAlone);
    }
  }

 private:
  Index between_floats() const {
    return stagger(min(most_rows_, first_.shape.output.h) * row_floats_);
  }

  static ConvShape some_rows(const ConvStage& stage, Range rows) {
    ConvShape shape = stage.shape;
    shape.batch = 1, shape.output.h = rows.size(), shape.padding.h -= rows.begin * shape.stride.h;
    return shape;
  }

  ConvOperands at_row(const ConvStage& stage, Index image, Index row, float* scratch) const {
    const ConvShape& s = stage.shape;
    ConvOperands own = resolved(stage.operands, s);
    row += image * s.output.h;
    if (own.input) own.input += image * s.input.h * s.input.w * own.strides.input;
    if (own.output) own.output += row * s.output.w * own.strides.output;
    if (own.row_sums) own.row_sums += row * s.out_channels;
    own.residual = residual_at(own, row * s.output.w, 0).data;
    own.input_channels_last = own.output_channels_last = true;
    own.workspace = scratch + between_floats();
    return own;
  }

  const ConvStage &first_, &second_;
  const Index row_floats_, reach_, band_, most_rows_;
};

Index length(const ConvStage* stages, Index count, int threads) {
  if (count < 2 || stages[0].kernel != &kDirect || stages[1].kernel != &kDepthwise) return 0;
  const ConvShape& s = stages[0].shape;
  const Index rows = s.batch * s.output.h / threads;
  const bool large = rows >= 7 && rows * s.output.w * s.out_channels >= 25 << 10;
  return large && !stages[0].operands.gather ? 2 : 0;
}

Index workspace_size(const ConvStage* stages, Index, int threads) {
  return threads * Pair(stages[0], stages[1]).private_floats();
}

void run(const ConvStage* stages, Index, float* workspace, Threads threads) {
  const Pair pair(stages[0], stages[1]);
  const ConvShape& out = stages[1].shape;
  const Index strips = min(ceil_div(threads.count, out.batch), out.output.h);
  const Index each = pair.private_floats();
  for_each_task(threads, out.batch * strips, [&](Index task, Index worker) {
    pair.run_strip(task / strips, part({0, out.output.h}, task % strips, strips),
                   workspace + worker * each);
  });
}

ConvStage staged(const Stage& stage, const float* input, float* output) {
  return {stage.kernel,
          stage.shape,
          stage.schedule,
          {input, true, nullptr, stage.packed, stage.epilogue, nullptr, output, true, nullptr}};
}

}  // namespace

const BandedKernel kBanded = {length, workspace_size, run};

Index pair_workspace_size(const Stage& first, const Stage& second, int threads) {
  const ConvStage stages[] = {staged(first, nullptr, nullptr), staged(second, nullptr, nullptr)};
  return workspace_size(stages, 2, threads);
}

void run_pair(const Stage& first, const Stage& second, const float* input, float* output,
              float* workspace, Threads threads) {
  const ConvStage stages[] = {staged(first, input, nullptr), staged(second, nullptr, output)};
  run(stages, 2, workspace, threads);
}

}  // namespace torchplan::TORCHPLAN_ISA
