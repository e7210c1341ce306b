#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "program.h"

namespace torchplan {
namespace {

// Turns operands into pointers, and runs instructions.
class Executor {
 public:
  // Without a frame, a pointer tells only whether its operand is there.
  Executor(const Program& program, const Frame* frame, Threads threads)
      : program_(program), kernels_(*program.kernels), frame_(frame), threads_(threads) {}

  // What a kernel's Gather points to.
  struct Gathered {
    Source source;
    Pointwise step;
    Gather gather;
  };

  // Gives body(stages, count).
  template <class Body>
  auto with_stages(const std::vector<op::Conv>& convs, Body body) const {
    std::vector<Gathered> inputs(convs.size());
    std::vector<ConvStage> stages;
    for (const op::Conv& conv : convs) {
      stages.push_back(
          {conv.kernel, conv.shape, conv.schedule, operands(conv, inputs[stages.size()])});
    }
    return body(stages.data(), Index(stages.size()));
  }

  void operator()(const op::Conv& conv) const {
    Gathered input;
    conv.kernel->run(conv.shape, conv.schedule, operands(conv, input), threads_);
  }

  void operator()(const op::Banded& banded) const {
    with_stages(banded.stages, [&](const ConvStage* stages, Index count) {
      kernels_.banded->run(stages, count, frame_->workspace, threads_);
    });
  }

  void operator()(const op::Products& it) const {
    with_stages(it.stages, [&](const ConvStage* stages, Index count) {
      stages->kernel->run_together(stages, count, it.gated, frame_->workspace, threads_);
    });
  }

  void operator()(const op::Gather& it) const {
    Gathered input;
    resolve(it.input, input);
    input.gather.strides = {0, it.residual.stride, it.output.stride};
    kernels_.gather(input.gather, at(it.residual), at(it.output), it.pixels, threads_);
  }

  void operator()(const op::Pool& it) const {
    Pooling pooling = it.pooling;
    pooling.strides = {it.input.stride, 0, it.output.stride};
    kernels_.pool(it.shape, pooling, at(it.input), at(it.output), threads_);
  }

  void operator()(const op::Elementwise& it) const {
    kernels_.elementwise(it.loops, at(it.left), at(it.right), at(it.output), threads_);
  }

  void operator()(const op::Interleave& it) const {
    std::vector<Source> parts;
    for (const Operand& part : it.parts) parts.push_back({at(part), it.channels, part.stride});
    kernels_.interleave(parts.data(), parts.size(), it.pixels, pixels(it.output), threads_);
  }

  void operator()(const op::Resize& it) const {
    kernels_.resize({it.batch, it.channels, it.from, it.to, at(it.rows), at(it.columns)},
                    {at(it.input), it.input.stride}, pixels(it.output), threads_);
  }

  void operator()(const op::LayerNorm& it) const {
    kernels_.layer_norm(
        {it.pixels, it.channels, at(it.weight), at(it.bias), it.epsilon, it.centres},
        {at(it.input), it.input.stride}, pixels(it.output), threads_);
  }

  void operator()(const op::Function& it) const {
    kernels_.apply_function(it.call, {at(it.input), it.input.stride}, pixels(it.output), threads_);
  }

  void operator()(const op::Lookup& it) const {
    const Lookup lookup = {it.pixels,
                           it.channels,
                           it.entries,
                           reinterpret_cast<const Index*>(at(it.indices)),
                           {at(it.table), it.channels},
                           resolved(it.step)};
    if (!kernels_.look_up(lookup, {at(it.residual), it.residual.stride}, pixels(it.output),
                          threads_))
      throw std::out_of_range("index out of range in self");
  }

  void operator()(const op::Attention& it) const {
    const AttentionOperands operands = {
        heads(it.query), heads(it.key),           heads(it.value),  heads<const bool>(it.allowed),
        heads(it.bias),  heads<float>(it.output), frame_->workspace};
    kernels_.attention->run(it.shape, operands, threads_);
  }

  void operator()(const op::Rotate& it) const {
    kernels_.rotate(it.shape, heads(it.input), heads(it.cosines), heads(it.sines),
                    heads<float>(it.output), threads_);
  }

 private:
  template <class Element = const float>
  Heads<Element> heads(const op::Heads& it) const {
    return {reinterpret_cast<Element*>(at(it.first)), it.batch, it.head, it.position};
  }

  float* at(const Operand& operand) const {
    static float somewhere;
    if (operand.buffer < 0) return nullptr;
    if (!frame_) return &somewhere;
    const auto [place, index] = program_.buffers[operand.buffer];
    if (place == Place::kArena) return frame_->arena + index + operand.offset;
    return (place == Place::kArgument ? frame_->arguments : frame_->constants)[index] +
           operand.offset;
  }

  Pixels<float> pixels(const Operand& operand) const { return {at(operand), operand.stride}; }

  Pointwise resolved(const op::Pointwise& it) const {
    return {at(it.scale), at(it.shift), it.activation, it.low, it.high, it.adds_last};
  }

  void resolve(const op::Input& input, Gathered& to) const {
    to.source = {at(input.image), input.channels, input.image.stride};
    if (input.step) to.step = resolved(*input.step);
    to.gather = {&to.source, 1, input.step ? &to.step : nullptr,
                 input.border ? &*input.border : nullptr, input.by_image};
  }

  ConvOperands operands(const op::Conv& conv, Gathered& input) const {
    resolve(conv.input, input);
    ConvOperands operands = {input.source.data,
                             conv.input_channels_last,
                             conv.input.step || conv.input.border ? &input.gather : nullptr,
                             at(conv.packed),
                             resolved(conv.epilogue),
                             at(conv.residual),
                             at(conv.output),
                             conv.output_channels_last,
                             frame_ ? frame_->workspace : nullptr};
    operands.strides = {conv.input.image.stride, conv.residual.stride, conv.output.stride};
    operands.row_sums = at(conv.row_sums);
    operands.workspace_room = frame_ ? frame_->workspace_floats : 0;
    return operands;
  }

  const Program& program_;
  const KernelSet& kernels_;
  const Frame* frame_;
  const Threads threads_;
};

}  // namespace

Index workspace_size(const Program& program, int threads) {
  const Executor executor(program, nullptr, {});
  const auto banded_size = [&](const ConvStage* stages, Index count) {
    return program.kernels->banded->workspace_size(stages, count, threads);
  };
  Index most = 0;
  const auto fit = [&](const op::Conv& conv) {
    most = std::max(most, conv.kernel->workspace_size(conv.shape, conv.schedule, threads));
  };
  for (const Instruction& instruction : program.instructions) {
    if (const auto* conv = std::get_if<op::Conv>(&instruction)) {
      fit(*conv);
    } else if (const auto* products = std::get_if<op::Products>(&instruction)) {
      std::for_each(products->stages.begin(), products->stages.end(), fit);
    } else if (const auto* attention = std::get_if<op::Attention>(&instruction)) {
      most = std::max(most, program.kernels->attention->workspace_size(attention->shape, threads));
    } else if (const auto* banded = std::get_if<op::Banded>(&instruction)) {
      most = std::max(most, executor.with_stages(banded->stages, banded_size));
    }
  }
  return most;
}

Index banded_length(const KernelSet& kernels, const std::vector<op::Conv>& convs, int threads) {
  const Program program{&kernels, 0, {}, {}};
  const auto length = [&](const ConvStage* stages, Index count) {
    return kernels.banded->length(stages, count, threads);
  };
  return Executor(program, nullptr, {}).with_stages(convs, length);
}

void run(const Program& program, const Frame& frame, Threads threads, Index first, Index end,
         double* seconds) {
  using Clock = std::chrono::steady_clock;
  const Executor executor(program, &frame, threads);
  for (Index index = first; index < end; ++index) {
    const Clock::time_point start = seconds ? Clock::now() : Clock::time_point();
    std::visit(executor, program.instructions[index]);
    if (seconds) *seconds++ = std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace torchplan
