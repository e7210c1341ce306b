#include "native_candidates.h"

#include <map>

namespace torchplan {
namespace {

// The 2-D problem on some slices of a volume, under one slice of the filter.
Problem on_slices(Problem problem, std::int64_t slices) {
  ConvOptions& steps = problem.steps;
  for (Sizes* each : {&problem.input, &problem.weight, &problem.output})
    each->erase(each->begin() + 2);
  for (Sizes* each : {&steps.stride, &steps.padding, &steps.dilation, &steps.output_padding}) {
    each->erase(each->begin());
  }
  problem.input[0] = problem.output[0] = slices;
  return problem;
}

std::optional<Recipe> recipe_of(const std::string& name, const Problem& problem) {
  const int rank = problem.is_linear() ? 0 : 2;
  return recipe_for(name, kernels(), shape_of(problem), problem.steps.transposed, rank);
}

Kernel in_one_launch(const Recipe& recipe, std::optional<Schedule> timed, const Problem& problem,
                     bool last) {
  const NativeConv conv(recipe, problem, timed);
  const bool copies = problem.is_conv() && !recipe.kernel->reads_nchw;
  return {[=](Given x, Given packed, Given b) { return conv.run(x, packed, b, last); },
          [=](Given weight) { return conv.pack(weight); },
          conv.workspace_bytes() + copies * problem.bytes_of(problem.input),
          conv.packed_bytes(),
          true,
          conv.packing()};
}

// In channels_last, a volume's slices are a batch of images, and each slice of the filter adds to a
// run of the result's.
Kernel slice_by_slice(const std::string& name, std::optional<Schedule> timed,
                      const Problem& problem) {
  struct Run {
    std::int64_t tap, source, target, slices;
  };
  const ConvOptions& steps = problem.steps;
  const std::int64_t small = (steps.transposed ? problem.input : problem.output)[2];
  const std::int64_t large = (steps.transposed ? problem.output : problem.input)[2];
  std::vector<Run> runs;
  for (std::int64_t tap = 0; tap < problem.weight[2]; ++tap) {
    for (std::int64_t at = 0; at < small; ++at) {
      const std::int64_t under = at * steps.stride[0] + tap * steps.dilation[0] - steps.padding[0];
      if (under < 0 || under >= large) continue;
      if (steps.stride[0] == 1 && !runs.empty() && runs.back().tap == tap) {
        ++runs.back().slices;
      } else {
        runs.push_back({tap, steps.transposed ? at : under, steps.transposed ? under : at, 1});
      }
    }
  }
  std::map<std::int64_t, NativeConv> convs;  // by their number of slices
  const auto add = [&](std::int64_t slices) {
    const Problem flat = on_slices(problem, slices);
    convs.try_emplace(slices, *recipe_of(name, flat), flat, timed);
  };
  add(1);
  for (const Run& run : runs) add(run.slices);

  Kernel kernel{.workspace = convs.rbegin()->second.workspace_bytes() +
                             problem.bytes_of(problem.input) + problem.bytes_of(problem.output)};
  kernel.packed_bytes = convs.at(1).packed_bytes() * problem.weight[2];
  kernel.packing = convs.at(1).packing();
  kernel.pack = [=](Given weight) {
    std::vector<at::Tensor> slices = weight.unbind(2);
    for (at::Tensor& each : slices) each = convs.at(1).pack(each);
    return at::stack(slices);
  };
  kernel.run = [=](Given x, Given packed, Given bias) {
    const at::Tensor source = relayout(x, true);
    at::Tensor result =
        at::empty_strided(problem.output, strides_of(problem.output, true), at::kFloat);
    bias.defined() ? result.copy_(bias.reshape({-1, 1, 1, 1})) : result.zero_();
    for (std::int64_t volume = 0; volume < problem.input[0]; ++volume) {
      for (const Run& run : runs) {
        const at::Tensor target = result.narrow(0, volume, 1).select(2, run.target);
        convs.at(run.slices)
            .accumulate(source.narrow(0, volume, 1).select(2, run.source), packed[run.tap], target);
      }
    }
    return result;
  };
  return kernel;
}

// For a few output channels. Each column of a filter is an output, and those are added up shifted.
Kernel by_columns(const Problem& problem) {
  needs(problem.op == "conv2d" && all_are(problem.steps.stride, 1) && problem.steps.groups == 1,
        "a plain 2-D convolution with stride and groups 1");
  const std::int64_t outputs = problem.weight[0], width = problem.weight[3];
  Problem tall = problem;
  tall.weight[0] = tall.output[1] = width * outputs, tall.weight[3] = 1;
  tall.output[3] = problem.input[3] + 2 * problem.steps.padding[1];
  tall.input[0] = tall.output[0] = 1;
  const Kernel inner = *native_candidate("direct.pixels", tall, false, std::nullopt);
  Kernel kernel{.workspace = inner.workspace + tall.bytes_of(tall.output),
                .packed_bytes = inner.packed_bytes,
                .packing = inner.packing + " by columns"};
  kernel.pack = [=](Given weight) {
    return inner.pack(weight.movedim(3, 0).flatten(0, 1).unsqueeze(3));
  };
  kernel.run = [=](Given x, Given packed, Given bias) {
    at::Tensor result = at::zeros(problem.output, at::kFloat);
    for (std::int64_t image = 0; image < x.size(0); ++image) {
      const at::Tensor columns = inner.run(x.narrow(0, image, 1), packed, {})[0];
      for (std::int64_t at = 0; at < width; ++at) {
        const at::Tensor column = columns.narrow(0, at * outputs, outputs);
        result[image].add_(column.narrow(2, at * problem.steps.dilation[1], problem.output[3]));
      }
    }
    return bias.defined() ? result.add_(bias.reshape({-1, 1, 1})) : result;
  };
  return kernel;
}

}  // namespace

std::optional<Kernel> native_candidate(const std::string& name, const Problem& problem,
                                       bool channels_last, std::optional<Schedule> timed) {
  if (name == "direct.columns") return by_columns(problem);
  std::optional<Recipe> recipe = recipe_of(name, problem);
  if (!recipe) return std::nullopt;
  needs_native(problem);
  const KernelInfo& named = *recipe->kernel;
  if (&runnable_form(named, kernels()) != &named) recipe->refusals.pop_back();  // it falls back
  if (!recipe->refusals.empty()) throw Error("it " + recipe->refusals[0]);
  needs(!timed || timed->block > 0, "a block above zero");
  Kernel kernel = problem.is_conv() && problem.rank() == 3
                      ? slice_by_slice(name, timed, problem)
                      : in_one_launch(*recipe, timed, problem, channels_last);
  kernel.tolerance = named.error > KernelInfo().error ? named.error : 0;
  return kernel;
}

}  // namespace torchplan
