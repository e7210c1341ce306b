// cuDNN's recurrent layers with a chosen algorithm, which no operator of libtorch's takes.
#include <c10/core/DeviceGuard.h>

#include "cudnn.h"
#include "cudnn_library.h"

namespace torchplan::cudnn {
namespace {

// The numbers of cudnn_adv.h, which are fixed within cuDNN 9.
enum Algorithm { kStandard, kPersistent, kPersistentCompiled, kPersistentSmall };
enum Math { kDefaultMath = 0, kTensorOpMath = 1, kFmaMath = 3 };
constexpr int kCells[] = {2, 3, 1, 0}, kCellGates[] = {4, 3, 1, 1};  // by RnnOptions::Cell
constexpr int kDoubleBias = 2, kLinearInput = 0, kPaddedIo = 1, kSequenceMajor = 0, kInference = 0;
constexpr void* kNull = nullptr;

using Owned = std::shared_ptr<void>;

Owned create(const std::string& kind) {
  void* raw = nullptr;
  call(("cudnnCreate" + kind + "Descriptor").c_str(), &raw);
  return Owned(raw, find<int(void*)>(("cudnnDestroy" + kind + "Descriptor").c_str()));
}

class Network {
 public:
  Network(const Problem& problem, Algorithm algorithm) : problem_(problem) {
    const c10::DeviceGuard guard(problem.device);
    void* const handle = handle_for(problem.device);
    const int type = data_type(problem.dtype), hidden = int(problem.hidden);
    const int width = problem.projection ? int(problem.projection) : hidden;
    const bool exact =
        problem.dtype == at::kFloat && !at::globalContext().allowTF32CuDNN(at::Float32Op::RNN);
    const Math math = problem.dtype == at::kHalf ? kTensorOpMath : exact ? kFmaMath : kDefaultMath;
    call("cudnnSetDropoutDescriptor", dropout_.get(), handle, 0.0f, kNull, std::size_t(0), 0ull);
    // Without biases it has zeros, as torch's own flat weights do.
    call("cudnnSetRNNDescriptor_v8", rnn_.get(), int(algorithm), kCells[problem.rnn.cell],
         kDoubleBias, int(problem.rnn.bidirectional), kLinearInput, type,
         data_type(problem.dtype == at::kDouble ? at::kDouble : at::kFloat), int(math),
         int(problem.input[2]), hidden, width, int(problem.rnn.layers), dropout_.get(), kPaddedIo);
    describe_sequences(x_, problem.input), describe_sequences(y_, problem.output);
    describe_states(h_, width), describe_states(c_, hidden);
    if (algorithm == kPersistentCompiled)
      call("cudnnBuildRNNDynamic", handle, rnn_.get(), int(problem.input[1]));
    std::size_t reserve = 0;
    call("cudnnGetRNNWeightSpaceSize", handle, rnn_.get(), &weight_bytes_);
    call("cudnnGetRNNTempSpaceSizes", handle, rnn_.get(), kInference, x_.get(), &work_bytes_,
         &reserve);
  }

  std::int64_t workspace() const { return std::int64_t(weight_bytes_ + work_bytes_); }

  Tensors run(const Tensors& operands) const {
    const c10::DeviceGuard guard(problem_.device);
    void* const handle = handle_for(problem_.device);
    const bool lstm = operands[2].defined();
    const auto dense = [](Given it) { return it.defined() ? it.resolve_neg().contiguous() : it; };
    const auto address = [](Given it) { return it.defined() ? it.data_ptr() : nullptr; };
    const at::Tensor x = dense(operands[0]), h = dense(operands[1]), c = dense(operands[2]);
    const at::Tensor y = x.new_empty(problem_.output), last_h = at::empty_like(h),
                     last_c = lstm ? at::empty_like(c) : c;
    const at::Tensor work = at::empty({std::int64_t(work_bytes_)}, x.options().dtype(at::kByte));
    const std::lock_guard lock(launching_);
    const at::Tensor space = space_of(handle, at::TensorList(operands).slice(3));
    call("cudnnRNNForward", handle, rnn_.get(), kInference, kNull, x_.get(), address(x), y_.get(),
         address(y), h_.get(), address(h), address(last_h), c_.get(), address(c), address(last_c),
         weight_bytes_, address(space), work_bytes_, address(work), std::size_t(0), kNull);
    return lstm ? Tensors{y, last_h, last_c} : Tensors{y, last_h};
  }

 private:
  void describe_sequences(const Owned& it, const Sizes& sizes) const {
    const std::vector<int> lengths(sizes[1], int(sizes[0]));
    call("cudnnSetRNNDataDescriptor", it.get(), data_type(problem_.dtype), kSequenceMajor,
         int(sizes[0]), int(sizes[1]), int(sizes[2]), lengths.data(), kNull);
  }

  void describe_states(const Owned& it, int size) const {
    const int batch = int(problem_.input[1]);
    const int sizes[] = {int(problem_.rnn.layers) * (1 + problem_.rnn.bidirectional), batch, size};
    const int strides[] = {batch * size, size, 1};
    call("cudnnSetTensorNdDescriptor", it.get(), data_type(problem_.dtype), 3, sizes, strides);
  }

  // Where each of torch's weights starts in cuDNN's buffer. torch stacks a layer's gates in one.
  Sizes find_starts(void* handle, const at::Tensor& space, at::TensorList weights) const {
    const int gates = kCellGates[problem_.rnn.cell];
    const std::size_t each = 2 + 2 * problem_.rnn.biases + (problem_.projection > 0);
    const Owned described = create("Tensor");
    Sizes starts;
    for (std::size_t at = 0; at < weights.size(); ++at) {
      const bool projects = problem_.projection && at % each == each - 1;
      const int first = projects ? 2 * gates : int(at % each % 2) * gates;
      const bool bias = weights[at].dim() == 1;
      for (int part = 0; part < (projects ? 1 : gates); ++part) {
        char* found = nullptr;
        call("cudnnGetRNNWeightParams", handle, rnn_.get(), int(at / each), weight_bytes_,
             space.data_ptr(), first + part, bias ? kNull : described.get(),
             bias ? nullptr : &found, bias ? described.get() : kNull, bias ? &found : nullptr);
        const std::int64_t start =
            (found - static_cast<char*>(space.data_ptr())) / space.element_size();
        if (!part) starts.push_back(start);
        if (start != starts.back() + part * weights[at].numel() / gates)
          throw Error("cuDNN lays out its weights in a way that is new to torchplan");
      }
    }
    return starts;
  }

  // The first weight itself, if flatten_parameters has made them one buffer of cuDNN's.
  at::Tensor space_of(void* handle, at::TensorList weights) const {
    constexpr std::uintptr_t kAlignment = 256;
    const at::Tensor& first = weights[0];
    const std::int64_t width = first.element_size();
    char* const base = static_cast<char*>(first.data_ptr());
    bool flat = !starts_.empty() && problem_.rnn.biases &&
                reinterpret_cast<std::uintptr_t>(base) % kAlignment == 0 &&
                first.storage_offset() * width + weight_bytes_ <= first.storage().nbytes();
    for (std::size_t at = 0; flat && at < weights.size(); ++at)
      flat = weights[at].is_contiguous() && weights[at].data_ptr() == base + starts_[at] * width;
    if (flat) return first;
    const at::Tensor space = first.new_zeros({std::int64_t(weight_bytes_) / width});
    if (starts_.empty()) starts_ = find_starts(handle, space, weights);
    for (std::size_t at = 0; at < weights.size(); ++at)
      space.narrow(0, starts_[at], weights[at].numel()).view_as(weights[at]).copy_(weights[at]);
    return space;
  }

  const Problem problem_;
  const Owned dropout_ = create("Dropout"), rnn_ = create("RNN");
  const Owned x_ = create("RNNData"), y_ = create("RNNData");
  const Owned h_ = create("Tensor"), c_ = create("Tensor");
  std::size_t weight_bytes_ = 0, work_bytes_ = 0;
  mutable std::mutex launching_;
  mutable Sizes starts_;
};

}  // namespace

std::optional<Solver> recurrent_solver(const std::string& name, const Problem& problem) {
  static const std::map<std::string, Algorithm> algorithms = {
      {"cudnn.standard", kStandard},
      {"cudnn.persistent", kPersistent},
      {"cudnn.persistent_small", kPersistentSmall},
      {"cudnn.persistent_compiled", kPersistentCompiled}};
  if (!algorithms.contains(name)) return std::nullopt;
  needs(problem.device.is_cuda(), "a CUDA device");
  needs(!problem.projection || algorithms.at(name) == kStandard, "proj_size 0");
  const auto network = std::make_shared<const Network>(problem, algorithms.at(name));
  return Solver{[=](const Tensors& operands, PackedWeights&) { return network->run(operands); },
                network->workspace()};
}

}  // namespace torchplan::cudnn
