#include <sys/mman.h>

#include "device.h"
#include "tests/impl/lora_problem.h"

namespace assay::lora {
namespace {

void merge(Problem problem) {
  DeviceCopies copies;
  const auto move = [&](auto*& data, DType dtype, int64_t rows, int64_t columns, int64_t row_stride,
                        int64_t column_stride) {
    const int64_t sizes[] = {rows, columns}, strides[] = {row_stride, column_stride};
    data = copies.of(data, extent(2, sizes, strides), dtype);
  };
  const auto move_operand = [&](Operand& operand, int64_t rows, int64_t columns) {
    move(operand.data, operand.dtype, rows, columns, operand.row_stride, operand.column_stride);
  };
  move(problem.weight, problem.dtype, problem.rows, problem.columns, problem.row_stride, 1);
  move_operand(problem.left, problem.rows, problem.rank);
  move_operand(problem.right, problem.rank, problem.columns);
  move_operand(problem.factor, problem.rows, problem.columns);
  merge_cuda(problem, nullptr);
  copies.copy_back();
}

using LoraCuda = DeviceTest;

TEST_F(LoraCuda, RoundsOnceAndWritesOnlyTheWeight) { expect_right_on_all_layouts(merge); }

TEST_F(LoraCuda, KeepsNaNsThatHaveAPayload) { expect_nans_to_spread(merge); }

TEST_F(LoraCuda, GivesTheSameBitsInAnyOrderOfThreads) {
  const Sample sample(DType::kBFloat16, 40, 264, 35, Factor::kRows);
  const auto forwards = sample.run(merge);
  sample.expect_right(forwards);
  EXPECT_EQ(in_another_order([&] { return sample.run(merge); }), forwards);
}

#ifdef ASSAY_EMULATED
TEST_F(LoraCuda, ReachesElementsBeyond32Bits) {
  constexpr int64_t kSide = (1 << 16) + 8, kBytes = 2 * kSide * kSide;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const float three = 3;
  const emulator::ScopedSchedule last_block({emulator::Order::kDescending, 1});
  merge_cuda({memory, DType::kBFloat16, kSide, kSide, kSide, 1, {&three}, {&three}}, nullptr);
  EXPECT_EQ(widen(static_cast<BFloat16*>(memory)[kSide * kSide - 1]), 9);
  munmap(memory, kBytes);
}
#endif

}  // namespace
}  // namespace assay::lora
