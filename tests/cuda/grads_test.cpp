// The gradient kernels, under emulation.

#include <cuda_runtime.h>
#include <sys/mman.h>

#include "tests/impl/grads_problem.h"

namespace assay::grads {
namespace {

double sum(Arrays arrays) {
  std::vector<double> workspace(sum_of_squares_cuda_workspace(arrays), NAN);
  double total = NAN;
  sum_of_squares_cuda(arrays, workspace.data(), &total, nullptr);
  return total;
}

void scale(Arrays arrays, double factor) { scale_cuda(arrays, factor, nullptr); }

TEST(GradsCuda, SumsToTheSameBitsInAnyOrderOfBlocks) {
  const Problem problem = Problem::varied();
  const double forwards = sum(problem.arrays());
  problem.expect_sum(forwards);
  const emulator::ScopedSchedule schedule({emulator::Order::kDescending});
  EXPECT_EQ(sum(problem.arrays()), forwards);
}

TEST(GradsCuda, SumsNothingToZero) { EXPECT_EQ(sum({}), 0); }

TEST(GradsCuda, ScalesEachElementOnce) { Problem::varied().expect_scaled(0.3, scale); }

TEST(GradsCuda, KeepsHugeAndTinyValues) { Problem::expect_full_range(sum, scale); }

TEST(GradsCuda, TakesMoreArraysThanOneLaunchHolds) {
  Problem problem;
  for (int i = 0; i < 258; ++i) problem.add(DType::kBFloat16, i, i % 8);
  problem.expect_sum(sum(problem.arrays()));
  problem.expect_scaled(0.3, scale);
}

TEST(GradsCuda, ReachesElementsBeyond32Bits) {
  constexpr int64_t kLength = (int64_t{1} << 32) + 3;
  void* memory = mmap(nullptr, 2 * kLength, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  BFloat16& last = static_cast<BFloat16*>(memory)[kLength - 1];
  last = narrow<BFloat16>(6);
  const Array arrays[] = {{memory, kLength, DType::kBFloat16}};
  std::vector<double> workspace(sum_of_squares_cuda_workspace(arrays));
  EXPECT_LT(workspace.size() * sizeof(double), 300'000);

  const emulator::ScopedSchedule last_block({emulator::Order::kDescending, 1});
  scale(arrays, 0.5);
  double total = NAN;
  sum_of_squares_cuda(arrays, workspace.data(), &total, nullptr);
  EXPECT_EQ(total, 9);
  munmap(memory, 2 * kLength);
}

}  // namespace
}  // namespace assay::grads
