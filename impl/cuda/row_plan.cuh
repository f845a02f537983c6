#pragma once

// How a kernel that streams through rows shares them out. A team, which is a warp or a block,
// takes a slice of a row and goes through it a batch at a time.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "assay/cuda/reduce.cuh"
#include "assay/cuda/vector.cuh"

namespace assay::cuda {

inline constexpr int kBlockThreads = 256;
// The vectors that a thread loads at once. Each resident block then has 16 KiB in flight, and a
// few on each multiprocessor cover the latency of HBM.
inline constexpr int kBatchVectors = 4;

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// kThreads threads that work on one slice of elements of type T.
template <typename T, int kThreads>
struct Team {
  static_assert(kThreads == kWarpSize || kThreads == kBlockThreads);
  static constexpr int kPerBlock = kBlockThreads / kThreads;
  // Elements from one of a thread's vectors to its next, and from one batch to the next.
  static constexpr int kSpacing = kThreads * Vector<T>::kSize;
  static constexpr int kBatch = kSpacing * kBatchVectors;

  __device__ static int64_t index() {
    return int64_t{blockIdx.x} * kPerBlock + threadIdx.x / kThreads;
  }
  __device__ static int64_t count() { return int64_t{gridDim.x} * kPerBlock; }
  __device__ static int member() { return static_cast<int>(threadIdx.x % kThreads); }

  // The result is in member 0.
  template <typename Value, typename Combine>
  __device__ static Value reduce(Value value, Combine combine) {
    if constexpr (kThreads == kWarpSize) {
      return warp_reduce(value, combine);
    } else {
      return block_reduce<kThreads>(value, combine);
    }
  }
};

struct RowPlan {
  int team_threads;
  int slices;            // Of each row; 1 when a team is a warp.
  int64_t slice_length;  // Whole batches. The last slice may hold fewer elements, but not none.
  int64_t tasks;         // Slices of all rows. Task t is slice t % slices of row t / slices.

  int64_t blocks() const { return divide_up(tasks, kBlockThreads / team_threads); }
};

// How a row is cut depends on its length alone, and so do the bits of its sums: not on the GPU, nor
// on the other rows. Rows must not be empty.
template <typename T>
RowPlan plan_rows(int64_t rows, int64_t length) {
  // Enough batches to outweigh a slice's reduction, and few enough to spread a lone row.
  constexpr int64_t kBatchesInASlice = 4, kMostSlices = 2048;
  constexpr int64_t kBatch = Team<T, kBlockThreads>::kBatch;
  if (length <= kBatch) return {kWarpSize, 1, kBatch, rows};

  const int64_t batches = divide_up(length, kBatch);
  const int64_t wanted = std::min(kMostSlices, divide_up(batches, kBatchesInASlice));
  const int64_t slice_length = divide_up(batches, wanted) * kBatch;
  const int64_t slices = divide_up(length, slice_length);
  return {kBlockThreads, static_cast<int>(slices), slice_length, rows * slices};
}

}  // namespace assay::cuda
