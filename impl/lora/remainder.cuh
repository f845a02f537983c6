#pragma once

// Hashing a weight, and moving its lost values. A warp takes a row.

#include "assay/cuda/reduce.cuh"
#include "assay/cuda/vector.cuh"
#include "assay/lora/remainder.h"

namespace assay::lora {
namespace {

constexpr int kRowThreads = 256, kRowsABlock = kRowThreads / cuda::kWarpSize;

__device__ int lane() { return static_cast<int>(threadIdx.x % cuda::kWarpSize); }

template <typename Body>
__device__ __forceinline__ void for_own_rows(int64_t rows, Body body) {
  const int64_t first = int64_t{blockIdx.x} * kRowsABlock + threadIdx.x / cuda::kWarpSize;
  for (int64_t row = first; row < rows; row += int64_t{gridDim.x} * kRowsABlock) body(row);
}

template <typename T>
__device__ T* row_of(const Bytes& bytes, int64_t row) {
  return reinterpret_cast<T*>(static_cast<char*>(bytes.data) + row * bytes.stride);
}

__device__ uint32_t warp_sum(uint32_t value) {
  return cuda::warp_reduce(value, [](uint32_t a, uint32_t b) { return a + b; });
}

__global__ void __launch_bounds__(kRowThreads) hash_rows(const Bytes bytes, uint32_t* hashes) {
  using Words = cuda::Vector<BFloat16>;
  constexpr int kStep = cuda::kWarpSize * Words::kSize;
  for_own_rows(bytes.rows, [&](int64_t row) {
    const cuda::VectorReader<BFloat16> reader(row_of<BFloat16>(bytes, row), bytes.length / 2, 1, 0,
                                              BFloat16{});
    uint32_t hash = 0, place = lane() * Words::kSize;
    for (int64_t first = place; first < bytes.length / 2; first += kStep) {
      Words words[1];
      reader.read<kStep>(first, words);
#pragma unroll
      for (int i = 0; i < Words::kSize; ++i) {
        hash += static_cast<int16_t>(words[0].element(i).bits) * word_key(place + i);
      }
      place = (place + kStep) % kKeyPeriod;
    }
    hash = warp_sum(hash);
    if (lane() == 0) hashes[row] = hash;
  });
}

__device__ int64_t words_of(const Lost& lost) {
  return mask_words(lost.weight.length / lost.element_bytes);
}

__global__ void __launch_bounds__(kRowThreads) count_lost(const Lost lost) {
  const int64_t words = words_of(lost);
  for_own_rows(lost.weight.rows, [&](int64_t row) {
    uint32_t count = 0;
    for (int64_t word = lane(); word < words; word += cuda::kWarpSize)
      count += __popc(lost.mask[row * words + word]);
    count = warp_sum(count);
    if (lane() == 0) lost.ends[row] = count;
  });
}

// The warp loads 32 words of the mask at once. Then it takes each in turn, with a lane for each
// bit, so that it touches neighbouring elements and neighbouring values.
template <typename Bits, bool kBack>
__global__ void __launch_bounds__(kRowThreads, 4) move_lost(const Lost lost) {
  const int64_t words = words_of(lost), columns = lost.weight.length / sizeof(Bits);
  auto* __restrict__ values = static_cast<Bits*>(lost.values);
  for_own_rows(lost.weight.rows, [&](int64_t row) {
    Bits* __restrict__ weights = row_of<Bits>(lost.weight, row);
    int64_t next = row == 0 ? 0 : lost.ends[row - 1];
    for (int64_t first = 0; first < words; first += cuda::kWarpSize) {
      const uint32_t mine = first + lane() < words ? lost.mask[row * words + first + lane()] : 0;
#pragma unroll 8
      for (int turn = 0; turn < cuda::kWarpSize; ++turn) {
        const uint32_t word = __shfl_sync(cuda::kAllLanes, mine, turn);
        const int64_t column = (first + turn) * 32 + lane();
        const int64_t place = next + __popc(word & ((1U << lane()) - 1));
        next += __popc(word);
        if ((word >> lane() & 1) == 0 || column >= columns || place >= lost.count) continue;
        kBack ? weights[column] = values[place] : values[place] = weights[column];
      }
    }
  });
}

}  // namespace
}  // namespace assay::lora
