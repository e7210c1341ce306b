// Does the jobs in a file that torch.save wrote, and saves each one's result, or else its error.
#include <malloc.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torchplan/package.h>
#include <torchplan/plan.h>

#include <fstream>
#include <thread>

#include "cudnn.h"

namespace {

using c10::IValue;
using Arguments = c10::ArrayRef<IValue>;

template <class... Values>
IValue tuple(Values... values) {
  return c10::ivalue::Tuple::create(std::vector<IValue>{values...});
}

at::Tensor tensor(const IValue& value) { return value.isNone() ? at::Tensor() : value.toTensor(); }

std::vector<at::Tensor> tensors(const IValue& list) {
  std::vector<at::Tensor> result;
  for (const IValue& each : list.toTupleRef().elements()) result.push_back(each.toTensor());
  return result;
}

std::vector<std::int64_t> sizes(const IValue& list) {
  std::vector<std::int64_t> result;
  for (const IValue& each : list.toTupleRef().elements()) result.push_back(each.toInt());
  return result;
}

torchplan::ConvOptions options(const IValue& given) {
  const Arguments it = given.toTupleRef().elements();
  return {sizes(it[0]), sizes(it[1]), sizes(it[2]), it[5].toInt(), it[3].toBool(), sizes(it[4])};
}

torchplan::Plan plan_at(const IValue& path) {
  return path.isNone() ? torchplan::Plan() : torchplan::Plan::load(path.toStringRef());
}

IValue chain(Arguments it) {
  torch::jit::Stack stack = {tensors(it[0]), it[1], it[2], it[3], {}, it[4]};
  c10::Dispatcher::singleton().findSchemaOrThrow("torchplan::chain", "").callBoxed(stack);
  return stack[0].toTensor().clone();
}

IValue package(Arguments it) {
  return torchplan::load_package(it[0].toStringRef())->run(tensors(it[1])).at(0);
}

IValue choices(Arguments it) {
  return torchplan::report(*torchplan::load_package(it[0].toStringRef()));
}

// What a package and a plan give for some inputs, each on a thread of its own and all at once.
IValue threads(Arguments it) {
  const auto model = torchplan::load_package(it[0].toStringRef(), {.warm_up = false, .runners = 3});
  const torchplan::Plan plan;
  plan.pin("*", "winograd.f2.small");
  const std::vector<at::Tensor> inputs = tensors(it[1]);
  std::vector<IValue> packaged(inputs.size()), planned(inputs.size());
  std::vector<std::thread> callers;
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    callers.emplace_back([&, at] {
      for (int round = 0; round < 4; ++round) {
        packaged[at] = model->run({inputs[at]}).at(0);
        planned[at] = plan.convolve("", inputs[at], tensor(it[2]), {}, options(it[3]));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  return tuple(c10::ivalue::Tuple::create(packaged), c10::ivalue::Tuple::create(planned));
}

// The bytes that ten loaded packages take, and those that are left once they are gone.
IValue unload(Arguments it) {
  const auto used = [] { return std::int64_t(mallinfo2().uordblks + mallinfo2().hblkhd); };
  std::vector<std::unique_ptr<torch::inductor::AOTIModelPackageLoader>> models;
  const auto load = [&] {
    while (models.size() < 10) models.push_back(torchplan::load_package(it[0].toStringRef()));
  };
  load(), models.clear();
  const std::int64_t before = used(), loaded = (load(), used());
  models.clear();
  return tuple(loaded - before, used() - before);
}

// These three take a plan and a pin, and give the plan's report and the results.
torchplan::Plan pinned_plan(Arguments it) {
  const torchplan::Plan plan = plan_at(it[0]);
  if (!it[1].isNone()) plan.pin("*", it[1].toStringRef());
  return plan;
}

IValue linear(Arguments it) {
  const torchplan::Plan plan = pinned_plan(it);
  if (!it[4].isNone()) plan.limit_memory(it[4].toInt());
  const at::Tensor result = plan.linear("", tensor(it[2]), tensor(it[3]));
  return tuple(plan.report(), result);
}

IValue attend(Arguments it) {
  const torchplan::Plan plan = pinned_plan(it);
  const at::Tensor result =
      plan.attend("", tensor(it[2]), tensor(it[3]), tensor(it[4]), tensor(it[5]), it[6].toBool());
  return tuple(plan.report(), result);
}

IValue recur(Arguments it) {
  const torchplan::Plan plan = pinned_plan(it);
  const Arguments flags = it[4].toTupleRef().elements();
  const auto results = plan.recur("", tensor(it[2]), {}, tensors(it[3]),
                                  {torchplan::RnnOptions::Cell(flags[0].toInt()), flags[1].toInt(),
                                   flags[2].toBool(), flags[3].toBool(), flags[4].toBool()});
  std::vector<IValue> all = {plan.report()};
  all.insert(all.end(), results.begin(), results.end());
  return c10::ivalue::Tuple::create(all);
}

// What ran, its result, and the gradients of the operands that want one.
IValue convolve(Arguments it) {
  const torchplan::Plan plan = plan_at(it[0]);
  const std::string layer = it[1].toStringRef();
  const at::Tensor x = tensor(it[2]), weight = tensor(it[3]), bias = tensor(it[4]);
  const at::Tensor result = plan.convolve(layer, x, weight, bias, options(it[5]));
  if (!result.requires_grad()) return tuple(plan.ran(layer), result);
  result.square().sum().backward();
  return tuple(plan.ran(layer), result.detach(), x.grad(), weight.grad(), bias.grad());
}

// Results before and after writes to the weight, the second of which leaves its version alone.
IValue rewrite(Arguments it) {
  const torchplan::Plan plan = plan_at(it[0]);
  const at::Tensor weight = tensor(it[2]).clone();
  const auto run = [&] { return plan.convolve("", tensor(it[1]), weight, {}, options(it[3])); };
  const at::Tensor first = run(), doubled = (weight.mul_(2), run());
  return tuple(first, doubled, (weight.data().neg_(), run()));
}

// The result after one element was written to behind the version's back.
IValue poke(Arguments it) {
  const torchplan::Plan plan = plan_at(it[0]);
  const at::Tensor weight = tensor(it[2]).clone();
  const auto run = [&] { return plan.convolve("", tensor(it[1]), weight, {}, options(it[3])); };
  run();
  weight.data_ptr<float>()[it[4].toInt()] = 50;
  return run();
}

// Pairs of ours and stock's, for each kind of padding and module.
IValue modules(Arguments) {
  using namespace torch::nn;
  const torchplan::Plan plan;
  const torch::NoGradGuard no_grad;
  const auto both = [&](auto conv, at::IntArrayRef shape) {
    const at::Tensor x = torch::randn(shape);
    return tuple(plan.run("conv", conv, x), conv->forward(x));
  };
  const auto outputs = [&](auto rnn, auto state) {
    const at::Tensor x = torch::randn({3, 3, 4});
    return tuple(std::get<0>(plan.run("rnn", rnn, x, state)), std::get<0>(rnn->forward(x, state)));
  };
  const at::Tensor h = torch::randn({2, 3, 6});
  return tuple(
      both(Linear(4, 6), {2, 9, 4}),
      outputs(LSTM(LSTMOptions(4, 6).num_layers(2).batch_first(true)), std::tuple(h, h.cos())),
      outputs(GRU(GRUOptions(4, 6).bidirectional(true)), h),
      outputs(RNN(RNNOptions(4, 6).num_layers(2).nonlinearity(torch::kReLU)), h),
      both(Conv1d(Conv1dOptions(4, 6, 4).padding(torch::kSame)), {2, 4, 9}),
      both(Conv2d(Conv2dOptions(4, 6, {3, 2}).padding(torch::kValid)), {4, 9, 8}),
      both(Conv2d(Conv2dOptions(4, 6, 3).padding({1, 2}).padding_mode(torch::kReflect)),
           {2, 4, 9, 8}),
      both(Conv3d(Conv3dOptions(4, 6, 3).stride(2).groups(2).bias(false)), {1, 4, 5, 6, 7}),
      both(ConvTranspose2d(ConvTranspose2dOptions(4, 6, 3).stride(2).padding(1).output_padding(1)),
           {2, 4, 5, 6}));
}

IValue engine(Arguments it) {
  const auto engine = torchplan::cudnn::Engine::parse(it[0].toStringRef());
  if (!engine) return {};
  const auto problem =
      torchplan::Problem::of_conv(tensor(it[1]), tensor(it[2]), {}, options(it[3]));
  const torchplan::cudnn::Plan plan(problem, *engine, it[4].toStringRef());
  return tuple(plan.workspace(), plan.deterministic(), engine->channels_last,
               std::ssize(engine->knobs));
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, IValue (*)(Arguments)> kinds = {
      {"chain", chain},     {"package", package}, {"convolve", convolve}, {"rewrite", rewrite},
      {"poke", poke},       {"modules", modules}, {"engine", engine},     {"choices", choices},
      {"threads", threads}, {"unload", unload},   {"linear", linear},     {"attend", attend},
      {"recur", recur}};
  std::ifstream file(arguments[1], std::ios::binary);
  const IValue jobs = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  std::vector<IValue> results;
  for (const IValue& job : jobs.toTupleRef().elements()) {
    const Arguments it = job.toTupleRef().elements();
    try {
      results.push_back(kinds.at(it[0].toStringRef())(it.slice(1)));
    } catch (const std::exception& error) {
      results.push_back(error.what());
    }
  }
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(results));
  std::ofstream(arguments[2], std::ios::binary).write(bytes.data(), bytes.size());
}
