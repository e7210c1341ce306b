// Linear layers by one level of Strassen's algorithm: seven products for eight.
//
//   [a b] [e f]   two neighbouring rows, times two neighbouring panels, with a chunk of the in
//   [c d] [g h]   channels cut in halves
//
// The sums of weights are formed on the way from the plain panels, so they take no memory. See
// Huang, Smith, Henry and van de Geijn, "Strassen's Algorithm Reloaded", 2016.
//
// The rows of a pair may have nothing to do with each other. So each is scaled by a power of two to
// below 2, and its errors follow its own size. What is not finite goes the plain way.
#include "product.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

using Sign = Factor::Sign;

enum Quarter { kE, kF, kG, kH };
struct Term {
  Quarter first;
  Sign sign = Sign::kNone;
  Quarter second = kE;
};

constexpr int kProducts = 7;
constexpr Term kWeights[kProducts] = {{kF, Sign::kMinus, kH}, {kE},
                                      {kG, Sign::kMinus, kE}, {kH},
                                      {kE, Sign::kPlus, kF},  {kG, Sign::kPlus, kH},
                                      {kE, Sign::kPlus, kH}};
constexpr Index kDeepest = kPanelWidth > 16 ? 192 : 384;  // of a chunk's half

// The biased exponent of the largest of whole vectors, or 0 if all are zero.
std::int32_t exponent_of(const float* row, Index floats) {
  IntVec most = {};
  for (Index at = 0; at < floats; at += kLanes) {
    const IntVec size = (IntVec)load(row + at) & 0x7fffffff;
    most = size > most ? size : most;
  }
  std::int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = most[lane] > largest ? most[lane] : largest;
  return max(largest >> 23, largest > 0);
}

Vec with_exponent(std::int32_t biased) { return (Vec)(IntVec{} + (biased << 23)); }

// A block of rows in a thread's scratch. A row alone at the end pairs with itself.
//
//   the plain method's floats
//   scales   [pair][2]
//   sums     [product][pair][kPanelWidth]
//   inputs   [chunk][product][pair][in channel of the chunk's half]
class Pairs {
 public:
  static Index floats(Index rows, Index depth) {
    const Index pairs = ceil_div(rows, 2);
    return plain_floats(depth) + stagger(2 * pairs) + kProducts * pairs * (kPanelWidth + depth / 2);
  }

  Pairs(const Strip& strip, float* scratch)
      : strip_(strip),
        pairs_(ceil_div(strip.rows.size(), 2)),
        half_(strip.depth() / 2),
        chunks_(ceil_div(half_, kDeepest)),
        spare_(scratch),
        scales_(spare_ + plain_floats(strip.depth())),
        sums_(scales_ + stagger(2 * pairs_)),
        inputs_(sums_ + kProducts * pairs_ * kPanelWidth) {}

  // Gives false if a row cannot be scaled.
  bool transform_inputs() const {
    for (Index pair = 0; pair < pairs_; ++pair) {
      const float* rows[2];
      Vec factors[2];
      for (int side = 0; side < 2; ++side) {
        rows[side] =
            strip_.inputs(min(strip_.rows.begin + 2 * pair + side, strip_.rows.end - 1)).data;
        const std::int32_t exponent = exponent_of(rows[side], strip_.depth());
        if (exponent >= 254) return false;
        scales_[2 * pair + side] = with_exponent(exponent)[0];
        factors[side] = with_exponent(254 - exponent);
      }
      for (Index index = 0; index < chunks_; ++index) {
        const Range chunk = chunk_at(index);
        const Index size = chunk.size(), stride = pairs_ * size;
        const float *upper = rows[0] + 2 * chunk.begin, *lower = rows[1] + 2 * chunk.begin;
        float* to = inputs_of(chunk, 0) + pair * size;
        for (Index at = 0; at < size; at += kLanes) {
          const Vec a = load(upper + at) * factors[0], b = load(upper + size + at) * factors[0];
          const Vec c = load(lower + at) * factors[1], d = load(lower + size + at) * factors[1];
          const Vec values[kProducts] = {a, c + d, d, a + b, c - a, b - d, a + d};
          Strided<float> points{to + at, stride};
          TORCHPLAN_UNROLL
          for (const Vec& value : values) store(points.next(), value);
        }
      }
    }
    return true;
  }

  void multiply_all() const {
    for (Index index = 0; index < chunks_; ++index) {
      const Range chunk = chunk_at(index);
      for (int product = 0; product < kProducts; ++product) {
        const auto [first, sign, second] = kWeights[product];
        const Factor factor = {strip_.packed().form(), weights_of(chunk, first), sign,
                               weights_of(chunk, second)};
        Pass pass = {pairs_,   chunk.size(), {inputs_of(chunk, product), chunk.size()},
                     factor,   spare_,       sums_ + product * pairs_ * kPanelWidth,
                     index > 0};
        look_ahead(pass, index, product);
        multiply(pass);
      }
    }
  }

  void transform_outputs() const {
    const ConvOperands& operands = strip_.operands;
    const Index out = strip_.outs.begin;
    const bool in_registers =
        strip_.finishes_in_registers() && strip_.outs.size() == 2 * kPanelWidth;
    for (Index group = 0; group * kTileRows < pairs_; ++group) {
      const Range rows = piece(strip_.rows, group, 2 * kTileRows);
      Index row = rows.begin;
      for (; in_registers && row + 1 < rows.end; row += 2) {
        Vec results[2][2 * kTileVecs];
        combine(row, results);
        finish_tile(results, operands.epilogue, out, Lanes(kLanes), residual_at(operands, row, out),
                    output_at(operands, row, out));
      }
      const Range rest = {row, rows.end};
      for (; row < rows.end; row += 2) {
        RegisterTile<2, 2 * kTileVecs> tile;
        combine(row, tile.sum);
        tile.write(spare_ + (row - rest.begin) * 2 * kPanelWidth, 2 * kPanelWidth);
      }
      if (rest.size()) strip_.finish(rest, strip_.outs, {spare_, 2 * kPanelWidth});
    }
  }

 private:
  // In channels of its first half, counted as if there were no second halves.
  Range chunk_at(Index index) const { return part({0, half_}, index, chunks_, kLanes); }

  float* inputs_of(Range chunk, int product) const {
    return inputs_ + pairs_ * (kProducts * chunk.begin + product * chunk.size());
  }

  const float* weights_of(Range chunk, Quarter quarter, Index strips_on = 0) const {
    return strip_.packed().at(strip_.panels.begin + 2 * strips_on + quarter % 2,
                              2 * chunk.begin + quarter / 2 * chunk.size());
  }

  // A chunk's last four passes each fetch a quarter of the next chunk's weights, and the strip's
  // last four a quarter of the outputs.
  void look_ahead(Pass& pass, Index index, int product) const {
    const bool last = index + 1 == chunks_;
    if (!last || product + 1 < kProducts) pass.input_rows += kTileRows;
    if (product < 3) return;
    const Quarter quarter = Quarter(product - 3);
    if (!last || strip_.packed().has(strip_.panels.end + 1)) {
      const Range next = chunk_at(last ? 0 : index + 1);
      pass.next_weights = weights_of(next, quarter, last);
      pass.next_floats = next.size() * row_floats(strip_.packed().form());
    }
    if (last) {
      strip_.expect(pass, strip_.rows.begin + quarter / 2,
                    strip_.outs.begin + quarter % 2 * kPanelWidth);
      pass.residual.stride *= 2, pass.output.stride *= 2;
    }
  }

  TORCHPLAN_INLINE void combine(Index upper_row, Vec (&to)[2][2 * kTileVecs]) const {
    const Index at = upper_row - strip_.rows.begin;
    const Vec upper = splat(scales_[at]), lower = splat(scales_[at + 1]);
    TORCHPLAN_UNROLL
    for (int v = 0; v < kTileVecs; ++v) {
      Strided<const float> points{sums_ + at * (kPanelWidth / 2) + v * kLanes,
                                  pairs_ * kPanelWidth};
      Vec m[kProducts];
      TORCHPLAN_UNROLL
      for (Vec& product : m) product = load(points.next());
      to[0][v] = (m[6] + m[2] - m[3] + m[5]) * upper, to[0][kTileVecs + v] = (m[0] + m[3]) * upper;
      to[1][v] = (m[1] + m[2]) * lower, to[1][kTileVecs + v] = (m[6] - m[1] + m[0] + m[4]) * lower;
    }
  }

  const Strip& strip_;
  const Index pairs_, half_, chunks_;
  float *const spare_, *const scales_, *const sums_, *const inputs_;
};

// The note is the end of the block that is transformed, or its negative if that was given up.
void multiply_in_pairs(const Strip& strip, Scratch scratch) {
  if (strip.panels.size() < 2 || !strip.packed().are_tame())
    return multiply_plainly(strip, scratch);
  const Pairs pairs(strip, scratch.floats);
  const Index end = strip.rows.end;
  if (*scratch.note != end && *scratch.note != -end)
    *scratch.note = pairs.transform_inputs() ? end : -end;
  if (*scratch.note < 0) return multiply_plainly(strip, scratch);
  pairs.multiply_all();
  pairs.transform_outputs();
}

}  // namespace

// Taller blocks form the weights' sums less often. Their inputs come from the third cache anyway.
Method strassen_method(const ConvShape& shape) {
  constexpr Index kFewestRows = 48, kFewestChannels = 192;
  const Index rows = rows_of(shape), depth = shape.in_channels;
  const bool pays = rows >= kFewestRows && min(depth, shape.out_channels) >= kFewestChannels;
  if (!pays || depth % (2 * kLanes)) return plain_method(shape);
  const Index blocks = ceil_div(rows, clamp(3 * caches().second / depth, 132, 264));
  return {blocks, 2, 2, Pairs::floats(ceil_div(rows, blocks), depth), multiply_in_pairs};
}

}  // namespace torchplan::TORCHPLAN_ISA
