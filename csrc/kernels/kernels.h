// What each kernel file gives to its instruction set's table.
#pragma once

#include "../simd/vec.h"

namespace torchplan::TORCHPLAN_ISA {

extern const ConvKernel kWinograd2, kWinograd4, kWinograd6, kDirect, kDepthwise, kTransposed;
extern const ConvKernel kWinograd2Row, kWinograd4Row, kWinograd6Row, kDepthwiseTransposed;
extern const ConvKernel kWinogradFive, kWinogradStrided, kWinograd3Stem, kWinograd5Stem, kStrassen;
extern const GradientKernel kWinograd2Gradient, kWinograd4Gradient, kWinograd6Gradient;
extern const GradientKernel kWinograd2RowGradient, kWinograd4RowGradient, kWinograd6RowGradient;
extern const GradientKernel kDirectGradient, kDepthwiseGradient;
extern const ConvKernel kProduct, kStrassenProduct;
extern const ConvKernel kInt16, kInt16Vnni, kInt8, kInt8Vnni, kWeights8, kWeights4, kBfloat16;
extern const AttentionKernel kAttention;
extern const BandedKernel kBanded;
extern const FusedKernel kFusedLayer;
extern const AttentionTrainingKernel kAttentionTraining;
extern const RecurrentKernel kRecurrent;
extern const Function kFunctions[];

template <class Kernel, bool RunsInBands = false>
constexpr ConvKernel kEntry = {Kernel::packed_size, Kernel::pack,     Kernel::workspace_size,
                               Kernel::run,         Kernel::schedule, nullptr,
                               RunsInBands};

void pool(const ConvShape&, Pooling, const float* input, float* output, Threads);

Index pool_planes_workspace_size(const ConvShape&, int threads);
void pool_planes(const ConvShape&, Pooling, const float* input, float* output, float* workspace,
                 Threads);
void unpool(const ConvShape&, const float* grad_output, const Index* indices, bool channels_last,
            float* grad_input, Threads);
void draw_flags(Twister&, double chance, bool* flags, Index count);
std::uint64_t checksum(const void* data, Index bytes);

void elementwise(const Elementwise&, const float* left, const float* right, float* output, Threads);
void interleave(const Source* parts, Index count, Index pixels, Pixels<float> output, Threads);
bool look_up(const Lookup&, Pixels<const float> residual, Pixels<float> output, Threads);
void resize(const Resize&, Pixels<const float> input, Pixels<float> output, Threads);
void rotate(const RotationShape&, Heads<const float> input, Heads<const float> cosines,
            Heads<const float> sines, Heads<float> output, Threads);
void apply_function(const Function::Call&, Pixels<const float> input, Pixels<float> output,
                    Threads);
void layer_norm(const LayerNorm&, Pixels<const float> input, Pixels<float> output, Threads);

}  // namespace torchplan::TORCHPLAN_ISA
