#include <gtest/gtest.h>

#include "emulator.h"
#include "tests/impl/sampling_problems.h"

namespace assay::sampling {
namespace {

void expect_exact_in(emulator::Order order, const std::vector<Problem>& problems) {
  const emulator::ScopedSchedule schedule({order});
  expect_exact([](const Args& args) { top_p_cuda(args, nullptr); }, problems);
}

TEST(CudaTopP, ShortRowsKeepWhatASortKeeps) {
  expect_exact_in(emulator::Order::kAscending, short_rows());
}

TEST(CudaTopP, TheOrderOfThreadsDoesNotMatter) {
  expect_exact_in(emulator::Order::kDescending, short_rows());
}

TEST(CudaTopP, LongRowsKeepWhatASortKeeps) {
  expect_exact_in(emulator::Order::kAscending, long_rows());
}

TEST(CudaTopP, BadRowsAreNaN) { expect_exact_in(emulator::Order::kAscending, bad_rows()); }

}  // namespace
}  // namespace assay::sampling
