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

// A bit of CPUID's leaf 7, subleaf 1.
bool has_later_feature(int bit) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
         __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> bit & 1);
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
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
      sets[count++] = &avx512::kKernels;
    if (has_avx2) sets[count++] = &avx2::kKernels;
#endif
    sets[count] = &baseline::kKernels;
  }
};

}  // namespace

Extensions extensions_of([[maybe_unused]] const KernelSet& set) {
#if defined(__x86_64__)
  constexpr int kAvxVnni = 4, kAvx512Bfloat16 = 5;
  if (&set == &avx512::kKernels)
    return {__builtin_cpu_supports("avx512vnni") != 0, has_later_feature(kAvx512Bfloat16)};
  if (&set == &avx2::kKernels) return {has_later_feature(kAvxVnni), false};
#endif
  return {};
}

const KernelSet* const* runnable_kernel_sets() {
  static const Runnable runnable;
  return runnable.sets;
}

}  // namespace torchplan
