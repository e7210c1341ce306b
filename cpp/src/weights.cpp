#include "weights.h"

#include <algorithm>
#include <random>

namespace torchplan {
namespace {

constexpr std::size_t kFewBytes = 32 << 10;
constexpr std::int64_t kFewestWitnesses = 64;

// None, where all values must be read: a zero would not show that its filter was scaled.
Sizes witnesses_of(const at::Tensor& weight) {
  if (weight.nbytes() <= kFewBytes || weight.is_inference()) return {};
  Sizes offsets(std::max({weight.size(0), weight.size(1), kFewestWitnesses}));
  std::minstd_rand chance;
  for (std::int64_t at = 0; at < std::ssize(offsets); ++at) {
    for (std::int64_t axis = weight.dim() - 1; axis >= 0; --axis) {
      const std::int64_t pick = axis < 2 ? at : std::int64_t(chance());
      offsets[at] += pick % weight.size(axis) * weight.stride(axis);
    }
  }
  std::ranges::sort(offsets);
  const at::Tensor values = weight.as_strided({offsets.back() + 1}, {1}).take(at::tensor(offsets));
  return values.all().item<bool>() ? offsets : Sizes();
}

std::uint64_t checksum_of(const at::Tensor& weight, const Sizes& witnesses) {
  const void* data = weight.const_data_ptr();
  if (!witnesses.empty())
    return checksum_at(data, weight.element_size(), witnesses.data(), std::ssize(witnesses));
  std::int64_t span = 1;
  for (std::int64_t axis = 0; axis < weight.dim(); ++axis)
    span += (weight.size(axis) - 1) * weight.stride(axis);
  return (*runnable_kernel_sets())->checksum(data, span * weight.element_size());
}

}  // namespace

at::Tensor PackedWeights::get(const Kernel& kernel, const at::Tensor& weight, bool in_full) {
  if (!kernel.pack) return weight;
  const std::int64_t version = weight.is_inference() ? 0 : weight._version();
  const auto is_its = [&](const Entry& entry) {
    return entry.owner._unsafe_get_target() == weight.unsafeGetTensorImpl();
  };
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, is_its);
  if (found != entries_.end() && found->data == weight.const_data_ptr() &&
      found->version == version && weight.strides() == found->strides &&
      found->checksum == checksum_of(weight, found->witnesses)) {
    return found->packed;
  }
  std::erase_if(entries_,
                [&](const Entry& entry) { return entry.owner.expired() || is_its(entry); });
  const Sizes witnesses = in_full ? Sizes() : witnesses_of(weight);
  entries_.push_back({decltype(Entry::owner)(weight.getIntrusivePtr()), weight.const_data_ptr(),
                      version, weight.strides().vec(), witnesses, checksum_of(weight, witnesses),
                      kernel.pack(weight)});
  return entries_.back().packed;
}

void PackedWeights::clear() {
  const std::lock_guard lock(mutex_);
  entries_.clear();
}

}  // namespace torchplan
