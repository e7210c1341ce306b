// Calls into cuDNN, which is loaded at run time, so that building needs no CUDA.
#pragma once

#include <ATen/ATen.h>
#include <dlfcn.h>
#include <torchplan/error.h>

#include <map>

namespace torchplan::cudnn {

template <class Function>
Function* find(const char* name) {
  static void* const library = dlopen("libcudnn.so.9", RTLD_NOW);
  if (!library) throw Error("libcudnn.so.9 cannot be loaded");
  const auto function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) throw Error(c10::str("this cuDNN has no ", name));
  return function;
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  if (const int status = find<int(Arguments...)>(name)(arguments...)) {
    throw Error(c10::str(
        name, " gave status ", status,
        "; an engine or algorithm holds only for the cuDNN and the GPU that it was tuned on"));
  }
}

// This thread's for the current device, on torch's current stream. It lasts as long as the process.
inline void* handle_for(at::Device device) {
  thread_local std::map<int, void*> handles;
  void*& handle = handles[device.index()];
  if (!handle) call("cudnnCreate", &handle);
  using StreamQuery = std::int32_t (*)(std::int32_t, void**);
  static const auto query =
      reinterpret_cast<StreamQuery>(dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  if (!query || query(device.index(), &stream)) throw Error("libtorch has no CUDA stream to give");
  call("cudnnSetStream", handle, stream);
  return handle;
}

inline int data_type(at::ScalarType dtype) {
  return dtype == at::kDouble ? 1 : dtype == at::kHalf ? 2 : dtype == at::kBFloat16 ? 9 : 0;
}

}  // namespace torchplan::cudnn
