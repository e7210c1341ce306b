// Direct convolution as an indirect GEMM: the microkernel reads NHWC pixels in place through a
// table of row pointers, so nothing is unfolded. A 1x1 filter is the plain matrix product.
// See Dukhan, "The Indirect Convolution Algorithm", 2019.
//
//   packed filters   [group][panel][filter row][filter column][in channel][panel's out channels]
//   pointer table    [row group][tap][kTileRows]
#pragma once

#include "gemm.h"

namespace torchplan::TORCHPLAN_ISA {

class Direct {
 public:
  // How many pixels apart the outputs' images, rows and columns lie in an NHWC image.
  struct Spacing {
    Index image, row, pixel;
  };

  static Index packed_size(const ConvShape&);
  static void pack(const ConvShape&, Filters, float* packed, Threads);
  static Index workspace_size(const ConvShape&, Schedule, int threads);
  static void run(const ConvShape&, Schedule, const ConvOperands&, Threads);

  static void pack_groups(const ConvShape&, Filters, Index group_stride, float* packed, Threads);
  static void run_spaced(const ConvShape&, Schedule, const ConvOperands&, Spacing, Threads);

 private:
  struct Panel {
    Range outs;
    Index first_in, offset;
  };

  // Up to kTileRows output pixels, and how their inputs are listed. Away from the left and right
  // borders a whole filter row is contiguous, and counts as one deep tap.
  struct RowGroup {
    Index height, taps, outputs[kTileRows];
  };

  Direct(const ConvShape&, Schedule, const ConvOperands&, Spacing, int threads);

  // The workspace is [zeros for the padding], then for each worker
  // [the first pixel of the block that it has listed][sums][gathered inputs][table][row groups].
  static Index& listed(float* scratch) { return *reinterpret_cast<Index*>(scratch); }
  Index zero_floats() const { return stagger(shape_.filter.w * shape_.in_channels); }
  Index sum_floats() const { return row_groups_ * kTileRows * kPanelWidth; }
  Index gathered_floats() const { return row_groups_ * kTileRows * gathered_stride_; }
  Index table_size() const { return row_groups_ * taps_ * kTileRows; }
  Index private_floats() const;

  Panel panel(Index index) const;
  void list_inputs(Range pixels, const float* gathered, const float** table, RowGroup*) const;
  bool is_plain_product() const;
  void list_rows(Range pixels, const float* gathered, const float** table, RowGroup*) const;
  template <int Vecs>
  void multiply(const Panel&, Index pixels, const float* const* table, const RowGroup*,
                float* sums) const;
  void run_block(Range pixels, Range panels, float* scratch) const;
  void finish(float* sums, Range pixels, Range outs) const;

  const ConvShape shape_;
  const ConvOperands operands_;
  const Spacing spacing_;
  const Index taps_, depth_, group_outs_, group_panels_, panels_, pixels_;
  Index blocks_, shares_, row_groups_, gathered_stride_;
};

}  // namespace torchplan::TORCHPLAN_ISA
