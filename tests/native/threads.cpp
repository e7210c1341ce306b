// Several callers run one program at once, each with workers of its own, and all get the bits that
// one thread gets. It is for ThreadSanitizer.
#include <cstdio>
#include <random>
#include <thread>
#include <utility>

#include "executor/program.h"
#include "executor/watch.h"

using namespace torchplan;

namespace {

std::int32_t on_new_threads(Index begin, Index end, Index, Threads::Body body, void* context) {
  std::vector<std::thread> workers;
  for (Index at = begin; at < end; ++at) workers.emplace_back(body, at, at + 1, context);
  for (std::thread& worker : workers) worker.join();
  return 0;
}

constexpr Index kSide = 48, kChannels = 64, kPixels = kSide * kSide, kImage = kPixels * kChannels;
constexpr Threads kAlone = {nullptr, 1}, kTeam = {on_new_threads, 3};

std::vector<float> noise(Index floats) {
  static std::mt19937 chance;
  std::vector<float> values(floats);
  for (float& value : values) value = std::uniform_real_distribution<float>(-0.1f, 0.1f)(chance);
  return values;
}

// One instruction of each kind, each on the last one's result.
class Model {
 public:
  explicit Model(const KernelSet& set) : program{&set, 0, {}, {}} {
    Operand image = add({Place::kArgument, 0});
    const auto next = [&] { return std::exchange(image, temporary()); };
    const auto conv = [&](const ConvKernel* kernel, Index taps, Index groups, Blocking blocking) {
      const ConvShape shape = window(taps, groups);
      const std::vector<float> filters = noise(kChannels * kChannels * taps * taps);
      std::vector<float> packed(kernel->packed_size(shape));
      const Index area = taps * taps;
      kernel->pack(shape, {filters.data(), kChannels / groups * area, area, taps, 1}, packed.data(),
                   kAlone);
      const op::Input input = {next(), kChannels, {}, {}, {}};
      return op::Conv{kernel,
                      shape,
                      kernel->schedule(shape, blocking, kTeam.count),
                      input,
                      true,
                      true,
                      constant(packed),
                      step(),
                      {},
                      image,
                      {}};
    };
    auto& code = program.instructions;
    for (const Blocking blocking : {Blocking::kSmall, Blocking::kShared}) {
      code.push_back(conv(set.winograd4, 3, 1, blocking));
      code.push_back(conv(set.strassen, 1, 1, blocking));
      code.push_back(conv(set.direct, 3, 1, blocking));
    }
    code.push_back(op::Banded{{conv(set.direct, 1, 1, Blocking::kLarge),
                               conv(set.depthwise, 5, kChannels, Blocking::kLarge)}});
    code.push_back(op::Gather{{next(), kChannels, step(), {}, {}}, kPixels, {}, image});
    code.push_back(op::Pool{window(3, 1), {true, false, 0}, next(), image});
    code.push_back(
        op::LayerNorm{kPixels, kChannels, 1e-5f, true, vector(), vector(), next(), image});
    const Operand places = constant(std::vector<float>(kSide, 7.5f)), whole = next();
    code.push_back(op::Interleave{
        {whole, {whole.buffer, kChannels / 2, kChannels}}, kChannels / 2, kPixels, image});
    const Operand shuffled = next();
    code.push_back(
        op::Resize{1, kChannels, {kSide, kSide}, {kSide, kSide}, places, places, shuffled, image});
    code.push_back(op::Elementwise{{Arithmetic::kAdd, 1, {kImage}, {1}, {1}, {1}},
                                   image,
                                   shuffled,
                                   add({Place::kArgument, 1})});
    for (std::vector<float>& each : constants_) {
      addresses_.push_back(each.data());
      watch_.add({set, each.data(), sizeof(float), nullptr, Index(each.size())});
    }
  }

  std::vector<float> run(std::vector<float> input, Threads threads) const {
    const Index room = workspace_size(program, threads.count);
    std::vector<float> output(kImage), arena(arena_floats_ + kPointwiseSlack), workspace(room);
    float* const arguments[] = {input.data(), output.data()};
    if (!watch_.unchanged(threads)) return {};
    torchplan::run(program, {arena.data(), workspace.data(), room, arguments, addresses_.data()},
                   threads, 0, program.instructions.size(), nullptr);
    return output;
  }

  Program program;

 private:
  static ConvShape window(Index taps, Index groups) {
    const Extent side = {kSide, kSide}, one = {1, 1};
    return {1,  kChannels, kChannels, groups, side, side, {taps, taps}, one, {taps / 2, taps / 2},
            one};
  }
  Operand add(Buffer buffer) {
    program.buffers.push_back(buffer);
    return {int(program.buffers.size()) - 1, 0, kChannels};
  }
  Operand temporary() { return add({Place::kArena, (arena_floats_ += kImage) - kImage}); }
  Operand constant(std::vector<float> values) {
    constants_.push_back(std::move(values));
    return add({Place::kConstant, Index(constants_.size()) - 1});
  }
  Operand vector() { return constant(noise(kChannels + kPointwiseSlack)); }
  op::Pointwise step() { return {vector(), vector(), Activation::kSilu, 0, 0, false}; }

  Index arena_floats_ = 0;
  std::vector<std::vector<float>> constants_;
  std::vector<float*> addresses_;
  Watch watch_;
};

}  // namespace

int main() {
  int faults = 0;
  for (const KernelSet* const* set = runnable_kernel_sets(); *set; ++set) {
    const Model model(**set);
    const std::vector<float> input = noise(kImage), expected = model.run(input, kAlone);
    std::vector<std::vector<float>> results(3);
    std::vector<std::thread> callers;
    for (auto& result : results) callers.emplace_back([&] { result = model.run(input, kTeam); });
    for (std::thread& caller : callers) caller.join();
    for (const auto& result : results) faults += result.empty() || result != expected;
    std::printf("%s: %d faults so far\n", (*set)->isa, faults);
  }
  return faults != 0;
}
