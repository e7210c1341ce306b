// Reads a program from its words, with one call's sizes. torchplan/graph/lower writes them.
#include <algorithm>

#include "catalog.h"
#include "program.h"

namespace torchplan {
namespace {

// In the order of Instruction's alternatives.
constexpr std::string_view kInstructions[] = {
    "conv",   "banded",     "products", "gather",    "pool",   "elementwise", "interleave",
    "resize", "layer_norm", "lookup",   "attention", "rotate", "function"};
static_assert(std::size(kInstructions) == std::variant_size_v<Instruction>);

constexpr std::string_view kTwin = "avx2.";

class Fields {
 public:
  Fields(Reader& reader, const KernelSet& kernels, const std::vector<Buffer>* buffers)
      : reader_(reader), kernels_(kernels), buffers_(buffers) {}

  template <class... Parts>
  void all(Parts&... parts) {
    (read(parts), ...);
  }

 private:
  void read(Index& it) { it = reader_.integer(); }
  void read(bool& it) { it = reader_.below(2); }
  void read(float& it) { it = float(reader_.real()); }
  template <class Enum>
  void up_to(Enum last, Enum& it) {
    it = Enum(reader_.below(Index(last) + 1));
  }
  template <class Part>
  void read(std::vector<Part>& parts) {
    for (Index left = reader_.length(); left > 0; --left) read(parts.emplace_back());
  }
  template <class Part>
  void read(std::optional<Part>& part) {
    if (reader_.below(2)) read(part.emplace());
  }

  // Beside AVX-512, a layer may have been chosen to run on AVX2.
  void read(const ConvKernel*& it) {
    std::string_view name = reader_.name();
    const KernelSet* set = &kernels_;
    if (name.substr(0, kTwin.size()) == kTwin) {
      name.remove_prefix(kTwin.size());
      if (std::string_view(set->isa) == "avx512") set = runnable_kernel_sets()[1];
    }
    it = set->*runnable_form(kernel_named(name), *set).in_set;
  }

  void read(const Function*& it) {
    const std::string_view name = reader_.name();
    for (it = kernels_.functions; it->name && it->name != name;) ++it;
    if (!it->name) malformed("a function has no kernel");
  }

  void read(Buffer& it) { up_to(Place::kConstant, it.place), all(it.at); }
  void read(Extent& it) { all(it.h, it.w); }
  void read(Operand& it) {
    all(it.buffer, it.offset, it.stride);
    if (buffers_ && it.buffer >= Index(buffers_->size())) malformed("a buffer is unknown");
  }
  void read(Border& it) { up_to(Fill::kCircular, it.fill), all(it.inner, it.outer, it.corner); }
  void read(ConvShape& it) {
    all(it.batch, it.in_channels, it.out_channels, it.groups);
    all(it.input, it.output, it.filter, it.stride, it.padding, it.dilation);
  }
  void read(op::Pointwise& it) {
    all(it.scale, it.shift), up_to(Activation::kHalf, it.activation);
    all(it.low, it.high, it.adds_last);
  }
  void read(op::Heads& it) { all(it.first, it.batch, it.head, it.position); }
  void read(op::Input& it) {
    all(it.image, it.channels, it.step, it.border, it.by_image.pixels, it.by_image.stride);
  }

  template <std::size_t Kind = 0>
  void read_as(std::string_view name, Instruction& it) {
    if constexpr (Kind == std::size(kInstructions)) {
      malformed("an instruction is unknown");
    } else {
      name == kInstructions[Kind] ? read(it.emplace<Kind>()) : read_as<Kind + 1>(name, it);
    }
  }
  void read(Instruction& it) { read_as(reader_.name(), it); }

  void read(op::Conv& it) {
    all(it.kernel, it.shape, it.schedule.block, it.schedule.shared, it.input);
    all(it.input_channels_last, it.output_channels_last, it.packed, it.epilogue);
    all(it.residual, it.output, it.row_sums);
  }
  void read(op::Banded& it) { all(it.stages); }
  void read(op::Products& it) { all(it.stages, it.gated); }
  void read(op::Gather& it) { all(it.input, it.pixels, it.residual, it.output); }
  void read(op::Pool& it) {
    all(it.shape, it.pooling.maximum, it.pooling.count_padding, it.pooling.divisor);
    all(it.input, it.output);
  }
  void read(op::Elementwise& it) {
    Elementwise& loops = it.loops;
    up_to(Arithmetic::kDivide, loops.arithmetic);
    loops.axes = int(reader_.below(kMostAxes + 1));
    for (int at = 0; at < loops.axes; ++at)
      all(loops.sizes[at], loops.left[at], loops.right[at], loops.output[at]);
    all(it.left, it.right, it.output);
  }
  void read(op::Interleave& it) { all(it.parts, it.channels, it.pixels, it.output); }
  void read(op::Resize& it) {
    all(it.batch, it.channels, it.from, it.to, it.rows, it.columns, it.input, it.output);
  }
  void read(op::LayerNorm& it) {
    all(it.pixels, it.channels, it.epsilon, it.centres, it.weight, it.bias, it.input, it.output);
  }
  void read(op::Lookup& it) {
    all(it.pixels, it.channels, it.entries, it.step, it.indices, it.table, it.residual, it.output);
  }
  void read(op::Attention& it) {
    AttentionShape& s = it.shape;
    all(s.batch, s.heads, s.key_heads, s.queries, s.keys, s.depth, s.value_depth, s.scale);
    all(s.causal, it.query, it.key, it.value, it.allowed, it.bias, it.output);
  }
  void read(op::Rotate& it) {
    all(it.shape.batch, it.shape.heads, it.shape.positions, it.shape.depth);
    all(it.input, it.cosines, it.sines, it.output);
  }
  void read(op::Function& it) {
    Function::Call& call = it.call;
    all(call.function, call.pixels, call.channels, call.by_element, call.first, call.second);
    all(it.input, it.output);
  }

  Reader& reader_;
  const KernelSet& kernels_;
  const std::vector<Buffer>* buffers_;  // null for instructions that will not run
};

}  // namespace

Program read_program(Reader reader, const KernelSet& kernels) {
  Program program = {&kernels, 0, {}, {}};
  Fields(reader, kernels, &program.buffers)
      .all(program.arena, program.buffers, program.instructions);
  return program;
}

std::vector<op::Conv> read_convolutions(Reader reader, const KernelSet& kernels) {
  std::vector<op::Conv> convs;
  Fields(reader, kernels, nullptr).all(convs);
  return convs;
}

}  // namespace torchplan
