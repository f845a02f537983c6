#include <sys/mman.h>

#include "device.h"
#include "tests/impl/grads_problem.h"

namespace assay::grads {
namespace {

std::vector<Array> on_device(Arrays arrays, DeviceCopies& copies) {
  std::vector<Array> moved(arrays.begin(), arrays.end());
  for (Array& array : moved) array.data = copies.of(array.data, array.length, array.dtype);
  return moved;
}

double sum(Arrays arrays) {
  std::vector<double> workspace(sum_of_squares_cuda_workspace(arrays), NAN);
  double total = NAN;
  DeviceCopies copies;
  sum_of_squares_cuda(on_device(arrays, copies), copies.of(workspace.data(), std::ssize(workspace)),
                      copies.of(&total, 1), nullptr);
  copies.copy_back();
  return total;
}

void scale(Arrays arrays, double factor) {
  DeviceCopies copies;
  scale_cuda(on_device(arrays, copies), factor, nullptr);
  copies.copy_back();
}

using GradsCuda = DeviceTest;

TEST_F(GradsCuda, SumsToTheSameBitsInAnyOrderOfBlocks) {
  const Problem problem = Problem::varied();
  const double forwards = sum(problem.arrays());
  problem.expect_sum(forwards);
  EXPECT_EQ(in_another_order([&] { return sum(problem.arrays()); }), forwards);
}

TEST_F(GradsCuda, SketchesEveryElement) {
  const Problem problem = Problem::varied();
  std::vector<double> room(kSketchLength * sum_of_squares_cuda_workspace(problem.arrays()), NAN);
  std::vector<double> sketch(kSketchLength, NAN);
  DeviceCopies copies;
  sketch_cuda(on_device(problem.arrays(), copies), copies.of(room.data(), std::ssize(room)),
              copies.of(sketch.data(), kSketchLength), nullptr);
  copies.copy_back();
  problem.expect_sketch(sketch);
}

TEST_F(GradsCuda, SumsNothingToZero) { EXPECT_EQ(sum({}), 0); }

TEST_F(GradsCuda, ScalesEachElementOnce) { Problem::varied().expect_scaled(0.3, scale); }

TEST_F(GradsCuda, KeepsHugeAndTinyValues) { Problem::expect_full_range(sum, scale); }

TEST_F(GradsCuda, TakesMoreArraysThanOneLaunchHolds) {
  Problem problem;
  for (int i = 0; i < 258; ++i) problem.add(DType::kBFloat16, i, i % 8);
  problem.expect_sum(sum(problem.arrays()));
  problem.expect_scaled(0.3, scale);
}

#ifdef ASSAY_EMULATED
TEST_F(GradsCuda, ReachesElementsBeyond32Bits) {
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
  scale_cuda(arrays, 0.5, nullptr);
  double total = NAN;
  sum_of_squares_cuda(arrays, workspace.data(), &total, nullptr);
  EXPECT_EQ(total, 9);
  munmap(memory, 2 * kLength);
}
#endif

}  // namespace
}  // namespace assay::grads
