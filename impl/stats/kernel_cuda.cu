// A thread takes eight neighbouring elements at a time, in vector loads where the layout allows,
// and adds them to sums of its own. Each block leaves one summary. Every block of the whitening
// kernel merges those for itself, which saves a launch and needs no atomics.

#include <algorithm>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/reduce.cuh"
#include "assay/cuda/vector.cuh"
#include "assay/stats/advantages_kernel.h"
#include "assay/stats/chunk.cuh"
#include "assay/stats/kernel.h"

namespace assay::stats {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = kThreads * kChunk;
// Enough to fill an H100. It is fixed, so that every GPU sums in the same order.
constexpr int64_t kMaxBlocks = 1024;
// The most blocks that fit on a multiprocessor without spilling registers.
constexpr int kSummaryBlocks = 3;
constexpr int kWhiteningBlocks = 4;

__device__ int64_t first_index() { return int64_t{blockIdx.x} * kTile + threadIdx.x * kChunk; }
__device__ int64_t grid_step() { return int64_t{gridDim.x} * kTile; }

// Sums of the distances from a pivot, which is the mean of at least half the weight so far. It is
// then within one standard deviation of the mean of all, so nothing large cancels. It moves only
// when the weight has doubled, so most chunks cost no division.
class RunningSums {
 public:
  // Overwrites `values`.
  __device__ __forceinline__ void add(double (&values)[kChunk], const double (&weights)[kChunk]) {
    double added = 0, sum = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (weights[i] == 0) values[i] = 0;  // A product would let a masked NaN through.
      added += weights[i] < 0 ? NAN : weights[i];
      sum += weights[i] * values[i];
    }
    if (added == 0) return;
    const double count = count_ + added;
    sum_ += sum;
    if (!(count <= 2 * count_at_pivot_ && std::isfinite(sum_))) move_pivot(count);

    double distances = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const double distance = values[i] - pivot_;
      const double weighted = weights[i] * distance;
      distances += weighted;
      squares += weighted * distance;
    }
    count_ = count;
    distances_ += distances;
    squares_ += squares;
  }

  __device__ Moments moments() const { return moments_about(pivot_, count_, distances_, squares_); }

 private:
  __device__ __forceinline__ void move_pivot(double count) {
    const double pivot = sum_ / count, shift = pivot_ - pivot;
    const double distances = distances_ + count_ * shift;
    squares_ += (distances_ + distances) * shift;
    distances_ = distances;
    pivot_ = pivot;
    count_at_pivot_ = count;
  }

  double count_ = 0;
  double count_at_pivot_ = 0;
  double sum_ = 0;
  double pivot_ = 0;
  double distances_ = 0;
  double squares_ = 0;
};

// The result is in thread 0.
__device__ Moments merge_threads(const Moments& mine) {
  return cuda::block_reduce<kThreads>(
      mine, [](const Moments& a, const Moments& b) { return merge(a, b); });
}

__device__ Moments merge_in_block(Parts parts) {
  Moments mine;
  for (int64_t i = threadIdx.x; i < parts.count; i += kThreads) mine = merge(mine, parts.data[i]);
  return merge_threads(mine);
}

template <bool kWeighted>
__global__ void __launch_bounds__(kThreads, kSummaryBlocks)
    summarize_tiles(const Chunked of_values, const Chunked of_weights, Moments* parts) {
  RunningSums sums;
  for (int64_t first = first_index(); first < of_values.length; first += grid_step()) {
    const Chunk chunk(of_values, first);
    double weights[kChunk];
    if constexpr (kWeighted) {
      Chunk(of_weights, first).widen(weights);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) weights[i] = i < of_values.length - first ? 1 : 0;
    }
    double values[kChunk];
    chunk.widen(values);
    sums.add(values, weights);
  }
  const Moments mine = merge_threads(sums.moments());
  if (threadIdx.x == 0) parts[blockIdx.x] = mine;
}

__global__ void __launch_bounds__(kThreads) merge_parts(Parts parts, Moments* merged) {
  const Moments moments = merge_in_block(parts);
  if (threadIdx.x == 0) *merged = moments;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kWhiteningBlocks)
    whiten_tiles(const WhitenArgs args, const Chunked of_values) {
  using Vector = cuda::Vector<T>;
  using Packet = cuda::Packet<T>;
  __shared__ Whitening shared;
  const Moments moments = merge_in_block(args.parts);
  if (threadIdx.x == 0) shared = whitening_for(moments, args.shift_mean);
  __syncthreads();
  const Whitening whitening = shared;

  const cuda::VectorWriter<T> writer(static_cast<T*>(args.out), args.length);
  for (int64_t first = first_index(); first < args.length; first += grid_step()) {
    double values[kChunk];
    Chunk(of_values, first).widen(values);
    Wide<T> results[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const double whitened = (values[i] - whitening.mean) * whitening.scale + whitening.shift;
      results[i] = whitening.counted ? static_cast<Wide<T>>(whitened) : 0;
    }
    Vector vectors[kChunk / Vector::kSize];
#pragma unroll
    for (int i = 0; i < kChunk; i += Packet::kSize) {
      vectors[i / Vector::kSize].packets[i % Vector::kSize / Packet::kSize] =
          Packet::rounded(results + i);
    }
    writer.template write<Vector::kSize>(first, vectors);
  }
}

constexpr int kGroupThreads = 64;

template <typename T>
__global__ void __launch_bounds__(kGroupThreads, 2) normalize_groups(const AdvantageArgs args) {
  for (int64_t task = int64_t{blockIdx.x} * kGroupThreads + threadIdx.x; task < args.tasks();
       task += int64_t{gridDim.x} * kGroupThreads) {
    normalize_group<T>(args, task);
  }
}

}  // namespace

int64_t part_count_cuda(int64_t length) {
  return std::clamp<int64_t>((length + kTile - 1) / kTile, 1, kMaxBlocks);
}

void summarize_cuda(const Sample& sample, Moments* parts, void* stream) {
  const auto kernel =
      sample.weights.data == nullptr ? summarize_tiles<false> : summarize_tiles<true>;
  cuda::launch("moments", kernel, part_count_cuda(sample.length), kThreads,
               static_cast<cudaStream_t>(stream), Chunked(sample.values, sample.length),
               Chunked(sample.weights, sample.length), parts);
}

void merge_cuda(Parts parts, Moments* merged, void* stream) {
  cuda::launch("moments", merge_parts, 1, kThreads, static_cast<cudaStream_t>(stream), parts,
               merged);
}

void whiten_cuda(const WhitenArgs& args, void* stream) {
  visit_dtype(args.dtype, [&]<typename T>(std::type_identity<T>) {
    cuda::launch("whiten", whiten_tiles<T>, part_count_cuda(args.length), kThreads,
                 static_cast<cudaStream_t>(stream), args, Chunked(args.values, args.length));
  });
}

void advantages_cuda(const AdvantageArgs& args, void* stream) {
  visit_dtype(args.dtype, [&]<typename T>(std::type_identity<T>) {
    cuda::launch("group_advantages", normalize_groups<T>,
                 (args.tasks() + kGroupThreads - 1) / kGroupThreads, kGroupThreads,
                 static_cast<cudaStream_t>(stream), args);
  });
}

}  // namespace assay::stats
