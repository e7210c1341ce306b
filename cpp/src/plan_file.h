// What a plan file says about forward calls. Keys that are unknown here are skipped.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "problem.h"

namespace torchplan {

struct Rules {
  std::optional<bool> deterministic;
  std::optional<std::int64_t> max_workspace;
  std::optional<double> tolerance;
  std::optional<std::vector<std::string>> exclude;
};

// All that the plan has for one problem in one layer. Empty names stand for none.
struct Constraints {
  std::string choice, pin, gradient_pin;
  Rules rules;
  std::optional<std::int64_t> room;  // bytes that a memory limit leaves
};

class PlanFile {
 public:
  PlanFile() = default;
  explicit PlanFile(const std::string& path);

  const std::string& on_miss() const { return on_miss_; }
  bool reads_all_weights() const { return reads_all_weights_; }
  void pin(const std::string& layer, const std::string& candidate);
  Constraints constraints(const std::string& layer, const Problem&, bool channels_last,
                          bool training) const;

 private:
  struct Choice {
    std::string candidate;
    Problem problem;
    bool channels_last, changing_weights;
  };
  struct Pin {
    std::string candidate, direction, op;
  };
  struct Layer {
    Sizes weight;
    std::vector<Choice> choices;
    std::vector<Pin> pins;
    std::map<std::string, Rules> rules;  // by operation, or "*"
  };

  static Layer layer_from(const Json&);

  std::string on_miss_ = "tune";
  bool reads_all_weights_ = false;
  Rules rules_;
  std::map<std::string, Layer> layers_;
  std::vector<std::pair<std::string, Pin>> later_pins_;  // with the layers that they are for
};

}  // namespace torchplan
