// Cases for selftest.cpp: the kernels between convolutions, which read and write slices.
#pragma once

#include <cstring>
#include <numeric>

#include "draws.h"

namespace torchplan {
namespace {

// Pixels that are perhaps a slice of wider ones, whose other channels are NaN.
struct Image {
  Index pixels, channels, stride = channels + one_of({0, 0, 1, 19});
  Buffer buffer{pixels * stride};

  static Image noise(Index pixels, Index channels, float mean = 0) {
    Image slice{pixels, channels};
    Buffer values = Buffer::noise(pixels * channels);
    for (Index at = 0; at < pixels * channels; ++at) {
      slice(at / channels, at % channels) = mean + values[at];
    }
    return slice;
  }

  float& operator()(Index pixel, Index channel) { return buffer[pixel * stride + channel]; }
  Index stated_stride() const { return stride == channels && coin() ? 0 : stride; }
  Pixels<const float> view() { return {buffer.data(), stated_stride()}; }
};

// Calls run(output, threads) twice. Both must give the same bits, and leave the neighbours alone.
template <class Run, class Expected>
double slice_error(Index pixels, Index channels, Run run, Expected expected) {
  constexpr float kNeighbour = 0.5f;
  Image first{pixels, channels};
  Exact exact(pixels * first.stride, kNeighbour);
  for (Index at = 0; at < pixels * first.stride; ++at) {
    if (at % first.stride < channels) {
      exact[at] = expected(at / first.stride, at % first.stride);
    } else {
      first.buffer[at] = kNeighbour;
    }
  }
  Image second = first;
  run(Pixels<float>{first.buffer.data(), first.stated_stride()}, Threads{nullptr, 1});
  run(Pixels<float>{second.buffer.data(), second.stated_stride()}, any_threads());
  const bool same = !std::memcmp(first.buffer.data(), second.buffer.data(), 4 * exact.size());
  return same ? error_of(second.buffer, exact) : kInfinity;
}

// Strides that nest the axes in the given order, with gaps. Gives the floats that they span.
Index lay_out(const Elementwise& e, const std::vector<int>& order, bool broadcasts,
              Index* strides) {
  Index span = one_of({1, 1, 1, 1, 1, 2});
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = broadcasts && between(0, 4) == 0 ? 0 : span;
    if (strides[*axis]) span = span * e.sizes[*axis] + one_of({0, 0, 0, 3});
  }
  return span;
}

template <bool Copies>
double elementwise(const KernelSet& set) {
  Elementwise e{};
  e.arithmetic = Copies ? Arithmetic::kCopy : Arithmetic(between(1, 4));
  e.axes = coin() ? between(1, 3) : between(1, kMostAxes);
  Index size = 1;
  for (int axis = e.axes - 1; axis >= 0; size *= e.sizes[axis--]) {
    e.sizes[axis] = size > 3000 ? between(1, 2) : coin() ? between(1, 5) : between(1, 90);
  }
  std::vector<int> order(e.axes);
  std::iota(order.begin(), order.end(), 0);
  Exact expected(lay_out(e, order, false, e.output), 0.5);
  if (between(0, 3) < (Copies ? 3 : 1)) std::swap(order.back(), order[between(0, e.axes - 1)]);
  Buffer left = Buffer::noise(lay_out(e, order, true, e.left));
  Buffer right = Buffer::noise(lay_out(e, order, true, e.right)), output(expected.size());
  std::copy(expected.begin(), expected.end(), output.data());
  for (Index at = 0; at < size; ++at) {
    Index l = 0, r = 0, o = 0;
    for (Index axis = 0, rest = at; axis < e.axes; rest /= e.sizes[axis++]) {
      const Index place = rest % e.sizes[axis];
      l += place * e.left[axis], r += place * e.right[axis], o += place * e.output[axis];
    }
    const double a = left[l], b = right[r], results[] = {a, a + b, a - b, a * b, a / b};
    expected[o] = float(results[int(e.arithmetic)]);
  }
  set.elementwise(e, left.data(), Copies ? nullptr : right.data(), output.data(), any_threads());
  return error_of(output, expected);
}

double thin_transpose(const KernelSet& set) {
  Index batch = between(1, 2), rows = between(1, 5), columns = between(1, one_of({40, 9000}));
  if (coin()) std::swap(rows, columns);
  const Index size = batch * rows * columns;
  Buffer input = Buffer::noise(size), output(size);
  set.transpose(input.data(), output.data(), batch, rows, columns, any_threads());
  return error_of(output, transposed(Exact(&input[0], &input[size]), batch, rows, columns));
}

double interleave(const KernelSet& set) {
  const Index count = coin() ? 2 : between(1, 9), pixels = between(1, 400);
  const Index channels = coin() ? 58 : any_channels();
  std::vector<Image> parts;
  std::vector<Source> sources;
  for (Index n = 0; n < count; ++n) parts.push_back(Image::noise(pixels, channels));
  for (Image& part : parts) sources.push_back({part.buffer.data(), channels, part.stated_stride()});
  return slice_error(
      pixels, count * channels,
      [&](Pixels<float> output, Threads threads) {
        set.interleave(sources.data(), count, pixels, output, threads);
      },
      [&](Index pixel, Index channel) { return parts[channel % count](pixel, channel / count); });
}

double resize(const KernelSet& set) {
  Resize r = {between(1, 2), any_channels(), extent(1, 12), extent(1, 30), nullptr, nullptr};
  const auto coordinates = [](Index count, Index size) {
    std::vector<float> all(count);
    for (float& at : all) at = coin() ? between(0, size - 1) : between(0, 7 * size - 7) / 7.0f;
    return all;
  };
  const auto rows = coordinates(r.output.h, r.input.h);
  const auto columns = coordinates(r.output.w, r.input.w);
  r.rows = rows.data(), r.columns = columns.data();
  Image input = Image::noise(r.batch * area(r.input), r.channels);
  input(between(0, input.pixels - 1), 0) = kNaN;
  const auto expected = [&](Index pixel, Index channel) {
    const double y = rows[pixel / r.output.w % r.output.h], x = columns[pixel % r.output.w];
    double sum = 0;
    for (Index i = y; i < y + 1; ++i) {
      for (Index j = x; j < x + 1; ++j) {
        sum += (1 - std::abs(y - i)) * (1 - std::abs(x - j)) *
               input((pixel / area(r.output) * r.input.h + i) * r.input.w + j, channel);
      }
    }
    return sum;
  };
  return slice_error(
      r.batch * area(r.output), r.channels,
      [&](Pixels<float> output, Threads threads) { set.resize(r, input.view(), output, threads); },
      expected);
}

// Also far from zero, and in place.
double layer_norm(const KernelSet& set) {
  const Index channels = coin() ? any_channels() : one_of({96, 770, 4096}), pixels = between(1, 50);
  Image input = Image::noise(pixels, channels, one_of({0, 3, 10000}));
  Buffer weight = Buffer::noise(channels), bias = Buffer::noise(channels);
  const LayerNorm norm = {pixels, channels, weight.data(), bias.data(), 1e-5f};
  Exact means(pixels), variances(pixels);
  for (Index p = 0; p < pixels; ++p) {
    means[p] = std::accumulate(&input(p, 0), &input(p, channels), 0.0) / channels;
    for (Index c = 0; c < channels; ++c) variances[p] += std::pow(input(p, c) - means[p], 2);
  }
  const bool in_place = coin();
  const auto run = [&](Pixels<float> output, Threads threads) {
    if (!in_place) return set.layer_norm(norm, input.view(), output, threads);
    for (Index p = 0; p < pixels; ++p) {
      std::copy_n(&input(p, 0), channels, output.data + p * std::max(output.stride, channels));
    }
    set.layer_norm(norm, {output.data, output.stride}, output, threads);
  };
  return slice_error(pixels, channels, run, [&](Index p, Index c) {
    const double deviation = std::sqrt(variances[p] / channels + norm.epsilon);
    return (input(p, c) - means[p]) / deviation * weight[c] + bias[c];
  });
}

double pool_error(const KernelSet& set, const ConvShape& s, Pooling pooling, float mean) {
  const Index channels = s.in_channels, pixels = s.batch * area(s.output);
  Image input = Image::noise(s.batch * area(s.input), channels, mean);
  input(between(0, input.pixels - 1), between(0, channels - 1)) = kNaN;
  Exact results(pixels * channels, pooling.maximum ? -kInfinity : 0), counts(pixels);
  for_each_tap(s, s.output, s.input, [&](Index to, Index, Index from) {
    ++counts[to];
    for (Index channel = 0; channel < channels; ++channel) {
      double &result = results[to * channels + channel], x = input(from, channel);
      result = pooling.maximum && !std::isnan(x) ? std::max(result, x) : result + x;
    }
  });
  const auto run = [&](Pixels<float> output, Threads threads) {
    pooling.strides = {input.stated_stride(), 0, output.stride};
    set.pool(s, pooling, input.buffer.data(), output.data, threads);
  };
  return slice_error(pixels, channels, run, [&](Index pixel, Index channel) {
    const double counted = pooling.count_padding ? area(s.filter) : counts[pixel];
    const double divisor = pooling.maximum ? 1 : pooling.divisor ? pooling.divisor : counted;
    return results[pixel * channels + channel] / divisor;
  });
}

double pool_slices(const KernelSet& set) {
  const Index channels = coin() ? any_channels() : 130, side = one_of({2, 3, 5, 9});
  ConvShape s = any_shape(1, channels, channels);
  if (between(0, 3)) s.filter = {side, side};
  s.padding = {between(0, s.filter.h / 2), between(0, s.filter.w / 2)}, s.dilation = {1, 1};
  s = with_sizes(s);
  const Index more = one_of({0, 0, 70});
  s.output.w += more, s.input.w += more * s.stride.w;
  return pool_error(set, s, {coin(), coin(), one_of({0, 0, 3})}, 0);
}

// Of values far from zero, whose plain sum would lose digits.
double global_pool(const KernelSet& set) {
  const Index channels = coin() ? any_channels() : one_of({256, 257, 600});
  ConvShape s = any_shape(1, channels, channels);
  const Index side = between(1, channels > 100 ? 20 : 112);
  s.input = s.filter = coin() ? Extent{side, side} : Extent{side * one_of({1, side}), 1};
  s.output = s.dilation = {1, 1}, s.padding = {0, 0};
  return pool_error(set, s, {between(0, 4) == 0, coin(), one_of({0, 49})}, 100);
}

// It must notice any one byte, and an exchange of two words.
double checksum_bytes(const KernelSet& set) {
  const Index bytes = between(8, one_of({70, 5000})), words = bytes / 4;
  Buffer values = Buffer::noise(words + 1);
  unsigned char* data = reinterpret_cast<unsigned char*>(values.data());
  const std::uint64_t before = set.checksum(data, bytes);
  for (Index at = 0; at <= bytes; ++at) {
    const int bit = 1 << between(0, 7);
    data[at] ^= bit;
    if ((set.checksum(data, bytes) == before) != (at == bytes)) return kInfinity;
    data[at] ^= bit;
  }
  const Index first = between(0, words - 2);
  std::swap(values[first], values[between(first + 1, words - 1)]);
  return set.checksum(data, bytes) != before ? 0 : kInfinity;
}

}  // namespace
}  // namespace torchplan
