// Linear layers on any number of rows. A task is a block of rows times a strip of a few panels.
// Blocks depend on the shape alone, and so the bits do not depend on the threads.
//
// product.cpp shares out the tasks, and has the plain method. product_strassen.cpp has one that
// multiplies less. Both are made of the passes in product_tiles.cpp.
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

  const ConvOperands& operands;  // with resolved strides
  Panels packed;
  Index depth;
  Range rows, panels, outs;
  Role role;
  Pixels<float> gates;

  Pixels<const float> inputs(Index row) const {
    return from_pixel<const float>({operands.input, operands.strides.input}, row);
  }

  bool finishes_in_registers() const {
    return role == Role::kAlone && fits_in_registers(operands.epilogue);
  }

  // Has a pass fetch the residual and the output from a corner on.
  void expect(Pass&, Index row, Index out) const;
  // Takes some of the sums through the epilogue to their place. It may change them.
  void finish(Range rows, Range outs, Pixels<float> sums) const;
};

// A thread's memory, which lasts from one strip to the next. A method can note what the floats
// hold. The note is zero at the start of each call.
typedef Index Note __attribute__((aligned(4), may_alias));
struct Scratch {
  Note* note;
  float* floats;
};

// A way to compute strips, fitted to a shape.
struct Method {
  Index blocks;        // of all rows
  Index panels, unit;  // in a strip: at most so many, and a multiple of so many
  Index scratch_floats;
  void (*multiply)(const Strip&, Scratch);
};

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
