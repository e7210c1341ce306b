// Copies and arithmetic on tensors of any strides, a row at a time. A row is the innermost axis.
#include "bands.h"
#include "kernels.h"
#include "transpose.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr int kAnyStride = -1;

template <Arithmetic Kind, class Value>
TORCHPLAN_INLINE Value apply(Value left, Value right) {
  if (Kind == Arithmetic::kAdd) return left + right;
  if (Kind == Arithmetic::kSubtract) return left - right;
  if (Kind == Arithmetic::kMultiply) return left * right;
  if (Kind == Arithmetic::kDivide) return left / right;
  return left;
}

// Computes a range of the output's elements. `Left` and `Right` are the strides along a row.
template <Arithmetic Kind, int Left, int Right>
void compute(const Elementwise& e, Range elements, const float* left, const float* right,
             float* output) {
  const int inner = e.axes - 1;
  Index place[kMostAxes];
  const auto move = [&](int axis, Index steps) __attribute__((always_inline)) {
    left += steps * e.left[axis], right += steps * e.right[axis], output += steps * e.output[axis];
  };
  for (Index axis = inner, rest = elements.begin; axis >= 0; rest /= e.sizes[axis--]) {
    move(axis, place[axis] = rest % e.sizes[axis]);
  }
  for (Index remaining = elements.size();;) {
    const Index length = min(e.sizes[inner] - place[inner], remaining);
    if constexpr (Left == kAnyStride) {
      for (Index at = 0; at < length; ++at) {
        output[at * e.output[inner]] =
            apply<Kind>(left[at * e.left[inner]], right[at * e.right[inner]]);
      }
    } else {
      const Vec same_left = splat(*left), same_right = splat(*right);
      for_each_vector(length, [=](Index at, Index count) __attribute__((always_inline)) {
        const Vec a = Left ? load_up_to(left + at, count) : same_left;
        const Vec b = Right ? load_up_to(right + at, count) : same_right;
        store_up_to(output + at, apply<Kind>(a, b), count);
      });
    }
    if ((remaining -= length) == 0) return;
    if (place[inner]) move(inner, -place[inner]), place[inner] = 0;
    int axis = inner - 1;
    for (; place[axis] + 1 == e.sizes[axis]; place[axis--] = 0) move(axis, -place[axis]);
    move(axis, 1), ++place[axis];
  }
}

using Compute = void (*)(const Elementwise&, Range, const float*, const float*, float*);

template <Arithmetic Kind>
Compute for_strides(const Elementwise& e) {
  const Index left = e.left[e.axes - 1], right = e.right[e.axes - 1];
  if (e.output[e.axes - 1] == 1) {
    if (left == 1 && right == 1) return compute<Kind, 1, 1>;
    if (left == 1 && right == 0) return compute<Kind, 1, 0>;
    if (left == 0 && right == 1) return compute<Kind, 0, 1>;
    if (left == 0 && right == 0) return compute<Kind, 0, 0>;
  }
  return compute<Kind, kAnyStride, kAnyStride>;
}

}  // namespace

void elementwise(const Elementwise& given, const float* left, const float* right, float* output,
                 Threads threads) {
  Elementwise e = given;
  const int inner = e.axes - 1;
  Index size = 1;
  for (int axis = 0; axis < e.axes; ++axis) size *= e.sizes[axis];
  if (size == 0) return;

  if (e.arithmetic == Arithmetic::kCopy) {
    for (int axis = inner - 1; axis >= 0 && e.output[inner] == 1 && e.left[inner] > 1; --axis) {
      if (e.left[axis] == 1) return transpose_axes(e, axis, left, output, threads);
    }
    right = left;
    for (Index& stride : e.right) stride = 0;
  }
  Compute run;
  with_constant<int(Arithmetic::kDivide) + 1>(int(e.arithmetic) + 1, [&](auto number) {
    run = for_strides<Arithmetic(decltype(number)::value - 1)>(e);
  });
  for_each_band(threads, ceil_div(size, kLineFloats), 2 * size, [&](Range lines) {
    run(e, {lines.begin * kLineFloats, min(lines.end * kLineFloats, size)}, left, right, output);
  });
}

}  // namespace torchplan::TORCHPLAN_ISA
