#pragma once

#include <cstdint>
#include <type_traits>

#include "assay/kernel/half.h"

namespace assay::stats {

// What the kernels read in place, as values or as weights. A bool is a kUInt8.
enum class Element : uint8_t { kFloat64, kFloat32, kBFloat16, kFloat16, kUInt8, kInt32, kInt64 };

// Calls `body(T{})`, where T is the type that `element` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
ASSAY_HOST_DEVICE inline void visit_element(Element element, const Body& body) {
  if (element == Element::kFloat64) return body(double{});
  if (element == Element::kFloat32) return body(float{});
  if (element == Element::kBFloat16) return body(BFloat16{});
  if (element == Element::kFloat16) return body(Float16{});
  if (element == Element::kUInt8) return body(uint8_t{});
  if (element == Element::kInt32) return body(int32_t{});
  return body(int64_t{});
}

template <typename T>
ASSAY_HOST_DEVICE inline double to_double(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<double>(value);
  } else {
    return widen(value);
  }
}

// A tensor's elements in row-major order. Kernels share work out by that order and never by
// address, so a view and its contiguous copy give the same bits.
struct Strided {
  static constexpr int kMaxRank = 4;

  const void* data = nullptr;
  Element element = Element::kFloat32;

  // Innermost first, with neighbours merged where their strides allow. A stride may be 0.
  int rank = 1;
  int64_t sizes[kMaxRank] = {1};
  int64_t strides[kMaxRank] = {1};

  int64_t offset(int64_t index) const {
    int64_t sum = 0;
    for (int dim = 0; dim < rank - 1; ++dim) {
      sum += index % sizes[dim] * strides[dim];
      index /= sizes[dim];
    }
    return sum + index * strides[rank - 1];
  }

  // How many elements, from `index` on, lie strides[0] apart.
  int64_t run(int64_t index) const { return sizes[0] - (rank == 1 ? index : index % sizes[0]); }
};

}  // namespace assay::stats
