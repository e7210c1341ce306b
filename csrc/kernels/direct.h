// Direct convolution as an indirect GEMM: the microkernel reads NHWC pixels in place through a
// table of row pointers, so nothing is unfolded. A 1x1 filter is the plain matrix product.
// See Dukhan, "The Indirect Convolution Algorithm", 2019.
//
//   packed filters   [group][panel][filter row][filter column][in channel][panel's out channels]
//   pointer table    [run of tiles][tap][kTileRows], with room for every tap
//
// direct.cpp packs, shares out the work and lists the inputs. direct_tiles.cpp multiplies.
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
  // What the lanes of a panel's vectors hold.
  enum class Form {
    kPlain,  // an output channel each
    // Half as many output channels, for two input channels in turn. It wastes fewer lanes on 24 or
    // 40 channels, and needs half the loads of inputs where there is one vector of them.
    kPaired,
    // Several narrow groups. A whole vector of inputs is multiplied by the weights that take each
    // lane l to lane l ^ k, and only the finished sums change lanes. In the packed filters, k takes
    // the place of the input channel, and all groups count as one.
    kGroups
  };

  struct Panel {
    Form form;
    Range outs;
    Index group, offset, width;  // its first float, and its floats for each input channel
  };

  // How the output channels are cut into panels.
  struct Panels {
    explicit Panels(const ConvShape&);
    Index count() const { return groups * (plain + (paired > 0)); }
    Panel operator[](Index) const;

    bool narrow;
    Index groups, outs, depth;  // the last two are a group's, with all taps
    Index plain, paired;        // panels, and channels in a last one that is kPaired
    Index width;
  };

  // Register tiles of one height, whose inputs and outputs are evenly spaced. The table lists the
  // first. Away from the borders a filter row's inputs are contiguous, and count as one deep tap.
  struct Run {
    Index tiles, height, output, step;  // the first pixel, and floats to the next tile's inputs
    bool by_rows;
  };

  // One thread's part of the workspace.
  struct Scratch {
    float *sums, *gathered, *zeros;
    const float** table;
    Run* runs;  // the last has no tiles
  };

  struct Span {
    const float* data;
    Index floats;
  };

  // Some of a panel's rows, on their way through a block.
  struct Pass {
    const Panel& panel;
    Range depths;
    Lookahead lookahead;
    const float* const* table;
    float* sums;
  };

  Direct(const ConvShape&, Schedule, const ConvOperands&, Spacing, int threads);

  Index zero_floats() const { return stagger(shape_.in_channels); }
  Index sum_floats() const { return (block_ + kTileRows) * kPanelWidth; }
  Index gathered_floats() const { return block_ * gathered_stride_; }
  Index table_size() const { return most_runs_ * taps_ * kTileRows; }
  Index private_floats() const;
  Scratch scratch_at(float*) const;

  void pack_tap(const Panel&, Filters, Index group_stride, float* to) const;
  bool is_dense() const;
  bool is_plain_product() const;
  void list_rows(Range pixels, Scratch) const;
  void list_windows(Range pixels, Scratch) const;
  Span upcoming(Range pixels) const;
  void run_block(Range pixels, Range panels, const Scratch&) const;
  void write_planes(float* sums, Range pixels, Range outs) const;

  // Finishes NHWC outputs. For NCHW it leaves sums[pixel][kPanelWidth]. On the way it fetches
  // `upcoming`, or if that is empty, the next filters.
  void multiply(const Panel&, Index pixels, Span upcoming, const Scratch&) const;
  template <int Rows, int Vecs, int Together>
  void multiply_run(Pass&, const Run&) const;
  void multiply_groups(Pass&, const Run&) const;
  Pixels<const float> residual_of(const Run&, const Panel&) const;
  Pixels<float> output_of(const Run&, const Panel&) const;

  const ConvShape& shape_;
  const ConvOperands operands_;
  const Spacing spacing_;
  const Panels panels_;
  const Index taps_, depth_, pixels_;
  Index blocks_, shares_, block_, most_runs_, gathered_stride_;
};

}  // namespace torchplan::TORCHPLAN_ISA
