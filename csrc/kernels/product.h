// Linear layers on any number of rows. A task is a block of rows times a strip of a few panels.
// Blocks depend on the shape alone, and so the bits do not depend on the threads.
//
// product.cpp shares out the tasks, and has the plain method. product_strassen.cpp has one that
// multiplies less. Both are made of the passes in product_tiles.cpp. quantized.cpp has those in
// narrow formats, which take filters of any size.
#pragma once

#include "panels.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {

constexpr Index rows_of(const ConvShape& s) { return s.batch * s.output.h * s.output.w; }

struct Pass;

// What one task computes of one layer.
struct Strip {
  // A gate's results wait in `gates`, which has the strip's sizes, for the layer that they gate.
  enum class Role { kAlone, kGate, kGated };

  const ConvShape& shape;
  const ConvOperands& operands;  // with resolved strides
  Range rows, panels, outs;
  Role role;
  Pixels<float> gates;

  Panels packed() const { return {shape, operands.packed}; }
  Index depth() const { return shape.in_channels; }

  Pixels<const float> inputs(Index row) const {
    return from_pixel<const float>({operands.input, operands.strides.input}, row);
  }

  bool finishes_in_registers() const {
    return role == Role::kAlone && fits_in_registers(operands.epilogue);
  }

  // Has a pass fetch the residual and the output from a corner on.
  void expect(Pass&, Index row, Index out) const;
  // Fetches those of one tile now.
  template <int Rows>
  TORCHPLAN_INLINE void expect(Index row, Index out) const {
    if (operands.residual) prefetch<Rows, kPanelWidth>(residual_at(operands, row, out));
    if (role != Role::kGate) prefetch<Rows, kPanelWidth>(output_at(operands, row, out));
  }
  // Takes some of the sums through the epilogue to their place. It may change them.
  void finish(Range rows, Range outs, Pixels<float> sums) const;
  void finish_sums(Range rows, Range outs, float* sums) const;  // sums[rows][kPanelWidth]
};

// A thread's memory, which lasts from one strip to the next. A method can note what the floats
// hold. The note is zero at the start of each call.
typedef Index Note __attribute__((aligned(4), may_alias));
struct Scratch {
  Note* note;
  float* floats;
  float* shared;  // by all threads
};

// A way to compute strips, fitted to a shape.
struct Method {
  Index blocks;        // of all rows
  Index panels, unit;  // in a strip: at most so many, and a multiple of so many
  Index scratch_floats;
  void (*multiply)(const Strip&, Scratch);
  // Before any strip, `prepare` may write each of so many pixels to the shared floats.
  Index shared_floats = 0, pixels = 0;
  void (*prepare)(const ConvShape&, const ConvOperands&, Range pixels, Scratch) = nullptr;
};

Index workspace_size_for(const Method&, const ConvShape&, int threads);
void run_method(const Method&, const ConvStage*, Index count, bool gated, float* workspace,
                Threads);

template <Method (*Fit)(const ConvShape&)>
constexpr ConvKernel product_kernel(decltype(ConvKernel::packed_size) packed_size,
                                    decltype(ConvKernel::pack) pack) {
  ConvKernel kernel = {packed_size, pack, nullptr, nullptr, nullptr};
  kernel.schedule = [](const ConvShape&, Blocking, int) { return Schedule{1, true}; };
  kernel.workspace_size = [](const ConvShape& shape, Schedule, int threads) {
    return workspace_size_for(Fit(shape), shape, threads);
  };
  kernel.run = [](const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
                  Threads threads) {
    const ConvStage stage = {nullptr, shape, schedule, operands};
    run_method(Fit(shape), &stage, 1, false, operands.workspace, threads);
  };
  // The widest layer decides, so that its own workspace is enough.
  kernel.run_together = [](const ConvStage* stages, Index count, bool gated, float* workspace,
                           Threads threads) {
    const ConvShape* widest = &stages->shape;
    for (const ConvStage* stage = stages; stage < stages + count; ++stage) {
      if (stage->shape.out_channels > widest->out_channels) widest = &stage->shape;
    }
    run_method(Fit(*widest), stages, count, gated, workspace, threads);
  };
  return kernel;
}

Method plain_method(const ConvShape&);
Method strassen_method(const ConvShape&);  // the plain one, where that is faster

constexpr Index kTileFloats = kTileRows * kPanelWidth;
constexpr Index plain_floats(Index depth) { return kTileFloats + depth * kPanelWidth; }
void multiply_plainly(const Strip&, Scratch);

// One or two rows take several panels at once, to have enough sums and enough reads under way.
constexpr int kMostThinRows = 2, kMostThinPanels = 64;
constexpr int panels_abreast(Index rows) { return max(8 / kTileVecs / rows, 1); }
void multiply_thin(const Strip&, Scratch);

// Some in channels of a panel, or the sum or the difference of two such.
struct Factor {
  enum class Sign { kNone, kPlus, kMinus };

  Form form;
  const float* first;
  Sign sign = Sign::kNone;
  const float* second = nullptr;
};

// From so many rows, a pass's first tile works the factor out on its way, and keeps it as floats
// for the others. A factor with a second term needs as many.
constexpr Index kFewestFormingRows = 2 * kTileRows;

// sums[rows][kPanelWidth] = inputs factor, for more than kMostThinRows.
struct Pass {
  Index rows, depth;
  Pixels<const float> inputs;
  Factor factor;
  float *formed, *sums;  // the first has room for [depth][kPanelWidth]
  bool adds = false;     // to what the sums are
  // If not null, each tile goes on to its place in these out channels, and `sums` holds just one.
  const Strip* strip = nullptr;
  Range outs = {};

  // What is fetched on the way. All of it must exist: a prefetch from a page that is not there
  // walks the page tables every time, which can take four times as long as the arithmetic.
  Index input_rows = rows;  // which may go on past the pass's
  const float* next_weights = factor.first;
  Index next_floats = 0;
  Pixels<const float> residual = {};  // kPanelWidth for each row, if not null
  Pixels<float> output = {};          // likewise
};
void multiply(const Pass&);

}  // namespace torchplan::TORCHPLAN_ISA
