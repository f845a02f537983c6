#pragma once

// Reductions whose tree depends on the number of threads alone, so they repeat bit for bit.
// `combine(a, b)` always gets the value of the lower threads as `a`.

#include <cuda_runtime.h>

#include <bit>
#include <cstdint>

namespace assay::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = ~0U;

// __shfl_down_sync for any trivially copyable type made of 32-bit words.
template <class T>
__device__ __forceinline__ T shuffle_down(const T& value, int distance) {
  struct Words {
    uint32_t word[sizeof(T) / 4];
  };
  auto words = std::bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = __shfl_down_sync(kAllLanes, word, distance);
  return std::bit_cast<T>(words);
}

// Combines the values of the first kLanes lanes, in lane 0. The whole warp must call it.
template <int kLanes = kWarpSize, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
  static_assert(std::has_single_bit(unsigned{kLanes}) && kLanes <= kWarpSize);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, shuffle_down(value, distance));
  }
  return value;
}

// Combines the values of a block of kThreads, in thread 0. The whole block must call it, and may
// call it again at once.
template <int kThreads, class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  static_assert(kThreads % kWarpSize == 0);
  constexpr int kWarps = kThreads / kWarpSize;
  // Bytes, because a __shared__ variable cannot have a constructor.
  struct alignas(T) Slot {
    unsigned char bytes[sizeof(T)];
  };
  __shared__ Slot slots[kWarps];

  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarpSize == 0) slots[threadIdx.x / kWarpSize] = std::bit_cast<Slot>(value);
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    value = warp_reduce<kWarps>(std::bit_cast<T>(slots[threadIdx.x % kWarps]), combine);
  }
  __syncthreads();
  return value;
}

}  // namespace assay::cuda
