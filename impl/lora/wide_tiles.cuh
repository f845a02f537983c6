#pragma once

// The products for a float32 or float64 weight, which needs every bit of its sums. A block takes a
// tile, and a thread one vector in each of eight rows, so a warp moves 512 adjacent bytes at a
// time. The operands pass through shared memory, 16 ranks at a time.

#include "assay/lora/access.cuh"

namespace assay::lora {
namespace {

constexpr int kThreadRows = 8;
constexpr int kTileRows = kThreads / kWarpSize * kThreadRows;
constexpr int kRanks = 16;

template <typename T>
constexpr int kTileColumns = kWarpSize * Vector<T>::kSize;

// What one read of shared memory fetches.
template <typename Real>
struct alignas(cuda::kVectorBytes) Group {
  static constexpr int kSize = cuda::kVectorBytes / sizeof(Real);
  Real values[kSize];
};

// Up to kRanks ranks of a tile's operands. Lanes read adjacent groups, so no banks conflict.
template <typename T>
struct Stage {
  using Real = Wide<T>;
  static constexpr int kGroup = Group<Real>::kSize;
  static constexpr int kSize = Vector<T>::kSize;

  Group<Real> left[kRanks][kTileRows / kGroup];
  Group<Real> right[kRanks][kSize / kGroup][kWarpSize];

  // Rows and columns beyond the weight repeat its last, and their sums are dropped.
  __device__ __forceinline__ void fill(const Problem& problem, int64_t row, int64_t column,
                                       int64_t rank, int ranks) {
    constexpr int kRanksEach = kRanks * kTileRows / kThreads;
    const int i = threadIdx.x % kTileRows, first = threadIdx.x / kTileRows * kRanksEach;
    Real of_row[kRanksEach];
    read(problem.left, std::min(row + i, problem.rows - 1), rank + first,
         problem.left.column_stride, ranks - first, of_row);
#pragma unroll
    for (int k = 0; k < kRanksEach; ++k) left[first + k][i / kGroup].values[i % kGroup] = of_row[k];

    constexpr int kRanksAtOnce = 8;  // More would spill registers.
#pragma unroll 1
    for (int j = threadIdx.x; j < kTileColumns<T>; j += kThreads) {
#pragma unroll 1
      for (int done = 0; done < ranks; done += kRanksAtOnce) {
        Real of_column[kRanksAtOnce];
        read(problem.right, rank + done, std::min(column + j, problem.columns - 1),
             problem.right.row_stride, ranks - done, of_column);
#pragma unroll
        for (int k = 0; k < kRanksAtOnce; ++k) {
          right[done + k][j % kSize / kGroup][j / kSize].values[j % kGroup] = of_column[k];
        }
      }
    }
  }

  __device__ __forceinline__ void accumulate(int ranks, Real (&sums)[kThreadRows][kSize]) const {
    const int lane = threadIdx.x % kWarpSize, first = threadIdx.x / kWarpSize * kThreadRows;
#pragma unroll 2
    for (int k = 0; k < ranks; ++k) {
      Group<Real> of_rows[kThreadRows / kGroup], of_columns[kSize / kGroup];
#pragma unroll
      for (int g = 0; g < kThreadRows / kGroup; ++g) of_rows[g] = left[k][first / kGroup + g];
#pragma unroll
      for (int g = 0; g < kSize / kGroup; ++g) of_columns[g] = right[k][g][lane];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          sums[i][j] = std::fma(of_rows[i / kGroup].values[i % kGroup],
                                of_columns[j / kGroup].values[j % kGroup], sums[i][j]);
        }
      }
    }
  }
};

template <typename T>
struct WideTiles {
  static constexpr int kBlocks = 3;  // The most that fit on a multiprocessor without spilling.

  WideTiles(const Problem& problem, void* /*workspace*/)
      : problem(problem),
        across(divide_up(problem.columns, kTileColumns<T>)),
        count(across * divide_up(problem.rows, kTileRows)) {}

  size_t workspace_bytes() const { return 0; }
  void prepare(cudaStream_t /*stream*/) const {}

  template <typename Finish>
  __device__ __forceinline__ void for_own_shares(Finish finish) const {
    constexpr int kSize = Vector<T>::kSize;
    __shared__ Stage<T> stage;
    for (int64_t tile = blockIdx.x; tile < count; tile += gridDim.x) {
      const int64_t top = tile / across * kTileRows, edge = tile % across * kTileColumns<T>;
      Share<T, kThreadRows> share(problem, top + threadIdx.x / kWarpSize * kThreadRows,
                                  edge + threadIdx.x % kWarpSize * kSize);
      for (int64_t rank = 0; rank < problem.rank; rank += kRanks) {
        const int ranks = static_cast<int>(std::min(int64_t{kRanks}, problem.rank - rank));
        stage.fill(problem, top, edge, rank, ranks);
        __syncthreads();
        // The error of one long running sum would show in a weight that is as wide as the sum.
        T run[kThreadRows][kSize] = {};
        stage.accumulate(ranks, run);
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
          for (int j = 0; j < kSize; ++j) share.sums[i][j] += run[i][j];
        }
        __syncthreads();
      }
      finish(share);
    }
  }

  Problem problem;
  int64_t across, count;
};

}  // namespace
}  // namespace assay::lora
