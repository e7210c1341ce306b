// Which builds of the kernels this processor can run.
#include "core.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace torchplan {

namespace baseline {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}

namespace {

#if defined(__x86_64__)
// Older compilers have no name for it in __builtin_cpu_supports.
bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

struct Runnable {
  const KernelSet* sets[4] = {};

  Runnable() {
    int count = 0;
#if defined(__x86_64__)
    __builtin_cpu_init();
    const bool has_avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    if (has_avx2 && __builtin_cpu_supports("avx512f")) sets[count++] = &avx512::kKernels;
    if (has_avx2) sets[count++] = &avx2::kKernels;
#endif
    sets[count] = &baseline::kKernels;
  }
};

}  // namespace

const KernelSet* const* runnable_kernel_sets() {
  static const Runnable runnable;
  return runnable.sets;
}

}  // namespace torchplan
