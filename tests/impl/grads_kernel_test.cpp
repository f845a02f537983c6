// The CPU kernels, without Torch, on every Highway target that this machine can run.
#include <hwy/targets.h>

#include "assay/kernel/parallel.h"
#include "tests/impl/grads_problem.h"

namespace assay {
namespace {
int threads = 1;
}

// Stands in for ATen's threads, so that a test chooses the ranges. They run last to first.
void parallel_for(int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) {
  for (int i = threads; i > 0; --i) body(count * (i - 1) / threads, count * i / threads);
}

int thread_count() { return threads; }

namespace grads {
namespace {

class GradsKernel : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(GradsKernel, SumsToTheSameBitsOnAnyNumberOfThreads) {
  const Problem problem = Problem::varied();
  const double sum = sum_of_squares_cpu(problem.arrays());
  problem.expect_sum(sum);
  for (threads = 7; threads > 1; --threads) EXPECT_EQ(sum_of_squares_cpu(problem.arrays()), sum);
}

TEST_P(GradsKernel, ScalesEachElementOnce) { Problem::varied().expect_scaled(0.3, scale_cpu); }

TEST_P(GradsKernel, KeepsHugeAndTinyValues) {
  Problem::expect_full_range(sum_of_squares_cpu, scale_cpu);
}

INSTANTIATE_TEST_SUITE_P(Targets, GradsKernel,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace grads
}  // namespace assay
