// The CPU kernel, without Torch, on every Highway target that this machine can run.
#include <hwy/targets.h>

#include "assay/lora/remainder.h"
#include "tests/impl/lora_problem.h"
#include "tests/impl/threads.h"

namespace assay::lora {
namespace {

class LoraKernel : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

 protected:
  const int64_t best_ = hwy::SupportedTargets();
};

TEST_P(LoraKernel, RoundsOnceAndWritesOnlyTheWeight) { expect_right_on_all_layouts(merge_cpu); }

TEST_P(LoraKernel, KeepsNaNsThatHaveAPayload) { expect_nans_to_spread(merge_cpu); }

TEST_P(LoraKernel, GivesTheSameBitsOnAnyNumberOfThreads) {
  // At this rank the columns take several blocks.
  const Sample sample(DType::kBFloat16, 20, 700, 130, Factor::kColumns);
  const auto alone = sample.run(merge_cpu);
  sample.expect_right(alone);
  for (threads = 4; threads > 1; --threads) EXPECT_EQ(sample.run(merge_cpu), alone);
}

// Only the remainder's kernels have a target above the others', so each direction takes both.
TEST_P(LoraKernel, RevertsEveryBitOfAMergeThatTheBestTargetMadeAndTheReverse) {
  const int64_t with_best = GetParam() | (GetParam() == HWY_AVX3 ? best_ & HWY_AVX3_DL : 0);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const int64_t columns : {5, 32, 203}) {
      const Sample sample(dtype, 13, columns, 3, Factor::kNone);
      for (const auto& [forth, back] :
           {std::pair{GetParam(), with_best}, std::pair{with_best, GetParam()}}) {
        const auto cycle = [&, forth = forth, back = back](Problem problem) {
          std::vector<uint32_t> mask(problem.rows * mask_words(columns)), hashes(problem.rows);
          std::vector<char> values;
          hwy::SetSupportedTargetsForTest(forth);
          for (const auto& piece : merge_reversibly_cpu(problem, mask.data(), hashes.data()))
            values.insert(values.end(), piece.begin(), piece.end());
          EXPECT_FALSE(values.empty());
          hwy::SetSupportedTargetsForTest(back);
          problem.scale = -problem.scale;
          revert_cpu(problem, mask.data(), values.data(),
                     std::ssize(values) * columns / bytes_of(problem).length);
        };
        EXPECT_EQ(sample.run(cycle), sample.run([](const Problem&) {}));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, LoraKernel,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace assay::lora
