// Replays one of cuDNN's convolution engines, or one of its recurrent algorithms.
#pragma once

#include <ATen/ATen.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernel.h"

namespace torchplan::cudnn {

// cudnn.e<index>, then .k<type>=<value> for each knob in rising order, then .cl for channels_last.
struct Engine {
  std::int64_t index;
  std::vector<std::pair<int, std::int64_t>> knobs;
  bool channels_last;

  static std::optional<Engine> parse(const std::string& name);
};

class Descriptor;

// An engine made ready for one 2-D or 3-D convolution. It throws Error if cuDNN refuses.
class Plan {
 public:
  // With a `profile`, which is cuDNN's JSON for a device, it needs no GPU and cannot run.
  Plan(const Problem&, const Engine&, const std::string& profile = "");

  std::int64_t workspace() const { return workspace_; }
  bool deterministic() const { return deterministic_; }
  at::Tensor run(const at::Tensor& input, const at::Tensor& weight) const;

 private:
  Sizes output_;
  bool channels_last_, deterministic_;
  std::int64_t workspace_;
  std::shared_ptr<Descriptor> plan_;
  mutable std::mutex launching_;  // not all of cuDNN's plans may be used by two threads at once
};

// Nothing unless the name is one such as "cudnn.persistent".
std::optional<Solver> recurrent_solver(const std::string& name, const Problem&);

bool allows_tf32();
at::Tensor with_bias(at::Tensor result, const at::Tensor& bias);

}  // namespace torchplan::cudnn
