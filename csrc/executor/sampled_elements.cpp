// Picks the elements of a large weight that are watched in its stead.
#include <algorithm>
#include <numeric>
#include <random>

#include "watch.h"

namespace torchplan {
namespace {

constexpr Index kFewBytes = 32 << 10, kFewestLines = 64;
constexpr Index kLine = 16;  // elements

// `Bits` is as wide as an element. Every floating type is a sign, and a magnitude that sorts as an
// integer.
template <class Bits>
class Picker {
 public:
  explicit Picker(const WeightView& weight)
      : weight_(weight),
        data_(static_cast<const Bits*>(weight.data)),
        filters_(weight.sizes[0] / weight.groups),
        channels_(weight.sizes[1]) {
    for (std::size_t axis = 2; axis < weight.sizes.size(); ++axis) {
      std::vector<Index> more;
      for (const Index tap : taps_) {
        for (Index at = 0; at < weight.sizes[axis]; ++at)
          more.push_back(tap + at * weight.strides[axis]);
      }
      taps_ = more;
    }
  }

  std::vector<Index> pick() {
    for (Index group = 0; group < weight_.groups; ++group) sample(group);
    if (std::any_of(picks_.begin(), picks_.end(), [&](Index at) { return !magnitude(at); })) {
      for (Index group = 0; group < weight_.groups; ++group) add_largest(group);  // it is pruned
    }
    add_extremes();
    std::sort(picks_.begin(), picks_.end());
    picks_.erase(std::unique(picks_.begin(), picks_.end()), picks_.end());
    return picks_;
  }

 private:
  static constexpr Bits kSign = Bits(Bits(1) << (8 * sizeof(Bits) - 1));

  Bits magnitude(Index at) const { return data_[at] & Bits(~kSign); }

  Index offset(Index group, Index filter, Index channel) const {
    return (group * filters_ + filter) * weight_.strides[0] + channel * weight_.strides[1];
  }

  // Neighbouring channels are watched in one filter, so that they share a cache line.
  void sample(Index group) {
    const Index taps = Index(taps_.size());
    std::minstd_rand chance;
    const auto add = [&](Index filter, Index channel) {
      picks_.push_back(offset(group, filter % filters_, channel) + taps_[chance() % taps]);
    };
    for (Index channel = 0; channel < channels_; ++channel) add(channel * taps / kLine, channel);
    const Index end = std::max(filters_, (kFewestLines + weight_.groups - 1) / weight_.groups);
    for (Index filter = 0; filter < end; ++filter) {
      const bool met = taps <= kLine && filter <= (channels_ - 1) * taps / kLine;
      if (!met) add(filter, chance() % channels_);
    }
  }

  void add_largest(Index group) {
    std::vector<Index> largest;  // of each filter, and then of each channel
    for (Index at = 0; at < filters_; ++at) largest.push_back(offset(group, at, 0));
    for (Index at = 0; at < channels_; ++at) largest.push_back(offset(group, 0, at));
    for (Index filter = 0; filter < filters_; ++filter) {
      for (Index channel = 0; channel < channels_; ++channel) {
        for (const Index tap : taps_) {
          const Index at = offset(group, filter, channel) + tap;
          const auto meet = [&](Index& best) {
            best = magnitude(at) > magnitude(best) ? at : best;
          };
          meet(largest[filter]), meet(largest[filters_ + channel]);
        }
      }
    }
    picks_.insert(picks_.end(), largest.begin(), largest.end());
  }

  // Clipping and pruning start with the greatest, the least, and the smallest that is not zero.
  void add_extremes() {
    const int inner = weight_.strides[0] < weight_.strides[1] ? 0 : 1;
    Bits best[3] = {};
    Index found[3] = {};
    for (Index outer = 0; outer < weight_.sizes[!inner]; ++outer) {
      for (const Index tap : taps_) {
        Index at = outer * weight_.strides[!inner] + tap;
        for (Index left = weight_.sizes[inner]; left > 0; --left, at += weight_.strides[inner]) {
          const Bits bits = data_[at], ranks[] = {Bits(bits ^ kSign), bits, Bits(-magnitude(at))};
          for (int kind = 0; kind < 3; ++kind) {
            if (__builtin_expect(ranks[kind] > best[kind], 0))
              best[kind] = ranks[kind], found[kind] = at;
          }
        }
      }
    }
    picks_.insert(picks_.end(), found, found + 3);
  }

  const WeightView& weight_;
  const Bits* const data_;
  const Index filters_, channels_;  // of a group
  std::vector<Index> taps_ = {0}, picks_;
};

}  // namespace

bool is_sampled(Index bytes, Index axes) { return bytes > kFewBytes && axes >= 2; }

std::vector<Index> sampled_elements(const WeightView& weight) {
  if (weight.width == 2) return Picker<std::uint16_t>(weight).pick();
  if (weight.width == 8) return Picker<std::uint64_t>(weight).pick();
  return Picker<std::uint32_t>(weight).pick();
}

}  // namespace torchplan
