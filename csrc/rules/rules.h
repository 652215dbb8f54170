// The per-element maths of every update, written once for CPU and CUDA.
//
// T is float on CUDA and a vector of floats on CPUs. It needs + - * /, construction from a float,
// and the functions square_root, larger and sign_of. Both builds turn off fused multiply-add, so
// every kernel gives the same bits and replicas on unlike machines stay identical.
#pragma once

#include <math.h>

#include "rules/scalars.h"

namespace fastdp::rules {

FASTDP_INLINE float square_root(float x) { return sqrtf(x); }
// A NaN in `next` wins, so that it is not hidden.
FASTDP_INLINE float larger(float old, float next) { return next < old ? old : next; }
FASTDP_INLINE float sign_of(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : 0.0f; }

// Each rule advances its kStates values in `h` and returns what to subtract from the weight.

struct Sgd {
  static constexpr int kStates = 0;
  template <class T>
  static FASTDP_INLINE T change(const Scalars& s, T g, T*) {
    return s.rate * g;
  }
};

struct SgdMomentum {
  static constexpr int kStates = 1;
  template <class T>
  static FASTDP_INLINE T change(const Scalars& s, T g, T* h) {
    h[0] = s.keep1 * h[0] + s.take1 * g;
    return s.rate * (s.nesterov ? g + s.keep1 * h[0] : h[0]);
  }
};

// Also Caffe's Adam, which differs only in where the bias corrections go.
template <bool kAmsgrad>
struct Adam {
  static constexpr int kStates = kAmsgrad ? 3 : 2;
  template <class T>
  static FASTDP_INLINE T change(const Scalars& s, T g, T* h) {
    h[0] = h[0] + s.take1 * (g - h[0]);
    h[1] = s.keep2 * h[1] + s.take2 * g * g;
    if constexpr (kAmsgrad) h[2] = larger(h[2], h[1]);
    return s.rate * h[0] / (square_root(h[kStates - 1]) * s.correction + s.eps);
  }
};

// Unlike torch's, this history includes the rate, so a drop in the rate takes effect gradually.
struct CaffeSgd {
  static constexpr int kStates = 1;
  template <class T>
  static FASTDP_INLINE T change(const Scalars& s, T g, T* h) {
    const T old = h[0];
    h[0] = s.keep1 * old + s.rate * g;
    return s.nesterov ? (1.0f + s.keep1) * h[0] - s.keep1 * old : h[0];
  }
};

// Also AdaGrad, which is this with keep2 = take2 = 1.
struct RmsProp {
  static constexpr int kStates = 1;
  template <class T>
  static FASTDP_INLINE T change(const Scalars& s, T g, T* h) {
    h[0] = s.keep2 * h[0] + s.take2 * g * g;
    return s.rate * g / (square_root(h[0]) + s.eps);
  }
};

struct AdaDelta {
  static constexpr int kStates = 2;
  template <class T>
  static FASTDP_INLINE T change(const Scalars& s, T g, T* h) {
    h[0] = s.keep1 * h[0] + s.take1 * g * g;
    const T step = g * square_root((h[1] + s.eps) / (h[0] + s.eps));
    h[1] = s.keep1 * h[1] + s.take1 * step * step;
    return s.rate * step;
  }
};

// Decays, applies the rule and returns the new weight. `g` is the averaged, scaled gradient.
template <class Formula, class T>
FASTDP_INLINE T updated(const Scalars& s, T w, T g, T* h) {
  g = s.sign * g;
  if (s.decay != 0.0f) g = g + s.decay * (s.l1 ? sign_of(w) : w);
  return s.shrink * w - Formula::change(s, g, h);
}

enum class FormulaId { kSgd, kSgdMomentum, kAdam, kAmsgrad, kCaffeSgd, kRmsProp, kAdaDelta };
inline constexpr int kFormulas = static_cast<int>(FormulaId::kAdaDelta) + 1;

// Calls visit(Formula{}) for the formula that `id` names. Host only.
template <class Visitor>
auto visit_formula(FormulaId id, Visitor&& visit) {
  switch (id) {
    case FormulaId::kSgd:
      return visit(Sgd{});
    case FormulaId::kSgdMomentum:
      return visit(SgdMomentum{});
    case FormulaId::kAdam:
      return visit(Adam<false>{});
    case FormulaId::kAmsgrad:
      return visit(Adam<true>{});
    case FormulaId::kCaffeSgd:
      return visit(CaffeSgd{});
    case FormulaId::kRmsProp:
      return visit(RmsProp{});
    case FormulaId::kAdaDelta:
      break;
  }
  return visit(AdaDelta{});
}

}  // namespace fastdp::rules
