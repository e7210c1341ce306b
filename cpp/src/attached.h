// Keeps what was made from a package's constant for just as long as the package keeps that.
#pragma once

#include <ATen/ATen.h>

#include <memory>
#include <mutex>

namespace torchplan {

// The one that `make()` gave at the first call for this tensor's memory. libtorch tells nobody when
// a package is unloaded, so it goes into the memory's own deleter.
template <class Made, class Make>
Made& attached_to(const at::Tensor& tensor, Make make) {
  struct Owner {
    c10::DataPtr memory;
    std::unique_ptr<Made> made;

    static void destroy(void* self) { delete static_cast<Owner*>(self); }
  };
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const c10::Storage& storage = tensor.storage();
  Owner* owner = storage.data_ptr().cast_context<Owner>(Owner::destroy);
  if (!owner) {
    owner = new Owner{{}, make()};
    owner->memory =
        storage.set_data_ptr({storage.data_ptr().get(), owner, Owner::destroy, storage.device()});
  }
  return *owner->made;
}

}  // namespace torchplan
