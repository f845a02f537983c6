#pragma once

// A warp's product of a 16 x 16 and a 16 x 8 matrix of bfloat16, on the tensor cores. With g for
// lane / 4 and t for lane % 4, a lane holds these, two neighbouring depths in each word:
//
//   left   rows g, g + 8, g, g + 8     at depths 2t, 2t, 2t + 8, 2t + 8
//   right  column g                    at depths 2t, 2t + 8
//   sums   rows g, g, g + 8, g + 8     at columns 2t, 2t + 1, 2t, 2t + 1
//
// The products are exact. Their float32 sums are cut off, not rounded, so keep them short.

#include <cuda_runtime.h>

#include <array>
#include <cstdint>

#include "assay/cuda/packet.cuh"
#include "assay/cuda/reduce.cuh"

namespace assay::cuda {

using Sums = std::array<float, 4>;

// For GPUs before sm_80.
__device__ __forceinline__ void multiply_add_by_shuffles(Sums& sums, uint4 left, uint2 right) {
  const unsigned row = threadIdx.x % kWarpSize / 4, column = threadIdx.x % 4 * 2;
#pragma unroll 1
  for (unsigned step = 0; step < 8; ++step) {
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      const uint32_t of_row = step < 4 ? (i < 2 ? left.x : left.y) : (i < 2 ? left.z : left.w);
      const Packet<BFloat16> a{__shfl_sync(kAllLanes, of_row, 4 * row + step % 4)};
      const Packet<BFloat16> b{
          __shfl_sync(kAllLanes, step < 4 ? right.x : right.y, 4 * (column + i % 2) + step % 4)};
      sums[i] += a.wide(0) * b.wide(0) + a.wide(1) * b.wide(1);
    }
  }
}

__device__ __forceinline__ void multiply_add(Sums& sums, uint4 left, uint2 right) {
#ifndef __CUDACC__
  emulator::multiply_add(sums, {left.x, left.y, left.z, left.w}, {right.x, right.y});
#elif __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
#else
  multiply_add_by_shuffles(sums, left, right);
#endif
}

}  // namespace assay::cuda
