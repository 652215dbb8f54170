// Element types, as run-time values and as C++ types.
#pragma once

#include <cstdint>

namespace fastdp {

// kByte stands for any other type. Such a parameter is compared across ranks but never updated.
enum class DType { kFloat32, kBFloat16, kFloat16, kByte };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

constexpr int64_t size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kByte ? 1 : 2;
}

// How gradients that belong to fp32 weights are stored while they travel, unless they are encoded.
enum class Compression { kNone, kBFloat16, kFloat16 };

constexpr DType stored_as(DType dtype, Compression compression) {
  if (compression == Compression::kNone) return dtype;
  return compression == Compression::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

// Calls visit(Element{}) for a floating-point dtype.
template <class Visitor>
auto visit_dtype(DType dtype, Visitor&& visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(float{});
}

// Calls visit(Weight{}, State{}). The two differ exactly when there is an fp32 master.
template <class Visitor>
auto visit_precision(DType dtype, bool master, Visitor&& visit) {
  return visit_dtype(
      dtype, [&](auto weight) { return master ? visit(weight, float{}) : visit(weight, weight); });
}

}  // namespace fastdp
