// Python's view of the kernels.
#include <nanobind/stl/string.h>

#include "executor/catalog.h"
#include "module.h"

namespace torchplan {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// In the order of torchplan.native.conv.Geometry.
using Geometry = std::tuple<Index, Index, Index, Index, Pair, Pair, Pair, Pair, Pair, Pair>;

ConvShape shape_of(const Geometry& geometry) {
  const auto& [batch, ins, outs, groups, input, output, filter, stride, padding, dilation] =
      geometry;
  return {batch,
          ins,
          outs,
          groups,
          extent(input),
          extent(output),
          extent(filter),
          extent(stride),
          extent(padding),
          extent(dilation)};
}

template <class Kernel>
const Kernel* named(std::string_view name,
                    std::initializer_list<std::pair<std::string_view, const Kernel*>> kernels) {
  for (const auto& [its_name, kernel] : kernels) {
    if (its_name == name) return kernel;
  }
  throw nb::value_error("unknown convolution kernel");
}

const ConvKernel* conv_kernel(const KernelSet& set, std::string_view name) {
  return set.*kernel_named(name).in_set;
}

const GradientKernel* gradient_kernel(const KernelSet& set, std::string_view name) {
  return named<GradientKernel>(name, {{"winograd2", set.winograd2_gradient},
                                      {"winograd4", set.winograd4_gradient},
                                      {"winograd6", set.winograd6_gradient},
                                      {"winograd2_row", set.winograd2_row_gradient},
                                      {"winograd4_row", set.winograd4_row_gradient},
                                      {"winograd6_row", set.winograd6_row_gradient},
                                      {"direct", set.direct_gradient},
                                      {"depthwise", set.depthwise_gradient}});
}

void bind_step(nb::module_& module) {
  nb::class_<Step>(module, "Step")
      .def("__init__", [](Step* self, Index channels,
                          Address bias) { new (self) Step(channels, floats(bias)); })
      .def("normalized",
           [](const Step& step, Address weight, Address bias, Address mean, Address variance,
              float epsilon) {
             return step.normalized(floats(weight), floats(bias), present(mean), present(variance),
                                    epsilon);
           })
      .def("describe",  // copies its numbers out, and gives the activation and its slope
           [](const Step& step, Address scale, Address shift) {
             const Pointwise view = step.view();
             std::copy_n(view.scale, step.channels(), floats(scale));
             std::copy_n(view.shift, step.channels(), floats(shift));
             return std::pair(int(view.activation), view.low);
           })
      .def("activated", [](const Step& step, int activation, float low, float high) {
        return step.activated(Activation(activation), low, high);
      });
}

void bind_conv(nb::module_& module) {
  nb::class_<Conv>(module, "Conv")
      .def("__init__",
           [](Conv* self, const KernelSet& set, std::string_view kernel, const Geometry& geometry,
              Index block, bool shared) {
             new (self) Conv{conv_kernel(set, kernel), shape_of(geometry), {block, shared}};
           })
      .def_prop_ro("reads_nchw", [](const Conv& it) { return info_of(it.kernel).reads_nchw; })
      .def_prop_ro("writes_nchw", [](const Conv& it) { return info_of(it.kernel).writes_nchw; })
      .def_prop_ro("gathers",
                   [](const Conv& it) { return info_of(it.kernel).gathers_on(it.shape); })
      .def("packed_size", [](const Conv& conv) { return conv.kernel->packed_size(conv.shape); })
      .def("narrow_size",  // 0 if the kernel has no such form
           [](const Conv& conv) {
             return conv.kernel->narrow_size ? conv.kernel->narrow_size(conv.shape) : 0;
           })
      .def("workspace_size",
           [](const Conv& conv, int threads) {
             return conv.kernel->workspace_size(conv.shape, conv.schedule, threads);
           })
      .def("unpacked_size", &Conv::unpacked_size)
      .def(
          "pack",
          [](const Conv& conv, Address filters, Strides strides, Address packed, int threads) {
            conv.kernel->pack(conv.shape, filters_at(filters, strides), floats(packed),
                              team(threads));
          },
          Unlocked())
      .def(
          "pack_narrow",
          [](const Conv& conv, Address filters, Strides strides, Address packed, int threads) {
            return conv.kernel->pack_narrow &&
                   conv.kernel->pack_narrow(conv.shape, filters_at(filters, strides),
                                            floats(packed), team(threads));
          },
          Unlocked())
      .def(
          "run_unpacked",  // the workspace has room for unpacked_size more
          [](const Conv& conv, Address input, bool input_channels_last, Address address,
             Strides strides, const Step& after, Address output, bool output_channels_last,
             Address workspace, int threads) {
            const Filters filters = filters_at(address, strides);
            float* room =
                floats(workspace) + conv.kernel->workspace_size(conv.shape, conv.schedule, threads);
            if (!conv.packs_by_panel()) conv.kernel->pack(conv.shape, filters, room, team(threads));
            conv.kernel->run(conv.shape, conv.schedule,
                             {present(input), input_channels_last, nullptr, room, after.view(),
                              nullptr, floats(output), output_channels_last, floats(workspace),
                              conv.packs_by_panel() ? &filters : nullptr, room},
                             team(threads));
          },
          Unlocked())
      .def(
          "run",
          [](const Conv& conv, const Parts& parts, const Step* before, bool input_channels_last,
             Address packed, const Step& after, Address residual, Address output,
             bool output_channels_last, Address workspace, int threads) {
            const std::vector<Source> sources = sources_of(parts);
            const Input input(sources, before);
            conv.kernel->run(conv.shape, conv.schedule,
                             {input.first(), input_channels_last, input.if_gathered(),
                              floats(packed), after.view(), floats(residual), floats(output),
                              output_channels_last, floats(workspace)},
                             team(threads));
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg(), nb::arg(), nb::arg(), Unlocked());
}

void bind_gradient(nb::module_& module) {
  nb::class_<Gradient>(module, "Gradient")
      .def("__init__",
           [](Gradient* self, const KernelSet& set, std::string_view kernel,
              const Geometry& geometry, Index block, bool shared) {
             new (self) Gradient{gradient_kernel(set, kernel), shape_of(geometry), {block, shared}};
           })
      .def("workspace_size",
           [](const Gradient& it, int threads) {
             return it.kernel->workspace_size(it.shape, it.schedule, threads);
           })
      .def(
          "run",
          [](const Gradient& it, Address input, bool input_channels_last, Address grad_output,
             bool grad_output_channels_last, Address gradient, bool gradient_channels_last,
             Address workspace, int threads) {
            it.kernel->run(it.shape, it.schedule,
                           {present(input), present(grad_output), input_channels_last,
                            grad_output_channels_last, floats(gradient), gradient_channels_last,
                            floats(workspace)},
                           team(threads));
          },
          Unlocked());
}

void bind_pooling(nb::class_<KernelSet>& sets) {
  sets.def(
          "pool",
          [](const KernelSet& set, const Geometry& geometry, bool maximum, bool count_padding,
             Index divisor, Address input, Address output, int threads) {
            set.pool(shape_of(geometry), {maximum, count_padding, divisor}, present(input),
                     floats(output), team(threads));
          },
          Unlocked())
      .def("pool_planes_workspace_size",
           [](const KernelSet& set, const Geometry& geometry, int threads) {
             return set.pool_planes_workspace_size(shape_of(geometry), threads);
           })
      .def(
          "pool_planes",
          [](const KernelSet& set, const Geometry& geometry, bool maximum, bool count_padding,
             Index divisor, Address input, Address output, Address workspace, int threads) {
            set.pool_planes(shape_of(geometry), {maximum, count_padding, divisor}, present(input),
                            floats(output), floats(workspace), team(threads));
          },
          Unlocked())
      .def(
          "unpool",
          [](const KernelSet& set, const Geometry& geometry, Address grad_output, Address indices,
             bool channels_last, Address grad_input, int threads) {
            set.unpool(shape_of(geometry), present(grad_output),
                       reinterpret_cast<const Index*>(present(indices)), channels_last,
                       floats(grad_input), team(threads));
          },
          Unlocked());
}

void bind_recurrent(nb::class_<KernelSet>& sets) {
  sets.def("recurrent_workspace_size",
           [](const KernelSet& set, int cell, Index steps, Index batch, Index hidden, int threads) {
             return set.recurrent->workspace_size(Cell(cell), steps, batch, hidden, threads);
           })
      .def(
          "recur",
          [](const KernelSet& set, int cell, Index steps, Index batch, Index features, Index hidden,
             Address live, bool reversed, Address input, std::array<Address, 4> weights, Address h,
             Address c, Address output, Index output_stride, Address workspace, int threads) {
            set.recurrent->run(
                {Cell(cell), steps, batch, features, hidden, reinterpret_cast<const Index*>(live),
                 reversed, present(input), floats(weights[0]), present(weights[1]),
                 floats(weights[2]), floats(weights[3]), floats(h), floats(c), floats(output),
                 output_stride},
                floats(workspace), team(threads));
          },
          Unlocked());
}

void bind_kernel_sets(nb::module_& module) {
  nb::class_<KernelSet> sets(module, "KernelSet");
  bind_pooling(sets);
  bind_recurrent(sets);
  sets.def_ro("isa", &KernelSet::isa)
      .def_prop_ro("has_vnni", [](const KernelSet& set) { return extensions_of(set).vnni; })
      .def_prop_ro("has_bfloat16", [](const KernelSet& set) { return extensions_of(set).bfloat16; })
      .def(
          "schedule",
          [](const KernelSet& set, std::string_view kernel, const Geometry& geometry, int blocking,
             int threads) {
            const auto [block, shared] =
                conv_kernel(set, kernel)->schedule(shape_of(geometry), Blocking(blocking), threads);
            return std::pair(block, shared);
          })
      .def("recipe",  // in the order of torchplan.native.conv.Recipe
           [](const KernelSet& set, std::string_view candidate, const Geometry& geometry,
              bool scatters, int rank) {
             const Recipe it =
                 recipe_for(candidate, set, shape_of(geometry), scatters, rank).value();
             return std::tuple(it.kernel->name, std::pair(it.shape.padding.h, it.shape.padding.w),
                               int(it.blocking), it.exchanged, it.reversed, it.refusals);
           })
      .def("checksum", [](const KernelSet& set, Address data,
                          Index bytes) { return set.checksum(floats(data), bytes); })
      .def(
          "gather",
          [](const KernelSet& set, const Parts& parts, const Step* step, Address residual,
             Address output, Index pixels, int threads) {
            set.gather(Input(sources_of(parts), step).gather(), floats(residual), floats(output),
                       pixels, team(threads));
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), Unlocked())
      .def(
          "transpose",
          [](const KernelSet& set, Address from, Address to, Index batch, Index rows, Index columns,
             int threads) {
            set.transpose(present(from), floats(to), batch, rows, columns, team(threads));
          },
          Unlocked());
  module.def("kernel_sets", [] {
    nb::list sets;
    for (const KernelSet* const* set = runnable_kernel_sets(); *set; ++set) {
      sets.append(nb::cast(*set, nb::rv_policy::reference));
    }
    return sets;
  });
}

}  // namespace

void bind_kernels(nb::module_& module) {
  bind_step(module);
  bind_kernel_sets(module);
  bind_conv(module);
  bind_gradient(module);
  module.def("flush_denormals",
             [](bool on, int threads) { return flush_denormals(on, team(threads)); });
  module.def("borrow_threads", [](Address parallel_for) {
    borrowed_parallel_for = reinterpret_cast<Threads::ParallelFor>(parallel_for);
  });
  module.def("checksum_at", [](Address data, Index width, Address offsets, Index count) {
    return checksum_at(floats(data), width, reinterpret_cast<const Index*>(offsets), count);
  });
  module.def("evict", [](Address data, Index bytes) { evict(floats(data), bytes); }, Unlocked());
}

}  // namespace torchplan
