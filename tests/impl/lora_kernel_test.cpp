// The CPU kernel, without Torch, on every Highway target that this machine can run.
#include <hwy/targets.h>

#include "tests/impl/lora_problem.h"
#include "tests/impl/threads.h"

namespace assay::lora {
namespace {

class LoraKernel : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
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

INSTANTIATE_TEST_SUITE_P(Targets, LoraKernel,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace assay::lora
