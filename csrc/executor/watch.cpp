#include "watch.h"

#include <atomic>

namespace torchplan {

bool all_unchanged(const std::vector<Watch>& watches, Threads threads) {
  constexpr Index kFewLines = 1024;  // which one thread reads in the time that others take to start
  struct Job {
    const std::vector<Watch>& watches;
    Index workers;
    std::atomic<bool> changed{false};
  };
  // Large and small weights alternate along a model, so each worker takes every nth run of them.
  const Threads::Body check = [](Index begin, Index end, void* context) {
    Job& job = *static_cast<Job*>(context);
    for (std::size_t at = 0; at < job.watches.size(); ++at) {
      const Index worker = at / 7 % job.workers;
      if (at + 14 < job.watches.size()) job.watches[at + 14].prefetch();
      if (worker >= begin && worker < end && !job.watches[at].unchanged()) job.changed = true;
    }
  };
  Index lines = 0;
  for (const Watch& watch : watches) lines += watch.lines();
  Job job{watches, threads.count};
  if (lines < kFewLines || !threads.parallel_for ||
      threads.parallel_for(0, job.workers, 1, check, &job)) {
    check(0, job.workers, &job);
  }
  return !job.changed;
}

}  // namespace torchplan
