// Trials: checks and times candidates on one problem, with the real weights and a made-up input.
#pragma once

#include "kernel.h"
#include "plan_file.h"
#include "weights.h"

namespace torchplan {

struct Entrant {
  std::string name;
  Solver solver;
  std::shared_ptr<PackedWeights> packed = std::make_shared<PackedWeights>();
  double seconds = INFINITY;
};

class Trials {
 public:
  // The problem and the constraints must outlive it.
  Trials(const Problem&, const Constraints&, const Tensors& operands, bool channels_last);

  // Throws Error, with the reason alone, unless the constraints let it in and it is right.
  Entrant admit(const std::string& name);

  // The members of a family that are. All, if it has no name.
  std::vector<Entrant> admitted(const std::string& family);
  const std::string& reasons() const { return reasons_; }  // why the others are not

  Entrant fastest(std::vector<Entrant>) const;

 private:
  double error_of(const Entrant&);
  double time(const Entrant&) const;

  const Problem& problem_;
  const Constraints& constraints_;
  Tensors operands_, expected_;
  bool channels_last_;
  std::string reasons_;
};

}  // namespace torchplan
