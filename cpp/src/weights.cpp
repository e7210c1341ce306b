#include "weights.h"

#include <algorithm>

namespace torchplan {

at::Tensor PackedWeights::get(const Kernel& kernel, const at::Tensor& weight, std::int64_t groups) {
  constexpr std::size_t kMostForms = 4;
  if (!kernel.pack) return weight;
  const void* const data = weight.const_data_ptr();
  const std::int64_t version = weight.is_inference() ? 0 : weight._version();
  const auto is_its = [&](const Entry& entry) {
    return entry.owner._unsafe_get_target() == weight.unsafeGetTensorImpl() &&
           entry.packing == kernel.packing;
  };
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, is_its);
  if (found != entries_.end() && found->data == data && found->version == version &&
      weight.strides() == found->strides && found->watch.unchanged({nullptr, 1})) {
    return found->packed;
  }
  std::erase_if(entries_,
                [&](const Entry& entry) { return entry.owner.expired() || is_its(entry); });
  if (entries_.size() >= kMostForms) entries_.erase(entries_.begin());

  const Sizes strides = weight.strides().vec();
  const Index width = weight.element_size();
  Sizes sample;
  if (!reads_all_ && !weight.is_inference() && is_sampled(weight.nbytes(), weight.dim()))
    sample = sampled_elements({data, width, weight.sizes().vec(), strides, groups});
  Index span = 1;
  for (Index axis = 0; axis < weight.dim(); ++axis) span += (weight.size(axis) - 1) * strides[axis];
  const Watch watch = sample.empty() ? Watch(kernels(), data, width, nullptr, span)
                                     : Watch(kernels(), data, width, sample.data(), sample.size());
  entries_.push_back({decltype(Entry::owner)(weight.getIntrusivePtr()), kernel.packing, data,
                      version, strides, std::move(sample), watch, kernel.pack(weight)});
  return entries_.back().packed;
}

void PackedWeights::clear() {
  const std::lock_guard lock(mutex_);
  entries_.clear();
}

}  // namespace torchplan
