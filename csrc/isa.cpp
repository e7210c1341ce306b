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
// Read from CPUID, since __builtin_cpu_supports needs a runtime library that Windows lacks.
struct Features {
  bool avx2 = false, avx512 = false, avx_vnni = false, avx512_vnni = false, avx512_bfloat16 = false;

  Features() {
    const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
      return;
    // The registers that the operating system saves when it switches threads.
    constexpr unsigned kYmm = 0x06, kZmm = 0xe0;
    asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!all(saved, kYmm) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
    avx2 = b & bit_AVX2;
    avx512 = avx2 && all(saved, kZmm) && all(b, bit_AVX512F | bit_AVX512BW);
    avx512_vnni = c & bit_AVX512VNNI;
    if (a < 1 || !__get_cpuid_count(7, 1, &a, &b, &c, &d)) return;
    avx_vnni = a >> 4 & 1;  // older compilers have no names for these two
    avx512_bfloat16 = a >> 5 & 1;
  }
};

const Features& features() {
  static const Features found;
  return found;
}
#endif

struct Runnable {
  const KernelSet* sets[4] = {};

  Runnable() {
    int count = 0;
#if defined(__x86_64__)
    if (features().avx512) sets[count++] = &avx512::kKernels;
    if (features().avx2) sets[count++] = &avx2::kKernels;
#endif
    sets[count] = &baseline::kKernels;
  }
};

}  // namespace

Extensions extensions_of([[maybe_unused]] const KernelSet& set) {
#if defined(__x86_64__)
  if (&set == &avx512::kKernels) return {features().avx512_vnni, features().avx512_bfloat16};
  if (&set == &avx2::kKernels) return {features().avx_vnni, false};
#endif
  return {};
}

const KernelSet* const* runnable_kernel_sets() {
  static const Runnable runnable;
  return runnable.sets;
}

}  // namespace torchplan
