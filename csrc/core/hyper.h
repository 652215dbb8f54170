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
  FASTDP_INLINE Scalars scalars(double step) const;
};

FASTDP_INLINE Scalars Hyper::scalars(double step) const {
  double rate = lr, correction = 1, take1 = 1 - momentum, keep2 = momentum2, take2 = 1 - momentum2;
  if (rule == Rule::kSgd) {
    take1 = step == 1 ? 1 : 1 - dampening;  // torch starts the buffer at the whole gradient
  } else if (rule == Rule::kAdam) {
    rate /= 1 - pow(momentum, step);
    correction = 1 / sqrt(1 - pow(momentum2, step));
  } else if (rule == Rule::kCaffeAdam) {
    rate *= sqrt(1 - pow(momentum2, step)) / (1 - pow(momentum, step));
  } else if (rule == Rule::kCaffeAdaGrad) {
    keep2 = take2 = 1;
  }
  Scalars s{};
  s.rate = static_cast<float>(rate);
  s.sign = maximize ? -1.0f : 1.0f;
  s.decay = static_cast<float>(decoupled ? 0 : weight_decay);
  s.shrink = static_cast<float>(decoupled ? 1 - lr * weight_decay : 1);
  s.keep1 = static_cast<float>(momentum);
  s.take1 = static_cast<float>(take1);
  s.keep2 = static_cast<float>(keep2);
  s.take2 = static_cast<float>(take2);
  s.eps = static_cast<float>(eps);
  s.correction = static_cast<float>(correction);
  s.nesterov = nesterov || rule == Rule::kCaffeNesterov;
  s.l1 = l1;
  return s;
}

}  // namespace fastdp
