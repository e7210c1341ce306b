// The kernels that only training needs. As core.h, this defines no function.
#pragma once

#include "core.h"

namespace torchplan {

// One direction of a convolution, with its shape for the whole batch.
template <class Kernel>
struct Direction {
  const Kernel* kernel;
  ConvShape shape;
  Schedule schedule;
};

// One autograd node, on dense [image][pixel][channel]. Each of its three parts is optional:
//
//   prologue     activation(normalized input + residual) * gate * dropout, or the residual last
//   kernel       a convolution or a layer norm
//   statistics   of the output
//
// A batch norm is the statistics of one layer and the prologue of the next. The prologue's result
// is not stored, and the backward pass makes it again. The order of all sums depends on the shape
// alone.
struct FusedLayer {
  enum class Kernel { kNone, kConv, kTransposedConv, kLayerNorm, kRmsNorm };
  enum class Statistics {
    kNone,
    kMoments,  // [mean, biased variance][channel]
    kMeans     // [image][channel]
  };
  struct Side {
    Index pixels, channels;  // the first is of one image
  };

  Index images;
  Side in, out;
  bool has_prologue, has_gate, adds_last;
  Activation activation;
  float low, high;
  float epsilon, dropout_scale;
  Kernel kernel;
  float kernel_epsilon;
  Statistics statistics;
  PixelStrides strides;  // a prologue's input and residual may be slices of channels
  // A gradient that is never asked for needs no kernel.
  Direction<ConvKernel> forward, grad_input;
  Direction<GradientKernel> grad_weight;
  bool packs;  // the filters change in every call
  bool gradient_channels_last;
};

// What has a gradient, or those gradients. Any may be null.
template <class Float>
struct FusedTensors {
  Float *input, *residual;
  Float *moments, *scale, *shift;  // (input - mean) / sqrt(variance + epsilon) * scale + shift
  Float* gate;                     // [image][channel]
  Float *weight, *bias;            // the kernel's
};

struct FusedOperands {
  FusedTensors<const float> given;  // a convolution's weight is packed, unless the layer `packs`
  Filters filters;                  // for that case
  const bool* keep;                 // dropout's mask
  float *output, *statistics;
  float* workspace;
};

struct RunningMoments {
  float *mean, *variance;  // may be null
  float momentum;
};

struct FusedGradients {
  Pixels<const float> output;
  const float* statistics;
  FusedTensors<float> wanted;  // with the input's, if any other of the prologue's is
  bool clamps_by_output;       // the output tells where a clamp acted, so the input is not needed
};

struct FusedKernel {
  Index (*workspace_size)(const FusedLayer&, bool backward, int threads);
  void (*forward)(const FusedLayer&, const FusedOperands&, RunningMoments, Threads);
  // Of the operands, it needs those that the wanted gradients depend on.
  void (*backward)(const FusedLayer&, const FusedOperands&, const FusedGradients&, Threads);
};

// The state of MT19937, and how many of its words have been drawn.
struct Twister {
  static constexpr Index kWords = 624;
  std::uint32_t state[kWords];
  Index used;
};

// On attention's weights, after the softmax.
struct AttentionDropout {
  Heads<const bool> keep;  // may be null
  float scale;
};

struct AttentionGradients {
  Heads<const float> output;
  Heads<float> query, key, value;
};

// Both passes make the weights anew, for a few queries at a time.
struct AttentionTrainingKernel {
  Index (*workspace_size)(const AttentionShape&, int threads);
  void (*forward)(const AttentionShape&, const AttentionOperands&, AttentionDropout, Threads);
  void (*backward)(const AttentionShape&, const AttentionOperands&, AttentionDropout,
                   const AttentionGradients&, Threads);
};

}  // namespace torchplan
