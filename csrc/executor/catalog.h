// The convolution kernels and the candidates on them, by name: what each takes, and how it is set
// up. Python, programs and the C++ package all ask here.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../core.h"

namespace torchplan {

enum class Groups { kOne, kAny, kDepthwise };
enum class Gathers { kNever, kPointwise, kAlways };

struct Limits {
  Index fewest_taps = 0, most_taps = 0;  // on a side of the filter, or 0 for any number
  Index stride = 0;                      // or 0 for any
  bool dilates = true, pads = true;
  Groups groups = Groups::kOne;
  Index channel_unit = 1, most_inputs = 0;
};

struct KernelInfo {
  std::string_view name;
  const ConvKernel* KernelSet::* in_set;
  Limits limits;
  Gathers gathers = Gathers::kNever;
  bool reads_nchw = false, writes_nchw = false;
  bool scatters = false;  // it is a transposed convolution
  float error = 1e-3f;    // of the largest output, beyond which it is broken

  bool gathers_on(const ConvShape&) const;
};

// These throw std::invalid_argument for what is no kernel.
const KernelInfo& kernel_named(std::string_view name);
const KernelInfo& info_of(const ConvKernel*);

// The kernel itself, one with the same bits that is faster here, or else a more precise one.
const KernelInfo& runnable_form(const KernelInfo&, const KernelSet&);

// Why the kernel cannot run the shape, in words such as "needs stride 1, got 2". A problem with
// `rank` 1 is a single row.
std::vector<std::string> refusals(const KernelInfo&, const ConvShape&, int rank = 2);

// How a candidate runs a shape. The weight's first two axes may have to be exchanged, and its last
// two reversed.
struct Recipe {
  const KernelInfo* kernel;
  ConvShape shape;
  Blocking blocking;
  bool exchanged = false, reversed = false;
  std::vector<std::string> refusals = {};
};

// `shape` goes from what is read to what is written, and `scatters` says that this is the transpose
// of a convolution. A linear layer is a line of pixels under a 1x1 filter, and has `rank` 0. Gives
// nothing for a candidate that is not on these kernels, or not for that kind of layer.
std::optional<Recipe> recipe_for(std::string_view candidate, const KernelSet&, const ConvShape&,
                                 bool scatters, int rank);

// Those for convolutions, or for linear layers, in full precision.
std::vector<std::string> candidate_names(bool linear);

}  // namespace torchplan
