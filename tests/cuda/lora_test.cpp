#include <sys/mman.h>

#include "device.h"
#include "tests/impl/lora_problem.h"

namespace assay::lora {
namespace {

void launch(const Problem& problem, DeviceCopies& copies) {
  static std::vector<unsigned char> workspace;
  workspace.assign(merge_cuda_workspace_bytes(problem), 0xFF);
  merge_cuda(problem, copies.of(workspace.data(), std::ssize(workspace)), nullptr);
  copies.copy_back();
}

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
  launch(problem, copies);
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

// W + b a, where W holds the leading bits of -b a, shows every later bit of the product.
TEST_F(LoraCuda, TheTensorCoresLoseNoBitOfFloat32Operands) {
  std::mt19937 random;
  std::uniform_real_distribution<float> uniform(1, 2);
  for (int trial = 0; trial < 20; ++trial) {
    const float b = uniform(random), a = uniform(random);
    BFloat16 weight = narrow<BFloat16>(-b * a);
    const double right = widen(weight) + double{b} * a;
    merge({&weight, DType::kBFloat16, 1, 1, 1, 1, {&b}, {&a}});
    EXPECT_NEAR(widen(weight), right, std::abs(right) * 0x1p-8 + b * a * 0x1p-22);
  }
}

TEST_F(LoraCuda, OperandsMayBeInfiniteOrNearlySo) {
  for (const auto& [b, a] :
       {std::pair(-INFINITY, 1.0F), {INFINITY, -1.001F}, {3.4e38F, 0x1p-100F}}) {
    BFloat16 weight{};
    merge({&weight, DType::kBFloat16, 1, 1, 1, 1, {&b}, {&a}});
    EXPECT_EQ(widen(weight), widen(narrow<BFloat16>(b * a)));
  }
}

#ifdef ASSAY_EMULATED
TEST_F(LoraCuda, ReadsAndWritesTheWeightOnceAndMultipliesOnTheTensorCores) {
  constexpr int64_t kRows = 64, kColumns = 256, kRank = 64;
  for (const DType operands : {DType::kFloat32, DType::kBFloat16}) {
    const Sample sample(DType::kBFloat16, kRows, kColumns, kRank, Factor::kNone, 0, operands);
    sample.expect_right(sample.run([&](const Problem& problem) {
      const emulator::Meter meter(problem.weight, kRows * kColumns * 2);
      DeviceCopies copies;
      launch(problem, copies);
      EXPECT_EQ(std::tuple(meter.reads(), meter.writes(), meter.launches), std::tuple(1, 1, 2));
      EXPECT_EQ(meter.matrix_instructions,
                kRows * kColumns * kRank / (16 * 8 * 16) * (operands == DType::kFloat32 ? 6 : 1));
    }));
  }
}

TEST_F(LoraCuda, ATallWeightGivesAWarpSeveralSquares) {
  const Sample sample(DType::kFloat16, 1025 * 32 + 5, 3, 2, Factor::kRows, 0, DType::kBFloat16);
  sample.expect_right(sample.run(merge));
}

TEST_F(LoraCuda, ReachesElementsBeyond32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 8, kBytes = 4 * (2 * kStride + 8);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const float three = 3;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    DeviceCopies copies;
    launch({memory, dtype, 3, 8, kStride, 1, {&three}, {&three}}, copies);
    EXPECT_EQ(load_element<float>(memory, dtype, 2 * kStride + 7), 9);
  }
  munmap(memory, kBytes);
}
#endif

}  // namespace
}  // namespace assay::lora
