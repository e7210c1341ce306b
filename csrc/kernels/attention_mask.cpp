// Finds the keys that a mask hides, and those that it leaves alone.
#include "attention.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// Models hide keys with the lowest float too. Floats this low are 1e31 apart, so no score makes up
// for such a bias, and the key weighs nothing beside any key above the limit.
constexpr float kFaint = -1e38f;

// Tests of one element of a mask, or of a vector of them. A NaN passes none.
template <class Element>
struct Tests {
  static constexpr auto hidden = [](auto flag) { return flag == 0; };
  static constexpr auto faint = hidden;
  static constexpr auto clear = [](auto flag) { return flag != 0; };
};
template <>
struct Tests<float> {
  static constexpr auto hidden = [](auto bias) { return bias == kHidden; };
  static constexpr auto faint = [](auto bias) { return bias <= kFaint; };
  static constexpr auto clear = [](auto bias) { return bias == 0; };
};

constexpr Index kChunkBytes = 16;

template <class Element, class Test>
TORCHPLAN_INLINE bool chunk_passes(const Element* from, Test test) {
  typedef Element Chunk __attribute__((vector_size(kChunkBytes)));
  typedef std::uint64_t Halves __attribute__((vector_size(kChunkBytes)));
  Chunk chunk;
  __builtin_memcpy(&chunk, from, sizeof chunk);
  const Halves passed = (Halves)test(chunk);
  return !~(passed[0] & passed[1]);
}

// The keys that are left without the first ones that pass a test, and without the last ones.
template <class Element, class Test>
TORCHPLAN_INLINE Range trim_front(const Element* row, Range keys, Test test) {
  constexpr Index kChunk = kChunkBytes / sizeof(Element);
  while (keys.size() >= kChunk && chunk_passes(row + keys.begin, test)) keys.begin += kChunk;
  while (keys.size() > 0 && test(row[keys.begin])) ++keys.begin;
  return keys;
}
template <class Element, class Test>
TORCHPLAN_INLINE Range trim_back(const Element* row, Range keys, Test test) {
  constexpr Index kChunk = kChunkBytes / sizeof(Element);
  while (keys.size() >= kChunk && chunk_passes(row + keys.end - kChunk, test)) keys.end -= kChunk;
  while (keys.size() > 0 && test(row[keys.end - 1])) --keys.end;
  return keys;
}

template <class Element>
Sight sight_of_row(const Element* row, Range keys) {
  using Is = Tests<Element>;
  const Range seen = trim_back(row, trim_front(row, keys, Is::faint), Is::faint);
  if (seen.size()) return {seen, {seen.begin, trim_front(row, seen, Is::clear).begin}, false};
  const Range rest = trim_front(row, keys, Is::hidden);
  return {rest, {}, rest.size() > 0};
}

Sight joined(const Sight& a, const Sight& b) {
  const Range both = {min(a.seen.begin, b.seen.begin), max(a.seen.end, b.seen.end)};
  const Range seen = !a.seen.size() ? b.seen : !b.seen.size() ? a.seen : both;
  return {seen, overlap(a.clear, b.clear), a.faint || b.faint};
}

template <class Element>
bool all_faint(Pixels<const Element> rows, Range queries, Range keys) {
  for (Index query = queries.begin; query < queries.end; ++query) {
    const Element* row = rows.data + query * rows.stride;
    if (trim_front(row, keys, Tests<Element>::faint).size()) return false;
  }
  return true;
}

Range keys_of(const AttentionShape& shape, Index query) {
  return {0, shape.causal ? min(query + 1, shape.keys) : shape.keys};
}

}  // namespace

Index Mask::workspace_size(const AttentionShape& shape) {
  const Index sights = shape.batch * shape.heads * ceil_div(shape.queries, kPanelWidth);
  return round_up(sights * sizeof(Sight) / sizeof(float), kLineFloats);
}

Mask::Mask(const AttentionShape& shape, const AttentionOperands& operands, Threads threads)
    : shape_(shape), bias_(operands.bias) {
  const auto& [flags, batch, head, position] = operands.allowed;
  allowed_ = {reinterpret_cast<const Flag*>(flags), batch, head, position};
  if (flags || bias_.data) sights_.data = reinterpret_cast<Sight*>(operands.workspace);
  if (flags) survey(allowed_, threads);
  if (bias_.data) survey(bias_, threads);
}

template <class Element>
void Mask::survey(Heads<const Element> mask, Threads threads) {
  const Index batch = mask.batch ? shape_.batch : 1, heads = mask.head ? shape_.heads : 1;
  const Index queries = mask.position || shape_.causal ? shape_.queries : 1;
  const Index panels = ceil_div(queries, kPanelWidth);
  sights_ = {sights_.data, batch > 1 ? heads * panels : 0, heads > 1 ? panels : 0, panels > 1};

  const Index work = batch * heads * queries * shape_.keys * sizeof(Element);
  for_each_task(worth(threads, work), batch * heads * panels, [&](Index task, Index) {
    const auto [data, stride] = rows_of(mask, task / panels / heads, task / panels % heads);
    const Range rows = piece({0, queries}, task % panels, kPanelWidth);
    Sight sight = {{}, {0, shape_.keys}, false};
    for (Index row = rows.begin; row < rows.end; ++row) {
      sight = joined(sight, sight_of_row(data + row * stride, keys_of(shape_, row)));
    }
    sights_.data[task] = sight;
  });
}

Sight Mask::sight(Index batch, Index head, Index panel) const {
  if (sights_.data) return *rows_of(sights_, batch, head, panel).data;
  const Range queries = piece({0, shape_.queries}, panel, kPanelWidth);
  return {keys_of(shape_, queries.end - 1), keys_of(shape_, queries.begin), false};
}

bool Mask::empties(Index batch, Index head, Range queries, Range keys, const Sight& sight) const {
  if (sight.faint || overlap(keys, sight.clear).size() > 0) return false;
  if (allowed_.data) return all_faint(rows_of(allowed_, batch, head), queries, keys);
  return bias_.data && all_faint(rows_of(bias_, batch, head), queries, keys);
}

}  // namespace torchplan::TORCHPLAN_ISA
