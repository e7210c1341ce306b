// Moving between NCHW and NHWC, which is a matrix transposition.
#pragma once

#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

// to[column][row] = from[row][column], on the calling thread.
void transpose_block(const float* from, Index from_stride, float* to, Index to_stride, Index rows,
                     Index columns);

// A copy whose output is dense along the last axis, and whose input is dense along `axis`.
void transpose_axes(const Elementwise& copy, int axis, const float* from, float* to, Threads);

void transpose(const float* from, float* to, Index batch, Index rows, Index columns, Threads);

}  // namespace torchplan::TORCHPLAN_ISA
