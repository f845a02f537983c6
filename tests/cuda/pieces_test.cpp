// The shared pieces in impl/cuda.

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/mma.cuh"
#include "assay/cuda/reduce.cuh"
#include "assay/cuda/row_plan.cuh"
#include "assay/cuda/vector.cuh"

namespace assay::cuda {
namespace {

__global__ void count_threads(int* count) { atomicAdd(count, 1); }

TEST(Launch, DoesNothingForNoBlocks) {
  int count = 0;
  launch("count", count_threads, 0, 32, nullptr, &count);
  EXPECT_EQ(count, 0);
}

// Small integers, whose products and sums are exact.
__global__ void multiply_both_ways(int* differences) {
  const auto word = [](unsigned place) {
    const float pair[] = {static_cast<float>((threadIdx.x * 7 + place * 13) % 31),
                          static_cast<float>((threadIdx.x * 11 + place * 5) % 29)};
    return Packet<BFloat16>::rounded(pair).bits;
  };
  const uint4 left{word(0), word(1), word(2), word(3)};
  const uint2 right{word(4), word(5)};
  Sums by_instruction{1, 2, 3, 4}, by_shuffles = by_instruction;
  multiply_add(by_instruction, left, right);
  multiply_add_by_shuffles(by_shuffles, left, right);
  atomicAdd(differences, by_instruction != by_shuffles || by_shuffles[0] == 1);
}

TEST(MatrixProduct, OlderGpusGetTheSameFromShuffles) {
  int differences = 0;
  launch("product", multiply_both_ways, 1, kWarpSize, nullptr, &differences);
  EXPECT_EQ(differences, 0);
}

TEST(Launch, NamesTheKernelThatWasRefused) {
  int count = 0;
  EXPECT_THAT([&] { launch("count", count_threads, 1, 2048, nullptr, &count); },
              testing::ThrowsMessage<std::runtime_error>(testing::StartsWith("count: CUDA")));
}

// Joining intervals is not commutative, so it shows the order of the operands.
struct Interval {
  int begin, end;
};

__global__ void join_twice(Interval* out) {
  const auto join = [](Interval a, Interval b) {
    return a.end == b.begin ? Interval{a.begin, b.end} : Interval{-1, -2};
  };
  for (int round = 0; round < 2; ++round) {
    const int begin = static_cast<int>(threadIdx.x) + 1000 * round;
    const Interval all = block_reduce<256>(Interval{begin, begin + 1}, join);
    if (threadIdx.x == 0) out[round] = all;
  }
}

TEST(BlockReduce, CombinesInThreadOrderAndCanBeRepeated) {
  for (const auto order : {emulator::Order::kAscending, emulator::Order::kDescending}) {
    const emulator::ScopedSchedule schedule({order});
    Interval out[2] = {};
    launch("join", join_twice, 1, 256, nullptr, &out[0]);
    EXPECT_THAT(out[0], testing::FieldsAre(0, 256));
    EXPECT_THAT(out[1], testing::FieldsAre(1000, 1256));
  }
}

// Both arrays end with their allocations, where the sanitizer sees any access beyond them.
template <typename T>
void expect_copy(int length, int in_skew, int out_skew) {
  constexpr int kSize = Vector<T>::kSize;
  std::vector<T> in(in_skew + length, narrow<T>(-1));
  std::vector<T> out(out_skew + length, narrow<T>(-2));
  for (int i = 0; i < length; ++i) in[in_skew + i] = narrow<T>(i);

  const VectorWriter<T> writer(out.data() + out_skew, length);
  const VectorReader<T> reader(in.data() + in_skew, length, 1, writer.origin(), narrow<T>(-3));
  for (int first = writer.origin(); first < length; first += 2 * kSize) {
    Vector<T> batch[2];
    reader.template read<kSize>(first, batch);
    for (int i = 0; i < 2 * kSize; ++i) {
      const int index = first + i;
      ASSERT_EQ(widen(batch[i / kSize].element(i % kSize)),
                index >= 0 && index < length ? index : -3);
    }
    writer.template write<kSize>(first, batch);
  }
  for (int i = -out_skew; i < length; ++i) ASSERT_EQ(widen(out[out_skew + i]), i < 0 ? -2 : i);
}

template <typename T>
void expect_copies() {
  for (int length = 0; length <= 7 * Vector<T>::kSize; ++length) {
    for (int in_skew = 0; in_skew < Vector<T>::kSize; ++in_skew) {
      for (int out_skew = 0; out_skew < Vector<T>::kSize; ++out_skew) {
        ASSERT_NO_FATAL_FAILURE(expect_copy<T>(length, in_skew, out_skew))
            << length << " elements from skew " << in_skew << " to " << out_skew;
      }
    }
  }
}

TEST(Vectors, CopyEveryLengthBetweenEveryPairOfAlignments) {
  expect_copies<BFloat16>();
  expect_copies<float>();
  expect_copies<double>();
}

TEST(RowPlan, CoversEachRowWithFewSlicesAndNoEmptyOne) {
  for (const int64_t rows : {1L, 3L, 2047L, 2048L, 1L << 33}) {
    for (const int64_t length : {1L, 8192L, 8193L, 151936L, (1L << 32) + 1}) {
      const RowPlan plan = plan_rows<BFloat16>(rows, length);
      EXPECT_GE(plan.slices * plan.slice_length, length);
      EXPECT_LT((plan.slices - 1) * plan.slice_length, length);
      EXPECT_EQ(plan.tasks, rows * plan.slices);
      EXPECT_EQ(plan.slice_length, plan_rows<BFloat16>(1, length).slice_length);
    }
  }
}

TEST(RowPlan, GivesShortRowsAWarpAndLongOnesABlockOrMore) {
  EXPECT_EQ(plan_rows<BFloat16>(8192, 1000).blocks(), 8192 / 8);
  EXPECT_EQ(plan_rows<BFloat16>(8192, 32000).blocks(), 8192);
  EXPECT_EQ(plan_rows<BFloat16>(8, 151936).blocks(), 8 * 5);
}

}  // namespace
}  // namespace assay::cuda
