#pragma once

// A long row is cut into slices, a block for each, and is read three times: to count all its keys,
// to gather the few that are in the bin of the cut, and to be written. Between those, one block a
// row decides. The row's output is not yet needed, so it holds the bins and then the gathered keys.
// All counts are integers, so the way a row is cut changes no bit of the result.

#include <cuda_runtime.h>

#include <algorithm>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/row_plan.cuh"
#include "assay/sampling/rounds.cuh"
#include "assay/sampling/row.cuh"

namespace assay::sampling {
namespace {

// Of the blocks that decide, whose time is all latency. Each thread answers for one slice.
constexpr int kDeciders = 1024;

template <typename T>
struct Decision {
  Search search;
  Cut<T> cut;
  int64_t last_slice;  // That with the last kept tie, which is its `last_tie`th.
  int64_t last_tie;
};

struct Slice {
  int64_t row, index;
  int64_t first, end;  // The first column may be negative, so that the output is aligned there.

  __device__ int64_t begin() const { return first < 0 ? 0 : first; }
};

template <typename T>
struct Slices {
  Slices(const Args& args, void* workspace)
      : args(args), decisions(static_cast<Decision<T>*>(workspace)) {
    // Few rows must still fill the GPU. With many, a slice should outweigh its bins.
    constexpr int64_t kBatchLength = int64_t{kThreads} * kBatch * Vector<T>::kSize, kBlocks = 1024;
    const int64_t batches = cuda::divide_up(args.probabilities.length, kBatchLength);
    const int64_t each = std::clamp<int64_t>(args.probabilities.count * batches / kBlocks, 2, 16);
    const int64_t wanted = std::min<int64_t>(kDeciders, cuda::divide_up(batches, each));
    length = cuda::divide_up(batches, wanted) * kBatchLength;
    per_row = cuda::divide_up(args.probabilities.length, length);
  }

  __host__ __device__ int64_t rows() const { return args.probabilities.count; }
  __host__ __device__ int64_t count() const { return rows() * per_row; }
  size_t workspace_bytes() const {
    return rows() * sizeof(Decision<T>) + count() * sizeof(unsigned);
  }

  __device__ Slice at(int64_t row, int64_t index) const {
    const int64_t first = index * length - cuda::skew(output_row<T>(args, row));
    return {row, index, first, index == per_row - 1 ? args.probabilities.length : first + length};
  }

  __device__ Bins<T>& bins(int64_t row) const {
    T* const out = output_row<T>(args, row);
    return *reinterpret_cast<Bins<T>*>(out + Vector<T>::kSize - cuda::skew(out));
  }

  // How many keys lie at the start of the slice's output.
  __device__ unsigned& gathered(const Slice& slice) const {
    return reinterpret_cast<unsigned*>(decisions + rows())[slice.row * per_row + slice.index];
  }

  template <typename Body>
  __device__ __forceinline__ void for_own_slices(Body body) const {
    for (int64_t task = blockIdx.x; task < count(); task += gridDim.x) {
      body(at(task / per_row, task % per_row));
    }
  }

  Args args;
  Decision<T>* decisions;
  int64_t length = 0, per_row = 0;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) clear_bins(const Slices<T> slices) {
  for (int64_t row = blockIdx.x; row < slices.rows(); row += gridDim.x) {
    slices.bins(row).template clear<kThreads>(kMaxBins);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) count_slices(const Slices<T> slices) {
  __shared__ Bins<T> bins;
  slices.for_own_slices([&](const Slice& slice) {
    const Row<T> row = input_row<T>(slices.args, slice.row);
    const auto for_each_key = [&](auto visit) {
      row.template for_each_key<kThreads>(slice.begin(), slice.end, visit);
    };
    count_keys<kThreads>(begin_search<T>(row.length).range, for_each_key, bins);
    slices.bins(slice.row).template add<kThreads>(bins);
    __syncthreads();
  });
}

template <typename T>
__global__ void __launch_bounds__(kDeciders, 1) choose_bins(const Slices<T> slices) {
  for (int64_t row = blockIdx.x; row < slices.rows(); row += gridDim.x) {
    const Search search = choose_bin<kDeciders>(begin_search<T>(slices.args.probabilities.length),
                                                slices.args.goal, slices.bins(row));
    if (threadIdx.x == 0) slices.decisions[row].search = search;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) gather_slices(const Slices<T> slices) {
  __shared__ unsigned count;
  slices.for_own_slices([&](const Slice& slice) {
    const KeyRange range = slices.decisions[slice.row].search.range;
    T* const keys = output_row<T>(slices.args, slice.row) + slice.begin();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    input_row<T>(slices.args, slice.row)
        .template for_each_key<kThreads>(slice.begin(), slice.end, [&](Key<T> key) {
          if (is_in(range, key)) keys[atomicAdd(&count, 1U)] = bit_cast<T>(key);
        });
    __syncthreads();
    if (threadIdx.x == 0) slices.gathered(slice) = count;
  });
}

// A warp takes a slice's gathered keys.
template <typename T>
__global__ void __launch_bounds__(kDeciders) find_cuts(const Slices<T> slices) {
  __shared__ Bins<T> bins;
  constexpr int kWarps = kDeciders / cuda::kWarpSize;
  const int warp = static_cast<int>(threadIdx.x / cuda::kWarpSize);
  for (int64_t row = blockIdx.x; row < slices.rows(); row += gridDim.x) {
    const auto for_keys_of = [&](int index, auto visit) {
      const Slice slice = slices.at(row, index);
      const Row<T> keys{output_row<T>(slices.args, row) + slice.begin(), slices.gathered(slice), 1};
      keys.template for_each_key<cuda::kWarpSize>(0, keys.length, visit);
    };
    const auto for_each_key = [&](auto visit) {
      for (int index = warp; index < slices.per_row; index += kWarps) for_keys_of(index, visit);
    };
    Decision<T>& decision = slices.decisions[row];
    const Search search =
        finish_search<kDeciders>(decision.search, slices.args.goal, for_each_key, bins);

    static_assert(kDeciders <= kMaxBins);
    unsigned* const ties = bins.counts;
    for (int index = warp; index < slices.per_row; index += kWarps) {
      unsigned count = 0;
      for_keys_of(index,
                  [&](Key<T> key) { count += key == static_cast<Key<T>>(search.range.low); });
      count = cuda::warp_reduce(count, [](unsigned a, unsigned b) { return a + b; });
      if (threadIdx.x % cuda::kWarpSize == 0) ties[index] = count;
    }
    __syncthreads();
    const unsigned own = threadIdx.x < slices.per_row ? ties[threadIdx.x] : 0;
    const unsigned before = sum_of_lower_threads<kDeciders>(own);
    const Cut<T> cut = cut_of<T>(slices.args, search);
    if (search.inside == 0 ? threadIdx.x == 0 : before < cut.ties && cut.ties <= before + own) {
      decision = {search, cut, threadIdx.x, cut.ties - before};
      slices.args.last_kept[row] = kBadRow;
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 3) write_slices(const Slices<T> slices) {
  slices.for_own_slices([&](const Slice& slice) {
    const Decision<T> decision = slices.decisions[slice.row];
    const Ties ties{slice.index <= decision.last_slice ? INT64_MAX : -1,
                    slice.index == decision.last_slice ? decision.last_tie : 0};
    write_columns(slices.args, slice.row, slice.first, slice.end, decision.cut, ties);
  });
}

template <typename T>
void filter_slices(const Slices<T>& slices, cudaStream_t stream) {
  const auto launch = [&](void (*kernel)(Slices<T>), int64_t blocks, int threads) {
    cuda::launch("top_p_logits", kernel, blocks, threads, stream, slices);
  };
  launch(clear_bins<T>, slices.rows(), kThreads);
  launch(count_slices<T>, slices.count(), kThreads);
  launch(choose_bins<T>, slices.rows(), kDeciders);
  launch(gather_slices<T>, slices.count(), kThreads);
  launch(find_cuts<T>, slices.rows(), kDeciders);
  launch(write_slices<T>, slices.count(), kThreads);
}

}  // namespace
}  // namespace assay::sampling
