#pragma once

#include <cstdint>
#include <span>

#include "assay/kernel/dtype.h"

// The tuned kernels, on many arrays at once. All arithmetic is in double, where the square of any
// narrower value is exact and can neither overflow nor vanish.
namespace assay::grads {

// Contiguous elements, at any multiple of the element's size. It may be empty.
struct Array {
  void* data = nullptr;
  int64_t length = 0;
  DType dtype = DType::kFloat32;
  double weight = 1;  // Of its squares in a sum.
};

using Arrays = std::span<const Array>;

// Arrays are cut into pieces of this many elements, and a thread or block takes a whole piece. It
// depends on the lengths alone, so the order of a sum does too, and it grows with them, so the
// pieces' sums take little room.
inline int64_t piece_length(Arrays arrays) {
  constexpr int64_t kShortest = 1 << 15, kMostPieces = 1 << 15;
  int64_t total = 0;
  for (const Array& array : arrays) total += array.length;
  return (total / (kShortest * kMostPieces) + 1) * kShortest;
}

inline int64_t count_pieces(const Array& array, int64_t piece) {
  return (array.length + piece - 1) / piece;
}

template <typename T>
ASSAY_HOST_DEVICE inline Wide<T> scaled(Wide<T> value, double factor) {
  return static_cast<Wide<T>>(value * factor);
}

double sum_of_squares_cpu(Arrays arrays);
// The arrays must not overlap.
void scale_cpu(Arrays arrays, double factor);

// These launch on `stream`, a cudaStream_t of the current device, and neither allocate nor
// synchronise. `workspace` is uninitialised device memory, of as many doubles as
// sum_of_squares_cuda_workspace gives, and `sum` is on the device too.
int64_t sum_of_squares_cuda_workspace(Arrays arrays);
void sum_of_squares_cuda(Arrays arrays, double* workspace, double* sum, void* stream);
void scale_cuda(Arrays arrays, double factor, void* stream);

}  // namespace assay::grads
