#include "native.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstdlib>

#include "step.h"

namespace torchplan {
namespace {

constexpr Index kWideRow = 8;  // outputs, from which NCHW is pooled as it lies

Extent extent(const Sizes& sizes) { return {sizes.end()[-2], sizes.back()}; }

at::Tensor floats(std::int64_t count) { return at::empty({count}, at::kFloat); }

bool is_dense(const at::Tensor& tensor, bool channels_last) {
  const Sizes strides = strides_of(tensor.sizes(), channels_last);
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) != 1 && tensor.stride(axis) != strides[axis]) return false;
  }
  return true;
}

}  // namespace

Threads team() { return {torch_parallel_for, at::get_num_threads()}; }

float* scratch(std::int64_t count) {
  thread_local at::Tensor buffer;
  if (!buffer.defined() || buffer.numel() < count) buffer.reset(), buffer = floats(count);
  return buffer.data_ptr<float>();
}

ConvShape shape_of(const Problem& problem) {
  const auto& [stride, padding, dilation, groups, transposed, extra] = problem.steps;
  const Sizes &input = problem.input, &output = problem.output;
  const Extent one{1, 1};
  if (problem.is_linear()) {  // rows are the pixels of a one-line image under a 1x1 filter
    const Extent line{1, problem.rows()};
    return {1, input.back(), output.back(), 1, line, line, one, one, {0, 0}, one};
  }
  ConvShape shape{input[0], input[1], output[1], groups, extent(input), extent(output)};
  if (problem.is_conv() || !problem.window.empty()) {
    shape.filter = extent(problem.is_conv() ? problem.weight : problem.window);
    shape.stride = extent(stride), shape.padding = extent(padding);
    shape.dilation = extent(dilation);
  } else {
    shape.filter = shape.stride = {input[2] / output[2], input[3] / output[3]};
    shape.dilation = one;
  }
  return shape;
}

const KernelSet& kernels() {
  static const KernelSet& chosen = []() -> const KernelSet& {
    const char* named = std::getenv("TORCHPLAN_ISA");
    const std::string wanted = normalized(named ? named : "");
    std::string known;
    for (const KernelSet* const* set = runnable_kernel_sets(); *set; ++set) {
      if (wanted.empty() || wanted == (*set)->isa) return **set;
      known += (known.empty() ? "" : ", ") + std::string((*set)->isa);
    }
    throw Error("TORCHPLAN_ISA is '" + wanted + "', and this processor runs " + known);
  }();
  return chosen;
}

at::Tensor relayout(const at::Tensor& given, bool channels_last) {
  const at::Tensor tensor = given.is_neg() ? given.resolve_neg() : given;
  const at::IntArrayRef sizes = tensor.sizes();
  const Sizes strides = strides_of(sizes, channels_last);
  if (tensor.strides() == strides) return tensor;
  if (is_dense(tensor, channels_last)) return tensor.as_strided(sizes, strides);
  at::Tensor result = at::empty_strided(sizes, strides, tensor.options());
  const bool ours = tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.dim() >= 3;
  if (!ours || !tensor.numel() || !is_dense(tensor, !channels_last)) return result.copy_(tensor);
  const Index channels = sizes[1], pixels = c10::multiply_integers(sizes.slice(2));
  kernels().transpose(tensor.const_data_ptr<float>(), result.data_ptr<float>(), sizes[0],
                      channels_last ? channels : pixels, channels_last ? pixels : channels, team());
  return result;
}

at::Tensor pool(const Problem& problem, const at::Tensor& input) {
  const ConvShape shape = shape_of(problem);
  const Pooling how{problem.op == "max_pool2d", problem.count_padding, problem.divisor.value_or(0)};
  const bool by_rows = shape.output.w >= kWideRow && input.is_contiguous();
  const at::Tensor image = relayout(input, !by_rows);
  const at::Tensor result =
      at::empty_strided(problem.output, strides_of(problem.output, !by_rows), at::kFloat);
  const Threads threads = team();
  if (by_rows) {
    kernels().pool_planes(shape, how, image.const_data_ptr<float>(), result.data_ptr<float>(),
                          scratch(kernels().pool_planes_workspace_size(shape, threads.count)),
                          threads);
  } else {
    kernels().pool(shape, how, image.const_data_ptr<float>(), result.data_ptr<float>(), threads);
  }
  return result;
}

NativeConv::NativeConv(const Recipe& recipe, const Problem& problem, std::optional<Schedule> timed)
    : recipe_(recipe),
      kernel_(kernels().*runnable_form(*recipe.kernel, kernels()).in_set),
      schedule_(timed.value_or(kernel_->schedule(recipe.shape, recipe.blocking, team().count))),
      output_(problem.output),
      linear_(problem.is_linear()) {}

std::string NativeConv::packing() const {
  const ConvShape& s = recipe_.shape;
  return c10::str(reinterpret_cast<const void*>(kernel_->pack), " ", s.groups, " ", s.stride.h, " ",
                  s.stride.w, " ", recipe_.exchanged, recipe_.reversed);
}

std::int64_t NativeConv::packed_bytes() const {
  return sizeof(float) * kernel_->packed_size(recipe_.shape);
}

std::int64_t NativeConv::workspace_bytes() const {
  return sizeof(float) * kernel_->workspace_size(recipe_.shape, schedule_, at::get_num_threads());
}

at::Tensor NativeConv::pack(const at::Tensor& given) const {
  at::Tensor weight = given.detach().resolve_neg(),
             packed = floats(kernel_->packed_size(recipe_.shape));
  if (linear_) weight = weight.unsqueeze(2).unsqueeze(3);
  if (recipe_.exchanged) weight = weight.transpose(0, 1);
  if (recipe_.reversed) weight = weight.flip({2, 3});
  const at::IntArrayRef strides = weight.strides();
  const Filters filters{weight.const_data_ptr<float>(), strides[0], strides[1], strides[2],
                        strides[3]};
  kernel_->pack(recipe_.shape, filters, packed.data_ptr<float>(), team());
  return packed;
}

at::Tensor NativeConv::run(const at::Tensor& input, const at::Tensor& packed,
                           const at::Tensor& bias, bool channels_last) const {
  const bool reads_last = linear_ || !(recipe_.kernel->reads_nchw && input.is_contiguous());
  const bool writes_last = linear_ || channels_last || !recipe_.kernel->writes_nchw;
  const at::Tensor image = relayout(input, reads_last && !linear_);
  const at::Tensor shift = bias.defined() ? relayout(bias, false) : bias;
  const at::Tensor result =
      at::empty_strided(output_, strides_of(output_, writes_last && !linear_), at::kFloat);
  const Step step(recipe_.shape.out_channels,
                  shift.defined() ? shift.const_data_ptr<float>() : nullptr);
  execute({image.const_data_ptr<float>(), reads_last, nullptr, packed.const_data_ptr<float>(),
           step.view(), nullptr, result.data_ptr<float>(), writes_last});
  return result;
}

void NativeConv::accumulate(const at::Tensor& input, const at::Tensor& packed,
                            const at::Tensor& result) const {
  const Step step(recipe_.shape.out_channels, nullptr);
  execute({input.const_data_ptr<float>(), true, nullptr, packed.const_data_ptr<float>(),
           step.view(), result.const_data_ptr<float>(), result.data_ptr<float>(), true});
}

void NativeConv::execute(ConvOperands operands) const {
  const Threads threads = team();
  operands.workspace = scratch(kernel_->workspace_size(recipe_.shape, schedule_, threads.count));
  kernel_->run(recipe_.shape, schedule_, operands, threads);
}

}  // namespace torchplan
