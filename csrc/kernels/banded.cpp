// Convolutions in a row, with the images between them kept in each core's own cache. A thread
// slides down a strip of the result, and each stage makes only the rows that the next is about to
// read.
//
// A stage that reads several rows for each of its own finds them in a ring, so none is moved or
// made twice, except at the ends of a strip.
//
//   a worker's scratch   [each later stage's input][the stages' own workspace]
#include "kernels.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kBandPixels =
    192;  // enough for a pass over a stage's filters to be worth its start

constexpr Index reach_of(const ConvShape& s) { return (s.filter.h - 1) * s.dilation.h + 1; }

constexpr bool is_pointwise(const ConvShape& s) {
  return s.filter.h == 1 && s.stride.h == 1 && s.padding.h == 0 && s.input.h == s.output.h;
}

class Banded {
 public:
  Banded(const ConvStage* stages, Index count) : stages_(stages), last_(count - 1) {
    const ConvShape& end = stages[last_].shape;
    Index rows = band_ = min(ceil_div(kBandPixels, end.output.w), end.output.h), own = 0;
    for (Index at = last_; at >= 0; --at) {
      const auto& [kernel, shape, schedule, operands] = stages[at];
      own = max(own, kernel->workspace_size(some_rows(shape, {0, rows}), schedule, 1));
      if (at == 0) break;
      rows = min((rows - 1) * shape.stride.h + reach_of(shape), shape.input.h);
      // Pixels that lie a multiple of 512 bytes apart would crowd into a few sets of the cache.
      const Index stride = round_up(shape.in_channels, kLanes);
      inputs_[at] = {held_floats_, rows, stride % 128 ? stride : stride + kLineFloats};
      held_floats_ += stagger(rows * shape.input.w * inputs_[at].stride);
    }
    private_floats_ = stagger(held_floats_ + own);
  }

  Index private_floats() const { return private_floats_; }

  void run_strip(Index image, Range rows, float* scratch) const {
    Strip strip = {image, scratch, {}};
    const ConvShape& s = stages_[last_].shape;
    const ConvOperands operands = resolved(stages_[last_].operands, s);
    const Index bands = ceil_div(rows.size(), band_);
    for (Index index = 0; index < bands; ++index) {
      const Range band = part(rows, index, bands);
      make(strip, last_, band,
           output_at(operands, (image * s.output.h + band.begin) * s.output.w, 0));
    }
  }

 private:
  struct Input {
    Index offset, rows, stride;
  };

  struct Strip {
    Index image;
    float* scratch;
    Index made[kMostStages];  // the row after the last in each stage's ring
  };

  static ConvShape some_rows(ConvShape shape, Range rows) {
    shape.batch = 1, shape.output.h = rows.size(), shape.padding.h -= rows.begin * shape.stride.h;
    return shape;
  }

  // Writes some rows of a stage's output, after making what they need of its input.
  void make(Strip& strip, Index at, Range rows, Pixels<float> to) const {
    const ConvStage& stage = stages_[at];
    const ConvShape& s = stage.shape;
    ConvShape shape = some_rows(s, rows);
    ConvOperands own = resolved(stage.operands, s);
    const Index first = strip.image * s.output.h + rows.begin;
    own.residual = residual_at(own, first * s.output.w, 0).data;
    if (own.row_sums) own.row_sums += first * s.out_channels;
    own.output = to.data, own.strides.output = to.stride;
    own.input_channels_last = own.output_channels_last = true;
    own.workspace = strip.scratch + held_floats_;
    if (at == 0) {
      own.input += strip.image * s.input.h * s.input.w * own.strides.input;
    } else {
      const Pixels<float> held = {strip.scratch + inputs_[at].offset, inputs_[at].stride};
      own.input = held.data, own.strides.input = held.stride;
      if (is_pointwise(s)) {
        make(strip, at - 1, rows, held);
        shape.padding.h = 0;
      } else {
        const Index top = -shape.padding.h,
                    end = top + (rows.size() - 1) * s.stride.h + reach_of(s);
        fill_ring(strip, at, {max(top, strip.made[at]), min(end, s.input.h)}, held);
        own.input_ring = inputs_[at].rows;
      }
    }
    stage.kernel->run(shape, stage.schedule, own, {nullptr, 1});
  }

  void fill_ring(Strip& strip, Index at, Range rows, Pixels<float> ring) const {
    for (Index row = rows.begin, count; row < rows.end; row += count) {
      const Index place = row % inputs_[at].rows;
      count = min(rows.end - row, inputs_[at].rows - place);
      make(strip, at - 1, {row, row + count}, from_pixel(ring, place * stages_[at].shape.input.w));
      strip.made[at] = row + count;
    }
  }

  const ConvStage* const stages_;
  const Index last_;
  Input inputs_[kMostStages] = {};
  Index band_, held_floats_ = 0, private_floats_;
};

Index strips_of(const ConvShape& last, int threads) {
  Index strips = 1;  // of each image, so that all threads have about as many
  while (last.batch * strips % threads && last.batch * strips < 4 * threads) ++strips;
  return min(strips, last.output.h);
}

// Whether the image that a stage reads should stay out of memory.
bool joins(const ConvStage& before, const ConvStage& stage, int threads) {
  const ConvShape& s = stage.shape;
  if (!before.kernel->runs_in_bands || !stage.kernel->runs_in_bands) return false;
  if (!before.operands.output_channels_last || !stage.operands.output_channels_last) return false;
  if (before.operands.gather || (s.groups == 1 && !is_pointwise(s))) return false;
  // A run should start at a narrow image and end at one.
  if (before.shape.groups == 1 && s.in_channels < s.out_channels) return false;
  const Index row = s.input.w * s.in_channels, room = caches().second;
  const Index filters = before.kernel->packed_size(before.shape) + stage.kernel->packed_size(s);
  const bool fits = 2 * filters <= room && reach_of(s) * row <= room;
  const bool crowds = 4 * s.batch * s.input.h * row >= threads * room;
  // Each strip makes the rows that it shares with its neighbours again.
  const Index again = (strips_of(s, threads) - 1) * max(reach_of(s) - s.stride.h, 0);
  return crowds && fits && 8 * again <= s.input.h && s.batch * s.output.h >= 6 * threads;
}

Index length(const ConvStage* stages, Index count, int threads) {
  Index taken = 1;
  while (taken < min(count, kMostStages) && joins(stages[taken - 1], stages[taken], threads))
    ++taken;
  return taken > 1 ? taken : 0;
}

Index workspace_size(const ConvStage* stages, Index count, int threads) {
  return threads * Banded(stages, count).private_floats();
}

void run(const ConvStage* stages, Index count, float* workspace, Threads threads) {
  const Banded plan(stages, count);
  const ConvShape& last = stages[count - 1].shape;
  const Index strips = strips_of(last, threads.count);
  ConvOperands whole = stages[0].operands;
  whole.workspace = workspace;
  for_each_task(threads, last.batch * strips, [&](Index task, Index worker) {
    plan.run_strip(task / strips, part({0, last.output.h}, task % strips, strips),
                   scratch_in(whole, 0, plan.private_floats(), worker, threads.count));
  });
}

}  // namespace

const BandedKernel kBanded = {length, workspace_size, run};

}  // namespace torchplan::TORCHPLAN_ISA
