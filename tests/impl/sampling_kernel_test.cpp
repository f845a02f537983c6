// The CPU kernel, without Torch, on every Highway target that this machine can run.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "tests/impl/sampling_problems.h"
#include "tests/impl/threads.h"

namespace assay::sampling {
namespace {

void expect_exact_on_every_target(const std::vector<Problem>& problems) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    expect_exact(top_p_cpu, problems);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(CpuTopP, ShortRowsKeepWhatASortKeeps) { expect_exact_on_every_target(short_rows()); }
TEST(CpuTopP, LongRowsKeepWhatASortKeeps) { expect_exact_on_every_target(long_rows()); }
TEST(CpuTopP, BadRowsAreMarked) { expect_exact_on_every_target(bad_rows()); }

TEST(CpuTopP, ThreadsThatShareARowKeepTheSame) {
  threads = 3;
  expect_exact(top_p_cpu, long_rows());
  expect_exact(top_p_cpu, {{powers(50'000, 1), {0.5, 1}, 0, 1, 3}});
  std::vector<double> bad = powers(50'000, 1);
  bad.back() = NAN;
  expect_exact(top_p_cpu, {{bad}});
  threads = 1;
}

}  // namespace
}  // namespace assay::sampling
