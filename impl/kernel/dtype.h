#pragma once

#include <cstdint>
#include <type_traits>

#include "assay/kernel/half.h"

namespace assay {

enum class DType : uint8_t { kFloat64, kFloat32, kBFloat16, kFloat16 };

// Calls `body(std::type_identity<T>{})`, where T is the element type that `dtype` names.
template <typename Body>
decltype(auto) visit_dtype(DType dtype, Body&& body) {
  if (dtype == DType::kFloat64) return body(std::type_identity<double>{});
  if (dtype == DType::kFloat32) return body(std::type_identity<float>{});
  if (dtype == DType::kBFloat16) return body(std::type_identity<BFloat16>{});
  return body(std::type_identity<Float16>{});
}

// Single elements of an array whose type is known only at run time. These suit per-row values,
// which are too few to deserve a kernel for each type.
template <typename Real>
ASSAY_HOST_DEVICE inline Real load_element(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat64) return static_cast<Real>(static_cast<const double*>(data)[index]);
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == DType::kBFloat16) return widen(static_cast<const BFloat16*>(data)[index]);
  return widen(static_cast<const Float16*>(data)[index]);
}

template <typename Real>
ASSAY_HOST_DEVICE inline void store_element(void* data, DType dtype, int64_t index, Real value) {
  if (dtype == DType::kFloat64) {
    static_cast<double*>(data)[index] = value;
  } else if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = static_cast<float>(value);
  } else if (dtype == DType::kBFloat16) {
    static_cast<BFloat16*>(data)[index] = narrow<BFloat16>(static_cast<float>(value));
  } else {
    static_cast<Float16*>(data)[index] = narrow<Float16>(static_cast<float>(value));
  }
}

}  // namespace assay
