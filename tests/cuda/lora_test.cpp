// The LoRA kernel, under emulation.

#include <cuda_runtime.h>
#include <sys/mman.h>

#include "tests/impl/lora_problem.h"

namespace assay::lora {
namespace {

void merge(const Problem& problem) { merge_cuda(problem, nullptr); }

TEST(LoraCuda, RoundsOnceAndWritesOnlyTheWeight) { expect_right_on_all_layouts(merge); }

TEST(LoraCuda, KeepsNaNsThatHaveAPayload) { expect_nans_to_spread(merge); }

TEST(LoraCuda, GivesTheSameBitsInAnyOrderOfThreads) {
  const Sample sample(DType::kBFloat16, 40, 264, 35, Factor::kRows);
  const auto forwards = sample.run(merge);
  sample.expect_right(forwards);
  const emulator::ScopedSchedule schedule({emulator::Order::kDescending});
  EXPECT_EQ(sample.run(merge), forwards);
}

TEST(LoraCuda, ReachesElementsBeyond32Bits) {
  constexpr int64_t kSide = (1 << 16) + 8, kBytes = 2 * kSide * kSide;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const float three = 3;
  const emulator::ScopedSchedule last_block({emulator::Order::kDescending, 1});
  merge({memory, DType::kBFloat16, kSide, kSide, kSide, 1, {&three}, {&three}});
  EXPECT_EQ(widen(static_cast<BFloat16*>(memory)[kSide * kSide - 1]), 9);
  munmap(memory, kBytes);
}

}  // namespace
}  // namespace assay::lora
