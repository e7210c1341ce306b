// Python's view of the executor.
#include <nanobind/stl/shared_ptr.h>

#include "executor/bundle.h"
#include "module.h"

namespace torchplan {
namespace {

using Addresses = std::vector<Address>;
using Sizes = std::vector<double>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::vector<float*> pointers(const Addresses& addresses) {
  std::vector<float*> all;
  for (const Address address : addresses) all.push_back(const_cast<float*>(present(address)));
  return all;
}

// They stay the same from run to run, and so are converted once.
struct Constants {
  std::vector<float*> addresses;
  std::vector<Block> blocks;

  Constants(const Addresses& given, const std::vector<Index>& bytes) : addresses(pointers(given)) {
    for (float* each : addresses) blocks.push_back({each, bytes.at(blocks.size())});
  }
};

// For each of some convolutions in a row, how many from there on should run in bands.
std::vector<Index> banded_lengths(const Words& words, const KernelSet& kernels, const Sizes& sizes,
                                  int threads) {
  const std::vector<op::Conv> convs = read_convolutions({words, sizes}, kernels);
  std::vector<Index> lengths;
  for (auto first = convs.begin(); first != convs.end(); ++first)
    lengths.push_back(banded_length(kernels, {first, convs.end()}, threads));
  return lengths;
}

void bind_program(nb::module_& module) {
  nb::class_<Words>(module, "Words")
      .def(nb::init<std::string_view>())
      .def("program", [](const Words& words, const KernelSet& kernels,
                         const Sizes& sizes) { return read_program({words, sizes}, kernels); })
      .def("evaluate",
           [](const Words& words, const Sizes& given) { return Reader(words, {}).evaluate(given); })
      .def("banded_lengths", banded_lengths);
  nb::class_<Constants>(module, "Constants")
      .def(nb::init<const Addresses&, const std::vector<Index>&>());
  nb::class_<Program>(module, "Program")
      .def_ro("arena", &Program::arena)
      .def("workspace_size", workspace_size)
      .def("check",
           [](const Program& program, const std::vector<Index>& bytes, Index inputs,
              const Constants& constants) {
             Memory memory = {{}, constants.blocks, inputs, true};
             for (const Index each : bytes) memory.arguments.push_back({nullptr, each});
             check(program, memory);
           })
      .def(
          "run",
          [](const Program& program, const Addresses& arguments, const Constants& constants,
             Address arena, Address workspace, Index room, int threads, Index first, Index end,
             bool timed) {
            std::vector<double> seconds(timed ? end - first : 0);
            const std::vector<float*> given = pointers(arguments);
            const Frame frame = {floats(arena), floats(workspace), room, given.data(),
                                 constants.addresses.data()};
            run(program, frame, team(threads), first, end, timed ? seconds.data() : nullptr);
            return seconds;
          },
          Unlocked());
}

void bind_bundle(nb::module_& module) {
  nb::class_<TensorLayout>(module, "TensorLayout")
      .def_prop_ro("element", [](const TensorLayout& it) { return int(it.element); })
      .def_ro("sizes", &TensorLayout::sizes)
      .def_ro("strides", &TensorLayout::strides);
  nb::class_<BundleCall>(module, "BundleCall")
      .def_ro("inputs", &BundleCall::inputs)
      .def_ro("outputs", &BundleCall::outputs)
      .def("scratch_floats", &BundleCall::scratch_floats)
      .def(
          "run",
          [](const BundleCall& call, const Addresses& arguments, Address scratch, int threads) {
            call.run(pointers(arguments).data(), floats(scratch), team(threads));
          },
          Unlocked());
  nb::class_<Bundle>(module, "Bundle")
      .def("__init__", [](Bundle* self, Address bytes, Index count,
                          const KernelSet& set) { new (self) Bundle(present(bytes), count, set); })
      .def(
          "call_for",
          [](Bundle& bundle, const std::vector<Index>& sizes, int threads) {
            return bundle.call_for(sizes, team(threads));
          },
          Unlocked());
}

}  // namespace

void bind_programs(nb::module_& module) {
  bind_program(module);
  bind_bundle(module);
}

}  // namespace torchplan
