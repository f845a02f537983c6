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
  uint32_t salt = 0;  // The number of its first run in a sketch.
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

// A sketch is the plain sum of squares, and then a random projection of the elements on kSlots
// numbers. The distance between two projections estimates that between the arrays. Each run of
// kSlots elements is added to the slots with a factor of its own, of mean 0 and variance 1.
inline constexpr int kSlots = 16, kSketchLength = 1 + kSlots;
inline constexpr uint32_t kRunMultipliers[] = {0x2C1B3C6D, 0x297A2D39};
inline constexpr double kRunScale = 1.7320508075688772 * 0x1p-31;

// The factor of a run, over kRunScale.
ASSAY_HOST_DEVICE inline double run_factor(uint32_t run) {
  constexpr uint32_t kFirst = kRunMultipliers[0], kSecond = kRunMultipliers[1];
  const uint32_t spread = run * kFirst;
  return static_cast<int32_t>((spread ^ spread >> 15) * kSecond);
}

double sum_of_squares_cpu(Arrays arrays);
void sketch_cpu(Arrays arrays, double* sketch);
// The arrays must not overlap.
void scale_cpu(Arrays arrays, double factor);

// These launch on `stream`, a cudaStream_t of the current device, and neither allocate nor
// synchronise. `workspace` is uninitialised device memory, of as many doubles as
// sum_of_squares_cuda_workspace gives, or kSketchLength times that for a sketch. The result is on
// the device too.
int64_t sum_of_squares_cuda_workspace(Arrays arrays);
void sum_of_squares_cuda(Arrays arrays, double* workspace, double* sum, void* stream);
void sketch_cuda(Arrays arrays, double* workspace, double* sketch, void* stream);
void scale_cuda(Arrays arrays, double factor, void* stream);

// Part of the table in cuda/kernels.h.
struct CudaKernels {
  decltype(&sum_of_squares_cuda_workspace) sum_of_squares_workspace =
      &sum_of_squares_cuda_workspace;
  decltype(&sum_of_squares_cuda) sum_of_squares = &sum_of_squares_cuda;
  decltype(&sketch_cuda) sketch = &sketch_cuda;
  decltype(&scale_cuda) scale = &scale_cuda;
};

}  // namespace assay::grads
