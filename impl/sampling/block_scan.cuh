#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "assay/cuda/reduce.cuh"

namespace assay::sampling {

// The sum of the values of the lanes below this one, and in `through` with this one's.
template <typename Number>
__device__ __forceinline__ Number sum_of_lower_lanes(Number value, Number& through) {
  const unsigned lane = threadIdx.x % cuda::kWarpSize;
#pragma unroll
  for (unsigned distance = 1; distance < cuda::kWarpSize; distance *= 2) {
    const Number lower = __shfl_sync(cuda::kAllLanes, value, (lane - distance) % cuda::kWarpSize);
    if (lane >= distance) value += lower;
  }
  through = value;
  const Number before = __shfl_sync(cuda::kAllLanes, value, (lane - 1) % cuda::kWarpSize);
  return lane == 0 ? 0 : before;
}

// The sum of the values of the threads below this one, in an order that depends on kThreads alone.
// The whole block must call it, and may call it again at once.
template <int kThreads, typename Number>
__device__ __forceinline__ Number sum_of_lower_threads(Number value) {
  constexpr unsigned kWarps = kThreads / cuda::kWarpSize;
  __shared__ Number warps[kWarps];
  const unsigned lane = threadIdx.x % cuda::kWarpSize;
  const unsigned warp = threadIdx.x / cuda::kWarpSize;

  Number through;
  const Number in_warp = sum_of_lower_lanes(value, through);
  if (lane == cuda::kWarpSize - 1) warps[warp] = through;
  __syncthreads();
  if (warp == 0) {
    const Number before = sum_of_lower_lanes<Number>(lane < kWarps ? warps[lane] : 0, through);
    if (lane < kWarps) warps[lane] = before;
  }
  __syncthreads();
  const Number sum = warps[warp] + in_warp;
  __syncthreads();
  return sum;
}

// Gives every thread the value of the one thread that `has` it.
template <typename Value>
__device__ __forceinline__ Value broadcast(const Value& value, bool has) {
  // Bytes, because a __shared__ variable cannot have a constructor.
  struct alignas(Value) Slot {
    unsigned char bytes[sizeof(Value)];
  };
  __shared__ Slot slot;
  if (has) slot = std::bit_cast<Slot>(value);
  __syncthreads();
  const auto shared = std::bit_cast<Value>(slot);
  __syncthreads();
  return shared;
}

}  // namespace assay::sampling
