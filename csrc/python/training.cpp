// Binds the fused layers of training, and dropout's masks.
#include "training.h"

#include "module.h"

namespace torchplan {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Tensors = std::array<Address, 8>;  // in the order of FusedTensors

template <class Float>
FusedTensors<Float> tensors_at(const Tensors& at) {
  return {floats(at[0]), floats(at[1]), floats(at[2]), floats(at[3]),
          floats(at[4]), floats(at[5]), floats(at[6]), floats(at[7])};
}

struct Fused {
  const FusedKernel* kernel;
  FusedLayer layer;
  // From a weight's address to its first tap, and the strides, for each of the two convolutions.
  std::array<std::pair<Index, Strides>, 2> filters;

  FusedOperands operands(bool backward, const Tensors& given, Address keep, Address output,
                         Address statistics, Address workspace) const {
    const auto& [offset, strides] = filters[backward];
    const FusedTensors<const float> tensors = tensors_at<const float>(given);
    const bool packs = layer.packs && tensors.weight;
    return {tensors,
            packs ? filters_at(given[6] + offset, strides) : Filters{},
            reinterpret_cast<const bool*>(keep),
            floats(output),
            floats(statistics),
            floats(workspace)};
  }
};

template <class Kernel, class Bound>
Direction<Kernel> direction_of(const Bound* it) {
  return it ? Direction<Kernel>{it->kernel, it->shape, it->schedule} : Direction<Kernel>{};
}

// In the order of torchplan.native.fused.Parts.
using Description = std::tuple<bool, bool, bool, int, float, float, float, float, int, float, int>;

// The start of what a torch.Generator's get_state gives.
struct GeneratorState {
  std::uint64_t seed;
  std::int32_t left, seeded;  // `left` is one more than the words that are
  std::uint64_t next, words[Twister::kWords];
};

// It keeps the GIL, so that no other thread starts to draw from the same state.
void draw_flags(const KernelSet& set, Address generator, double chance, Address flags,
                Index count) {
  GeneratorState& it = *reinterpret_cast<GeneratorState*>(generator);
  Twister twister = {{}, std::clamp<Index>(Twister::kWords + 1 - it.left, 0, Twister::kWords)};
  std::copy_n(it.words, Twister::kWords, twister.state);
  set.draw_flags(twister, chance, reinterpret_cast<bool*>(flags), count);
  std::copy_n(twister.state, Twister::kWords, it.words);
  it.next = twister.used, it.left = Twister::kWords + 1 - twister.used;
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("draw_flags", draw_flags);
  nb::class_<Fused>(module, "FusedLayer")
      .def("__init__",
           [](Fused* self, const KernelSet& set, Index images, Pair in, Pair out,
              const Description& parts, Pair strides) {
             const auto [has_prologue, has_gate, adds_last, activation, low, high, epsilon,
                         dropout_scale, kernel, kernel_epsilon, statistics] = parts;
             new (self) Fused{set.fused_layer,
                              {images,
                               {in[0], in[1]},
                               {out[0], out[1]},
                               has_prologue,
                               has_gate,
                               adds_last,
                               Activation(activation),
                               low,
                               high,
                               epsilon,
                               dropout_scale,
                               FusedLayer::Kernel(kernel),
                               kernel_epsilon,
                               FusedLayer::Statistics(statistics),
                               {strides[0], strides[1]}}};
           })
      .def(
          "convolve_with",
          [](Fused& it, const Conv& forward, const Conv* grad_input, const Gradient* grad_weight,
             const decltype(Fused::filters)& filters, bool packs, bool gradient_channels_last) {
            it.layer.forward = direction_of<ConvKernel>(&forward);
            it.layer.grad_input = direction_of<ConvKernel>(grad_input);
            it.layer.grad_weight = direction_of<GradientKernel>(grad_weight);
            it.layer.packs = packs, it.layer.gradient_channels_last = gradient_channels_last;
            it.filters = filters;
          },
          arg, maybe, maybe, arg, arg, arg)
      .def("workspace_size",
           [](const Fused& it, bool backward, int threads) {
             return it.kernel->workspace_size(it.layer, backward, threads);
           })
      .def(
          "forward",
          [](const Fused& it, const Tensors& given, const std::array<Address, 5>& more,
             float momentum, Address workspace, int threads) {
            const auto [keep, output, statistics, mean, variance] = more;
            present(given[0]);
            it.kernel->forward(it.layer,
                               it.operands(false, given, keep, output, statistics, workspace),
                               {floats(mean), floats(variance), momentum}, team(threads));
          },
          Unlocked())
      .def(
          "backward",
          [](const Fused& it, const Tensors& given, const std::array<Address, 5>& more,
             Index grad_stride, const Tensors& wanted, bool clamps_by_output, Address workspace,
             int threads) {
            const auto [keep, output, statistics, grad_output, grad_statistics] = more;
            it.kernel->backward(it.layer,
                                it.operands(true, given, keep, output, statistics, workspace),
                                {{present(grad_output), grad_stride},
                                 floats(grad_statistics),
                                 tensors_at<float>(wanted),
                                 clamps_by_output},
                                team(threads));
          },
          Unlocked());
}

}  // namespace torchplan
