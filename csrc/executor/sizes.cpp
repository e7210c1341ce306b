// Puts one call's sizes into a program that was made for any.
#include "program.h"

namespace torchplan {
namespace {

// Visits every number of an instruction that can depend on the sizes.
class Sizer {
 public:
  explicit Sizer(const std::vector<Index>& sizes) : sizes_(sizes) {}

  template <class... Parts>
  void all(Parts&... parts) const {
    ((*this)(parts), ...);
  }

  void operator()(Index& number) const {
    if (number < kFirstSize / 2) number = sizes_.at(number - kFirstSize);
  }
  template <class Part>
  void operator()(std::vector<Part>& parts) const {
    for (Part& part : parts) all(part);
  }
  template <class Part>
  void operator()(std::optional<Part>& part) const {
    if (part) all(*part);
  }

  void operator()(Buffer& it) const { all(it.at); }
  void operator()(Extent& it) const { all(it.h, it.w); }
  void operator()(Operand& it) const { all(it.offset, it.stride); }
  void operator()(Border& it) const { all(it.inner, it.outer, it.corner); }
  void operator()(ConvShape& it) const {
    all(it.batch, it.in_channels, it.out_channels, it.input, it.output, it.filter, it.stride);
  }
  void operator()(op::Pointwise& it) const { all(it.scale, it.shift); }
  void operator()(op::Heads& it) const { all(it.first, it.batch, it.head, it.position); }
  void operator()(op::Input& it) const {
    all(it.image, it.channels, it.step, it.border, it.by_image.pixels, it.by_image.stride);
  }

  void operator()(Instruction& it) const { std::visit(*this, it); }
  void operator()(op::Conv& it) const {
    all(it.shape, it.input, it.epilogue, it.residual, it.output, it.row_sums);
  }
  void operator()(op::Banded& it) const { all(it.stages); }
  void operator()(op::Products& it) const { all(it.stages); }
  void operator()(op::Gather& it) const { all(it.input, it.pixels, it.residual, it.output); }
  void operator()(op::Pool& it) const { all(it.shape, it.pooling.divisor, it.input, it.output); }
  void operator()(op::Elementwise& it) const {
    Elementwise& loops = it.loops;
    for (int at = 0; at < loops.axes; ++at)
      all(loops.sizes[at], loops.left[at], loops.right[at], loops.output[at]);
    all(it.left, it.right, it.output);
  }
  void operator()(op::Interleave& it) const { all(it.parts, it.channels, it.pixels, it.output); }
  void operator()(op::Resize& it) const {
    all(it.batch, it.channels, it.from, it.to, it.input, it.output);
  }
  void operator()(op::LayerNorm& it) const {
    all(it.pixels, it.channels, it.weight, it.bias, it.input, it.output);
  }
  void operator()(op::Lookup& it) const { all(it.pixels, it.step, it.residual, it.output); }
  void operator()(op::Attention& it) const {
    AttentionShape& s = it.shape;
    all(s.batch, s.heads, s.key_heads, s.queries, s.keys, s.depth, s.value_depth);
    all(it.query, it.key, it.value, it.allowed, it.bias, it.output);
  }
  void operator()(op::Rotate& it) const {
    all(it.shape.batch, it.shape.heads, it.shape.positions, it.shape.depth);
    all(it.input, it.cosines, it.sines, it.output);
  }

 private:
  const std::vector<Index>& sizes_;
};

}  // namespace

Program with_sizes(Program program, const std::vector<Index>& sizes) {
  Sizer(sizes).all(program.buffers, program.instructions);
  return program;
}

Index banded_length(const KernelSet& kernels, std::vector<op::Conv> convs,
                    const std::vector<Index>& sizes, int threads) {
  Sizer(sizes).all(convs);
  return banded_length(kernels, convs, threads);
}

}  // namespace torchplan
