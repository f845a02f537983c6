// The CPU kernel, without Torch, on every Highway target that this machine can run.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "tests/impl/sampling_problems.h"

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

}  // namespace
}  // namespace assay::sampling
