// Python's view of the executor. torchplan/graph/lower makes the instructions.
#include "executor/program.h"

#include <nanobind/stl/variant.h>

#include "module.h"

namespace torchplan {
namespace {

using Addresses = std::vector<Address>;
using Axes = std::vector<Index>;

// Binds a struct that is made from its fields, in order.
template <class Struct, class... Fields>
void bind_fields(nb::module_& module, const char* name) {
  nb::class_<Struct>(module, name).def("__init__", [](Struct* self, Fields... fields) {
    new (self) Struct{fields...};
  });
}

void bind_instructions(nb::module_& module) {
  using O = Operand;
  nb::class_<O>(module, "Operand").def(nb::init<>()).def(nb::init<int, Index, Index>());
  nb::class_<op::Pointwise>(module, "Pointwise")
      .def("__init__",
           [](op::Pointwise* self, O scale, O shift, int kind, float low, float high, bool last) {
             new (self) op::Pointwise{scale, shift, Activation(kind), low, high, last};
           });
  nb::class_<op::Input>(module, "Input")
      .def(
          "__init__",
          [](op::Input* self, O image, Index channels, std::optional<op::Pointwise> step,
             std::optional<std::tuple<int, Pair, Pair, Pair>> border, Pair by_image) {
            new (self) op::Input{image, channels, step, {}, {by_image[0], by_image[1]}};
            if (!border) return;
            const auto& [fill, inner, outer, corner] = *border;
            self->border = {Fill(fill), extent(inner), extent(outer), extent(corner)};
          },
          arg, arg, maybe, maybe, arg);
  nb::class_<op::Conv>(module, "Conv")
      .def("__init__", [](op::Conv* self, const Conv& conv, op::Input input, bool reads_nhwc,
                          bool writes_nhwc, O packed, op::Pointwise epilogue, O residual, O output,
                          O row_sums) {
        new (self) op::Conv{conv.kernel, conv.shape, conv.schedule, input,  reads_nhwc, writes_nhwc,
                            packed,      epilogue,   residual,      output, row_sums};
      });
  nb::class_<op::Pool>(module, "Pool")
      .def("__init__", [](op::Pool* self, const Pool& pool, O input, O output) {
        new (self) op::Pool{pool.shape, pool.how, input, output};
      });
  nb::class_<op::Elementwise>(module, "Elementwise")
      .def("__init__", [](op::Elementwise* self, int kind, const std::array<Axes, 4>& axes, O left,
                          O right, O output) {
        Elementwise loops = {Arithmetic(kind), int(axes[0].size()), {}, {}, {}, {}};
        if (loops.axes > kMostAxes) throw nb::value_error("too many axes");
        Index* const arrays[] = {loops.sizes, loops.left, loops.right, loops.output};
        for (int at = 0; at < 4; ++at) std::copy_n(axes[at].begin(), loops.axes, arrays[at]);
        new (self) op::Elementwise{loops, left, right, output};
      });
  nb::class_<op::Resize>(module, "Resize")
      .def("__init__", [](op::Resize* self, Index batch, Index channels, Pair from, Pair to, O rows,
                          O columns, O input, O output) {
        new (self)
            op::Resize{batch, channels, extent(from), extent(to), rows, columns, input, output};
      });
  bind_fields<op::Banded, std::vector<op::Conv>>(module, "Banded");
  bind_fields<op::Gather, op::Input, Index, O, O>(module, "Gather");
  bind_fields<op::Interleave, std::vector<O>, Index, Index, O>(module, "Interleave");
  bind_fields<op::LayerNorm, Index, Index, float, bool, O, O, O, O>(module, "LayerNorm");
  bind_fields<op::Lookup, Index, Index, Index, op::Pointwise, O, O, O, O>(module, "Lookup");
  bind_fields<op::Products, std::vector<op::Conv>, bool>(module, "Products");
  using H = op::Heads;
  bind_fields<H, O, Index, Index, Index>(module, "Heads");
  bind_fields<AttentionShape, Index, Index, Index, Index, Index, Index, Index, float, bool>(
      module, "AttentionShape");
  bind_fields<op::Attention, AttentionShape, H, H, H, H, H, H>(module, "Attention");
  bind_fields<RotationShape, Index, Index, Index, Index>(module, "RotationShape");
  bind_fields<op::Rotate, RotationShape, H, H, H, H>(module, "Rotate");
}

// Addresses that stay the same from run to run, and so are converted once.
struct Constants {
  std::vector<float*> addresses;

  explicit Constants(const Addresses& given) {
    for (const Address address : given) addresses.push_back(const_cast<float*>(present(address)));
  }
};

}  // namespace

void bind_programs(nb::module_& module) {
  nb::module_ instructions = module.def_submodule("op");
  bind_instructions(instructions);
  module.def(
      "banded_length",
      nb::overload_cast<const KernelSet&, std::vector<op::Conv>, const Axes&, int>(banded_length));
  nb::class_<Constants>(module, "Constants").def(nb::init<const Addresses&>());
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, const KernelSet& kernels,
              const std::vector<std::pair<int, Index>>& buffers, std::vector<Instruction> code) {
             new (self) Program{&kernels, {}, std::move(code)};
             for (const auto& [place, at] : buffers) self->buffers.push_back({Place(place), at});
           })
      .def("with_sizes", with_sizes)
      .def("workspace_size", workspace_size)
      .def(
          "run",
          [](const Program& program, const Addresses& arguments, const Constants& constants,
             Address arena, Address workspace, Index room, int threads, Index first, Index end,
             bool timed) {
            std::vector<double> seconds(timed ? end - first : 0);
            const Constants given(arguments);
            const Frame frame = {floats(arena), floats(workspace), room, given.addresses.data(),
                                 constants.addresses.data()};
            run(program, frame, team(threads), first, end, timed ? seconds.data() : nullptr);
            return seconds;
          },
          nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace torchplan
