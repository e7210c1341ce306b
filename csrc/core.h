// The native core's whole interface: pointers, sizes and a workspace. It knows nothing of torch.
//
// Every instruction set includes this header, so it must define no function: the linker would
// keep one copy, perhaps the AVX-512 one, for all callers.
#pragma once

#include <cstdint>

namespace torchplan {

using Index = std::int64_t;

// The caller's threads. `parallel_for` has the signature of torch_parallel_for; if it is null,
// everything runs on the calling thread.
struct Threads {
  using Body = void (*)(Index begin, Index end, void* context);
  using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, Body, void* context);
  ParallelFor parallel_for;
  int count;
};

struct Extent {
  Index h, w;
};

// Pixels, or other rows, that lie `stride` floats apart.
template <class Float>
struct Pixels {
  Float* data;
  Index stride;
};

// The floats from one NHWC pixel to the next, for images that are a slice of a wider one's
// channels. Zero stands for a dense image. No float outside a slice is written.
struct PixelStrides {
  Index input = 0, residual = 0, output = 0;
};

// A 2-D cross-correlation with zero padding. `padding` is the top and left one; `output` implies
// the other two.
struct ConvShape {
  Index batch, in_channels, out_channels, groups;
  Extent input, output, filter, stride, padding, dilation;
};

// How the work is cut up. The caller chooses; any `block` above zero gives the same bits.
struct Schedule {
  Index block;  // tiles (Winograd) or pixels (direct) that share one pass over the weights
  bool shared;  // threads divide a block's output channels, instead of taking a block each
};

// The kinds of schedule that are worth a race. Small blocks keep the inputs in a core's own cache,
// large ones pass over the filters less often, and shared ones read the filters once in all.
enum class Blocking { kSmall, kLarge, kShared };

// Filters as [out_channels][in_channels / groups][h][w], with strides in floats.
struct Filters {
  const float* data;
  Index out_stride, in_stride, h_stride, w_stride;
};

enum class Activation {
  kClamp,
  kLeakyRelu,
  kHardswish,
  kSilu,
  kGelu,
  kGeluTanh,
  kSigmoid,
  kHardsigmoid,
  kBfloat,  // these two round to the nearest number of 16 bits
  kHalf
};

// activation(x * scale[channel] + shift[channel] + residual): a bias, a batch norm, an addition and
// an activation in one. Both arrays can be read kPointwiseSlack floats past their end.
struct Pointwise {
  const float *scale, *shift;
  Activation activation;
  float low, high;         // the clamp's limits; `low` is also the leaky ReLU's slope
  bool adds_last = false;  // the residual is added after the activation instead
};
constexpr Index kPointwiseSlack = 64;

// An NHWC image that exists only as a recipe: sources side by side, a pointwise step, a border.
struct Source {
  const float* data;
  Index channels;
  Index stride = 0;  // as in PixelStrides
};
enum class Fill { kReflect, kReplicate, kCircular };
struct Border {
  Fill fill;
  Extent inner, outer, corner;  // the sources' size, the size with the border, and where they lie
};
// For a step that differs between images: an image's pixels, and the floats between their scales.
struct ByImage {
  Index pixels = 0, stride = 0;
};
struct Gather {
  const Source* sources;
  Index count;
  const Pointwise* step;           // may be null
  const Border* border = nullptr;  // may be null, and must be with a residual
  ByImage by_image = {};
  PixelStrides strides = {};  // of the residual and the output, where it is carried out by itself
};

// Images are NHWC, or dense NCHW. A residual is NHWC and needs NHWC output; with a clamp for an
// activation, it may be the output itself.
struct ConvOperands {
  const float* input;
  bool input_channels_last;
  const Gather* gather;  // if not null, it takes the place of `input`
  const float* packed;
  Pointwise epilogue;
  const float* residual;  // may be null
  float* output;
  bool output_channels_last;
  float* workspace;
  // For filters that change in every call. If not null, a kernel with a `panel_size` ignores
  // `packed`, and packs them a panel at a time into `panels`, which has room for each thread's.
  const Filters* filters = nullptr;
  float* panels = nullptr;
  PixelStrides strides = {};
  // If not null, `depthwise` also writes the sum of each row of its outputs, dense in
  // [image][row][channel]. A mean over the image then need not read the image.
  float* row_sums = nullptr;
  // The floats at `workspace`, where that is more than the kernel needs. If all layers are given
  // the same room, each thread's scratch stays in one place, and so in its own core's cache.
  Index workspace_room = 0;
  // If not zero, one image's row r lies where row r % input_ring would. Needs `runs_in_bands`.
  Index input_ring = 0;
};

// The gradient has the filters' shape, dense in that order or with the input channels innermost.
struct GradientOperands {
  const float *input, *grad_output;
  bool input_channels_last, grad_output_channels_last;
  float* gradient;
  bool gradient_channels_last;
  float* workspace;
};

// For ConvShape's windows on NHWC images. An average divides by `divisor` unless that is zero.
struct Pooling {
  bool maximum, count_padding;
  Index divisor;
  PixelStrides strides = {};
};

struct ConvStage;

// Sizes are in floats. Packed filters depend on the filters' shape and groups alone.
struct ConvKernel {
  Index (*packed_size)(const ConvShape&);
  void (*pack)(const ConvShape&, Filters, float* packed, Threads);
  Index (*workspace_size)(const ConvShape&, Schedule, int threads);
  void (*run)(const ConvShape&, Schedule, const ConvOperands&, Threads);
  Schedule (*schedule)(const ConvShape&, Blocking, int threads);  // the one for this machine
  Index (*panel_size)(const ConvShape&) = nullptr;
  bool runs_in_bands = false;  // any rows of the output can be made alone, with the same bits
  // A smaller form, for filters that are all exact in 16 bits. `run` takes either. If they are not,
  // `pack_narrow` gives false, and leaves nothing of use.
  Index (*narrow_size)(const ConvShape&) = nullptr;
  bool (*pack_narrow)(const ConvShape&, Filters, float* packed, Threads) = nullptr;
  // Several linear layers of this kernel on one input, in the largest of their workspaces. If
  // `gated`, there are two of one width, and only the second's output is written: the product of
  // both results.
  void (*run_together)(const ConvStage*, Index count, bool gated, float* workspace,
                       Threads) = nullptr;
};

// One of several convolutions in a row. All are NHWC, and each is the only reader of the last.
struct ConvStage {
  const ConvKernel* kernel;
  ConvShape shape;
  Schedule schedule;
  ConvOperands operands;  // its workspace, and the images between stages, are not used
};

constexpr Index kMostStages = 3;

// Runs stages a band of rows at a time, so that no image between them leaves a core's cache. The
// bits are those of running them in turn. The last output must not overlap the first input.
struct BandedKernel {
  // How many of the first stages gain from it: 0, or at least 2. A run ends before a stage that
  // writes NCHW. Pointers among the operands say only whether there is a gather, a residual or row
  // sums.
  Index (*length)(const ConvStage*, Index count, int threads);
  Index (*workspace_size)(const ConvStage*, Index count, int threads);
  void (*run)(const ConvStage*, Index count, float* workspace, Threads);
};

enum class Arithmetic { kCopy, kAdd, kSubtract, kMultiply, kDivide };
constexpr int kMostAxes = 6;

// output = left (arithmetic) right, on tensors of any strides. A copy has no `right`. Axes are in
// the output's order, outermost first, and an input's stride is 0 where it is broadcast.
struct Elementwise {
  Arithmetic arithmetic;
  int axes;
  Index sizes[kMostAxes], left[kMostAxes], right[kMostAxes], output[kMostAxes];
};

// Linear interpolation of NHWC images. A whole coordinate gives a copy, and so nearest neighbours.
struct Resize {
  Index batch, channels;
  Extent input, output;
  const float *rows, *columns;  // where in the input each of the output's lies, from 0 to size - 1
};

// Over the channels of each pixel.
struct LayerNorm {
  Index pixels, channels;
  const float *weight, *bias;  // as Pointwise's arrays
  float epsilon;
  bool centres = true;  // or else it is RMS norm, which leaves the mean in
};

// A pixel for each index: that row of the table, through a step. The residual may be null.
struct Lookup {
  Index pixels, channels, entries;
  const Index* indices;
  Pixels<const float> table;
  Pointwise step;
};

// [batch][head][position][feature] with dense features. A stride is 0 along a broadcast axis.
template <class Element>
struct Heads {
  Element* data;
  Index batch, head, position;  // strides, in elements
};

// softmax(scale query key^T + mask) value. Each run of heads / key_heads heads shares keys and
// values. A query that may see no key gives zeros.
struct AttentionShape {
  Index batch, heads, key_heads, queries, keys, depth, value_depth;
  float scale;
  bool causal;  // query i sees keys 0 to i
};

// A mask's positions are the queries, and its features the keys. At most one is not null.
struct AttentionOperands {
  Heads<const float> query, key, value;
  Heads<const bool> allowed;
  Heads<const float> bias;
  Heads<float> output;
  float* workspace;
};

// x cosines + (-second half of x, first half) sines, along the features. The depth is even.
struct RotationShape {
  Index batch, heads, positions, depth;
};

struct AttentionKernel {
  Index (*workspace_size)(const AttentionShape&, int threads);
  void (*run)(const AttentionShape&, const AttentionOperands&, Threads);
};

// The filters' gradient. The order of its sums depends on the shape and the schedule alone.
struct GradientKernel {
  Index (*workspace_size)(const ConvShape&, Schedule, int threads);
  void (*run)(const ConvShape&, Schedule, const GradientOperands&, Threads);
};

struct Twister;  // these three are in training.h
struct FusedKernel;
struct AttentionTrainingKernel;

enum class Cell { kLstm, kGru, kTanh, kRelu };

// One way of one recurrent layer, with torch's order of gates. Rows are in order of time, and step
// t has those of the first live[t] sequences.
struct Recurrence {
  Cell cell;
  Index steps, batch, features, hidden;
  const Index* live;  // null if every sequence has every step
  bool reversed;
  const float* input;  // [row][features], or if `input_weights` is null, their product with it
  const float *input_weights, *hidden_weights;  // [gate][hidden][features or hidden]
  const float *input_bias, *hidden_bias;        // both may be null
  float *h, *c;                                 // [batch][hidden]: the first state, then the last
  float* output;
  Index output_stride;
};

struct RecurrentKernel {
  Index (*workspace_size)(Cell, Index steps, Index batch, Index hidden, int threads);
  void (*run)(const Recurrence&, float* workspace, Threads);
};

// A function of one tensor. kernels/functions.cpp has them all.
struct Function {
  struct Run {
    const float* input;
    float* output;
    Index length;
    float first, second;  // its arguments
  };
  struct Call {
    const Function* function;
    Index pixels, channels;
    bool by_element;  // or else it works along the channels
    float first, second;
  };

  const char* name;
  void (*run)(Run);
};

// One instruction set's build of every kernel.
struct KernelSet {
  const char* isa;
  // Filters of any size in parts of 3x3; stride 1, dilation 1, one group.
  const ConvKernel *winograd2, *winograd4, *winograd6;
  // The same in parts of 5x5, and in parts of 3x3 at stride 2.
  const ConvKernel *winograd_five, *winograd_strided;
  // Up to 8x8 at stride 2, on up to 32 channels. Reads NHWC only, and does not gather.
  const ConvKernel *winograd3_stem, *winograd5_stem;
  // 1x1 with no padding, one group, and multiples of 32 channels. NHWC only. Gathers at stride 1.
  const ConvKernel* strassen;
  // Any shape. Reads NHWC only, and gathers only for a 1x1 filter that takes every pixel once.
  const ConvKernel* direct;
  // One filter for each channel. NHWC only, and no gathering.
  const ConvKernel* depthwise;
  // Dilation 1 or stride 1, with filters as [in_channels][out_channels / groups][h][w] and their
  // first two strides exchanged. NHWC only, and no gathering.
  const ConvKernel* transposed;
  void (*pool)(const ConvShape&, Pooling, const float* input, float* output, Threads);
  // Carries out a recipe. `output` may be its one source, and `residual` may be null.
  void (*gather)(const Gather&, const float* residual, float* output, Index pixels, Threads);
  // [batch][rows][columns] to [batch][columns][rows], which is NCHW to NHWC or back.
  void (*transpose)(const float* from, float* to, Index batch, Index rows, Index columns, Threads);
  std::uint64_t (*checksum)(const void* data, Index bytes);
  // As the square ones, in parts of 1x3.
  const ConvKernel *winograd2_row, *winograd4_row, *winograd6_row;
  // The transposed form of `depthwise`, for any dilation.
  const ConvKernel* depthwise_transposed;
  // Winograd's take one part only, and read either layout. The others read NHWC.
  const GradientKernel *winograd2_gradient, *winograd4_gradient, *winograd6_gradient;
  const GradientKernel *winograd2_row_gradient, *winograd4_row_gradient, *winograd6_row_gradient;
  const GradientKernel *direct_gradient, *depthwise_gradient;
  // `pool` for NCHW images.
  Index (*pool_planes_workspace_size)(const ConvShape&, int threads);
  void (*pool_planes)(const ConvShape&, Pooling, const float* input, float* output,
                      float* workspace, Threads);
  // Max pooling's input gradient. All three have one layout, and indices count within a plane.
  void (*unpool)(const ConvShape&, const float* grad_output, const Index* indices,
                 bool channels_last, float* grad_input, Threads);
  const FusedKernel* fused_layer;
  const AttentionTrainingKernel* attention_training;
  void (*draw_flags)(Twister&, double chance, bool* flags, Index count);
  const RecurrentKernel* recurrent;
  const BandedKernel* banded;
  void (*elementwise)(const Elementwise&, const float* left, const float* right, float* output,
                      Threads);
  // A channel shuffle: output[pixel][channel * count + part] = parts[part][pixel][channel].
  void (*interleave)(const Source* parts, Index count, Index pixels, Pixels<float> output, Threads);
  void (*resize)(const Resize&, Pixels<const float> input, Pixels<float> output, Threads);
  const Function* functions;  // the last has no name
  void (*apply_function)(const Function::Call&, Pixels<const float> input, Pixels<float> output,
                         Threads);
  void (*layer_norm)(const LayerNorm&, Pixels<const float> input, Pixels<float> output, Threads);
  const AttentionKernel* attention;
  void (*rotate)(const RotationShape&, Heads<const float> input, Heads<const float> cosines,
                 Heads<const float> sines, Heads<float> output, Threads);
  // A linear layer on any number of rows: 1x1 with no padding, stride 1 and one group. NHWC only,
  // and no gathering. It fits its schedule to the rows by itself.
  const ConvKernel* product;
  // The same on the same packed weights, by Strassen's algorithm where the sizes repay it. A row's
  // errors follow its own largest input, and what is not finite in one row spoils no other.
  const ConvKernel* strassen_product;
  // In narrower arithmetic, with float32 inputs and outputs. Any shape with one group, NHWC only.
  // A pixel's errors follow its own size, and what is not finite makes NaN of all that it reaches.
  // In `weights8` and `weights4`, the inputs have 16 bits.
  const ConvKernel *int16, *int8, *weights8, *weights4;
  const ConvKernel *int16_vnni, *int8_vnni, *bfloat16;  // see Extensions
  // Gives false if an index is outside the table.
  bool (*look_up)(const Lookup&, Pixels<const float> residual, Pixels<float> output, Threads);
};

// The sets that this processor can run, best first, ending in a null.
const KernelSet* const* runnable_kernel_sets();

// Whether the processor has the instructions that some of a set's kernels are for. Without them,
// those kernels must not be called, except in the baseline set, where they are merely slow.
struct Extensions {
  bool vnni, bfloat16;
};
Extensions extensions_of(const KernelSet&);

// The floats of a core's first and second cache that one thread can count on.
struct Caches {
  Index first, second;
};
Caches caches();

// A checksum of `count` elements of `width` bytes, at the given element offsets.
std::uint64_t checksum_at(const void* data, Index width, const Index* offsets, Index count);

// Makes every thread treat denormal numbers as zero, or not. Gives the caller's earlier setting.
bool flush_denormals(bool on, Threads);

// Drops a range from every cache level, so that a timing sees it arrive from memory.
void evict(const void* data, Index bytes);

}  // namespace torchplan
