#include "native_candidates.h"

#include <map>

#include "step.h"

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

// As in torchplan.candidates.
std::optional<NativeRecipe> recipe_named(const std::string& name, const Problem& problem) {
  static const std::map<std::string, NativeRecipe> recipes = [] {
    std::map<std::string, NativeRecipe> all = {
        {"gemm.adaptive", {"product", Blocking::kShared}},
        {"strassen.linear", {"strassen_product", Blocking::kShared}},
        {"gemm.rows", {"direct", Blocking::kLarge}},
        {"gemm.columns", {"direct", Blocking::kShared}},
        {"direct.pixels", {"direct", Blocking::kLarge}},
        {"direct.channels", {"direct", Blocking::kShared}},
        {"strassen.pixels", {"strassen", Blocking::kLarge}},
        {"strassen.channels", {"strassen", Blocking::kShared}},
        {"depthwise", {"depthwise", Blocking::kLarge}},
        {"winograd.stem.f3", {"winograd3_stem", Blocking::kSmall}},
        {"winograd.stem.f5", {"winograd5_stem", Blocking::kSmall}}};
    for (const auto& [tile, kernel] : {std::pair{"f2", "2"},
                                       {"f4", "4"},
                                       {"f6", "6"},
                                       {"parts", "4"},
                                       {"five", "_five"},
                                       {"strided", "_strided"}}) {
      for (const auto& [variant, blocking] : {std::pair{"small", Blocking::kSmall},
                                              {"large", Blocking::kLarge},
                                              {"shared", Blocking::kShared}}) {
        all[c10::str("winograd.", tile, ".", variant)] = {c10::str("winograd", kernel), blocking};
      }
    }
    return all;
  }();
  const auto found = recipes.find(name);
  const bool for_rows = name.starts_with("gemm.") || name == "strassen.linear";
  if (found == recipes.end() || for_rows != problem.is_linear()) return std::nullopt;
  return found->second;
}

// The problem says which of the family's kernels runs.
std::string family_of(const std::string& kernel) {
  if (kernel == "transposed") return "direct";
  const bool variant = kernel.ends_with("_row") || kernel.ends_with("_transposed");
  return variant ? kernel.substr(0, kernel.find('_')) : kernel;
}

void check_strassen(const Problem& problem) {
  needs(problem.op == "conv2d" && problem.steps.groups == 1, "a plain 2-D convolution");
  needs(all_are(problem.filter(), 1) && all_are(problem.steps.padding, 0),
        "a 1x1 filter with no padding");
  needs(problem.weight[0] % 32 == 0 && problem.weight[1] % 32 == 0, "multiples of 32 channels");
}

void check_fit(const std::string& name, const std::string& family, const Problem& problem) {
  const ConvOptions& steps = problem.steps;
  needs_native(problem);
  if (family != "direct" && !family.ends_with("product")) needs(problem.is_conv(), "a convolution");
  if (family == "strassen") return check_strassen(problem);
  if (family.starts_with("winograd") && family.find('_') != family.npos) {
    const bool stem = family.ends_with("stem"), five = family.ends_with("five");
    const std::int64_t fewest = stem ? 5 : five ? 4 : 3, most = stem ? 8 : five ? 5 : 3;
    needs(problem.op == "conv2d" && all_are(steps.dilation, 1) && steps.groups == 1,
          "a plain 2-D convolution with dilation and groups 1");
    needs(all_are(steps.stride, five ? 1 : 2), five ? "stride 1" : "stride 2");
    for (const std::int64_t taps : problem.filter())
      needs(fewest <= taps && taps <= most, "another size of filter");
    needs(!stem || problem.input[1] <= 32, "at most 32 input channels");
  } else if (family.starts_with("winograd")) {
    const std::int64_t height = problem.weight.end()[-2];
    const bool three = (height == 3 || height == 1) && problem.weight.back() == 3;
    needs(three || name.starts_with("winograd.parts"), "a 3x3 filter");
    needs(all_are(steps.stride, 1) && all_are(steps.dilation, 1) && steps.groups == 1,
          "stride, dilation and groups 1");
  } else if (family == "depthwise") {
    needs(steps.groups == problem.input[1] && steps.groups == problem.output[1],
          "one filter for each channel");
  } else if (steps.transposed) {
    for (const int axis : {-2, -1}) {
      needs(std::min(steps.stride.end()[axis], steps.dilation.end()[axis]) == 1, "dilation 1");
    }
  }
}

Kernel in_one_launch(const std::string& family, Scheduling schedule, const Problem& problem,
                     bool last) {
  const auto conv = std::make_shared<const NativeConv>(family, problem, schedule);
  const bool copies =
      problem.is_conv() && (!family.starts_with("winograd") || family.ends_with("stem"));
  return {[=](Operand x, Operand packed, Operand b) { return conv->run(x, packed, b, last); },
          [=](Operand weight) { return conv->pack(weight); }, conv,
          conv->workspace_bytes() + copies * problem.bytes_of(problem.input)};
}

// In channels_last, a volume's slices are a batch of images, and each slice of the filter adds to a
// run of the result's.
Kernel slice_by_slice(const std::string& family, Scheduling schedule, const Problem& problem) {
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
  convs.try_emplace(1, family, on_slices(problem, 1), schedule);
  for (const Run& run : runs)
    convs.try_emplace(run.slices, family, on_slices(problem, run.slices), schedule);

  Kernel kernel{.workspace = convs.rbegin()->second.workspace_bytes() +
                             problem.bytes_of(problem.input) + problem.bytes_of(problem.output)};
  kernel.pack = [=](Operand weight) {
    std::vector<at::Tensor> slices = weight.unbind(2);
    for (at::Tensor& each : slices) each = convs.at(1).pack(each);
    return at::stack(slices);
  };
  kernel.run = [=](Operand x, Operand packed, Operand bias) {
    const at::Tensor source = relayout(x, true);
    at::Tensor result =
        at::empty_strided(problem.output, strides_of(problem.output, true), at::kFloat);
    bias.defined() ? result.copy_(bias.reshape({-1, 1, 1, 1})) : result.zero_();
    const Step step(problem.output[1], nullptr);
    for (std::int64_t volume = 0; volume < problem.input[0]; ++volume) {
      for (const Run& run : runs) {
        const at::Tensor target = result.narrow(0, volume, 1).select(2, run.target);
        convs.at(run.slices)
            .launch(source.narrow(0, volume, 1).select(2, run.source), nullptr, packed[run.tap],
                    step.view(), target.const_data_ptr<float>(), target);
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
  Kernel kernel{.workspace = inner.workspace + tall.bytes_of(tall.output)};
  kernel.pack = [=](Operand weight) {
    return inner.pack(weight.movedim(3, 0).flatten(0, 1).unsqueeze(3));
  };
  kernel.run = [=](Operand x, Operand packed, Operand bias) {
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
                                       bool channels_last,
                                       const std::optional<NativeRecipe>& given) {
  if (name == "direct.columns") return by_columns(problem);
  const std::optional<NativeRecipe> recipe = given ? given : recipe_named(name, problem);
  if (!recipe) return std::nullopt;
  const std::string family = family_of(recipe->kernel);
  const Schedule* fixed = std::get_if<Schedule>(&recipe->schedule);
  needs(!fixed || fixed->block > 0, "a block above zero");
  check_fit(name, family, problem);
  return problem.is_conv() && problem.rank() == 3
             ? slice_by_slice(family, recipe->schedule, problem)
             : in_one_launch(family, recipe->schedule, problem, channels_last);
}

}  // namespace torchplan
