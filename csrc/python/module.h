// What the parts of the extension share. Addresses arrive as integers; torchplan vouches for them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core.h"
#include "step.h"

namespace torchplan {

namespace nb = nanobind;

using Address = std::uintptr_t;
using Pair = std::array<Index, 2>;
using Parts = std::vector<std::pair<Address, Index>>;  // images, and their channels

// For binding arguments that cannot be None, and that can.
inline const auto arg = nb::arg();
inline const auto maybe = nb::arg().none();

inline Threads::ParallelFor borrowed_parallel_for = nullptr;

inline Threads team(int count) { return {borrowed_parallel_for, count}; }
inline float* floats(Address address) { return reinterpret_cast<float*>(address); }
inline Extent extent(Pair pair) { return {pair[0], pair[1]}; }

inline const float* present(Address address) {
  if (!address) throw nb::value_error("a tensor has no memory");
  return floats(address);
}

inline std::vector<Source> sources_of(const Parts& parts) {
  std::vector<Source> sources;
  for (const auto& [address, channels] : parts) sources.push_back({present(address), channels});
  return sources;
}

// Sources and a step, as a kernel reads them. Both must outlive it.
class Input {
 public:
  Input(const std::vector<Source>& sources, const Step* step)
      : step_(step ? step->view() : Pointwise{}),
        gather_{sources.data(), Index(sources.size()), step ? &step_ : nullptr} {}
  Input(const Input&) = delete;

  const float* first() const { return gather_.sources[0].data; }
  const Gather& gather() const { return gather_; }
  const Gather* if_gathered() const {
    return gather_.step || gather_.count > 1 ? &gather_ : nullptr;
  }

 private:
  const Pointwise step_;
  const Gather gather_;
};

struct Conv {
  const ConvKernel* kernel;
  ConvShape shape;
  Schedule schedule;

  // Threads that share a block each read a panel once, so they can pack it as they go.
  bool packs_by_panel() const { return kernel->panel_size && schedule.shared; }
  Index unpacked_size(int threads) const {
    return packs_by_panel() ? threads * kernel->panel_size(shape) : kernel->packed_size(shape);
  }
};

struct Gradient {
  const GradientKernel* kernel;
  ConvShape shape;
  Schedule schedule;
};

using Strides = std::array<Index, 4>;

inline Filters filters_at(Address address, Strides strides) {
  return {present(address), strides[0], strides[1], strides[2], strides[3]};
}

void bind_training(nb::module_&);
void bind_kernels(nb::module_&);
void bind_attention(nb::module_&);
void bind_programs(nb::module_&);
void bind_guards(nb::module_&);

}  // namespace torchplan
