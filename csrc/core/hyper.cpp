#include "core/hyper.h"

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

}  // namespace fastdp
