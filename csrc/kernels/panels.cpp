#include "panels.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

constexpr std::int32_t kInfinite = 0x7f800000, kLargestHalf = 0x477fe000, kLeastHalf = 0x38800000;
constexpr std::int32_t kLeastTame = (127 - 64) << 23, kLargestTame = (127 + 64) << 23;

struct Findings {
  IntVec changed = {};  // not zero where packing has changed a weight
  IntVec largest = {};  // as the bits of a float with no sign
};

bool any(IntVec lanes) {
  std::int32_t all = 0;
  for (int lane = 0; lane < kLanes; ++lane) all |= lanes[lane];
  return all;
}

void raise_if(bool condition, bool& flag) {
  if (condition) __atomic_store_n(&flag, true, __ATOMIC_RELAXED);
}

// Right for those that a float16 holds. A NaN stays one.
TORCHPLAN_INLINE Halves to_halves(Vec x, IntVec& changed) {
  const IntVec size = (IntVec)x & 0x7fffffff;
  const Vec shifted = (Vec)size + 0.5f;  // whose last place is that of a denormal
  const IntVec lost = size < kLeastHalf ? (IntVec)(shifted - 0.5f) ^ size : size & 0x1fff;
  const IntVec is_finite = (IntVec)(size < kInfinite), is_nan = (IntVec)(size > kInfinite);
  changed |= size > kLargestHalf ? is_finite : lost;
  IntVec half = size < kLeastHalf ? (IntVec)shifted & 0x3ff : (size >> 13) - (112 << 10);
  half = is_finite ? half : 0x7c00 | (is_nan & 0x200);
  return __builtin_convertvector(half | ((IntVec)x >> 16 & 0x8000), Halves);
}

template <Form Kind>
TORCHPLAN_INLINE void write_row(const Vec (&row)[kTileVecs], float* to, Findings& found) {
  TORCHPLAN_UNROLL
  for (int v = 0; v < kTileVecs; ++v) {
    const IntVec size = (IntVec)row[v] & 0x7fffffff;
    found.largest = size > found.largest ? size : found.largest;
    if constexpr (Kind == Form::kFloat) {
      store(to + v * kLanes, row[v]);
    } else if constexpr (Kind == Form::kHalf) {
      *reinterpret_cast<Halves*>(to + v * kLanes / 2) = to_halves(row[v], found.changed);
    } else {
      found.changed |= (IntVec)row[v] & 0xffff;
      if (v % 2) store(to + v / 2 * kLanes, (Vec)((Bits)row[v] | (Bits)row[v - 1] >> 16));
    }
  }
}

// rows[in][out] for up to kLanes in channels of one panel.
void read_weights(Filters filters, Range ins, Range outs, Vec (&rows)[kLanes][kTileVecs]) {
  const Index across = filters.out_stride, down = filters.in_stride;
  for (int v = 0; v < kTileVecs; ++v) {
    const Range some = piece(outs, v, kLanes);
    const float* corner = filters.data + some.begin * across + ins.begin * down;
    if (down == 1 && ins.size() == kLanes && some.size() == kLanes) {
      Vec square[kLanes];
      TORCHPLAN_UNROLL
      for (int out = 0; out < kLanes; ++out) square[out] = load(corner + out * across);
      transpose_square(square);
      TORCHPLAN_UNROLL
      for (int in = 0; in < kLanes; ++in) rows[in][v] = square[in];
    } else {
      for (Index in = 0; in < ins.size(); ++in)
        rows[in][v] = some.size() > 0 ? gather(corner + in * down, across, some.size()) : Vec{};
    }
  }
}

Index size_as(Form form, const ConvShape& shape) {
  return kLineFloats + Panels::count(shape) * shape.in_channels * row_floats(form);
}

}  // namespace

// Gives up soon after the first weight that would change.
template <Form Kind>
bool Panels::pack_as(const ConvShape& shape, Filters filters, float* packed, Threads threads) {
  const Index depth = shape.in_channels, panels = count(shape);
  // Transposed weights are read for several panels at a time, in runs of a few cache lines.
  const Index together = filters.in_stride == 1 ? 1 : 256 / kPanelWidth;
  bool changed = false, sizable = false, huge = false;
  const Threads team = worth(threads, kFetchWork * size_as(Kind, shape));
  for_each_task(team, ceil_div(panels, together), [&](Index task, Index) {
    if (__atomic_load_n(&changed, __ATOMIC_RELAXED)) return;
    const Range mine = piece({0, panels}, task, together);
    Findings found;
    for (Index first = 0; first < depth; first += kLanes) {
      const Range ins = {first, min(first + kLanes, depth)};
      for (Index panel = mine.begin; panel < mine.end; ++panel) {
        Vec rows[kLanes][kTileVecs];
        read_weights(filters, ins, piece({0, shape.out_channels}, panel, kPanelWidth), rows);
        float* to = packed + kLineFloats + (panel * depth + first) * row_floats(Kind);
        for (Index in = 0; in < ins.size(); ++in)
          write_row<Kind>(rows[in], to + in * row_floats(Kind), found);
      }
      if (Kind != Form::kFloat && first == 0 && any(found.changed)) break;
    }
    raise_if(any(found.changed), changed);
    raise_if(any(found.largest >= kLeastTame), sizable);
    raise_if(any(found.largest > kLargestTame), huge);
  });
  const Header header = {Kind, sizable && !huge};
  __builtin_memset(packed, 0, kLineFloats * sizeof(float));
  __builtin_memcpy(packed, &header, sizeof header);
  return !changed;
}

Index Panels::packed_size(const ConvShape& shape) { return size_as(Form::kFloat, shape); }
Index Panels::narrow_size(const ConvShape& shape) { return size_as(Form::kHalf, shape); }

void Panels::pack(const ConvShape& shape, Filters filters, float* packed, Threads threads) {
  pack_as<Form::kFloat>(shape, filters, packed, threads);
}

bool Panels::pack_narrow(const ConvShape& shape, Filters filters, float* packed, Threads threads) {
  return pack_as<Form::kBfloat>(shape, filters, packed, threads) ||
         pack_as<Form::kHalf>(shape, filters, packed, threads);
}

}  // namespace torchplan::TORCHPLAN_ISA
