// A block takes a tile of the weight, and a thread one 16-byte vector in each of eight rows, so a
// warp moves 512 adjacent bytes at a time. The weight's loads are issued first and used last, and
// the products hide their latency. The operands pass through shared memory, 16 ranks at a time.
// Tensor cores would round float32 adapters, and at the usual ranks the job is bound by memory.

#include "assay/cuda/launch.cuh"
#include "assay/cuda/reduce.cuh"
#include "assay/cuda/vector.cuh"
#include "assay/lora/kernel.h"
#include "assay/lora/remainder.cuh"

namespace assay::lora {
namespace {

using cuda::kWarpSize;
using cuda::Vector;

constexpr int kThreads = 128;
constexpr int kThreadRows = 8;
constexpr int kTileRows = kThreads / kWarpSize * kThreadRows;
constexpr int kRanks = 16;

template <typename T>
constexpr int kTileColumns = kWarpSize * Vector<T>::kSize;

__host__ __device__ int64_t count_tiles(int64_t length, int tile) {
  return (length + tile - 1) / tile;
}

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

// `count` elements of the row remain. An unaligned or partial vector goes element by element.
template <typename T>
__device__ __forceinline__ Vector<T> load(const T* from, int64_t count) {
  constexpr int kSize = Vector<T>::kSize;
  if (count >= kSize && cuda::skew(from) == 0) {
    return bit_cast<Vector<T>>(*reinterpret_cast<const uint4*>(from));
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

template <typename T, typename Factor>
__device__ __forceinline__ Vector<T> merged(Vector<T> weights, const Wide<T>* sums, Wide<T> scale,
                                            Factor times_factor) {
  using Packet = cuda::Packet<T>;
#pragma unroll
  for (int p = 0; p < Vector<T>::kPackets; ++p) {
    Wide<T> results[Packet::kSize];
#pragma unroll
    for (int e = 0; e < Packet::kSize; ++e) {
      const int j = p * Packet::kSize + e;
      results[e] = std::fma(scale, sums[j], times_factor(weights.packets[p].wide(e), j));
    }
    weights.packets[p] = Packet::rounded(results);
  }
  return weights;
}

// Calls `finish(row, column, how many rows and columns remain, weights, sums)` for a thread's share
// of each of its block's tiles.
template <typename T, typename Finish>
__device__ __forceinline__ void for_each_tile(const Problem& problem, Finish finish) {
  using Real = Wide<T>;
  constexpr int kSize = Vector<T>::kSize;
  __shared__ Stage<T> stage;

  const int64_t across = count_tiles(problem.columns, kTileColumns<T>);
  const int64_t tiles = across * count_tiles(problem.rows, kTileRows);
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t top = tile / across * kTileRows, edge = tile % across * kTileColumns<T>;
    const int64_t row = top + threadIdx.x / kWarpSize * kThreadRows;
    const int64_t column = edge + threadIdx.x % kWarpSize * kSize;
    const int64_t count = problem.columns - column;
    const int64_t rows = count > 0 ? problem.rows - row : 0;

    Vector<T> weights[kThreadRows] = {};
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (i < rows) weights[i] = load(address<T>(problem, row + i, column), count);
    }

    Real sums[kThreadRows][kSize] = {};
    for (int64_t rank = 0; rank < problem.rank; rank += kRanks) {
      const int ranks = static_cast<int>(std::min(int64_t{kRanks}, problem.rank - rank));
      stage.fill(problem, top, edge, rank, ranks);
      __syncthreads();
      if constexpr (sizeof(T) == 2) {
        stage.accumulate(ranks, sums);
      } else {
        // The error of one long running sum would show in a weight that is as wide as the sum.
        Wide<T> run[kThreadRows][Stage<T>::kSize] = {};
        stage.accumulate(ranks, run);
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
          for (int j = 0; j < Stage<T>::kSize; ++j) sums[i][j] += run[i][j];
        }
      }
      __syncthreads();
    }
    finish(row, column, rows, count, weights, sums);
  }
}

template <typename T, bool kFactor>
__global__ void __launch_bounds__(kThreads, 3) merge_tiles(const Problem problem) {
  using Real = Wide<T>;
  for_each_tile<T>(problem, [&](int64_t row, int64_t column, int64_t rows, int64_t count,
                                const auto& weights, const auto& sums) {
    // One for each of the thread's rows, or for each of its columns.
    static_assert(Vector<T>::kSize <= kThreadRows);
    const Operand& factor = problem.factor;
    const bool by_row = factor.column_stride == 0;
    Real factors[kThreadRows];
    if constexpr (kFactor) {
      read(factor, row, column, factor.row_stride + factor.column_stride,
           by_row ? rows : std::min(count, int64_t{Vector<T>::kSize}), factors);
    }
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (i >= rows) break;
      const auto times_factor = [&](Real weight, int j) {
        return kFactor ? weight * (by_row ? factors[i] : factors[j]) : weight;
      };
      store(merged(weights[i], sums[i], static_cast<Real>(problem.scale), times_factor),
            address<T>(problem, row + i, column), count);
    }
  });
}

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <typename T>
__global__ void __launch_bounds__(kThreads, 3) find_lost(const Problem problem, uint32_t* mask) {
  for_each_tile<T>(problem, [&](int64_t row, int64_t column, int64_t rows, int64_t count,
                                const auto& weights, const auto& sums) {
    const auto scale = static_cast<Wide<T>>(problem.scale);
    const auto as_it_is = [](Wide<T> weight, int) { return weight; };
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (i >= rows) break;
      const Vector<T> undone =
          merged(merged(weights[i], sums[i], scale, as_it_is), sums[i], -scale, as_it_is);
      uint32_t lost = 0;
#pragma unroll
      for (int j = 0; j < Vector<T>::kSize; ++j) {
        const bool differs =
            bit_cast<BitsOf<T>>(undone.element(j)) != bit_cast<BitsOf<T>>(weights[i].element(j));
        lost |= static_cast<uint32_t>(differs && j < count) << j;
      }
      if (lost != 0)
        atomicOr(mask + (row + i) * mask_words(problem.columns) + column / 32, lost << column % 32);
    }
  });
}

template <typename T>
int64_t count_tiles(const Problem& problem) {
  return count_tiles(problem.rows, kTileRows) * count_tiles(problem.columns, kTileColumns<T>);
}

template <typename... Parameters>
void launch_on_rows(void (*kernel)(Parameters...), int64_t rows, void* stream,
                    const Parameters&... arguments) {
  cuda::launch("lora_merge_", kernel, count_tiles(rows, kRowsABlock), kRowThreads,
               static_cast<cudaStream_t>(stream), arguments...);
}

}  // namespace

void merge_cuda(const Problem& problem, void* stream) {
  visit_dtype(problem.dtype, [&]<typename T>(std::type_identity<T>) {
    const auto kernel =
        problem.factor.data == nullptr ? merge_tiles<T, false> : merge_tiles<T, true>;
    cuda::launch("lora_merge_", kernel, count_tiles<T>(problem), kThreads,
                 static_cast<cudaStream_t>(stream), problem);
  });
}

void find_lost_cuda(const Problem& problem, uint32_t* mask, void* stream) {
  visit_dtype(problem.dtype, [&]<typename T>(std::type_identity<T>) {
    cuda::launch("lora_merge_", find_lost<T>, count_tiles<T>(problem), kThreads,
                 static_cast<cudaStream_t>(stream), problem, mask);
  });
}

void hash_rows_cuda(const Bytes& bytes, uint32_t* hashes, void* stream) {
  launch_on_rows(hash_rows, bytes.rows, stream, bytes, hashes);
}

void count_lost_cuda(const Lost& lost, void* stream) {
  launch_on_rows(count_lost, lost.weight.rows, stream, lost);
}

void move_lost_cuda(const Lost& lost, bool back, void* stream) {
  const auto as = [&]<typename Bits>(Bits) {
    launch_on_rows(back ? move_lost<Bits, true> : move_lost<Bits, false>, lost.weight.rows, stream,
                   lost);
  };
  lost.element_bytes == 2   ? as(uint16_t{})
  : lost.element_bytes == 4 ? as(uint32_t{})
                            : as(uint64_t{});
}

}  // namespace assay::lora
