// Makes sure that a program's kernels take their shapes, and stay inside their buffers.
//
// Spans are computed in doubles, which cannot overflow and are exact for all that fit in memory.
#include <algorithm>
#include <cmath>

#include "catalog.h"
#include "program.h"

namespace torchplan {
namespace {

constexpr Index kLargestOption = 1 << 24;  // of a filter's side, a stride or the like

void require(bool holds, const char* cause) {
  if (!holds) malformed(cause);
}

void require_positive(std::initializer_list<Index> sizes) {
  require(std::min(sizes) > 0, "a size is not above zero");
}

bool operator==(Extent one, Extent other) { return one.h == other.h && one.w == other.w; }
double area(Extent sides) { return double(sides.h) * double(sides.w); }
bool is_there(const Operand& operand) { return operand.buffer >= 0; }

struct Axis {
  double size;
  Index stride;
};

enum Access { kRead, kWrite };

class Checker {
 public:
  Checker(const Program& program, const Memory& memory) : program_(program), memory_(memory) {}

  void operator()(const op::Conv& it) const { conv(it, true, true); }

  void operator()(const op::Banded& it) const {
    const std::vector<op::Conv>& stages = it.stages;
    require(stages.size() >= 2 && stages.size() <= kMostStages, "a band has too many stages");
    for (const op::Conv& stage : stages) {
      const bool first = &stage == &stages.front();
      conv(stage, first, &stage == &stages.back());
      require(stage.kernel->runs_in_bands && !stage.input.step && !stage.input.border &&
                  stage.input_channels_last && stage.output_channels_last,
              "a stage cannot run in bands");
      if (first) continue;
      const ConvShape &s = stage.shape, &last = (&stage)[-1].shape;
      require(s.batch == last.batch && s.in_channels == last.out_channels && s.input == last.output,
              "stages do not fit together");
      const bool by_rows = s.filter.h == 1 && s.stride.h == 1 && s.input.h == s.output.h;
      require(s.groups > 1 || (by_rows && !s.padding.h), "a stage cannot run in bands");
    }
  }

  void operator()(const op::Products& it) const {
    require(it.gated ? it.stages.size() == 2 : !it.stages.empty(), "products are missing");
    const op::Conv& first = it.stages.front();
    for (const op::Conv& stage : it.stages) {
      const ConvShape &s = stage.shape, &own = first.shape;
      conv(stage, true, true);
      require(stage.kernel == first.kernel && stage.kernel->run_together && s.batch == own.batch &&
                  s.input == own.input && s.output == s.input && s.in_channels == own.in_channels &&
                  s.filter == Extent{1, 1} && (!it.gated || s.out_channels == own.out_channels),
              "products do not fit together");
    }
  }

  void operator()(const op::Gather& it) const {
    require_positive({it.pixels});
    require(it.input.step && !(it.input.border && is_there(it.residual)), "a step is missing");
    gathered(it.input, double(it.pixels));
    if (is_there(it.residual)) pixels(it.residual, kRead, double(it.pixels), it.input.channels);
    pixels(it.output, kWrite, double(it.pixels), it.input.channels);
  }

  void operator()(const op::Pool& it) const {
    const ConvShape& s = it.shape;
    windows(s, false);
    require(s.in_channels == s.out_channels && s.padding.h >= 0 && s.padding.w >= 0,
            "a pooling's sizes do not fit together");
    pixels(it.input, kRead, s.batch * area(s.input), s.in_channels);
    pixels(it.output, kWrite, s.batch * area(s.output), s.out_channels);
  }

  void operator()(const op::Elementwise& it) const {
    const Elementwise& loops = it.loops;
    require(loops.axes > 0, "a loop is missing");
    const auto strided = [&](const Operand& operand, Access access, const Index* strides) {
      std::vector<Axis> axes;
      for (int at = 0; at < loops.axes; ++at) {
        require(access == kRead || strides[at] || loops.sizes[at] == 1,
                "an output overlaps itself");
        axes.push_back({double(loops.sizes[at]), strides[at]});
      }
      fits(operand, access, axes);
    };
    strided(it.left, kRead, loops.left), strided(it.output, kWrite, loops.output);
    if (loops.arithmetic != Arithmetic::kCopy) strided(it.right, kRead, loops.right);
  }

  void operator()(const op::Interleave& it) const {
    require_positive({Index(it.parts.size()), it.pixels, it.channels});
    for (const Operand& part : it.parts) pixels(part, kRead, double(it.pixels), it.channels);
    pixels(it.output, kWrite, double(it.pixels), it.channels * Index(it.parts.size()));
  }

  void operator()(const op::Resize& it) const {
    require_positive({it.batch, it.from.h, it.from.w, it.to.h, it.to.w});
    pixels(it.input, kRead, it.batch * area(it.from), it.channels);
    pixels(it.output, kWrite, it.batch * area(it.to), it.channels);
    coordinates(it.rows, it.to.h, it.from.h), coordinates(it.columns, it.to.w, it.from.w);
  }

  void operator()(const op::LayerNorm& it) const {
    pixels(it.input, kRead, double(it.pixels), it.channels);
    pixels(it.output, kWrite, double(it.pixels), it.channels);
    arrays({it.weight, it.bias, {}, 0, 0, false}, it.channels);
  }

  void operator()(const op::Function& it) const {
    require_positive({it.call.pixels, it.call.channels, it.input.stride, it.output.stride});
    pixels(it.input, kRead, double(it.call.pixels), it.call.channels);
    pixels(it.output, kWrite, double(it.call.pixels), it.call.channels);
  }

  void operator()(const op::Lookup& it) const {
    require(it.output.stride && (it.residual.stride || !is_there(it.residual)), "a stride is zero");
    require(it.indices.offset == 0, "indices have an offset");
    fits(it.indices, kRead, {{double(it.pixels), 1}}, sizeof(Index));
    fits(it.table, kRead, {{double(it.entries), it.channels}, {double(it.channels), 1}});
    if (is_there(it.residual)) pixels(it.residual, kRead, double(it.pixels), it.channels);
    pixels(it.output, kWrite, double(it.pixels), it.channels);
    arrays(it.step, it.channels);
  }

  void operator()(const op::Attention& it) const {
    const AttentionShape& s = it.shape;
    heads(it.query, kRead, {s.batch, s.heads, s.queries, s.depth});
    heads(it.key, kRead, {s.batch, s.key_heads, s.keys, s.depth});
    heads(it.value, kRead, {s.batch, s.key_heads, s.keys, s.value_depth});
    heads(it.output, kWrite, {s.batch, s.heads, s.queries, s.value_depth});
    require(s.heads % s.key_heads == 0, "the heads do not form groups");
    require(!is_there(it.allowed.first) || !is_there(it.bias.first), "there are two masks");
    if (is_there(it.allowed.first))
      heads(it.allowed, kRead, {s.batch, s.heads, s.queries, s.keys}, sizeof(bool));
    if (is_there(it.bias.first)) heads(it.bias, kRead, {s.batch, s.heads, s.queries, s.keys});
  }

  void operator()(const op::Rotate& it) const {
    const auto [batch, count, positions, depth] = it.shape;
    require(depth % 2 == 0, "a rotation's depth is odd");
    for (const op::Heads* each : {&it.input, &it.cosines, &it.sines})
      heads(*each, kRead, {batch, count, positions, depth});
    heads(it.output, kWrite, {batch, count, positions, depth});
  }

 private:
  // Gives the operand's first float, if it is a constant.
  const float* fits(const Operand& operand, Access access, const std::vector<Axis>& axes,
                    Index width = sizeof(float)) const {
    require(is_there(operand), "an operand has no buffer");
    double span = 1, count = 1;
    for (const auto [size, stride] : axes) {
      require(size > 0 && stride >= 0, "a size or a stride is out of its range");
      span += (size - 1) * double(stride), count *= size;
    }
    const auto [place, at] = program_.buffers[operand.buffer];
    const auto& blocks = place == Place::kArgument ? memory_.arguments : memory_.constants;
    const bool in_arena = place == Place::kArena;
    const double bytes = in_arena ? 4 * double(program_.arena - at) : double(blocks[at].bytes);
    require(operand.offset >= 0 && 4 * double(operand.offset) + span * double(width) <= bytes,
            "an operand does not fit in its buffer");
    const bool writable = in_arena || (place == Place::kArgument && at >= memory_.inputs);
    require(access == kRead || (writable && count <= span), "it writes where it must not");
    return place == Place::kConstant ? blocks[at].data + operand.offset : nullptr;
  }

  void pixels(const Operand& operand, Access access, double count, Index channels) const {
    require(!operand.stride || operand.stride >= channels, "pixels overlap");
    fits(operand, access,
         {{count, operand.stride ? operand.stride : channels}, {double(channels), 1}});
  }

  void heads(const op::Heads& it, Access access, std::initializer_list<Index> sizes,
             Index width = sizeof(float)) const {
    std::vector<Axis> axes = {{0, it.batch}, {0, it.head}, {0, it.position}, {0, 1}};
    for (std::size_t at = 0; at < axes.size(); ++at) axes[at].size = double(sizes.begin()[at]);
    fits(it.first, access, axes, width);
  }

  void arrays(const op::Pointwise& step, Index channels, Axis images = {1, 0}) const {
    const Axis floats = {double(channels + kPointwiseSlack), 1};
    fits(step.scale, kRead, {images, floats}), fits(step.shift, kRead, {floats});
  }

  void coordinates(const Operand& table, Index count, Index size) const {
    const float* first = fits(table, kRead, {{double(count), 1}});
    const auto inside = [&](float at) { return at >= 0 && double(at) <= double(size - 1); };
    require(first && std::all_of(first, first + count, inside),
            "a coordinate is outside its image");
  }

  // `count` has the border's pixels.
  void gathered(const op::Input& input, double count) const {
    if (const auto& border = input.border) {
      const auto fits_around = [](Index inner, Index outer, Index before) {
        const Index after = outer - inner - before;
        return std::min(before, after) >= 0 && std::max(before, after) < inner;
      };
      require(fits_around(border->inner.h, border->outer.h, border->corner.h) &&
                  fits_around(border->inner.w, border->outer.w, border->corner.w),
              "a border is wider than its image");
      count = std::ceil(count / area(border->outer)) * area(border->inner);
    }
    pixels(input.image, kRead, count, input.channels);
    const auto [plane, stride] = input.by_image;
    require(plane >= 0 && (input.step || !plane), "a step is missing");
    if (input.step)
      arrays(*input.step, input.channels, {plane ? std::ceil(count / double(plane)) : 1, stride});
  }

  static void windows(const ConvShape& s, bool scatters) {
    require_positive({s.batch, s.in_channels, s.out_channels, s.groups});
    require(s.in_channels % s.groups == 0 && s.out_channels % s.groups == 0,
            "the channels do not form groups");
    for (Index Extent::* axis : {&Extent::h, &Extent::w}) {
      const Index taps = s.filter.*axis, step = s.stride.*axis, gap = s.dilation.*axis;
      const Index pad = s.padding.*axis, small = (scatters ? s.input : s.output).*axis;
      require_positive({s.input.*axis, s.output.*axis, taps, step, gap});
      require(std::max({taps, step, gap, std::abs(pad)}) <= kLargestOption,
              "an option is too large");
      const double covered =
          double(small - 1) * double(step) + double(gap * (taps - 1) + 1 - 2 * pad);
      const double large = double((scatters ? s.output : s.input).*axis);
      require(std::abs(covered - large) < double(std::max(step, gap)),
              "an output's size does not follow from its input's");
    }
  }

  // Between the stages of a band, there is no buffer to read or to write.
  void conv(const op::Conv& it, bool reads, bool writes) const {
    const KernelInfo& info = info_of(it.kernel);
    const ConvShape& s = it.shape;
    windows(s, info.scatters);
    const auto reasons = refusals(info, s);
    if (!reasons.empty()) malformed(std::string(info.name) + " " + reasons[0]);
    const op::Input& input = it.input;
    const bool gathers = input.step || input.border;
    require(it.schedule.block > 0 && it.schedule.block <= kLargestOption,
            "a block is out of range");
    require(input.channels == s.in_channels && (!input.border || input.border->outer == s.input),
            "an input's sizes are not its kernel's");
    require((it.input_channels_last || (info.reads_nchw && !gathers && !input.image.stride)) &&
                (it.output_channels_last ||
                 (info.writes_nchw && !is_there(it.residual) && !it.output.stride)) &&
                (!gathers || info.gathers_on(s)) &&
                (!is_there(it.row_sums) || info.name == "depthwise"),
            "a kernel is asked for what it does not do");
    const double outputs = s.batch * area(s.output);
    if (reads) gathered(input, s.batch * area(s.input));
    if (writes) pixels(it.output, kWrite, outputs, s.out_channels);
    if (is_there(it.residual)) pixels(it.residual, kRead, outputs, s.out_channels);
    if (is_there(it.row_sums))
      fits(it.row_sums, kWrite, {{double(s.batch) * s.output.h * s.out_channels, 1}});
    arrays(it.epilogue, s.out_channels);
    const double floats = memory_.packed ? double(least_packed_size(it)) : filter_floats(s);
    require(fits(it.packed, kRead, {{floats, 1}}) && !it.packed.offset, "filters are no constant");
  }

  static double filter_floats(const ConvShape& s) {
    return double(s.out_channels) * double(s.in_channels / s.groups) * area(s.filter);
  }

  static Index least_packed_size(const op::Conv& it) {
    const Index narrow = it.kernel->narrow_size ? it.kernel->narrow_size(it.shape) : 0;
    return narrow ? narrow : it.kernel->packed_size(it.shape);
  }

  const Program& program_;
  const Memory& memory_;
};

}  // namespace

void check(const Program& program, const Memory& memory) {
  for (const auto [place, at] : program.buffers) {
    const auto& blocks = place == Place::kArgument ? memory.arguments : memory.constants;
    require(at >= 0 && (place == Place::kArena || at < Index(blocks.size())),
            "a buffer is unknown");
  }
  const Checker checker(program, memory);
  for (const Instruction& instruction : program.instructions) std::visit(checker, instruction);
}

}  // namespace torchplan
