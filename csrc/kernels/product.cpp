#include "product.h"

#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// A thread's part of the workspace is a line for the note, the method's floats, and the gates.
Index gates_offset(const Method& method) { return round_up(method.scratch_floats, kLineFloats); }

Index private_floats(const Method& method, Index rows) {
  return stagger(kLineFloats + gates_offset(method) +
                 ceil_div(rows, method.blocks) * method.panels * kPanelWidth);
}

template <Method (*Fit)(const ConvShape&)>
constexpr ConvKernel on_panels() {
  ConvKernel kernel = product_kernel<Fit>(Panels::packed_size, Panels::pack);
  kernel.narrow_size = Panels::narrow_size, kernel.pack_narrow = Panels::pack_narrow;
  return kernel;
}

}  // namespace

void Strip::expect(Pass& pass, Index row, Index out) const {
  pass.residual = residual_at(operands, row, out);
  if (role != Role::kGate) pass.output = output_at(operands, row, out);
}

void Strip::finish(Range some, Range columns, Pixels<float> sums) const {
  const auto step_to = [&](Pixels<float> to) {
    apply_step(operands.epilogue, columns, some.size(), {sums.data, sums.stride},
               residual_at(operands, some.begin, columns.begin), to);
  };
  if (role == Role::kAlone) return step_to(output_at(operands, some.begin, columns.begin));
  const Pixels<float> own = from_pixel(gates, some.begin - rows.begin, columns.begin - outs.begin);
  if (role == Role::kGate) return step_to(own);
  step_to(sums);
  for (Index row = 0; row < some.size(); ++row) {
    const float *left = own.data + row * own.stride, *right = sums.data + row * sums.stride;
    float* to = output_at(operands, some.begin + row, columns.begin).data;
    for_each_vector(columns.size(), [&](Index at, Index count) __attribute__((always_inline)) {
      store_up_to(to + at, load_up_to(left + at, count) * load_up_to(right + at, count), count);
    });
  }
}

void Strip::finish_sums(Range some, Range columns, float* sums) const {
  const bool in_registers = finishes_in_registers() && columns.size() == kPanelWidth;
  for (; in_registers && some.size() >= kTileRows; some.begin += kTileRows, sums += kTileFloats) {
    RegisterTile<kTileRows, kTileVecs> tile;
    tile.read(sums, kPanelWidth);
    finish_tile(tile.sum, operands.epilogue, columns.begin, Lanes(kLanes),
                residual_at(operands, some.begin, columns.begin),
                output_at(operands, some.begin, columns.begin));
  }
  if (some.size()) finish(some, columns, {sums, kPanelWidth});
}

void multiply_plainly(const Strip& strip, Scratch scratch) {
  const Panels packed = strip.packed();
  const Index top = strip.rows.begin;
  for (Index panel = strip.panels.begin; panel < strip.panels.end; ++panel) {
    Pass pass = {strip.rows.size(),
                 strip.depth(),
                 strip.inputs(top),
                 {packed.form(), packed.at(panel)},
                 scratch.floats + kTileFloats,
                 scratch.floats};
    pass.strip = &strip, pass.outs = piece(strip.outs, panel - strip.panels.begin, kPanelWidth);
    if (packed.has(panel + 1))
      pass.next_weights = packed.at(panel + 1), pass.next_floats = packed.panel_floats();
    strip.expect(pass, top, pass.outs.begin);
    multiply(pass);
  }
}

// A block's inputs stay in the second-level cache, unless that would leave too few rows to cover
// the time that a panel takes to arrive.
Method plain_method(const ConvShape& shape) {
  const Index rows = max(rows_of(shape), 1), depth = shape.in_channels;
  if (rows <= kMostThinRows) {
    return {1, kMostThinPanels, panels_abreast(rows), rows * kMostThinPanels * kPanelWidth,
            multiply_thin};
  }
  const Index block = clamp(caches().second / 2 / depth, 66, 264);
  return {ceil_div(rows, block), 1, 1, plain_floats(depth), multiply_plainly};
}

Index workspace_size_for(const Method& method, const ConvShape& shape, int threads) {
  return round_up(method.shared_floats, kLineFloats) +
         threads * private_floats(method, rows_of(shape));
}

void run_method(const Method& method, const ConvStage* stages, Index count, bool gated,
                float* workspace, Threads threads) {
  const ConvShape& first = stages->shape;
  const Index rows = rows_of(first), depth = first.in_channels * first.filter.h * first.filter.w;
  if (rows == 0) return;
  Index all = 0;
  for (Index at = 0; at < count - gated; ++at) all += Panels::count(stages[at].shape);
  const Index tasks = round_up(max(ceil_div(all, method.panels), 2 * threads.count), threads.count);
  const Index panels = round_up(ceil_div(all, tasks), method.unit);
  const Index width = panels * kPanelWidth, each = private_floats(method, rows);
  const auto strips_of = [&](Index at) { return ceil_div(stages[at].shape.out_channels, width); };
  Index strips = 0;
  for (Index at = 0; at < count; ++at) strips += strips_of(at);
  const Index work =
      (all << gated) * kPanelWidth * (depth * (rows + kFetchWork) + kFetchWork * rows);
  const Threads team = worth(threads, work);
  if (gated) strips /= 2;

  ConvOperands room = resolved(stages->operands, first);
  room.workspace = workspace;
  const Index shared = round_up(method.shared_floats, kLineFloats);
  const auto scratch_of = [&](Index worker) {
    float* own = scratch_in(room, shared, each, worker, threads.count);
    return Scratch{reinterpret_cast<Note*>(own), own + kLineFloats, workspace};
  };
  for (Index worker = 0; worker < team.count; ++worker) *scratch_of(worker).note = 0;

  if (method.prepare) {
    const Threads some = worth(team, kFetchWork * method.pixels * first.in_channels);
    const Index shares = clamp(method.pixels, 1, 4 * some.count);
    for_each_task(some, shares, [&](Index share, Index worker) {
      method.prepare(first, room, part({0, method.pixels}, share, shares), scratch_of(worker));
    });
  }
  for_each_task(team, method.blocks * strips, [&](Index task, Index worker) {
    const Scratch scratch = scratch_of(worker);
    Index at = 0, strip = task % strips;
    while (strip >= strips_of(at)) strip -= strips_of(at++);
    const auto multiply_as = [&](Strip::Role role, const ConvStage& stage) {
      method.multiply({stage.shape,
                       resolved(stage.operands, stage.shape),
                       part({0, rows}, task / strips, method.blocks),
                       piece({0, Panels::count(stage.shape)}, strip, panels),
                       piece({0, stage.shape.out_channels}, strip, width),
                       role,
                       {scratch.floats + gates_offset(method), width}},
                      scratch);
    };
    if (!gated) return multiply_as(Strip::Role::kAlone, stages[at]);
    multiply_as(Strip::Role::kGate, stages[0]);
    multiply_as(Strip::Role::kGated, stages[1]);
  });
}

constexpr ConvKernel kProduct = on_panels<plain_method>();
constexpr ConvKernel kStrassenProduct = on_panels<strassen_method>();

}  // namespace torchplan::TORCHPLAN_ISA
