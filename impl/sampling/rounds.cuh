#pragma once

// The two halves of a round of the search, each for a whole block of kBlock threads.

#include <cuda_runtime.h>

#include <cstdint>

#include "assay/cuda/reduce.cuh"
#include "assay/sampling/block_scan.cuh"
#include "assay/sampling/cut.h"

namespace assay::sampling {

// Shared memory adds 32 bits natively, and 64 only in a compare-and-swap loop. So a bin's offsets
// are summed in 32-bit words, and a thread that overflows one carries into the next.
template <typename T>
struct Bins {
  static constexpr int kWords = sizeof(T) == 8 ? 3 : 2;
  unsigned counts[kMaxBins];
  unsigned offsets[kWords][kMaxBins];
  unsigned has_bad_key;

  template <int kBlock>
  __device__ void clear(int bins) {
    for (int bin = static_cast<int>(threadIdx.x); bin < bins; bin += kBlock) {
      counts[bin] = 0;
      for (int word = 0; word < kWords; ++word) offsets[word][bin] = 0;
    }
    if (threadIdx.x == 0) has_bad_key = 0;
  }

  __device__ __forceinline__ void add_offset(int bin, uint64_t offset, int first_word = 0) {
#pragma unroll
    for (int word = first_word; word < kWords; ++word) {
      if (offset == 0) break;
      const auto part = static_cast<unsigned>(offset);
      const unsigned sum = atomicAdd(&offsets[word][bin], part) + part;
      offset = (offset >> 32) + (sum < part ? 1 : 0);
    }
  }

  // Other blocks may be adding theirs.
  template <int kBlock>
  __device__ void add(const Bins& others) {
    for (int bin = static_cast<int>(threadIdx.x); bin < kMaxBins; bin += kBlock) {
      if (others.counts[bin] == 0) continue;
      atomicAdd(&counts[bin], others.counts[bin]);
#pragma unroll
      for (int word = 0; word < kWords; ++word) add_offset(bin, others.offsets[word][bin], word);
    }
    if (threadIdx.x == 0 && others.has_bad_key != 0) atomicOr(&has_bad_key, 1U);
  }

  __device__ Tally tally(const KeyRange& range, int bin) const {
    double sum = 0;
    for (int word = kWords - 1; word >= 0; --word) sum = sum * 0x1p32 + offsets[word][bin];
    return tally_of<T>(range.bin(bin).low, counts[bin], sum);
  }
};

template <typename K>
__device__ __forceinline__ bool is_in(const KeyRange& range, K key) {
  return static_cast<K>(key - static_cast<K>(range.low)) >> range.bits == 0;
}

// `for_each_key(visit)` goes through this thread's share of the keys.
template <int kBlock, typename T, typename ForEachKey>
__device__ __forceinline__ void count_keys(const KeyRange& range, ForEachKey for_each_key,
                                           Bins<T>& bins) {
  bins.template clear<kBlock>(range.bins());
  __syncthreads();
  const int shift = range.bin_bits();
  bool bad = false;
  for_each_key([&](Key<T> key) {
    bad |= key >= static_cast<Key<T>>(kFirstBadKey<T>);
    if (!is_in(range, key)) return;
    const auto place = static_cast<Key<T>>(key - static_cast<Key<T>>(range.low));
    const auto bin = static_cast<int>(place >> shift);
    atomicAdd(&bins.counts[bin], 1U);
    bins.add_offset(bin, place & ((Key<T>{1} << shift) - 1));
  });
  if (bad) atomicOr(&bins.has_bad_key, 1U);
  __syncthreads();
}

// It has no result if a key was bad.
template <int kBlock, typename T>
__device__ __forceinline__ Search choose_bin(const Search& search, const Goal& goal,
                                             const Bins<T>& bins) {
  // Lower threads take higher bins.
  constexpr int kBinsEach = kMaxBins / kBlock;
  const int thread = static_cast<int>(threadIdx.x);
  const int high = search.range.bins() - 1 - thread * kBinsEach;
  const int last = high < kBinsEach ? 0 : high - kBinsEach + 1;
  const auto tally_at = [&](int bin) { return bins.tally(search.range, bin); };
  Tally mine;
  for (int bin = high; bin >= last; --bin) mine = mine + tally_at(bin);
  Tally passed{sum_of_lower_threads<kBlock>(static_cast<unsigned>(mine.count)),
               sum_of_lower_threads<kBlock>(mine.mass)};
  const Search found = search_bins(search, goal, high, last, passed, tally_at);

  // The first thread with a result has the right one.
  const int claim = bins.has_bad_key != 0 ? -1 : found.inside > 0 ? thread : kBlock;
  const int winner = broadcast(
      cuda::block_reduce<kBlock>(claim, [](int a, int b) { return a < b ? a : b; }), thread == 0);
  return winner < 0 ? Search{} : broadcast(found, thread == winner);
}

// All the rounds that are left.
template <int kBlock, typename T, typename ForEachKey>
__device__ __forceinline__ Search finish_search(Search search, const Goal& goal,
                                                ForEachKey for_each_key, Bins<T>& bins) {
  while (search.range.bits > 0) {
    count_keys<kBlock>(search.range, for_each_key, bins);
    search = choose_bin<kBlock>(search, goal, bins);
  }
  return search;
}

}  // namespace assay::sampling
