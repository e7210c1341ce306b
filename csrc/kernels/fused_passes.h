// The passes over memory that a fused layer makes, each on one band of pixels and one thread.
//
// A pass that sums over pixels has rows of its own for that, which it fills. Vectors of channels
// and these rows have room for whole vectors.
#pragma once

#include "../training.h"
#include "loops.h"

namespace torchplan::TORCHPLAN_ISA {

struct Band {
  Index pixels, channels;
  Pixels<float> sums;
};

// Pointers to pixels are at the band's first. All but the three vectors may be null.
struct Prologue {
  const FusedLayer& layer;
  const float *scale, *shift, *centre;
  Pixels<const float> input, residual;
  const float* gate;
  const bool* keep;
};

void apply_prologue(const Prologue&, Band, float* output);

// The sums are those of the gradient before the activation, of that times the input's distance from
// the centre, and if `for_gate`, the gate's gradient. `grad_input` may be `grad`.
struct PrologueGradient {
  Pixels<const float> grad;
  const float* clamped;  // if not null, the prologue's result, which then stands for its input
  float *grad_input, *grad_residual;
  bool for_gate;
};
void prologue_gradient(const Prologue&, Band, const PrologueGradient&);

// The sums are the mean, and that of the squared distances from it.
void take_moments(const float* input, Band);

// An output's gradient with what it gets through its statistics: level + slope * (output - centre).
// The slope may be null, and the level then too. So may `total`. The sums are the total's.
struct ThroughStatistics {
  const float *level, *slope, *centre, *output;
};
void total_gradient(Pixels<const float> grad, ThroughStatistics, Band, float* total);

// The sums are the gradients of the bias and of the weight.
void layer_norm_gradient(const LayerNorm&, const float* input, Pixels<const float> grad,
                         Pixels<float> sums, float* grad_input);

}  // namespace torchplan::TORCHPLAN_ISA
