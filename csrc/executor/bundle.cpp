#include "bundle.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "catalog.h"
#include "verify.h"

namespace torchplan {
namespace {

constexpr Index kFormat = 1, kAlignment = 64, kLineFloats = kAlignment / sizeof(float);
constexpr std::size_t kMostCalls = 256;  // that are remembered
constexpr double kMostElements = 0x1p44;

const std::vector<double> kNoSizes;

std::string_view text_in(const void* bytes, Index count) {
  const void* end = std::memchr(bytes, 0, count);
  if (!end) malformed("it is cut short");
  const char* first = static_cast<const char*>(bytes);
  return {first, std::size_t(static_cast<const char*>(end) - first)};
}

// An element's kind, its sizes, and its axes from the outermost to the innermost.
TensorLayout read_layout(Reader& reader) {
  TensorLayout layout = {Element(reader.below(Index(Element::kIndex) + 1)), {}, {}};
  layout.sizes = reader.list([&] { return reader.integer(); });
  const Index rank = Index(layout.sizes.size());
  const std::vector<Index> order = reader.list([&] { return reader.below(rank); });
  layout.strides.resize(rank);
  Index stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    const Index size = layout.sizes[*axis];
    if (layout.strides[*axis] || size < 1 || double(size) * double(stride) > kMostElements)
      malformed("a tensor's layout is out of range");
    layout.strides[*axis] = stride, stride *= size;
  }
  if (Index(order.size()) != rank) malformed("a tensor's layout lacks an axis");
  return layout;
}

Block block_of(const TensorLayout& layout) {
  constexpr Index kWidths[] = {sizeof(float), sizeof(bool), sizeof(Index)};
  const std::vector<Index>& sizes = layout.sizes;
  return {nullptr, std::accumulate(sizes.begin(), sizes.end(), kWidths[int(layout.element)],
                                   std::multiplies())};
}

template <class Body>
void for_each_conv(Program& program, Body body) {
  for (Instruction& instruction : program.instructions) {
    if (auto* conv = std::get_if<op::Conv>(&instruction)) body(*conv);
    if (auto* banded = std::get_if<op::Banded>(&instruction))
      std::for_each(banded->stages.begin(), banded->stages.end(), body);
    if (auto* products = std::get_if<op::Products>(&instruction))
      std::for_each(products->stages.begin(), products->stages.end(), body);
  }
}

Index arena_floats(const Program& program) {
  return (program.arena + kLineFloats - 1) / kLineFloats * kLineFloats;
}

}  // namespace

Index BundleCall::scratch_floats(int threads) const {
  return arena_floats(program) + workspace_size(program, threads);
}

void BundleCall::run(float* const* arguments, float* scratch, Threads threads) const {
  const Frame frame = {scratch, scratch + arena_floats(program),
                       workspace_size(program, threads.count), arguments, constants.data()};
  struct Flushing {
    Threads threads;
    bool on, before = on && flush_denormals(true, threads);
    ~Flushing() {
      if (on) flush_denormals(before, threads);
    }
  } const flushing = {threads, flushes};
  torchplan::run(program, frame, threads, 0, Index(program.instructions.size()), nullptr);
}

void Bundle::Free::operator()(float* floats) const {
  operator delete[](floats, std::align_val_t(kAlignment));
}

Bundle::Bundle(const void* bytes, Index count, const KernelSet& kernels)
    : kernels_(kernels), words_(text_in(bytes, count)) {
  Reader reader(words_, kNoSizes);
  if (reader.name() != "torchplan-programs") malformed("it holds no programs");
  if (reader.integer() != kFormat) malformed("it is from a later torchplan");
  if (reinterpret_cast<std::uintptr_t>(bytes) % alignof(float)) malformed("it is not aligned");
  const Index start = (Index(text_in(bytes, count).size()) / kAlignment + 1) * kAlignment;
  const Index floats = (count - start) / Index(sizeof(float));
  constants_ = reader.list([&] {
    const Index first = reader.below(floats), length = reader.below(floats - first + 1);
    return Block{static_cast<const float*>(bytes) + start / sizeof(float) + first,
                 length * Index(sizeof(float))};
  });
  programs_ = reader.list([&] { return reader.section(); });
}

std::shared_ptr<const BundleCall> Bundle::call_for(const std::vector<Index>& given,
                                                   Threads threads) {
  const std::lock_guard lock(mutex_);
  if (const auto found = calls_.find(given); found != calls_.end()) return found->second;
  if (calls_.size() >= kMostCalls) calls_.clear();
  std::optional<Reader> nearest;
  std::vector<double> sizes;
  for (Reader reader : programs_) {
    const auto own = reader.evaluate({given.begin(), given.end()});
    if (own && !own->empty() && (!nearest || own->back() < sizes.back()))
      nearest = reader, sizes = *own;
  }
  if (!nearest) return nullptr;
  return calls_.emplace(given, prepare(nearest->with(sizes), threads)).first->second;
}

std::shared_ptr<const BundleCall> Bundle::prepare(Reader reader, Threads threads) {
  auto call = std::make_shared<BundleCall>();
  call->flushes = reader.below(2);
  Memory memory = {{}, constants_, 0, false};
  for (auto* layouts : {&call->inputs, &call->outputs}) {
    memory.inputs = Index(memory.arguments.size());
    *layouts = reader.list([&] { return read_layout(reader); });
    for (const TensorLayout& layout : *layouts) memory.arguments.push_back(block_of(layout));
  }
  Program& program = call->program = read_program(reader, kernels_);
  check(program, memory);

  for (const Block& block : constants_) call->constants.push_back(const_cast<float*>(block.data));
  for_each_conv(program, [&](op::Conv& conv) {
    call->constants.push_back(packed_for(conv, program.buffers[conv.packed.buffer].at, threads));
    conv.packed.buffer = Index(program.buffers.size());
    program.buffers.push_back({Place::kConstant, Index(call->constants.size()) - 1});
  });
  for (const Instruction& instruction : program.instructions) {
    if (!std::holds_alternative<op::Attention>(instruction) || verified_attention_) continue;
    verify_attention(kernels_, threads);
    verified_attention_ = true;
  }
  return call;
}

float* Bundle::packed_for(const op::Conv& conv, Index constant, Threads threads) {
  const ConvKernel& kernel = *conv.kernel;
  const ConvShape& s = conv.shape;
  Packed& kept =
      packed_[{constant, reinterpret_cast<Index>(kernel.pack), s.in_channels, s.out_channels,
               s.groups, s.filter.h, s.filter.w, s.stride.h, s.stride.w}];
  if (kept) return kept.get();

  const auto allocate = [](Index floats) {
    return Packed(
        static_cast<float*>(operator new[](floats * sizeof(float), std::align_val_t(kAlignment))));
  };
  const Index taps = s.filter.h * s.filter.w;
  const Index inner = s.in_channels / (info_of(&kernel).name == "transposed" ? 1 : s.groups);
  const Filters filters = {constants_[constant].data, inner * taps, taps, s.filter.w, 1};
  Packed packed;
  if (const Index floats = kernel.narrow_size ? kernel.narrow_size(s) : 0) {
    packed = allocate(floats);
    if (!kernel.pack_narrow(s, filters, packed.get(), threads)) packed.reset();
  }
  if (!packed) {
    packed = allocate(kernel.packed_size(s));
    kernel.pack(s, filters, packed.get(), threads);
  }
  verify_convolution(kernel, s, conv.schedule, filters, packed.get(), threads);
  return (kept = std::move(packed)).get();
}

}  // namespace torchplan
