#include "core/hyper.h"

#include <cmath>
#include <tuple>

namespace fastdp {

using rules::FormulaId;

bool Hyper::operator==(const Hyper& other) const {
  const auto fields = [](const Hyper& h) {
    return std::tie(h.rule, h.lr, h.weight_decay, h.momentum, h.momentum2, h.dampening, h.eps,
                    h.nesterov, h.maximize, h.amsgrad, h.decoupled, h.l1);
  };
  return fields(*this) == fields(other);
}

FormulaId Hyper::formula() const {
  switch (rule) {
    case Rule::kSgd:
      return momentum == 0 ? FormulaId::kSgd : FormulaId::kSgdMomentum;
    case Rule::kAdam:
    case Rule::kCaffeAdam:
      return amsgrad ? FormulaId::kAmsgrad : FormulaId::kAdam;
    case Rule::kCaffeSgd:
    case Rule::kCaffeNesterov:
      return FormulaId::kCaffeSgd;
    case Rule::kCaffeAdaGrad:
    case Rule::kCaffeRmsProp:
      return FormulaId::kRmsProp;
    case Rule::kCaffeAdaDelta:
      break;
  }
  return FormulaId::kAdaDelta;
}

int Hyper::states() const {
  return rules::visit_formula(formula(), [](auto f) { return decltype(f)::kStates; });
}

Scalars Hyper::scalars(double step) const {
  double rate = lr, correction = 1, take1 = 1 - momentum, keep2 = momentum2, take2 = 1 - momentum2;
  if (rule == Rule::kSgd) {
    take1 = step == 1 ? 1 : 1 - dampening;  // torch starts the buffer at the whole gradient
  } else if (rule == Rule::kAdam) {
    rate /= 1 - std::pow(momentum, step);
    correction = 1 / std::sqrt(1 - std::pow(momentum2, step));
  } else if (rule == Rule::kCaffeAdam) {
    rate *= std::sqrt(1 - std::pow(momentum2, step)) / (1 - std::pow(momentum, step));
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
