// A thread takes eight neighbouring elements at a time, in vector loads where the layout allows,
// and runs the two-pass algorithm on them in registers. Each block leaves one summary. Every block
// of the whitening kernel merges those for itself, which saves a launch and needs no atomics.

#include <algorithm>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/reduce.cuh"
#include "assay/stats/kernel.h"

namespace assay::stats {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 8;
constexpr int kTile = kThreads * kChunk;
// Enough to fill an H100. It is fixed, so that every GPU sums in the same order.
constexpr int64_t kMaxBlocks = 1024;

template <typename T>
struct alignas(sizeof(T) == 1 ? kChunk : 16) Chunk {
  T elements[kChunk];
};

__device__ int64_t first_index() { return int64_t{blockIdx.x} * kTile + threadIdx.x * kChunk; }
__device__ int64_t grid_step() { return int64_t{gridDim.x} * kTile; }

// Elements from `length` on read as 0.
__device__ __forceinline__ void read_chunk(const Strided& from, int64_t first, int64_t length,
                                           double (&to)[kChunk]) {
  if (from.run(first) >= kChunk) {
    const int64_t offset = from.offset(first);
    const int64_t step = from.strides[0];
    visit_element(from.element, [&]<typename T>(T) {
      const T* data = static_cast<const T*>(from.data) + offset;
      Chunk<T> chunk;
      if (step == 1 && reinterpret_cast<uintptr_t>(data) % alignof(Chunk<T>) == 0) {
        chunk = *reinterpret_cast<const Chunk<T>*>(data);
      } else {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) chunk.elements[i] = data[i * step];
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) to[i] = to_double(chunk.elements[i]);
    });
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    to[i] = 0;
    if (first + i >= length) continue;
    const int64_t offset = from.offset(first + i);
    visit_element(from.element, [&]<typename T>(T) {
      to[i] = to_double(static_cast<const T*>(from.data)[offset]);
    });
  }
}

__device__ __forceinline__ Moments summarize_chunk(const Sample& sample, int64_t first) {
  double values[kChunk];
  double weights[kChunk];
  read_chunk(sample.values, first, sample.length, values);
  if (sample.weights.data != nullptr) {
    read_chunk(sample.weights, first, sample.length, weights);
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) weights[i] = first + i < sample.length ? 1 : 0;
  }

  double count = 0;
  double sum = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (weights[i] == 0) values[i] = 0;  // A product would let a masked NaN through.
    count += weights[i];
    sum += weights[i] * values[i];
  }
  if (count == 0) return {};

  const double pivot = sum / count;
  double distances = 0;
  double squares = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const double distance = values[i] - pivot;
    distances += weights[i] * distance;
    squares += weights[i] * distance * distance;
  }
  return moments_about(pivot, count, distances, squares);
}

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

__global__ void __launch_bounds__(kThreads) summarize_tiles(const Sample sample, Moments* parts) {
  Moments mine;
  for (int64_t first = first_index(); first < sample.length; first += grid_step()) {
    mine = merge(mine, summarize_chunk(sample, first));
  }
  mine = merge_threads(mine);
  if (threadIdx.x == 0) parts[blockIdx.x] = mine;
}

__global__ void __launch_bounds__(kThreads) merge_parts(Parts parts, Moments* merged) {
  const Moments moments = merge_in_block(parts);
  if (threadIdx.x == 0) *merged = moments;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) whiten_tiles(const WhitenArgs args) {
  __shared__ Whitening shared;
  const Moments moments = merge_in_block(args.parts);
  if (threadIdx.x == 0) shared = whitening_for(moments, args.shift_mean);
  __syncthreads();
  const Whitening whitening = shared;

  for (int64_t first = first_index(); first < args.length; first += grid_step()) {
    double values[kChunk];
    read_chunk(args.values, first, args.length, values);
    Chunk<T> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const double whitened = (values[i] - whitening.mean) * whitening.scale + whitening.shift;
      chunk.elements[i] = narrow<T>(static_cast<Wide<T>>(whitening.counted ? whitened : 0));
    }
    T* out = static_cast<T*>(args.out) + first;
    if (first + kChunk <= args.length) {
      *reinterpret_cast<Chunk<T>*>(out) = chunk;
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (first + i < args.length) out[i] = chunk.elements[i];
      }
    }
  }
}

}  // namespace

int64_t part_count_cuda(int64_t length) {
  return std::clamp<int64_t>((length + kTile - 1) / kTile, 1, kMaxBlocks);
}

void summarize_cuda(const Sample& sample, Moments* parts, void* stream) {
  cuda::launch("moments", summarize_tiles, part_count_cuda(sample.length), kThreads,
               static_cast<cudaStream_t>(stream), sample, parts);
}

void merge_cuda(Parts parts, Moments* merged, void* stream) {
  cuda::launch("moments", merge_parts, 1, kThreads, static_cast<cudaStream_t>(stream), parts,
               merged);
}

void whiten_cuda(const WhitenArgs& args, void* stream) {
  visit_dtype(args.dtype, [&]<typename T>(std::type_identity<T>) {
    cuda::launch("whiten", whiten_tiles<T>, part_count_cuda(args.length), kThreads,
                 static_cast<cudaStream_t>(stream), args);
  });
}

}  // namespace assay::stats
