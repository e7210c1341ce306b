// Takes each chunk of a fused layer through its parts, and adds up what the bands leave.
#include "fused_layer.h"

#include "bands.h"
#include "kernels.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

using Kernel = FusedLayer::Kernel;
using Statistics = FusedLayer::Statistics;

constexpr Threads kAlone = {nullptr, 1};
constexpr Index kSumRows = 3;

template <class Float>
Float* plus(Float* data, Index offset) {
  return data ? data + offset : nullptr;
}

// Hands out a workspace. With none, it only counts.
struct Space {
  float* data;
  Index used = 0;

  float* take(Index floats) {
    used += stagger(floats);
    return plus(data, used - stagger(floats));
  }
};

class Pass {
 public:
  Pass(const FusedLayer&, const FusedOperands&, bool backward, Threads);

  Index workspace_size() const { return shared_.used + workers_ * scratch_size_; }
  void forward(RunningMoments);
  void backward(const FusedGradients&);

 private:
  // What one chunk needs.
  struct Scratch {
    float *input, *grad, *weight_gradient, *kernel;
    Threads threads;
  };

  Scratch scratch_in(Space&) const;
  // Filters are packed first if chunks share them. Otherwise `convolve` packs them, whole or by
  // panel, in front of its kernel's workspace, and the weights' gradient has used that room before.
  bool packs_first() const { return layer_.packs && conv_.kernel && chunks_.count > 1; }
  bool packs_by_panel() const { return conv_.kernel->panel_size && conv_.schedule.shared; }
  Index own_filter_floats() const {
    if (!layer_.packs || packs_first()) return 0;
    return stagger(packs_by_panel() ? threads_.count * conv_.kernel->panel_size(conv_.shape)
                                    : conv_.kernel->packed_size(conv_.shape));
  }
  LayerNorm norm(Index pixels) const {
    return {pixels, out_.channels,         factors_,
            terms_, layer_.kernel_epsilon, layer_.kernel == Kernel::kLayerNorm};
  }
  Pixels<float> sums_of(const Bands& bands, Index band) const {
    return {(&bands == &in_ ? in_sums_ : out_sums_) + band * kSumRows * bands.stride(),
            bands.stride()};
  }

  // Calls body(chunk, its split, whether it is the first of that, scratch).
  template <class Body>
  void for_each_chunk(Body) const;
  // Calls body(band, its first pixel, the floats from the chunk's start to that, its image).
  template <class Body>
  void for_each_of(const Bands&, Range, Threads, Body) const;
  // Calls body(channel, sum of the bands' first rows, of their second rows), in double precision.
  template <class Body>
  void add_bands(const Bands&, Body) const;

  void set_up();
  Prologue prologue_at(Index pixel, Index image) const;
  const float* kernel_input(const Chunk&, float* to, Threads) const;
  void convolve(const Chunk&, const float* from, float* to, const Scratch&) const;
  void finish_moments(RunningMoments) const;
  void finish_means() const;
  Pixels<const float> output_gradient(const FusedGradients&, const Chunk&, const Scratch&) const;
  void add_weight_gradient(const Chunk&, const float* grad, float* sums, bool first,
                           const Scratch&) const;
  void backward_chunk(const FusedGradients&, const Chunk&, float* weight_sums, bool first,
                      const Scratch&) const;
  void finish_gradients(const FusedTensors<float>&) const;

  const FusedLayer& layer_;
  const FusedOperands& operands_;
  const FusedTensors<const float>& given_;
  const bool backward_;
  const Threads threads_;
  const Chunks chunks_;
  const Bands &in_, &out_;
  const Direction<ConvKernel>& conv_;
  const bool is_parallel_;
  const Index workers_, weights_;
  Index most_in_ = 0, most_out_ = 0, most_for_kernels_ = 0, scratch_size_;
  Space shared_;
  float *scale_, *shift_, *centre_;  // the prologue's
  float *factors_, *terms_;          // what follows the convolution, or the norm's weight and bias
  float *levels_, *slopes_;          // as in ThroughStatistics
  float *in_sums_, *out_sums_, *weight_sums_, *packed_;
};

Pass::Pass(const FusedLayer& layer, const FusedOperands& operands, bool backward, Threads threads)
    : layer_(layer),
      operands_(operands),
      given_(operands.given),
      backward_(backward),
      threads_(threads),
      chunks_(layer),
      in_(chunks_.in),
      out_(chunks_.out),
      conv_(backward ? layer.grad_input : layer.forward),
      is_parallel_(chunks_.is_parallel(threads.count)),
      workers_(is_parallel_ ? min(threads.count, chunks_.splits) : 1),
      weights_(backward && layer.grad_weight.kernel ? weight_floats(layer.grad_weight.shape) : 0),
      shared_{operands.workspace} {
  for (Index index = 0, known = 0; index < chunks_.count; ++index) {
    const Chunk chunk = chunks_[index];
    if (chunk.units == known) continue;
    known = chunk.units;
    most_in_ = max(most_in_, in_.pixels_of(chunk.in).size() * in_.channels);
    most_out_ = max(most_out_, out_.pixels_of(chunk.out).size() * out_.channels);
    const auto fit = [&](const auto& it, Index before) {
      const Index floats = it.kernel->workspace_size(chunks_.shape_for(it.shape, chunk),
                                                     it.schedule, is_parallel_ ? 1 : threads.count);
      most_for_kernels_ = max(most_for_kernels_, before + floats);
    };
    if (conv_.kernel) fit(conv_, own_filter_floats());
    if (weights_) fit(layer.grad_weight, 0);
  }
  const Index widest = max(in_.stride(), out_.stride()) + kPointwiseSlack;
  for (float** vector : {&scale_, &shift_, &centre_, &factors_, &terms_, &slopes_})
    *vector = shared_.take(widest);
  levels_ = shared_.take(out_.images * out_.stride());
  in_sums_ = shared_.take(in_.count() * kSumRows * in_.stride());
  out_sums_ = shared_.take(out_.count() * kSumRows * out_.stride());
  weight_sums_ = shared_.take((chunks_.splits - 1) * stagger(weights_));
  packed_ = shared_.take(packs_first() ? conv_.kernel->packed_size(conv_.shape) : 0);
  Space counter = {};
  scratch_in(counter);
  scratch_size_ = counter.used;
}

Pass::Scratch Pass::scratch_in(Space& space) const {
  const bool has_kernel = layer_.kernel != Kernel::kNone;
  const Threads threads = is_parallel_ ? kAlone : threads_;
  return {space.take(has_kernel && layer_.has_prologue ? most_in_ : 0),
          space.take(backward_ && has_kernel ? most_out_ : 0),
          space.take(chunks_.count > chunks_.splits ? weights_ : 0), space.take(most_for_kernels_),
          threads};
}

template <class Body>
void Pass::for_each_chunk(Body body) const {
  for_each_task(is_parallel_ ? threads_ : kAlone, chunks_.splits, [&](Index split, Index worker) {
    Space own = {shared_.data + shared_.used + worker * scratch_size_};
    const Scratch scratch = scratch_in(own);
    const Range mine = chunks_.of_split(split);
    for (Index index = mine.begin; index < mine.end; ++index)
      body(chunks_[index], split, index == mine.begin, scratch);
  });
}

template <class Body>
void Pass::for_each_of(const Bands& bands, Range some, Threads threads, Body body) const {
  const Range all = bands.pixels_of(some);
  for_each_band(threads, some.size(), 2 * all.size() * bands.channels, [&](Range mine) {
    for (Index index = some.begin + mine.begin; index < some.begin + mine.end; ++index) {
      const Range pixels = bands.pixels_of({index, index + 1});
      body(Band{pixels.size(), bands.channels, sums_of(bands, index)}, pixels.begin,
           (pixels.begin - all.begin) * bands.channels, index / bands.each);
    }
  });
}

template <class Body>
void Pass::add_bands(const Bands& bands, Body body) const {
  const Index lines = bands.stride() / kLineFloats;
  for_each_band(threads_, lines, bands.count() * bands.channels, [&](Range mine) {
    for (Index c = mine.begin * kLineFloats; c < mine.end * kLineFloats; c += kLineFloats) {
      double first[kLineFloats] = {}, second[kLineFloats] = {};
      for (Index band = 0; band < bands.count(); ++band) {
        const auto [row, stride] = sums_of(bands, band);
        for (int at = 0; at < kLineFloats; ++at)
          first[at] += row[c + at], second[at] += row[stride + c + at];
      }
      for (int at = 0; at < min(kLineFloats, bands.channels - c); ++at)
        body(c + at, first[at], second[at]);
    }
  });
}

void Pass::set_up() {
  __builtin_memset(scale_, 0, (levels_ - scale_) * sizeof(float));
  const auto [input, residual, moments, scale, shift, gate, weight, bias] = given_;
  for (Index c = 0; c < in_.channels && layer_.has_prologue; ++c) {
    scale_[c] = scale ? scale[c] : 1, shift_[c] = shift ? shift[c] : -0.0f;
    if (!moments) continue;
    scale_[c] /= __builtin_sqrtf(moments[in_.channels + c] + layer_.epsilon);
    centre_[c] = moments[c], shift_[c] -= centre_[c] * scale_[c];
  }
  const bool weighs = weight && !convolves(layer_);
  for (Index c = 0; c < max(in_.channels, out_.channels); ++c) {
    factors_[c] = weighs ? weight[c] : 1;
    terms_[c] = bias && !backward_ && c < out_.channels ? bias[c] : 0;
  }
}

Prologue Pass::prologue_at(Index pixel, Index image) const {
  const PixelStrides strides = resolved(layer_.strides, in_.channels, in_.channels);
  return {layer_,
          scale_,
          shift_,
          centre_,
          from_pixel<const float>({given_.input, strides.input}, pixel),
          from_pixel<const float>({given_.residual, strides.residual}, pixel),
          plus(given_.gate, image * in_.channels),
          plus(operands_.keep, pixel * in_.channels)};
}

const float* Pass::kernel_input(const Chunk& chunk, float* to, Threads threads) const {
  if (!layer_.has_prologue) return given_.input + in_.first_pixel(chunk.in.begin) * in_.channels;
  for_each_of(in_, chunk.in, threads, [&](Band band, Index pixel, Index at, Index image) {
    apply_prologue(prologue_at(pixel, image), band, to + at);
  });
  return to;
}

void Pass::convolve(const Chunk& chunk, const float* from, float* to,
                    const Scratch& scratch) const {
  const Pointwise step = {factors_, terms_, Activation::kClamp, -__builtin_inff(),
                          __builtin_inff()};
  ConvOperands operands = {from,    true, nullptr, packs_first() ? packed_ : given_.weight, step,
                           nullptr, to,   true,    scratch.kernel + own_filter_floats()};
  if (own_filter_floats() && packs_by_panel()) {
    operands.filters = &operands_.filters, operands.panels = scratch.kernel;
  } else if (own_filter_floats()) {
    conv_.kernel->pack(conv_.shape, operands_.filters, scratch.kernel, scratch.threads);
    operands.packed = scratch.kernel;
  }
  conv_.kernel->run(chunks_.shape_for(conv_.shape, chunk), conv_.schedule, operands,
                    scratch.threads);
}

void Pass::forward(RunningMoments running) {
  set_up();
  if (packs_first()) conv_.kernel->pack(conv_.shape, operands_.filters, packed_, threads_);
  for_each_chunk([&](const Chunk& chunk, Index, bool, const Scratch& scratch) {
    const Range pixels = out_.pixels_of(chunk.out);
    float* output = operands_.output + pixels.begin * out_.channels;
    const bool has_kernel = layer_.kernel != Kernel::kNone;
    const float* input = kernel_input(chunk, has_kernel ? scratch.input : output, scratch.threads);
    if (convolves(layer_)) {
      convolve(chunk, input, output, scratch);
    } else if (has_kernel) {
      layer_norm(norm(pixels.size()), {input, 0}, {output, 0}, scratch.threads);
    }
    if (layer_.statistics == Statistics::kNone) return;
    for_each_of(out_, chunk.out, scratch.threads,
                [&](Band band, Index, Index at, Index) { take_moments(output + at, band); });
  });
  if (layer_.statistics == Statistics::kMoments) finish_moments(running);
  if (layer_.statistics == Statistics::kMeans) finish_means();
}

// Each band's sums are first made relative to the mean of the first band.
void Pass::finish_moments(RunningMoments running) const {
  const Index channels = out_.channels, pixels = out_.images * out_.pixels;
  float* __restrict mean = operands_.statistics, *variance = mean + channels;
  __builtin_memcpy(mean, out_sums_, channels * sizeof(float));
  for (Index band = 0; band < out_.count(); ++band) {
    const float size = out_.pixels_of({band, band + 1}).size();
    const auto [row, stride] = sums_of(out_, band);
    for (Index c = 0; c < channels; c += kLanes) {
      const Vec shift = load(row + c) - load_up_to(mean + c, channels - c);
      store(row + c, size * shift);
      store(row + stride + c, load(row + stride + c) + size * shift * shift);
    }
  }
  const double each = 1.0 / pixels;
  add_bands(out_, [&](Index c, double sum, double squares) {
    mean[c] += sum * each, variance[c] = (squares - sum * sum * each) * each;
  });
  const float rest = 1 - running.momentum, unbiased = double(pixels) / max(pixels - 1, 1);
  for (Index c = 0; c < channels && running.mean; ++c) {
    running.mean[c] = running.momentum * mean[c] + rest * running.mean[c];
    running.variance[c] = running.momentum * variance[c] * unbiased + rest * running.variance[c];
  }
}

void Pass::finish_means() const {
  for (Index image = 0; image < out_.images; ++image) {
    for_each_vector(out_.channels, [&](Index c, Index count) {
      Vec mean = {};
      for (Index band = image * out_.each; band < (image + 1) * out_.each; ++band) {
        const float share = float(out_.pixels_of({band, band + 1}).size()) / out_.pixels;
        mean += share * load(sums_of(out_, band).data + c);
      }
      store_up_to(operands_.statistics + image * out_.channels + c, mean, count);
    });
  }
}

// It is dense if a convolution is to read it. On the way it is summed for the bias.
Pixels<const float> Pass::output_gradient(const FusedGradients& grads, const Chunk& chunk,
                                          const Scratch& scratch) const {
  const Index first = out_.first_pixel(chunk.out.begin), channels = out_.channels;
  const float* data = grads.output.data;
  const Index stride = grads.output.stride;
  const bool changes = grads.statistics || (convolves(layer_) && stride != channels);
  float* total =
      layer_.kernel == Kernel::kNone ? grads.wanted.input + first * channels : scratch.grad;
  if (changes || (convolves(layer_) && grads.wanted.bias)) {
    for_each_of(
        out_, chunk.out, scratch.threads, [&](Band band, Index pixel, Index at, Index image) {
          ThroughStatistics more = {};
          if (grads.statistics && layer_.statistics == Statistics::kMeans) {
            more.level = levels_ + image * out_.stride();
          } else if (grads.statistics) {
            more = {levels_, slopes_, operands_.statistics, operands_.output + pixel * channels};
          }
          total_gradient({data + pixel * stride, stride}, more, band,
                         changes ? total + at : nullptr);
        });
  }
  return changes ? Pixels<const float>{total, channels}
                 : Pixels<const float>{data + first * stride, stride};
}

void Pass::add_weight_gradient(const Chunk& chunk, const float* grad, float* sums, bool first,
                               const Scratch& scratch) const {
  const auto& [kernel, shape, schedule] = layer_.grad_weight;
  const float* input = kernel_input(chunk, scratch.input, scratch.threads);
  const bool transposed = layer_.kernel == Kernel::kTransposedConv;
  kernel->run(
      chunks_.shape_for(shape, chunk), schedule,
      {transposed ? grad : input, transposed ? input : grad, true, true,
       first ? sums : scratch.weight_gradient, layer_.gradient_channels_last, scratch.kernel},
      scratch.threads);
  const Elementwise addition = {Arithmetic::kAdd, 1, {weights_}, {1}, {1}, {1}};
  if (!first) elementwise(addition, sums, scratch.weight_gradient, sums, scratch.threads);
}

void Pass::backward_chunk(const FusedGradients& grads, const Chunk& chunk, float* weight_sums,
                          bool first, const Scratch& scratch) const {
  const FusedTensors<float>& wanted = grads.wanted;
  const Index start = in_.first_pixel(chunk.in.begin), channels = in_.channels;
  Pixels<const float> grad = output_gradient(grads, chunk, scratch);
  float* grad_input = plus(wanted.input, start * channels);
  if (convolves(layer_)) {
    if (wanted.weight) add_weight_gradient(chunk, grad.data, weight_sums, first, scratch);
    if (grad_input) convolve(chunk, grad.data, grad_input, scratch);
  } else if (layer_.kernel != Kernel::kNone) {
    const float* input = kernel_input(chunk, scratch.input, scratch.threads);
    for_each_of(out_, chunk.out, scratch.threads, [&](Band band, Index pixel, Index at, Index) {
      layer_norm_gradient(norm(band.pixels), input + at,
                          {grad.data + (pixel - start) * grad.stride, grad.stride}, band.sums,
                          grad_input + at);
    });
  }
  if (!(layer_.has_prologue && grad_input)) return;
  if (layer_.kernel != Kernel::kNone) grad = {grad_input, channels};
  for_each_of(in_, chunk.in, scratch.threads, [&](Band band, Index pixel, Index at, Index image) {
    prologue_gradient(prologue_at(pixel, image), band,
                      {{grad.data + (pixel - start) * grad.stride, grad.stride},
                       grads.clamps_by_output ? operands_.output + pixel * channels : nullptr,
                       grad_input + at,
                       plus(wanted.residual, pixel * channels),
                       wanted.gate != nullptr});
  });
}

void Pass::backward(const FusedGradients& grads) {
  set_up();
  const Index channels = out_.channels;
  const bool by_image = layer_.statistics == Statistics::kMeans;
  const float each = 1.0f / (out_.pixels * (by_image ? 1 : out_.images));
  for (Index image = 0; grads.statistics && image < (by_image ? out_.images : 1); ++image) {
    for_each_vector(channels, [&](Index c, Index count) {
      const float* from = grads.statistics + image * channels + c;
      store(levels_ + image * out_.stride() + c, each * load_up_to(from, count));
      if (!by_image) store(slopes_ + c, 2 * each * load_up_to(from + channels, count));
    });
  }
  if (grads.wanted.input && packs_first())
    conv_.kernel->pack(conv_.shape, operands_.filters, packed_, threads_);
  for_each_chunk([&](const Chunk& chunk, Index split, bool first, const Scratch& scratch) {
    float* sums = split ? weight_sums_ + (split - 1) * stagger(weights_) : grads.wanted.weight;
    backward_chunk(grads, chunk, sums, first, scratch);
  });
  finish_gradients(grads.wanted);
}

void Pass::finish_gradients(const FusedTensors<float>& wanted) const {
  for_each_vector(wanted.weight && chunks_.splits > 1 ? weights_ : 0, [&](Index at, Index count) {
    Vec sum = load_up_to(wanted.weight + at, count);
    for (Index split = 1; split < chunks_.splits; ++split)
      sum += load_up_to(weight_sums_ + (split - 1) * stagger(weights_) + at, count);
    store_up_to(wanted.weight + at, sum, count);
  });
  float* norm_weight = convolves(layer_) ? nullptr : wanted.weight;
  if (wanted.bias || norm_weight) {
    add_bands(out_, [&](Index c, double sum, double products) {
      if (wanted.bias) wanted.bias[c] = sum;
      if (norm_weight) norm_weight[c] = products;
    });
  }
  const Index channels = in_.channels;
  if (wanted.moments || wanted.scale || wanted.shift) {
    add_bands(in_, [&](Index c, double sum, double products) {
      const double spread = given_.moments ? given_.moments[channels + c] + layer_.epsilon : 1;
      if (wanted.shift) wanted.shift[c] = sum;
      if (wanted.scale) wanted.scale[c] = products / __builtin_sqrt(spread);
      if (!wanted.moments) return;
      wanted.moments[c] = -sum * scale_[c];
      wanted.moments[channels + c] = -products * scale_[c] / (2 * spread);
    });
  }
  for (Index image = 0; wanted.gate && image < in_.images; ++image) {
    for_each_vector(channels, [&](Index c, Index count) {
      Vec sum = {};
      for (Index band = image * in_.each; band < (image + 1) * in_.each; ++band)
        sum += load(sums_of(in_, band).data + 2 * in_.stride() + c);
      store_up_to(wanted.gate + image * channels + c, sum, count);
    });
  }
}

Index workspace_size(const FusedLayer& layer, bool backward, int threads) {
  return Pass(layer, {}, backward, {nullptr, threads}).workspace_size();
}

void forward(const FusedLayer& layer, const FusedOperands& operands, RunningMoments running,
             Threads threads) {
  Pass(layer, operands, false, threads).forward(running);
}

void backward(const FusedLayer& layer, const FusedOperands& operands, const FusedGradients& grads,
              Threads threads) {
  Pass(layer, operands, true, threads).backward(grads);
}

}  // namespace

const FusedKernel kFusedLayer = {workspace_size, forward, backward};

}  // namespace torchplan::TORCHPLAN_ISA
