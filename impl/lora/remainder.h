#pragma once

#include <cstdint>
#include <vector>

#include "assay/lora/kernel.h"

// The kernels that make a merge reversible. A merge rounds, so subtracting the product gives back
// most elements of a weight, but not all. The others are "lost", and their old values are kept.
namespace assay::lora {

// Rows of bytes, each contiguous.
struct Bytes {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t length = 0;  // Of a row. It is even.
  int64_t stride = 0;
};

inline Bytes bytes_of(const Problem& problem) {
  const int64_t size = visit_dtype(
      problem.dtype, []<typename T>(std::type_identity<T>) { return int64_t{sizeof(T)}; });
  return {problem.weight, problem.rows, problem.columns * size, problem.row_stride * size};
}

// A row's hash is the sum of its signed 16-bit words, each times its key, modulo 2^32. So it is
// the same on every device, in any order of summing, and a change to one word always changes it.
inline constexpr int kKeyPeriod = 32 * 127;
ASSAY_HOST_DEVICE constexpr int16_t word_key(uint32_t place_in_period) {
  uint32_t bits = (place_in_period + 1) * 0x9E3779B1U;
  bits = (bits ^ bits >> 15) * 0x85EBCA77U;
  return static_cast<int16_t>(bits >> 16 | 1);
}

// The mask has a bit for each element, from the lowest up, in this many 32-bit words a row.
ASSAY_HOST_DEVICE constexpr int64_t mask_words(int64_t columns) { return (columns + 31) / 32; }

void hash_rows_cpu(const Bytes& bytes, uint32_t* hashes);

// Merges, and in the same pass fills the mask and hashes the new rows. The pieces that it returns
// are the lost values, row by row. Here and below, the problem has no factor.
std::vector<std::vector<char>> merge_reversibly_cpu(const Problem& problem, uint32_t* mask,
                                                    uint32_t* hashes);

// Merges, which with the opposite scale is the subtraction, and puts the lost values back. Throws
// std::invalid_argument, before any change, unless the mask marks `count` elements.
void revert_cpu(const Problem& problem, const uint32_t* mask, const void* values, int64_t count);

// These launch on `stream`, and neither allocate nor synchronise.
void hash_rows_cuda(const Bytes& bytes, uint32_t* hashes, void* stream);
// Sets the bits of a zeroed mask for the elements that a merge would lose. It changes no weight.
// Its workspace is that of merge_cuda.
void find_lost_cuda(const Problem& problem, uint32_t* mask, void* workspace, void* stream);

struct Lost {
  Bytes weight;
  int element_bytes = 0;
  const uint32_t* mask = nullptr;
  int64_t* ends = nullptr;  // For each row, how many are lost in it and in those before it.
  void* values = nullptr;
  int64_t count = 0;  // Of the values. None beyond them is touched.
};

// Writes each row's own count to `ends`, which the caller then accumulates.
void count_lost_cuda(const Lost& lost, void* stream);
// From the weight to the values, or back.
void move_lost_cuda(const Lost& lost, bool back, void* stream);

// Part of the table in cuda/kernels.h.
struct RemainderKernels {
  decltype(&hash_rows_cuda) hash_rows = &hash_rows_cuda;
  decltype(&find_lost_cuda) find_lost = &find_lost_cuda;
  decltype(&count_lost_cuda) count_lost = &count_lost_cuda;
  decltype(&move_lost_cuda) move_lost = &move_lost_cuda;
};

}  // namespace assay::lora
