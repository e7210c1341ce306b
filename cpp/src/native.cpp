#include "native.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "step.h"

namespace torchplan {
namespace {

constexpr std::size_t kMostBuffers = 64;
constexpr Index kWideRow = 8;  // outputs, from which NCHW is pooled as it lies

Threads team() { return {torch_parallel_for, at::get_num_threads()}; }

Extent extent(const Sizes& sizes) { return {sizes.end()[-2], sizes.back()}; }

at::Tensor floats(std::int64_t count) { return at::empty({count}, at::kFloat); }

float* scratch(std::int64_t count) {
  thread_local at::Tensor buffer;
  if (!buffer.defined() || buffer.numel() < count) buffer.reset(), buffer = floats(count);
  return buffer.data_ptr<float>();
}

bool is_dense(const at::Tensor& tensor, bool channels_last) {
  const Sizes strides = strides_of(tensor.sizes(), channels_last);
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) != 1 && tensor.stride(axis) != strides[axis]) return false;
  }
  return true;
}

std::vector<Source> sources_of(at::TensorList parts, std::int64_t channel_axis) {
  std::vector<Source> sources;
  for (const at::Tensor& part : parts) {
    sources.push_back({part.const_data_ptr<float>(), part.size(channel_axis)});
  }
  return sources;
}

const ConvKernel* kernel_for(const std::string& family, const ConvShape& shape, bool scatters) {
  const KernelSet& set = kernels();
  const bool row = shape.filter.h == 1;
  if (family == "winograd2") return row ? set.winograd2_row : set.winograd2;
  if (family == "winograd4") return row ? set.winograd4_row : set.winograd4;
  if (family == "winograd6") return row ? set.winograd6_row : set.winograd6;
  if (family == "winograd_five") return set.winograd_five;
  if (family == "winograd_strided") return set.winograd_strided;
  if (family == "winograd3_stem") return set.winograd3_stem;
  if (family == "winograd5_stem") return set.winograd5_stem;
  if (family == "strassen") return set.strassen;
  if (family == "product") return set.product;
  if (family == "strassen_product") return set.strassen_product;
  if (family == "direct") return scatters ? set.transposed : set.direct;
  if (family == "depthwise") return scatters ? set.depthwise_transposed : set.depthwise;
  throw Error("the C++ library has no kernel '" + family + "'");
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

}  // namespace

const KernelSet& kernels() {
  static const KernelSet& chosen = []() -> const KernelSet& {
    const char* named = std::getenv("TORCHPLAN_ISA");
    std::string wanted = named ? named : "";
    std::erase_if(wanted, [](unsigned char letter) { return std::isspace(letter); });
    for (char& letter : wanted) letter = std::tolower(static_cast<unsigned char>(letter));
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

at::Tensor take_image(at::IntArrayRef sizes) {
  thread_local std::vector<at::Storage> buffers;  // the smallest first
  const std::size_t bytes = sizeof(float) * c10::multiply_integers(sizes);
  const auto is_free = [](const at::Storage& each) { return each.use_count() == 1; };
  const auto is_large = [&](const at::Storage& each) { return each.nbytes() >= bytes; };
  const auto large = std::ranges::find_if(buffers, is_large);
  const Sizes strides = strides_of(sizes, true);
  if (const auto found = std::find_if(large, buffers.end(), is_free); found != buffers.end()) {
    return floats(0).set_(*found, 0, sizes, strides);
  }
  at::Tensor fresh = at::empty_strided(sizes, strides, at::kFloat);
  if (const auto small = std::find_if(buffers.begin(), large, is_free); small != large) {
    buffers.erase(small);
  }
  if (buffers.size() < kMostBuffers) {
    buffers.insert(std::ranges::find_if(buffers, is_large), fresh.storage());
  }
  return fresh;
}

void gather(at::TensorList parts, std::int64_t channel_axis, const Pointwise* step,
            const float* residual, const at::Tensor& result) {
  const std::vector<Source> sources = sources_of(parts, channel_axis);
  kernels().gather({sources.data(), std::ssize(sources), step}, residual, result.data_ptr<float>(),
                   result.numel() / result.size(channel_axis), team());
}

at::Tensor pool(const Problem& problem, const at::Tensor& input) {
  const ConvShape shape = shape_of(problem);
  const Pooling how{problem.op == "max_pool2d", problem.count_padding, problem.divisor.value_or(0)};
  const bool by_rows = shape.output.w >= kWideRow && input.is_contiguous();
  const at::Tensor image = relayout(input, !by_rows);
  const at::Tensor result =
      by_rows ? at::empty(problem.output, at::kFloat) : take_image(problem.output);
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

NativeConv::NativeConv(const std::string& family, const Problem& problem, Scheduling schedule)
    : shape_(shape_of(problem)),
      output_(problem.output),
      linear_(problem.is_linear()),
      reads_nchw_(family.starts_with("winograd") && !family.ends_with("stem")) {
  const auto is = [](Extent both, Index value) { return both.h == value && both.w == value; };
  const bool transposed = problem.steps.transposed, direct = family == "direct";
  exchanged_ = transposed && family != "depthwise";
  // At stride 1, a transposed convolution is a plain one with reversed filters.
  reversed_ = transposed && !direct && is(shape_.stride, 1);
  if (reversed_) {
    shape_.padding = {shape_.dilation.h * (shape_.filter.h - 1) - shape_.padding.h,
                      shape_.dilation.w * (shape_.filter.w - 1) - shape_.padding.w};
  }
  kernel_ = kernel_for(family, shape_, transposed && !reversed_);
  const Blocking* blocking = std::get_if<Blocking>(&schedule);
  schedule_ = blocking ? kernel_->schedule(shape_, *blocking, at::get_num_threads())
                       : std::get<Schedule>(schedule);
  writes_nchw_ = family.starts_with("winograd") || (direct && !transposed);
  const bool pointwise = is(shape_.filter, 1) && is(shape_.stride, 1) && is(shape_.padding, 0);
  gathers_ = reads_nchw_ || (pointwise && ((direct && !transposed) || family == "strassen"));
}

std::int64_t NativeConv::workspace_bytes() const {
  return sizeof(float) * kernel_->workspace_size(shape_, schedule_, at::get_num_threads());
}

at::Tensor NativeConv::pack(const at::Tensor& given) const {
  at::Tensor weight = given.detach().resolve_neg(), packed = floats(kernel_->packed_size(shape_));
  if (linear_) weight = weight.unsqueeze(2).unsqueeze(3);
  if (exchanged_) weight = weight.transpose(0, 1);
  if (reversed_) weight = weight.flip({2, 3});
  const at::IntArrayRef strides = weight.strides();
  const Filters filters{weight.const_data_ptr<float>(), strides[0], strides[1], strides[2],
                        strides[3]};
  kernel_->pack(shape_, filters, packed.data_ptr<float>(), team());
  return packed;
}

at::Tensor NativeConv::run(const at::Tensor& input, const at::Tensor& packed,
                           const at::Tensor& bias, bool channels_last) const {
  const bool reads_last = linear_ || !(reads_nchw_ && input.is_contiguous());
  const bool writes_last = linear_ || channels_last || !writes_nchw_;
  const at::Tensor image = relayout(input, reads_last && !linear_);
  const at::Tensor shift = bias.defined() ? relayout(bias, false) : bias;
  const at::Tensor result =
      at::empty_strided(output_, strides_of(output_, writes_last && !linear_), at::kFloat);
  const Step step(shape_.out_channels, shift.defined() ? shift.const_data_ptr<float>() : nullptr);
  execute({image.const_data_ptr<float>(), reads_last, nullptr, packed.const_data_ptr<float>(),
           step.view(), nullptr, result.data_ptr<float>(), writes_last});
  return result;
}

void NativeConv::launch(at::TensorList parts, const Pointwise* before, const at::Tensor& packed,
                        const Pointwise& after, const float* residual,
                        const at::Tensor& result) const {
  const std::vector<Source> sources = sources_of(parts, linear_ ? -1 : 1);
  const Gather recipe{sources.data(), std::ssize(sources), before};
  execute({sources[0].data, true, before || sources.size() > 1 ? &recipe : nullptr,
           packed.const_data_ptr<float>(), after, residual, result.data_ptr<float>(), true});
}

void NativeConv::execute(ConvOperands operands) const {
  const Threads threads = team();
  operands.workspace = scratch(kernel_->workspace_size(shape_, schedule_, threads.count));
  kernel_->run(shape_, schedule_, operands, threads);
}

}  // namespace torchplan
