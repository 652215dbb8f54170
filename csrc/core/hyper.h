// A parameter group's settings, and the kernel coefficients that follow from them.
#pragma once

#include "rules/rules.h"

namespace fastdp {

enum class Rule {
  kSgd,
  kAdam,
  kCaffeSgd,
  kCaffeNesterov,
  kCaffeAdaGrad,
  kCaffeRmsProp,
  kCaffeAdaDelta,
  kCaffeAdam,
};

struct Hyper {
  Rule rule = Rule::kSgd;
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;   // also Adam's beta1 and AdaDelta's rho
  double momentum2 = 0;  // Adam's beta2 and RMSProp's decay
  double dampening = 0;
  double eps = 0;
  bool nesterov = false;
  bool maximize = false;
  bool amsgrad = false;
  bool decoupled = false;  // AdamW's decay
  bool l1 = false;

  bool operator==(const Hyper& other) const;
  // The other rules ask at most whether a step is the first.
  bool counts_steps() const { return rule == Rule::kAdam || rule == Rule::kCaffeAdam; }
  rules::FormulaId formula() const;
  int states() const;
  // For a parameter's `step`th update, counting from 1.
  Scalars scalars(double step) const;
};

}  // namespace fastdp
