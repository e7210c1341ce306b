// Index arithmetic, and loops over threads.
#pragma once

#include "../simd/vec.h"

namespace torchplan::TORCHPLAN_ISA {

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index clamp(Index x, Index low, Index high) { return min(max(x, low), high); }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

// Rounds up to an odd number of cache lines, so that rows this far apart use every cache set.
constexpr Index stagger(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

struct Range {
  Index begin, end;
  constexpr Index size() const { return end - begin; }
};

// The index-th of `parts` near-equal parts, cut at multiples of `unit` from the start.
constexpr Range part(Range whole, Index index, Index parts, Index unit = 1) {
  const Index units = ceil_div(whole.size(), unit);
  return {whole.begin + units * index / parts * unit,
          min(whole.begin + units * (index + 1) / parts * unit, whole.end)};
}

// The index-th piece of `length`; the last may be shorter.
constexpr Range piece(Range whole, Index index, Index length) {
  return {whole.begin + index * length, min(whole.begin + (index + 1) * length, whole.end)};
}

// How many of `left` the next group takes. The last two share theirs evenly, since a group of one
// or two cannot hide the latency of its own arithmetic.
constexpr Index next_group(Index left, Index most) {
  return left <= most ? left : min(most, ceil_div(left, 2));
}

// Calls body(at, count) for each vector of `floats`.
template <class Body>
TORCHPLAN_INLINE void for_each_vector(Index floats, Body body) {
  Index at = 0;
#pragma GCC unroll 2
  for (; at + kLanes <= floats; at += kLanes) body(at, kLanes);
  if (at < floats) body(at, floats - at);
}

// Asks for the lines of some pixels, which need not exist.
template <int Count, int Floats, class Float>
TORCHPLAN_INLINE void prefetch(Pixels<Float> pixels) {
  Strided rows{pixels.data, pixels.stride};
  TORCHPLAN_UNROLL
  for (int row = 0; row < Count; ++row) {
    const float* first = rows.next();
    TORCHPLAN_UNROLL
    for (int at = 0; at < Floats; at += kLineFloats) __builtin_prefetch(first + at);
  }
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<value>{}) for a run-time value from 1 to Max.
template <int Max, class Body>
TORCHPLAN_INLINE void with_constant(Index value, Body&& body) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, body);
  }
  body(Constant<Max>{});
}

// As many of the threads as gain from sharing some work. That is counted in multiply-adds of one
// lane, and a float that comes from beyond a core's own cache counts as kFetchWork.
constexpr Index kFetchWork = 8;
inline Threads worth(Threads threads, Index work) {
  constexpr Index kLeastWork = 64 << 10;  // a microsecond, which a fork and a join take too
  return {threads.parallel_for, int(min(threads.count, max(work / kLeastWork, 1)))};
}

// Calls body(task, worker) once for each task, and returns when all are done. No two calls with
// the same worker < threads.count overlap. Each worker starts on a run of its own, so that a band
// of an image stays in one core's cache from layer to layer, and then helps with the others'.
template <class Body>
void for_each_task(Threads threads, Index tasks, Body body) {
  constexpr Index kMostRuns = 64;
  struct Queue {
    Body& body;
    Index runs;
    struct alignas(64) {
      Index next, end;
    } run[kMostRuns];

    Queue(Body& body, Index tasks, Index runs) : body(body), runs(runs) {
      for (Index at = 0; at < runs; ++at) run[at] = {tasks * at / runs, tasks * (at + 1) / runs};
    }

    // One copy of the code, so that the compiler fuses the same products on any number of threads.
    __attribute__((noinline)) static void drain(Index worker, Index, void* context) {
      Queue& queue = *static_cast<Queue*>(context);
      for (Index step = 0; step < queue.runs; ++step) {
        auto& [next, end] = queue.run[(worker + step) % queue.runs];
        while (__atomic_load_n(&next, __ATOMIC_RELAXED) < end) {
          const Index task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
          if (task < end) queue.body(task, worker);
        }
      }
    }
  };
  const Index workers = min(threads.count, tasks);
  Queue queue(body, tasks, min(workers, kMostRuns));
  Threads::Body drain = Queue::drain;
  asm("" : "+r"(drain));  // or it would be cloned for the call below
  if (workers <= 1 || !threads.parallel_for || threads.parallel_for(0, workers, 1, drain, &queue)) {
    drain(0, 1, &queue);
  }
}

}  // namespace torchplan::TORCHPLAN_ISA
