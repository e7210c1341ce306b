// Direct convolution as an indirect GEMM: the microkernel reads NHWC pixels in place through a
// table of row pointers, so nothing is unfolded. A 1x1 filter is the plain matrix product.
// See Dukhan, "The Indirect Convolution Algorithm", 2019.
//
// Groups narrower than a vector lie side by side in one. A whole vector of inputs is then
// multiplied by the weights that take each lane l to lane l ^ k, and only the finished sums change
// lanes. In their packed filters, k takes the place of the input channel, and all groups count as
// one.
//
//   packed filters   [group][panel][filter row][filter column][in channel][panel's out channels]
//   pointer table    [row group][tap][kTileRows], with room for every tap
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
  static Schedule schedule(const ConvShape&, Blocking, int threads);

  static void pack_groups(const ConvShape&, Filters, Index group_stride, float* packed, Threads);
  static Index spaced_workspace_size(const ConvShape&, Schedule, Spacing, int threads);
  static void run_spaced(const ConvShape&, Schedule, const ConvOperands&, Spacing, Threads);

 private:
  struct Panel {
    Range outs;
    Index first_in, offset;
  };

  // Up to kTileRows evenly spaced output pixels. Away from the left and right borders a whole
  // filter row of inputs is contiguous, and is listed as one deep tap.
  struct RowGroup {
    Index height, output;
    bool by_rows;
  };

  // One thread's part of the workspace.
  struct Scratch {
    float *sums, *gathered, *zeros;
    const float** table;
    RowGroup* groups;  // the last has no height
  };

  Direct(const ConvShape&, Schedule, const ConvOperands&, Spacing, int threads);

  Index zero_floats() const { return stagger(shape_.in_channels); }
  Index sum_floats() const { return (block_ + kTileRows) * kPanelWidth; }
  Index gathered_floats() const { return block_ * gathered_stride_; }
  Index table_size() const { return row_groups_ * taps_ * kTileRows; }
  Index private_floats() const;
  Scratch scratch_at(float*) const;

  Panel panel(Index index) const;
  bool is_dense() const;
  bool is_plain_product() const;
  void list_rows(Range pixels, Scratch) const;
  void list_windows(Range pixels, Scratch) const;
  Pixels<const float> residual_of(const RowGroup&, const Panel&) const;
  Pixels<float> output_of(const RowGroup&, const Panel&) const;
  template <int Vecs>
  void multiply(const Panel&, Range depths, Index pixels, Scratch) const;
  void multiply_narrow(const Panel&, Scratch) const;
  void run_block(Range pixels, Range panels, Scratch) const;
  void write_planes(float* sums, Range pixels, Range outs) const;

  const ConvShape& shape_;
  const ConvOperands operands_;
  const Spacing spacing_;
  const bool narrow_;
  const Index taps_, depth_, group_outs_, group_panels_, panels_, pixels_;
  Index blocks_, shares_, block_, row_groups_, gathered_stride_;
};

}  // namespace torchplan::TORCHPLAN_ISA
