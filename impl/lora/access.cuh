#pragma once

// A thread's reads of the operands, and of its share of the weight.

#include "assay/cuda/reduce.cuh"
#include "assay/cuda/row_plan.cuh"
#include "assay/cuda/vector.cuh"
#include "assay/lora/kernel.h"

namespace assay::lora {
namespace {

using cuda::divide_up;
using cuda::kWarpSize;
using cuda::Vector;

constexpr int kThreads = 128;

template <typename Stored, typename Real, int kCount>
__device__ __forceinline__ void read_as(const void* data, int64_t first, int64_t step,
                                        int64_t count, Real (&to)[kCount]) {
  Stored stored[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    stored[i] = i < count ? static_cast<const Stored*>(data)[first + i * step] : Stored{};
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) to[i] = static_cast<Real>(widen(stored[i]));
}

// Reads up to `count` elements from (row, column) on, `step` apart, and fills `to` up with zeros.
// The dtype is tested once for all: a branch at each element would make its load wait for the last.
template <typename Real, int kCount>
__device__ __forceinline__ void read(const Operand& from, int64_t row, int64_t column, int64_t step,
                                     int64_t count, Real (&to)[kCount]) {
  const int64_t first = row * from.row_stride + column * from.column_stride;
  if (from.dtype == DType::kFloat32) return read_as<float>(from.data, first, step, count, to);
  if (from.dtype == DType::kBFloat16) return read_as<BFloat16>(from.data, first, step, count, to);
  if (from.dtype == DType::kFloat16) return read_as<Float16>(from.data, first, step, count, to);
  read_as<double>(from.data, first, step, count, to);
}

// `count` elements of the row remain. An unaligned or partial vector goes element by element.
template <typename T>
__device__ __forceinline__ Vector<T> load(const T* from, int64_t count) {
  constexpr int kSize = Vector<T>::kSize;
  if (count >= kSize && cuda::skew(from) == 0) {
    return bit_cast<Vector<T>>(__ldca(reinterpret_cast<const uint4*>(from)));
  }
  T elements[kSize];
#pragma unroll
  for (int j = 0; j < kSize; ++j) elements[j] = j < count ? from[j] : T{};
  Vector<T> vector;
#pragma unroll
  for (int p = 0; p < Vector<T>::kPackets; ++p) {
    vector.packets[p] = cuda::Packet<T>::of(elements + p * cuda::Packet<T>::kSize);
  }
  return vector;
}

template <typename T>
__device__ __forceinline__ void store(const Vector<T>& vector, T* to, int64_t count) {
  if (count >= Vector<T>::kSize && cuda::skew(to) == 0) {
    return __stwb(reinterpret_cast<uint4*>(to), bit_cast<uint4>(vector));
  }
#pragma unroll
  for (int j = 0; j < Vector<T>::kSize; ++j) {
    if (j < count) to[j] = vector.element(j);
  }
}

template <typename T>
__device__ T* address(const Problem& problem, int64_t row, int64_t column) {
  return static_cast<T*>(problem.weight) + row * problem.row_stride + column;
}

// One vector in each of kRows neighbouring rows, and the sums of products that belong to them.
template <typename T, int kRows>
struct Share {
  __device__ __forceinline__ Share(const Problem& problem, int64_t row, int64_t column)
      : row(row),
        column(column),
        columns(problem.columns - column),
        rows(columns > 0 ? problem.rows - row : 0) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i < rows) weights[i] = load(address<T>(problem, row + i, column), columns);
    }
  }

  int64_t row, column;
  int64_t columns, rows;  // How many the weight has from there on.
  Vector<T> weights[kRows] = {};
  Wide<T> sums[kRows][Vector<T>::kSize] = {};
};

}  // namespace
}  // namespace assay::lora
