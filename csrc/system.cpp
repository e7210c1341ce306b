// All that the core asks of the operating system.
#include <cstdio>
#include <cstring>

#include "core.h"

#if defined(__linux__)
#include <unistd.h>
#endif

namespace torchplan {
namespace {

// Bytes for one core, or zero where the system does not say, and the threads that share them.
struct Reported {
  Index first = 0, second = 0, threads = 1;
};

#if defined(__linux__)
Reported ask() {
  Reported found;
#if defined(_SC_LEVEL2_CACHE_SIZE)
  found = {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
#endif
  // The hardware threads of a core are listed as "0", or as "0,4" or "0-1".
  if (auto* file = std::fopen("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "r")) {
    char list[32] = "";
    if (std::fgets(list, sizeof list, file) && std::strpbrk(list, ",-")) found.threads = 2;
    std::fclose(file);
  }
  return found;
}
#else
Reported ask() { return {}; }
#endif

}  // namespace

Caches caches() {
  static const Caches found = [] {
    const auto [first, second, threads] = ask();
    const Index share = sizeof(float) * threads;
    return Caches{(first < 16 << 10 ? 32 << 10 : first) / share,
                  (second < 128 << 10 ? 512 << 10 : second) / share};
  }();
  return found;
}

}  // namespace torchplan
