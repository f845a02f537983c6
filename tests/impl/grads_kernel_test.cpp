// The CPU kernels, without Torch, on every Highway target that this machine can run.
#include <hwy/targets.h>

#include "tests/impl/grads_problem.h"
#include "tests/impl/threads.h"

namespace assay::grads {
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

TEST_P(GradsKernel, SketchesEveryElementToTheSameBitsOnAnyNumberOfThreads) {
  Problem problem = Problem::varied();
  for (int i = 0; i < 500; ++i) problem.add(DType::kFloat32, i);
  std::vector<double> first(kSketchLength), again(kSketchLength);
  sketch_cpu(problem.arrays(), first.data());
  problem.expect_sketch(first);
  for (threads = 7; threads > 1; --threads) {
    sketch_cpu(problem.arrays(), again.data());
    EXPECT_EQ(again, first);
  }
}

TEST_P(GradsKernel, ScalesEachElementOnce) { Problem::varied().expect_scaled(0.3, scale_cpu); }

TEST_P(GradsKernel, KeepsHugeAndTinyValues) {
  Problem::expect_full_range(sum_of_squares_cpu, scale_cpu);
}

INSTANTIATE_TEST_SUITE_P(Targets, GradsKernel,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace assay::grads
