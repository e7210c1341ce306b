// A program: kernels to run in order, on buffers that were laid out beforehand.
//
// It is immutable, so any number of threads may run one, each with an arena of its own. Running
// takes no lock, and calls nothing but the kernels and the caller's `parallel_for`.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "words.h"

namespace torchplan {

// Where a buffer is: `at` floats into the arena, or the at-th of the run's arguments or constants.
enum class Place { kArena, kArgument, kConstant };
struct Buffer {
  Place place;
  Index at;
};

// Pixels in one of the program's buffers. With no buffer, it stands for a null pointer.
struct Operand {
  Index buffer = -1, offset = 0, stride = 0;
};

// Each of these is core.h's struct of the same name, or a kernel's arguments, with operands where
// that has pointers.
namespace op {

struct Pointwise {
  Operand scale, shift;
  Activation activation;
  float low, high;
  bool adds_last;
};

// An image, as it is or through a step and a border.
struct Input {
  Operand image;
  Index channels;
  std::optional<Pointwise> step;
  std::optional<Border> border;
  ByImage by_image;
};

struct Conv {
  const ConvKernel* kernel;
  ConvShape shape;
  Schedule schedule;
  Input input;
  bool input_channels_last, output_channels_last;
  Operand packed;
  Pointwise epilogue;
  Operand residual, output, row_sums;
};

struct Banded {
  std::vector<Conv> stages;
};

struct Products {
  std::vector<Conv> stages;
  bool gated;
};

struct Gather {
  Input input;
  Index pixels;
  Operand residual, output;
};

struct Pool {
  ConvShape shape;
  Pooling pooling;
  Operand input, output;
};

struct Elementwise {
  torchplan::Elementwise loops;
  Operand left, right, output;
};

struct Interleave {
  std::vector<Operand> parts;
  Index channels, pixels;  // of each part
  Operand output;
};

struct Resize {
  Index batch, channels;
  Extent from, to;
  Operand rows, columns, input, output;
};

struct LayerNorm {
  Index pixels, channels;
  float epsilon;
  bool centres;
  Operand weight, bias, input, output;
};

struct Lookup {
  Index pixels, channels, entries;
  Pointwise step;
  Operand indices, table, residual, output;  // `indices` has no offset
};

struct Heads {
  Operand first;
  Index batch, head, position;
};

struct Attention {
  AttentionShape shape;
  Heads query, key, value, allowed, bias, output;  // `allowed` has no offset
};

struct Rotate {
  RotationShape shape;
  Heads input, cosines, sines, output;
};

struct Function {
  torchplan::Function::Call call;
  Operand input, output;
};

}  // namespace op

using Instruction = std::variant<op::Conv, op::Banded, op::Products, op::Gather, op::Pool,
                                 op::Elementwise, op::Interleave, op::Resize, op::LayerNorm,
                                 op::Lookup, op::Attention, op::Rotate, op::Function>;

struct Program {
  const KernelSet* kernels;
  Index arena;  // floats
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;
};

// The memory of one run.
struct Frame {
  float *arena, *workspace;
  Index workspace_floats;
  float* const* arguments;  // inputs and outputs
  float* const* constants;  // packed weights, folded norms and tables
};

Program read_program(Reader, const KernelSet&);
std::vector<op::Conv> read_convolutions(Reader, const KernelSet&);

// What a program is to run on. Only a constant's `data` is read.
struct Block {
  const float* data;
  Index bytes;
};
struct Memory {
  std::vector<Block> arguments, constants;
  Index inputs;  // the first arguments, which it must not write to
  bool packed;   // or else its filters are still plain
};

// Throws std::invalid_argument unless running it is safe.
void check(const Program&, const Memory&);

// In floats.
Index workspace_size(const Program&, int threads);

// How many of the first convolutions should become one op::Banded: 0, or at least 2.
Index banded_length(const KernelSet&, const std::vector<op::Conv>&, int threads);

// Runs instructions `first` to `end`. Unless `seconds` is null, it gets the time of each. It throws
// std::out_of_range for an index outside its table.
void run(const Program&, const Frame&, Threads, Index first, Index end, double* seconds);

}  // namespace torchplan
