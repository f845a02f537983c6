#pragma once

#include <cstdint>

#include "assay/kernel/dtype.h"

namespace assay {

// A strided tensor of any rank, seen as `count` rows along its last dimension. Strides are in
// elements and may be 0. A row is aligned to its element type and no further.
struct Rows {
  static constexpr int kMaxRank = 6;

  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t count = 0;
  int64_t length = 0;
  int64_t step = 1;  // From one element of a row to the next.

  // The leading dimensions, innermost first, with neighbours merged where their strides allow.
  int rank = 1;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};

  template <typename T>
  ASSAY_HOST_DEVICE const T* row(int64_t index) const {
    int64_t offset = 0;
    // A constant trip count lets a GPU unroll this and keep the arrays out of local memory.
    for (int dim = 0; dim < kMaxRank; ++dim) {
      if (dim == rank - 1) {
        offset += index * strides[dim];
        break;
      }
      offset += index % sizes[dim] * strides[dim];
      index /= sizes[dim];
    }
    return static_cast<const T*>(data) + offset;
  }
};

// Rows that are `stride` elements apart, each of them contiguous.
inline Rows matrix_rows(const void* data, DType dtype, int64_t count, int64_t length,
                        int64_t stride) {
  return {data, dtype, count, length, 1, 1, {count}, {stride}};
}

}  // namespace assay
