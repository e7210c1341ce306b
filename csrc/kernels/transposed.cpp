// Transposed convolution, as one direct convolution for each phase of the stride.
//
// The outputs at one position modulo the stride all use the same subset of the taps, reversed, on
// neighbouring inputs. So no product is with an inserted zero, and no output is written twice.
//
//   packed filters   [phase][Direct's layout]
#include "direct.h"
#include "kernels.h"
#include "pointwise.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// One phase along one axis. It is named by its first tap, so that packing is blind to padding.
struct Axis {
  Index taps, last_tap, first_output, outputs, padding;

  Axis(Index first_tap, Index filter, Index stride, Index dilation, Index pad, Index output)
      : taps(ceil_div(max(filter - first_tap, 0), stride)),
        last_tap(first_tap + max(taps - 1, 0) * stride),
        first_output(((first_tap - pad) % stride + stride) % stride),
        outputs(ceil_div(max(output - first_output, 0), stride)),
        padding((taps - 1) * dilation - (first_output + pad - first_tap) / stride) {}
};

struct Phase {
  Axis h, w;
  ConvShape shape;
  Index packed_offset;
};

template <class Body>
void for_each_phase(const ConvShape& s, Body body) {
  Index offset = 0;
  for (Index i = 0; i < s.stride.h; ++i) {
    for (Index j = 0; j < s.stride.w; ++j) {
      const Axis h(i, s.filter.h, s.stride.h, s.dilation.h, s.padding.h, s.output.h);
      const Axis w(j, s.filter.w, s.stride.w, s.dilation.w, s.padding.w, s.output.w);
      ConvShape shape = s;
      shape.output = {h.outputs, w.outputs};
      shape.filter = h.taps && w.taps ? Extent{h.taps, w.taps} : Extent{0, 0};
      shape.stride = {1, 1}, shape.padding = {h.padding, w.padding};
      body(Phase{h, w, shape, offset});
      offset += Direct::packed_size(shape);
    }
  }
}

Direct::Spacing spacing_of(const ConvShape& s) {
  return {s.output.h * s.output.w, s.stride.h * s.output.w, s.stride.w};
}

bool has_outputs(const Phase& phase) { return phase.h.outputs > 0 && phase.w.outputs > 0; }

struct Transposed {
  static Index packed_size(const ConvShape& shape) { return Direct::packed_size(shape); }

  static void pack(const ConvShape& shape, Filters filters, float* packed, Threads threads) {
    for_each_phase(shape, [&](Phase phase) {
      Filters reversed = filters;
      reversed.data += phase.h.last_tap * filters.h_stride + phase.w.last_tap * filters.w_stride;
      reversed.h_stride *= -shape.stride.h, reversed.w_stride *= -shape.stride.w;
      phase.shape.output = {1, 1};
      Direct::pack_groups(phase.shape, reversed,
                          shape.in_channels / shape.groups * filters.in_stride,
                          packed + phase.packed_offset, threads);
    });
  }

  static Index workspace_size(const ConvShape& shape, Schedule schedule, int threads) {
    Index most = 0;
    for_each_phase(shape, [&](const Phase& phase) {
      if (has_outputs(phase))
        most = max(
            most, Direct::spaced_workspace_size(phase.shape, schedule, spacing_of(shape), threads));
    });
    return most;
  }

  static Schedule schedule(const ConvShape& shape, Blocking blocking, int threads) {
    ConvShape phase = shape;
    phase.stride = {1, 1};
    return Direct::schedule(phase, blocking, threads);
  }

  static void run(const ConvShape& shape, Schedule schedule, const ConvOperands& operands,
                  Threads threads) {
    const Index row = shape.output.w;
    for_each_phase(shape, [&](const Phase& phase) {
      if (!has_outputs(phase)) return;
      const Index first = phase.h.first_output * row + phase.w.first_output;
      ConvOperands own = resolved(operands, shape);
      own.packed += phase.packed_offset, own.output += first * own.strides.output;
      if (own.residual) own.residual += first * own.strides.residual;
      Direct::run_spaced(phase.shape, schedule, own, spacing_of(shape), threads);
    });
  }
};

}  // namespace

const ConvKernel kTransposed = kEntry<Transposed>;

}  // namespace torchplan::TORCHPLAN_ISA
