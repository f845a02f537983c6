#pragma once

// Reading a row's keys, and writing its result.

#include <cuda_runtime.h>

#include <cstdint>

#include "assay/cuda/vector.cuh"
#include "assay/sampling/block_scan.cuh"
#include "assay/sampling/kernel.h"

namespace assay::sampling {

using cuda::Vector;

inline constexpr int kThreads = 256;
// The vectors that a thread has in flight.
inline constexpr int kBatch = 2;

template <typename T>
struct Row {
  const T* data;
  int64_t length;
  int64_t step;

  // Calls `visit(key)` on the columns [begin, end), shared among kTeam threads.
  template <int kTeam, typename Visit>
  __device__ __forceinline__ void for_each_key(int64_t begin, int64_t end, Visit visit) const {
    constexpr int kSpacing = kTeam * Vector<T>::kSize;
    const int origin = step == 1 ? -cuda::skew(data, begin) : 0;
    const cuda::VectorReader<T> reader(data, end, step, begin + origin, T{});
    const int member = static_cast<int>(threadIdx.x % kTeam);
    for (int64_t first = begin + origin + member * Vector<T>::kSize; first < end;
         first += kBatch * kSpacing) {
      Vector<T> batch[kBatch];
      reader.template read<kSpacing>(first, batch);
      const bool whole = first >= begin && first + kBatch * kSpacing <= end;
#pragma unroll
      for (int i = 0; i < kBatch * Vector<T>::kSize; ++i) {
        const int vector = i / Vector<T>::kSize;
        const int element = i % Vector<T>::kSize;
        const int64_t column = first + vector * kSpacing + element;
        if (whole || (column >= begin && column < end)) {
          visit(key_of(batch[vector].element(element)));
        }
      }
    }
  }
};

template <typename T>
__device__ Row<T> input_row(const Args& args, int64_t index) {
  const Rows& rows = args.probabilities;
  return {rows.row<T>(index), rows.length, rows.step};
}

template <typename T>
__device__ T* output_row(const Args& args, int64_t index) {
  return static_cast<T*>(args.filtered) + index * args.probabilities.length;
}

// A search with no result gives a cut that makes everything NaN.
template <typename T>
__device__ Cut<T> cut_of(const Args& args, const Search& search) {
  Cut<T> cut(search, args.goal, args.probabilities.length, args.filter_value);
  if (search.inside == 0) {
    cut.total = NAN;
    cut.ties = 0;
  }
  return cut;
}

// Follows a block through a row, to find the last of the tokens at the threshold that is kept.
struct Ties {
  int64_t last = -1;   // Up to this column they are kept.
  int64_t wanted = 0;  // If the last one is still to come, how many come until then, with it.

  // The whole block calls it, with neighbouring vectors. Returns whether that one was among them.
  template <typename T>
  __device__ __forceinline__ bool end_in(const Vector<T>& vector, int64_t column, Wide<T> value) {
    unsigned marks = 0;
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) marks |= (widen(vector.element(i)) == value) << i;
    const unsigned before = sum_of_lower_threads<kThreads, unsigned>(__popc(marks));
    const unsigned through = before + __popc(marks);
    if (const unsigned all = broadcast(through, threadIdx.x == kThreads - 1); all < wanted) {
      wanted -= all;
      return false;
    }
    const bool has = before < wanted && wanted <= through;
    for (int64_t passed = before + 1; has && passed < wanted; ++passed) marks &= marks - 1;
    last = broadcast(column + __popc(~marks & (marks - 1)), has);
    wanted = 0;
    return true;
  }
};

// Writes the columns of a row from `first`, at which the output is aligned, up to `end`. They are
// whole batches of the block, or else reach the row's end.
template <typename T>
__device__ __forceinline__ void write_columns(const Args& args, int64_t index, int64_t first,
                                              int64_t end, const Cut<T>& cut, Ties ties) {
  using Packet = cuda::Packet<T>;
  constexpr int kSpacing = kThreads * Vector<T>::kSize;
  const Row<T> row = input_row<T>(args, index);
  const cuda::VectorWriter<T> writer(output_row<T>(args, index), row.length);
  const cuda::VectorReader<T> reader(row.data, row.length, row.step, first, narrow<T>(NAN));
  const Wide<T> dropped = cut.normalised(static_cast<Wide<T>>(args.filter_value));
  for (; first < end; first += kBatch * kSpacing) {
    const int64_t mine = first + int64_t{threadIdx.x} * Vector<T>::kSize;
    Vector<T> batch[kBatch];
    reader.template read<kSpacing>(mine, batch);
#pragma unroll
    for (int v = 0; v < kBatch; ++v) {
      const int64_t column = mine + v * kSpacing;
      if (ties.wanted > 0 && ties.end_in(batch[v], column, cut.threshold) && threadIdx.x == 0) {
        args.last_kept[index] = ties.last;
      }
#pragma unroll
      for (int p = 0; p < Vector<T>::kPackets; ++p) {
        Wide<T> values[Packet::kSize];
#pragma unroll
        for (int i = 0; i < Packet::kSize; ++i) {
          const Wide<T> value = batch[v].packets[p].wide(i);
          const bool kept = value > cut.threshold ||
                            (value == cut.threshold && column + p * Packet::kSize + i <= ties.last);
          values[i] = kept ? cut.normalised(value) : dropped;
        }
        batch[v].packets[p] = Packet::rounded(values);
      }
    }
    writer.template write<kSpacing>(mine, batch);
  }
}

}  // namespace assay::sampling
