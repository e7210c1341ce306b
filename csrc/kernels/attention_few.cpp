// Attention for a few queries, as in decoding. Reading the keys and the values is all that counts.
//
// Nothing is packed. All queries that share a key head take turns on a block while it is in the
// first cache. With few heads, the keys are cut into spans, whose results are merged at the end.
#include "attention.h"
#include "lanes.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr Index kKeyBlock = 32;
// Spans depend on the shape alone, so the bits do not depend on the number of threads.
constexpr Index kLeastSpan = 64, kEnoughTasks = 24;
constexpr int kMostVecs = 8;  // of sums, in registers

Index spans_of(const AttentionShape& shape) {
  return clamp(shape.keys / kLeastSpan, 1, ceil_div(kEnoughTasks, shape.batch * shape.key_heads));
}

// One query's state for one span.
struct Partial {
  float *highest, *total;  // a vector each: the highest score in all lanes, and sums of weights
  float* sums;             // [value_depth], in whole vectors

  explicit Partial(float* at) : highest(at), total(at + kLanes), sums(at + 2 * kLanes) {}
  static Index size(const AttentionShape& shape) {
    return round_up(2 * kLanes + shape.value_depth, kLineFloats);
  }
};

// Asks for the next block bit by bit, so that memory is busy while the queries take their turns.
struct NextBlock {
  Pixels<const float> key, value;
  Index left, rows_per_step;

  TORCHPLAN_INLINE void step(const AttentionShape& shape) {
    for (Index rows = min(left, rows_per_step); rows > 0; --rows, --left) {
      for (Index at = 0; at < shape.depth; at += kLineFloats) __builtin_prefetch(key.data + at);
      for (Index at = 0; at < shape.value_depth; at += kLineFloats)
        __builtin_prefetch(value.data + at);
      key.data += key.stride, value.data += value.stride;
    }
  }
};

template <int Run = kLanes / 2, int... Lane>
TORCHPLAN_INLINE Vec highest_lane(Vec x, std::integer_sequence<int, Lane...> lanes) {
  x = at_least(x, choose<(Lane ^ Run)...>(x, x));
  if constexpr (Run > 1) x = highest_lane<Run / 2>(x, lanes);
  return x;
}

// Lane l of the result is the sum of the lanes of rows[l].
template <int Run = 1>
TORCHPLAN_INLINE Vec totals(Vec (&rows)[kLanes]) {
  TORCHPLAN_UNROLL
  for (int row = 0; row < kLanes; row += 2 * Run) {
    const Vec a = rows[row], b = rows[row + Run];
    rows[row] = alternate<Run, 0>(a, b, kEveryLane) + alternate<Run, Run>(a, b, kEveryLane);
  }
  if constexpr (2 * Run < kLanes) return totals<2 * Run>(rows);
  return rows[0];
}

// The query's products with up to a vector of keys. The last key stands in for missing ones.
TORCHPLAN_INLINE Vec products(const float* query, Pixels<const float> key, Index keys,
                              Index depth) {
  Vec sums[kLanes] = {};
  for_each_vector(depth, [&](Index at, Index count) __attribute__((always_inline)) {
    const Vec factor = load_up_to(query + at, count);
    const float* row = key.data + at;
    TORCHPLAN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[lane] += factor * load_up_to(row, count);
      if (lane + 1 < keys) row += key.stride;
      asm("" : "+r"(row));  // as in Strided
    }
  });
  return totals(sums);
}

// Turns whole vectors of scores into weights, and gives the factor for the sums so far.
Vec weigh(const Partial& partial, Abreast<kKeyBlock / kLanes>& scores) {
  const Vec earlier = load(partial.highest);
  Vec highest = earlier;
  for (const Vec score : scores.at) highest = at_least(highest, score);
  highest = highest_lane(highest, kEveryLane);
  scores = weight_of(each([&](Vec score) { return score - highest; }, scores));
  const Vec fading = weight_of(earlier - highest);
  Vec total = load(partial.total) * fading;
  for (const Vec weight : scores.at) total += weight;
  store(partial.highest, highest), store(partial.total, total);
  return fading;
}

// sums = sums * fading + weights value
void mix(Pixels<const float> value, Index keys, const float* weights, Index width, Vec fading,
         float* sums) {
  const auto columns = [&](auto vectors, Index at, Index count) __attribute__((always_inline)) {
    constexpr int kVecs = decltype(vectors)::value;
    Vec sum[kVecs] = {};
    const float* row = value.data + at;
    for (Index key = 0; key < keys; ++key, row += value.stride) {
      const Vec weight = splat(weights[key]);
      TORCHPLAN_UNROLL
      for (int v = 0; v < kVecs; ++v) sum[v] += weight * load_up_to(row + v * kLanes, count);
    }
    TORCHPLAN_UNROLL
    for (int v = 0; v < kVecs; ++v, at += kLanes)
      store(sums + at, load(sums + at) * fading + sum[v]);
  };
  Index at = 0;
  while (const Index left = (width - at) / kLanes) {
    const Index vectors = next_group(left, kMostVecs);
    with_constant<kMostVecs>(vectors, [&](auto constant) __attribute__((always_inline)) {
      columns(constant, at, kLanes);
    });
    at += vectors * kLanes;
  }
  if (at < width) columns(Constant<1>{}, at, width - at);
}

class Call {
 public:
  const AttentionShape& shape;
  const AttentionOperands& operands;
  const Mask& mask;
  float* const partials;  // [batch][head][query][span]
  const Index spans = spans_of(shape), repeats = shape.heads / shape.key_heads;

  void attend(Index batch, Index key_head, Index span) const {
    const Range heads = piece({0, shape.heads}, key_head, repeats);
    for_each_query(heads, [&](Index head, Index query) {
      const Partial partial = partial_of(batch, head, query, span);
      store(partial.highest, splat(kLowestScore)), store(partial.total, Vec{});
      for (Index at = 0; at < shape.value_depth; at += kLanes) store(partial.sums + at, Vec{});
    });
    // A lone query reads in order without a pause, which the processor foresees better by itself.
    const Index turns = repeats * shape.queries,
                rows_per_step = turns > 1 ? ceil_div(kLanes, turns) : 0;
    const Range own = part({0, shape.keys}, span, spans, kKeyBlock);
    for (Index start = own.begin; start < own.end; start += kKeyBlock) {
      const Index after = min(start + kKeyBlock, own.end);
      NextBlock next = {rows_of(operands.key, batch, key_head, after),
                        rows_of(operands.value, batch, key_head, after),
                        min(own.end - after, kKeyBlock), rows_per_step};
      for (Index head = heads.begin; head < heads.end; ++head) {
        const Sight sight = mask.sight(batch, head, 0);
        const Range keys = overlap(sight.seen, {start, start + kKeyBlock});
        if (keys.size() <= 0 || mask.empties(batch, head, {0, shape.queries}, keys, sight))
          continue;
        const bool masked = overlap(keys, sight.clear).size() < keys.size();
        for (Index query = 0; query < shape.queries; ++query) {
          meet(batch, key_head, head, query, keys, masked, partial_of(batch, head, query, span),
               next);
        }
      }
    }
  }

  void merge(Index batch, Index key_head) const {
    for_each_query(piece({0, shape.heads}, key_head, repeats), [&](Index head, Index query) {
      const auto partial = [&](Index span) { return partial_of(batch, head, query, span); };
      Vec highest = splat(kLowestScore), sum = {}, fading[kEnoughTasks];
      for (Index s = 0; s < spans; ++s) highest = at_least(highest, load(partial(s).highest));
      for (Index s = 0; s < spans; ++s) {
        fading[s] = weight_of(load(partial(s).highest) - highest);
        sum += load(partial(s).total) * fading[s];
      }
      const Vec share = share_of(total(sum));
      float* output = rows_of(operands.output, batch, head, query).data;
      for (Index at = 0; at < shape.value_depth; at += kLanes) {
        Vec sums = {};
        for (Index s = 0; s < spans; ++s) sums += load(partial(s).sums + at) * fading[s];
        store_up_to(output + at, sums * share, shape.value_depth - at);
      }
    });
  }

 private:
  template <class Body>
  TORCHPLAN_INLINE void for_each_query(Range heads, Body body) const {
    for (Index head = heads.begin; head < heads.end; ++head) {
      for (Index query = 0; query < shape.queries; ++query) body(head, query);
    }
  }

  Partial partial_of(Index batch, Index head, Index query, Index span) const {
    const Index row = (batch * shape.heads + head) * shape.queries + query;
    return Partial(partials + (row * spans + span) * Partial::size(shape));
  }

  void meet(Index batch, Index key_head, Index head, Index query, Range keys, bool masked,
            const Partial& partial, NextBlock& next) const {
    if (shape.causal) keys.end = min(keys.end, query + 1);
    if (keys.size() <= 0) return;
    const float* features = rows_of(operands.query, batch, head, query).data;
    Abreast<kKeyBlock / kLanes> scores;
    for (Index v = 0, first = keys.begin; v < kKeyBlock / kLanes; ++v, first += kLanes) {
      const Index count = keys.end - first;
      scores.at[v] = splat(kHidden);
      if (count <= 0) continue;
      next.step(shape);
      const Pixels<const float> key = rows_of(operands.key, batch, key_head, first);
      Vec score = shape.scale * (count >= kLanes ? products(features, key, kLanes, shape.depth)
                                                 : products(features, key, count, shape.depth));
      if (masked)
        mask.with_biases(batch, head, [&](auto biases) { score += biases(query, first, count); });
      scores.at[v] = first_lanes(splat(1), count) == 0 ? splat(kHidden) : score;
    }
    const Vec fading = weigh(partial, scores);
    mix(rows_of(operands.value, batch, key_head, keys.begin), keys.size(),
        reinterpret_cast<const float*>(scores.at), shape.value_depth, fading, partial.sums);
  }
};

Index workspace_size(const AttentionShape& shape, int) {
  return shape.batch * shape.heads * shape.queries * spans_of(shape) * Partial::size(shape);
}

void run(const AttentionShape& shape, const AttentionOperands& operands, const Mask& mask,
         float* workspace, Threads threads) {
  const Call call{shape, operands, mask, workspace};
  const Index groups = shape.batch * shape.key_heads, spans = call.spans;
  const Index floats = groups * shape.keys * (shape.depth + shape.value_depth);
  threads = worth(threads, floats * (kFetchWork + call.repeats * shape.queries));
  for_each_task(threads, groups * spans, [&](Index task, Index) {
    const Index batch = task / spans / shape.key_heads, key_head = task / spans % shape.key_heads;
    call.attend(batch, key_head, task % spans);
    if (spans == 1) call.merge(batch, key_head);
  });
  for (Index group = 0; spans > 1 && group < groups; ++group) {
    call.merge(group / shape.key_heads, group % shape.key_heads);
  }
}

}  // namespace

const AttentionPath kFewQueries = {workspace_size, run};

}  // namespace torchplan::TORCHPLAN_ISA
