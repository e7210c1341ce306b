// Attention for many queries: takes panels of them past blocks of keys, and shares out the panels.
#include "attention_panel.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// A panel meets this many keys at a time, so that their scores stay in the first cache. Blocks
// start at its multiples, so the bits do not depend on how panels are shared out.
constexpr Index kKeyBlock = kPanelWidth > 16 ? 64 : 128;
// The panels of a task take turns on each block. From kCopyPanels on, it pays to copy the block
// first: rows of a wide buffer crowd into few cache sets.
constexpr Index kMostPanels = 256 / kPanelWidth, kCopyPanels = kMostPanels / 2;

Pixels<const float> copied(Pixels<const float> from, Index rows, Index width, float* to) {
  const Index stride = stagger(width);
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(width, [&](Index at, Index count) __attribute__((always_inline)) {
      store(to + row * stride + at, load_up_to(from.data + row * from.stride + at, count));
    });
  }
  return {to, stride};
}

// Some panels of one head.
class Task {
 public:
  // A worker's workspace has the scores, a block of keys and of values, and the panels.
  static constexpr Index kScoresSize = (kKeyBlock + kChains) * kPanelWidth;
  static Index copies_size(const AttentionShape& shape, Index panels) {
    return panels < kCopyPanels ? 0
                                : kKeyBlock * (stagger(shape.depth) + stagger(shape.value_depth));
  }
  static Index workspace_size(const AttentionShape& shape) {
    const Index panels = min(ceil_div(shape.queries, kPanelWidth), kMostPanels);
    return kScoresSize + copies_size(shape, panels) + panels * Panel::size(shape);
  }

  const AttentionShape& shape;
  const AttentionOperands& operands;
  const Mask& mask;
  const Index batch, head;
  float* const scores;  // the start of the worker's workspace

  void run(Range which) const {
    const Index count = which.size(), key_head = head / (shape.heads / shape.key_heads);
    float* const copies = scores + kScoresSize;
    Panel panels[kMostPanels];
    Range seen = {shape.keys, 0};
    for (Index p = 0; p < count; ++p) {
      float* state = copies + copies_size(shape, count) + p * Panel::size(shape);
      const Range queries = piece({0, shape.queries}, which.begin + p, kPanelWidth);
      panels[p] = Panel::at(state, shape, queries, mask.sight(batch, head, which.begin + p));
      begin(shape, rows_of(operands.query, batch, head, queries.begin), panels[p]);
      const Range own = panels[p].sight.seen;
      if (own.size()) seen = {min(seen.begin, own.begin), max(seen.end, own.end)};
    }

    for (Index start = seen.begin / kKeyBlock * kKeyBlock; start < seen.end; start += kKeyBlock) {
      const Range block = overlap(seen, {start, start + kKeyBlock});
      Pixels<const float> key = rows_of(operands.key, batch, key_head, block.begin);
      Pixels<const float> value = rows_of(operands.value, batch, key_head, block.begin);
      if (count >= kCopyPanels) {
        key = copied(key, block.size(), shape.depth, copies);
        value = copied(value, block.size(), shape.value_depth, copies + kKeyBlock * key.stride);
      }
      for (Panel* panel = panels; panel < panels + count; ++panel) {
        const Range keys = overlap(block, panel->sight.seen);
        if (keys.size() <= 0 || mask.empties(batch, head, panel->queries, keys, panel->sight))
          continue;
        const Index skipped = keys.begin - block.begin;
        meet(*panel, keys, {key.data + skipped * key.stride, key.stride},
             {value.data + skipped * value.stride, value.stride});
        panel->started = true;
      }
    }
    for (Index p = 0; p < count; ++p) {
      finish(shape, panels[p], rows_of(operands.output, batch, head, panels[p].queries.begin));
    }
  }

 private:
  void meet(const Panel& panel, Range keys, Pixels<const float> key,
            Pixels<const float> value) const {
    with_constant<kTileVecs>(ceil_div(panel.queries.size(), kLanes), [&](auto vectors) {
      constexpr int kVecs = decltype(vectors)::value;
      multiply<kVecs, false>(key, keys.size(), panel.query, shape.depth, nullptr, scores);
      Range clear = overlap(keys, panel.sight.clear);
      if (clear.size() <= 0) clear = {keys.end, keys.end};
      apply_mask(panel.queries, {keys.begin, clear.begin}, scores);
      apply_mask(panel.queries, {clear.end, keys.end},
                 scores + (clear.end - keys.begin) * kPanelWidth);
      const Abreast<kVecs> fading = weigh<kVecs>(panel, scores, keys.size());
      multiply<kVecs, true>(value, shape.value_depth, scores, keys.size(),
                            panel.started ? fading.at : nullptr, panel.sums);
    });
  }

  __attribute__((noinline)) void apply_mask(Range queries, Range keys, float* rows) const {
    if (!keys.size()) return;
    mask.with_biases(batch, head, [&](auto biases) { add_biases(biases, queries, keys, rows); });
    if (shape.causal) hide_later_keys(queries, keys, rows);
  }
};

Index workspace_size(const AttentionShape& shape, int threads) {
  return threads * round_up(Task::workspace_size(shape), kLineFloats);
}

void run(const AttentionShape& shape, const AttentionOperands& operands, const Mask& mask,
         float* workspace, Threads threads) {
  const Index heads = shape.batch * shape.heads, panels = ceil_div(shape.queries, kPanelWidth);
  threads = worth(threads, heads * shape.queries * shape.keys * (shape.depth + shape.value_depth));
  // Several tasks for each thread, so that all finish together.
  const Index parts =
      clamp(ceil_div(6 * threads.count, heads), ceil_div(panels, kMostPanels), panels);
  const Index room = workspace_size(shape, 1);
  for_each_task(threads, heads * parts, [&](Index task, Index worker) {
    const Index head = task / parts;
    // Later queries see more keys, so they go first.
    Task{shape, operands, mask, head / shape.heads, head % shape.heads, workspace + worker * room}
        .run(part({0, panels}, parts - 1 - task % parts, parts));
  });
}

}  // namespace

const AttentionPath kManyQueries = {workspace_size, run};

}  // namespace torchplan::TORCHPLAN_ISA
