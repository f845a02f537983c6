// The matrix instruction, with the layout of the PTX manual's "Matrix Fragments for mma.m16n8k16".

#include <bit>
#include <cmath>

#include "cuda_runtime.h"

namespace assay::emulator {
namespace {

constexpr unsigned kRows = 16, kColumns = 8, kDepth = 16;

double left_matrix[kRows][kDepth], right_matrix[kDepth][kColumns], product[kRows][kColumns];
int arrivals = 0;

double element(uint32_t pair, unsigned index) {
  return std::bit_cast<float>(pair >> 16 * index << 16);
}

void multiply() {
  for (unsigned row = 0; row < kRows; ++row) {
    double sums[kColumns] = {};
    for (unsigned k = 0; k < kDepth; ++k) {
      for (unsigned n = 0; n < kColumns; ++n) sums[n] += left_matrix[row][k] * right_matrix[k][n];
    }
    std::memcpy(product[row], sums, sizeof(sums));
  }
  if (meter != nullptr) ++meter->matrix_instructions;
}

float cut_off(double value) {
  const auto nearest = static_cast<float>(value);
  const bool is_beyond = std::isfinite(nearest) && std::abs(nearest) > std::abs(value);
  return is_beyond ? std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - 1) : nearest;
}

}  // namespace

void multiply_add(std::array<float, 4>& sums, const std::array<uint32_t, 4>& left,
                  const std::array<uint32_t, 2>& right, int line) {
  const unsigned group = threadIdx.x % kLanes / 4, pair = threadIdx.x % 4 * 2;
  for (unsigned i = 0; i < 8; ++i) {
    left_matrix[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(left[i / 2], i % 2);
  }
  for (unsigned i = 0; i < 4; ++i) {
    right_matrix[pair + i % 2 + i / 2 * 8][group] = element(right[i / 2], i % 2);
  }
  if (++arrivals == kLanes) {
    arrivals = 0;
    multiply();
  }
  meet_warp(~0U, 0, line);
  for (unsigned i = 0; i < 4; ++i)
    sums[i] = cut_off(sums[i] + product[group + i / 2 * 8][pair + i % 2]);
}

}  // namespace assay::emulator
