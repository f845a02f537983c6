// One block takes a whole row, so the histogram never leaves shared memory, and a call is one
// launch with no workspace. The row is read once for each round of the search (two rounds for 16
// bits, three for float32, six for float64), once to place the cut among ties, and once to be
// written. Only the first round counts every token; the others skip all but a few percent.

#include <cuda_runtime.h>

#include <cstdint>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/reduce.cuh"
#include "assay/cuda/vector.cuh"
#include "assay/sampling/block_scan.cuh"
#include "assay/sampling/kernel.h"

namespace assay::sampling {
namespace {

using cuda::kWarpSize;
using cuda::Vector;

constexpr int kShortRow = 8192;
constexpr int kShortRowThreads = 128;
constexpr int kLongRowThreads = 1024;
// The vectors that a thread has in flight.
constexpr int kBatch = 2;

template <typename T>
struct Row {
  const T* data;
  int64_t length;
  int64_t step;

  __device__ Key<T> key(int64_t column) const { return key_of(data[column * step]); }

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

// Shared memory adds 32 bits natively, and 64 only in a compare-and-swap loop. So a bin's offsets
// are summed in 32-bit words, and a thread that overflows one carries into the next.
template <typename T>
struct SharedHistogram {
  static constexpr int kWords = sizeof(T) == 8 ? 3 : 2;
  unsigned counts[kMaxBins];
  unsigned offsets[kWords][kMaxBins];

  __device__ void clear(int bin) {
    counts[bin] = 0;
    for (int word = 0; word < kWords; ++word) offsets[word][bin] = 0;
  }

  __device__ __forceinline__ void add(int bin, uint64_t offset) {
    atomicAdd(&counts[bin], 1U);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (offset == 0) break;
      const auto part = static_cast<unsigned>(offset);
      const unsigned sum = atomicAdd(&offsets[word][bin], part) + part;
      offset = (offset >> 32) + (sum < part ? 1 : 0);
    }
  }

  __device__ Tally tally(const KeyRange& range, int bin) const {
    double sum = 0;
    for (int word = kWords - 1; word >= 0; --word) sum = sum * 0x1p32 + offsets[word][bin];
    return tally_of<T>(range.bin(bin).low, counts[bin], sum);
  }
};

// One round of the search. It has no result if the row has a bad value.
template <int kThreads, typename T>
__device__ __forceinline__ Search narrow_search(const Row<T>& row, const Search& search,
                                                const Goal& goal, SharedHistogram<T>& histogram) {
  const KeyRange range = search.range;
  const int thread = static_cast<int>(threadIdx.x);
  for (int bin = thread; bin < range.bins(); bin += kThreads) histogram.clear(bin);
  __syncthreads();

  const int shift = range.bin_bits();
  const auto low = static_cast<Key<T>>(range.low);
  bool bad = false;
  row.template for_each_key<kThreads>(0, row.length, [&](Key<T> key) {
    const auto place = static_cast<Key<T>>(key - low);
    bad |= key >= static_cast<Key<T>>(kFirstBadKey<T>);
    if (place >> range.bits != 0) return;
    histogram.add(static_cast<int>(place >> shift), place & ((Key<T>{1} << shift) - 1));
  });
  __syncthreads();

  // Lower threads take higher bins.
  constexpr int kBinsEach = kMaxBins / kThreads;
  const int high = range.bins() - 1 - thread * kBinsEach;
  const int last = high < kBinsEach ? 0 : high - kBinsEach + 1;
  const auto tally_at = [&](int bin) { return histogram.tally(range, bin); };
  Tally mine;
  for (int bin = high; bin >= last; --bin) mine = mine + tally_at(bin);
  Tally passed{sum_of_lower_threads<kThreads>(static_cast<unsigned>(mine.count)),
               sum_of_lower_threads<kThreads>(mine.mass)};
  const Search found = search_bins(search, goal, high, last, passed, tally_at);

  // The first thread with a result has the right one. A bad value outranks them all.
  const int claim = bad ? -1 : found.inside > 0 ? thread : kThreads;
  const int winner = broadcast(
      cuda::block_reduce<kThreads>(claim, [](int a, int b) { return a < b ? a : b; }), thread == 0);
  return winner < 0 ? Search{} : broadcast(found, thread == winner);
}

// The column at which `key` occurs for the `nth` time, counting from 1. Each warp counts a part of
// the row, and then each thread a piece of the part that has it.
template <int kThreads, typename T>
__device__ __forceinline__ int64_t find_nth(const Row<T>& row, Key<T> key, unsigned nth) {
  struct Part {
    int64_t begin;
    int64_t end;
    int64_t nth;
  };
  const auto piece_of = [](const Part& whole, int64_t index, int64_t pieces) {
    const int64_t size = whole.end - whole.begin;
    return Part{whole.begin + size * index / pieces, whole.begin + size * (index + 1) / pieces,
                whole.nth};
  };

  Part part = piece_of({0, row.length, nth}, threadIdx.x / kWarpSize, kThreads / kWarpSize);
  unsigned count = 0;
  row.template for_each_key<kWarpSize>(part.begin, part.end,
                                       [&](Key<T> other) { count += other == key ? 1 : 0; });
  count = cuda::warp_reduce(count, [](unsigned a, unsigned b) { return a + b; });
  if (threadIdx.x % kWarpSize != 0) count = 0;
  part.nth -= sum_of_lower_threads<kThreads>(count);
  part = piece_of(broadcast(part, part.nth > 0 && part.nth <= count), threadIdx.x, kThreads);

  count = 0;
  for (int64_t column = part.begin; column < part.end; ++column) count += row.key(column) == key;
  part.nth -= sum_of_lower_threads<kThreads>(count);
  const bool has = part.nth > 0 && part.nth <= count;
  while (has && (row.key(part.begin) != key || --part.nth > 0)) ++part.begin;
  return broadcast(part.begin, has);
}

// Writes `result(value, column)` for each column.
template <int kThreads, typename T, typename Result>
__device__ __forceinline__ void write_row(const Row<T>& row, T* out, Result result) {
  using Packet = cuda::Packet<T>;
  constexpr int kSpacing = kThreads * Vector<T>::kSize;
  const cuda::VectorWriter<T> writer(out, row.length);
  const cuda::VectorReader<T> reader(row.data, row.length, row.step, writer.origin(), T{});
  for (int64_t first = writer.origin() + int64_t{threadIdx.x} * Vector<T>::kSize;
       first < row.length; first += kBatch * kSpacing) {
    Vector<T> batch[kBatch];
    reader.template read<kSpacing>(first, batch);
#pragma unroll
    for (int i = 0; i < kBatch * Vector<T>::kPackets; ++i) {
      const int vector = i / Vector<T>::kPackets;
      const int index = i % Vector<T>::kPackets;
      Packet& packet = batch[vector].packets[index];
      const int64_t column = first + vector * kSpacing + index * Packet::kSize;
      Wide<T> values[Packet::kSize];
#pragma unroll
      for (int j = 0; j < Packet::kSize; ++j) values[j] = result(packet.wide(j), column + j);
      packet = Packet::rounded(values);
    }
    writer.template write<kSpacing>(first, batch);
  }
}

template <typename T, int kThreads>
__global__ void __launch_bounds__(kThreads) filter_rows(const Args args) {
  __shared__ SharedHistogram<T> histogram;
  const Rows& rows = args.probabilities;
  for (int64_t index = blockIdx.x; index < rows.count; index += gridDim.x) {
    const Row<T> row{rows.row<T>(index), rows.length, rows.step};
    T* const out = static_cast<T*>(args.filtered) + index * rows.length;
    Search search = begin_search<T>(rows.length);
    while (search.range.bits > 0)
      search = narrow_search<kThreads>(row, search, args.goal, histogram);

    int64_t last_kept = kBadRow;
    if (search.inside == 0) {
      for (int64_t column = threadIdx.x; column < rows.length; column += kThreads) {
        out[column] = narrow<T>(NAN);
      }
    } else {
      const Cut<T> cut(search, args.goal, rows.length, args.filter_value);
      last_kept = find_nth<kThreads>(row, static_cast<Key<T>>(search.range.low),
                                     static_cast<unsigned>(cut.ties));
      const Wide<T> dropped = cut.normalised(static_cast<Wide<T>>(args.filter_value));
      write_row<kThreads>(row, out, [&](Wide<T> value, int64_t column) {
        const bool kept = value > cut.threshold || (value == cut.threshold && column <= last_kept);
        return kept ? cut.normalised(value) : dropped;
      });
    }
    if (threadIdx.x == 0) args.last_kept[index] = last_kept;
  }
}

}  // namespace

void top_p_cuda(const Args& args, void* stream) {
  const Rows& rows = args.probabilities;
  const bool is_short = rows.length <= kShortRow;
  visit_dtype(rows.dtype, [&]<typename T>(std::type_identity<T>) {
    cuda::launch("top_p_logits",
                 is_short ? filter_rows<T, kShortRowThreads> : filter_rows<T, kLongRowThreads>,
                 rows.count, is_short ? kShortRowThreads : kLongRowThreads,
                 static_cast<cudaStream_t>(stream), args);
  });
}

}  // namespace assay::sampling
