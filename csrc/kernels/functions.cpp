// Functions of one tensor, each on one run of floats: the axis that it works along, or any run for
// a function of each element. torchplan/graph/functions.py has a row of the same name for each.
//
// A kernel touches no float beyond its run, and keeps a NaN.
#include "activations.h"
#include "bands.h"
#include "kernels.h"
#include "lanes.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

using Run = Function::Run;

template <class Body>
TORCHPLAN_INLINE void for_each_element(Run run, Body body) {
  for_each_vector(run.length, [&](Index at, Index count) __attribute__((always_inline)) {
    store_up_to(run.output + at, body(load_up_to(run.input + at, count)), count);
  });
}

// Of body(x), in blocks, so that a long run loses no accuracy.
template <class Body>
TORCHPLAN_INLINE float sum_of(Run run, Body body) {
  constexpr Index kBlock = 64 * kLanes;
  double sum = 0;
  for (Index first = 0; first < run.length; first += kBlock) {
    Vec part = {};
    for_each_vector(min(kBlock, run.length - first), [&](Index at, Index count) {
      part += first_lanes(body(load_up_to(run.input + first + at, count)), count);
    });
    sum += total(part)[0];
  }
  return sum;
}

TORCHPLAN_INLINE Vec largest_of(Run run) {
  const Vec first = splat(run.input[0]);
  Vec most = first;
  for_each_vector(run.length, [&](Index at, Index count) {
    const IntVec there = (IntVec)first_lanes(splat(1), count);
    most = at_least(there != 0 ? load_up_to(run.input + at, count) : first, most);
  });
  return largest(most);
}

TORCHPLAN_INLINE Vec exp(Vec x) { return x < -87.3f ? Vec{} : power_of_two(x * 1.44269504f); }

// e^x - 1, which near zero the difference would get wrong.
TORCHPLAN_INLINE Vec expm1(Vec x) {
  constexpr float kTaylor[] = {1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f};
  return magnitude(x) < 0.4f ? x * polynomial(x, kTaylor) : exp(x) - 1;
}

void tanh(Run run) {
  for_each_element(run, [](Vec x) {
    const Vec grown = expm1(2 * at_most(x, splat(10)));
    return grown / (grown + 2);
  });
}

// x tanh(log(1 + e^x))
void mish(Run run) {
  for_each_element(run, [](Vec x) {
    const Vec power = exp(at_most(x, splat(20))), grown = power * (power + 2);
    return x * (grown / (grown + 2));
  });
}

void elu(Run run) {
  for_each_element(run, [alpha = run.first](Vec x) { return x > 0 ? x : alpha * expm1(x); });
}

void selu(Run run) {
  constexpr float kScale = 1.05070099f, kAlpha = 1.67326324f;
  for_each_element(run, [](Vec x) { return x > 0 ? kScale * x : kScale * kAlpha * expm1(x); });
}

void softsign(Run run) {
  for_each_element(run, [](Vec x) { return x / (1 + magnitude(x)); });
}

void softmax(Run run) {
  const Vec most = largest_of(run);
  for_each_element(run, [&](Vec x) { return exp(x - most); });
  run.input = run.output;
  const float scale = 1 / sum_of(run, [](Vec x) { return x; });
  for_each_element(run, [&](Vec x) { return x * scale; });
}

void log_softmax(Run run) {
  const Vec most = largest_of(run);
  const float logarithm = __builtin_logf(sum_of(run, [&](Vec x) { return exp(x - most); }));
  for_each_element(run, [&](Vec x) { return x - most - logarithm; });
}

// By the 2-norm, or by `first` if that is larger.
void normalize(Run run) {
  const float norm = __builtin_sqrtf(sum_of(run, [](Vec x) { return x * x; }));
  for_each_element(run,
                   [divisor = norm < run.first ? run.first : norm](Vec x) { return x / divisor; });
}

}  // namespace

const Function kFunctions[] = {
    {"tanh", tanh},
    {"mish", mish},
    {"elu", elu},
    {"selu", selu},
    {"softsign", softsign},
    {"softmax", softmax},
    {"log_softmax", log_softmax},
    {"normalize", normalize},
    {},
};

void apply_function(const Function::Call& call, Pixels<const float> input, Pixels<float> output,
                    Threads threads) {
  constexpr Index kPiece = 4096;
  const bool is_dense = input.stride == call.channels && output.stride == call.channels;
  const bool is_flat = call.by_element && is_dense;
  const Index floats = call.pixels * call.channels, length = is_flat ? kPiece : call.channels;
  if (is_flat) input.stride = output.stride = kPiece;
  for_each_band(threads, ceil_div(floats, length), 4 * floats, [&](Range band) {
    for (Index at = band.begin; at < band.end; ++at) {
      call.function->run({input.data + at * input.stride, output.data + at * output.stride,
                          min(length, floats - at * length), call.first, call.second});
    }
  });
}

}  // namespace torchplan::TORCHPLAN_ISA
