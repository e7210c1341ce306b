// The channel shuffle, which is a small transposition in each pixel.
#include "bands.h"
#include "kernels.h"
#include "lanes.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

Index stride_of(const Source& part) { return part.stride ? part.stride : part.channels; }

template <int N>
void weave_pixels(const Source* parts, Range pixels, Pixels<float> output) {
  const Index channels = parts->channels;
  const float* rows[N];
  Index strides[N];
  for (int n = 0; n < N; ++n) {
    strides[n] = stride_of(parts[n]);
    rows[n] = parts[n].data + pixels.begin * strides[n];
  }
  for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    weave(rows, output.data + pixel * output.stride, channels);
    for (int n = 0; n < N; ++n) rows[n] += strides[n];
  }
}

}  // namespace

void interleave(const Source* parts, Index count, Index pixels, Pixels<float> output,
                Threads threads) {
  const Index channels = parts->channels;
  if (!output.stride) output.stride = count * channels;
  for_each_band(threads, pixels, 2 * pixels * count * channels, [&](Range band) {
    const auto vectorised = [&](auto n) { weave_pixels<decltype(n)::value>(parts, band, output); };
    if (channels >= kLanes && if_thin(count, vectorised)) return;
    for (Index pixel = band.begin; pixel < band.end; ++pixel) {
      for (Index n = 0; n < count; ++n) {
        const float* from = parts[n].data + pixel * stride_of(parts[n]);
        float* to = output.data + pixel * output.stride + n;
        for (Index channel = 0; channel < channels; ++channel) to[channel * count] = from[channel];
      }
    }
  });
}

}  // namespace torchplan::TORCHPLAN_ISA
