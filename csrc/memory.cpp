// Helpers that gain nothing from vectors.
#include <algorithm>
#include <cstring>

#include "core.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace torchplan {

std::uint64_t checksum_at(const void* data, Index width, const Index* offsets, Index count) {
  const char* bytes = static_cast<const char*>(data);
  const auto fold = [&](auto element) {
    constexpr Index kAhead = 24;  // each is a miss in every cache, and in the TLB
    std::uint64_t sum = 0;
    for (Index i = 0; i < std::min(kAhead, count); ++i)
      __builtin_prefetch(bytes + offsets[i] * width);
    for (Index i = 0; i < count; ++i) {
      __builtin_prefetch(bytes + offsets[std::min(i + kAhead, count - 1)] * width);
      std::memcpy(&element, bytes + offsets[i] * width, sizeof element);
      sum = ((sum << 23 | sum >> 41) ^ element) * 0x9E3779B97F4A7C15u;
    }
    return sum;
  };
  if (width == 8) return fold(std::uint64_t{});
  if (width == 4) return fold(std::uint32_t{});
  return width == 2 ? fold(std::uint16_t{}) : fold(std::uint8_t{});
}

namespace {

bool flush_here(bool on) {
#if defined(__x86_64__)
  constexpr unsigned kBits = 0x8040;  // results, and operands
  const unsigned state = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(on ? state | kBits : state & ~kBits);
  return state & kBits;
#elif defined(__aarch64__)
  constexpr std::uint64_t kBits = 1 << 24;
  std::uint64_t state;
  asm volatile("mrs %0, fpcr" : "=r"(state));
  asm volatile("msr fpcr, %0" : : "r"(on ? state | kBits : state & ~kBits));
  return state & kBits;
#else
  return on;
#endif
}

}  // namespace

bool flush_denormals(bool on, Threads threads) {
  const bool before = flush_here(on);
  if (threads.parallel_for && threads.count > 1) {
    const Threads::Body set = [](Index, Index, void* on) { flush_here(*static_cast<bool*>(on)); };
    threads.parallel_for(0, threads.count, 1, set, &on);
  }
  return before;
}

void evict(const void* data, Index bytes) {
  constexpr Index kLine = 64;
  [[maybe_unused]] const char* first = static_cast<const char*>(data);
#if defined(__x86_64__)
  static const bool has_clflushopt = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b >> 23 & 1);
  }();
  for (Index at = 0; at < bytes; at += kLine) {
    if (has_clflushopt) {
      asm volatile("clflushopt %0" : : "m"(first[at]));
    } else {
      asm volatile("clflush %0" : : "m"(first[at]));
    }
  }
  asm volatile("mfence" : : : "memory");
#elif defined(__aarch64__)
  for (Index at = 0; at < bytes; at += kLine) asm volatile("dc civac, %0" : : "r"(first + at));
  asm volatile("dsb ish" : : : "memory");
#endif
}

}  // namespace torchplan
