#pragma once

// The products for a 16-bit weight, on the tensor cores: at rank 64, plain arithmetic would take
// longer than the weight's traffic. No operand is rounded. Each is the sum of three bfloat16 parts,
// and of the nine products of parts, the three that are below float32's last bit are left out.
//
// A first launch splits the operands, whatever their dtypes and strides, and stores them as the
// lanes hold them. The second then makes only 16-byte loads, and needs no shared memory or barrier.

#include <algorithm>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/mma.cuh"
#include "assay/lora/access.cuh"

namespace assay::lora {
namespace {

// A warp takes a square of the weight, and a lane one vector in each of four of its rows.
constexpr int kSide = 32, kDepth = 16, kParts = 3;

// For each group of kSide rows and then of kSide columns, each step of kDepth ranks, each part and
// each half of the group: a vector for each lane.
struct Fragments {
  uint4* data;
  int64_t row_groups, column_groups, steps;
  int parts;  // 1 where both operands are bfloat16.

  __host__ __device__ int64_t count() const { return (row_groups + column_groups) * steps * 2; }

  __device__ uint4* at(int64_t group, int64_t step, int part, int half) const {
    return data + (((group * steps + step) * parts + part) * 2 + half) * kWarpSize +
           threadIdx.x % kWarpSize;
  }
};

// Returns the leading part of `value`, which keeps the rest.
__device__ __forceinline__ uint32_t take_part(float& value) {
  BFloat16 part = narrow<BFloat16>(value);
  if (std::isinf(widen(part)) && std::isfinite(value)) --part.bits;
  value -= widen(part);
  return part.bits;
}

// Rows and columns are dealt out so that a lane's sums are neighbours in the weight. The order of
// the ranks is free, as long as both operands have the same.
__global__ void __launch_bounds__(kThreads)
    split_operands(const Problem problem, const Fragments fragments) {
  using Team = cuda::Team<float, kWarpSize>;
  constexpr int kWarps = kThreads / kWarpSize;
  const int g = Team::member() / 4, t = Team::member() % 4;
  for (int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
       task < fragments.count(); task += int64_t{gridDim.x} * kWarps) {
    const int half = static_cast<int>(task % 2);
    const int64_t step = task / 2 % fragments.steps, group = task / 2 / fragments.steps;
    const int64_t rank = step * kDepth + 4 * t, ranks = problem.rank - rank;
    float values[2][4];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int i = 2 * half + h;
      if (group < fragments.row_groups) {
        const int64_t row = std::min(group * kSide + 4 * g + i, problem.rows - 1);
        read(problem.left, row, rank, problem.left.column_stride, ranks, values[h]);
      } else {
        const int64_t column = (group - fragments.row_groups) * kSide + g / 2 * 8 + 2 * i + g % 2;
        read(problem.right, rank, std::min(column, problem.columns - 1), problem.right.row_stride,
             ranks, values[h]);
      }
    }
    const auto pair = [&](int h, int k) {
      return take_part(values[h][k]) | take_part(values[h][k + 1]) << 16;
    };
    for (int part = 0; part < fragments.parts; ++part) {
      __stwb(fragments.at(group, step, part, half),
             uint4{pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)});
    }
  }
}

template <typename T>
struct MatrixTiles {
  static constexpr int kBlocks = 3;  // The most that fit on a multiprocessor without spilling.
  static constexpr int kWarps = kThreads / kWarpSize;

  MatrixTiles(const Problem& problem, void* workspace)
      : problem(problem),
        fragments{static_cast<uint4*>(workspace), divide_up(problem.rows, kSide),
                  divide_up(problem.columns, kSide), divide_up(problem.rank, kDepth),
                  problem.left.dtype == DType::kBFloat16 && problem.right.dtype == DType::kBFloat16
                      ? 1
                      : kParts},
        across(divide_up(fragments.column_groups, kWarps)),
        // A tall tile keeps its columns' fragments in L1, but there must be enough tiles.
        height(std::clamp<int64_t>(across * fragments.row_groups / 512, 1, 8)),
        count(across * divide_up(fragments.row_groups, height)) {}

  size_t workspace_bytes() const {
    return fragments.count() * fragments.parts * kWarpSize * sizeof(uint4);
  }

  void prepare(cudaStream_t stream) const {
    cuda::launch("lora_merge_", split_operands, divide_up(fragments.count(), kWarps), kThreads,
                 stream, problem, fragments);
  }

  template <typename Finish>
  __device__ __forceinline__ void for_own_shares(Finish finish) const {
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
    for (int64_t tile = blockIdx.x; tile < count; tile += gridDim.x) {
      const int64_t columns = tile % across * kWarps + threadIdx.x / kWarpSize;
      if (columns >= fragments.column_groups) continue;
      const int64_t top = tile / across * height;
      for (int64_t rows = top; rows < std::min(top + height, fragments.row_groups); ++rows) {
        Share<T, 4> share(problem, rows * kSide + lane / 4 * 4, columns * kSide + lane % 4 * 8);
        fragments.parts == 1 ? multiply<1>(rows, fragments.row_groups + columns, share.sums)
                             : multiply<kParts>(rows, fragments.row_groups + columns, share.sums);
        finish(share);
      }
    }
  }

  Problem problem;
  Fragments fragments;
  int64_t across, height, count;

 private:
  template <int kCount>
  __device__ __forceinline__ void multiply(int64_t rows, int64_t columns,
                                           float (&sums)[4][8]) const {
#pragma unroll 1
    for (int64_t step = 0; step < fragments.steps; ++step) {
      const uint4 *of_rows = fragments.at(rows, step, 0, 0),
                  *of_columns = fragments.at(columns, step, 0, 0);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int down = quarter / 2, along = quarter % 2;
        uint4 left[kCount], right[kCount];
#pragma unroll
        for (int part = 0; part < kCount; ++part) {
          left[part] = __ldg(of_rows + (2 * part + down) * kWarpSize);
          right[part] = __ldg(of_columns + (2 * part + along) * kWarpSize);
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const cuda::Sums run = product(left, right, h);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[2 * down + i / 2][4 * along + 2 * h + i % 2] += run[i];
        }
      }
    }
  }

  // The smallest terms come first, so that only the last sum is cut off at a size that matters.
  template <int kCount>
  __device__ __forceinline__ static cuda::Sums product(const uint4 (&left)[kCount],
                                                       const uint4 (&right)[kCount], int h) {
    cuda::Sums run{};
    const auto add = [&](uint4 a, uint4 b) {
      cuda::multiply_add(run, a, h == 0 ? uint2{b.x, b.z} : uint2{b.y, b.w});
    };
    if constexpr (kCount == kParts) {
      add(left[2], right[0]), add(left[0], right[2]), add(left[1], right[1]);
      add(left[1], right[0]), add(left[0], right[1]);
      // An infinite operand has no smaller parts, and the leading ones give its right result.
#pragma unroll
      for (float& sum : run) sum = std::isfinite(sum) ? sum : 0;
    }
    add(left[0], right[0]);
    return run;
  }
};

}  // namespace
}  // namespace assay::lora
