#include "bench/worker/measure/layout.h"

#include <cmath>

namespace assay::bench {
namespace {

constexpr int kBlocks = 64;
constexpr int kSmallestPower = 4, kLargestPower = 22;
// Blocks of the largest size: several times what a shuffle usually holds.
constexpr int kMappedBlocks = 16;

}  // namespace

// NOLINTNEXTLINE(bugprone-random-generator-seed): every run is to meet the same sizes.
HeapShuffle::HeapShuffle() {
  for (int i = 0; i < kMappedBlocks; ++i) {
    held_.push_back(std::make_unique<std::byte[]>(1 << kLargestPower));
  }
}

void HeapShuffle::shuffle() {
  held_.clear();
  std::uniform_real_distribution<double> power(kSmallestPower, kLargestPower);
  for (int i = 0; i < kBlocks; ++i) {
    const auto bytes = static_cast<std::size_t>(std::exp2(power(random_)));
    held_.push_back(std::make_unique_for_overwrite<std::byte[]>(bytes));
  }
}

}  // namespace assay::bench
