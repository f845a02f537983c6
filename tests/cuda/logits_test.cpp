#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <limits>
#include <memory>
#include <string>

#include "assay/logits/row_summary.h"
#include "device.h"
#include "logits_problem.h"

namespace assay::logits {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

class CudaLogits : public DeviceTest, public testing::WithParamInterface<DType> {
 protected:
  int64_t bytes() const { return element_bytes(GetParam()); }
  // The longest row that a warp takes, which is also one batch of a block.
  int64_t batch() const { return 16384 / bytes(); }

  // Memory full of NaN, so that reading between the elements of a view shows.
  unsigned char* allocate(int64_t elements) {
    return storage_.emplace_back(elements * bytes(), 0xFF).data();
  }

  static Problem with_noise(const Rows& logits) {
    fill(logits, noise);
    Problem problem{logits};
    for (int64_t row = 0; row < logits.count; ++row) {
      problem.labels.push_back(logits.length - 1 - row * 7919 % logits.length);
    }
    return problem;
  }

  Problem matrix(int64_t rows, int64_t length, int skew = 0) {
    const auto* data = allocate(skew + rows * length) + skew * bytes();
    return with_noise(matrix_rows(data, GetParam(), rows, length, length));
  }

  static void check(const Problem& problem) { expect_exact(problem, run_kernels(problem)); }

 private:
  std::deque<std::vector<unsigned char>> storage_;
};

TEST_P(CudaLogits, ShortRows) {
  for (const int length : {1, 2, 7, 8, 9, 255, 256, 1025}) check(matrix(11, length));
}

TEST_P(CudaLogits, RowsEitherSideOfABatch) {
  for (const int extra : {-1, 0, 1}) check(matrix(2, batch() + extra));
}

TEST_P(CudaLogits, RealVocabularies) {
  check(matrix(2, 50257));
  check(matrix(1, 151936));
}

TEST_P(CudaLogits, InPlaceTheGradientIsTheSameForOneReadAndOneWrite) {
  const DType wide = GetParam() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const Problem problem = matrix(2, 5 * batch());
  const Rows& logits = problem.logits;
  const int64_t count = logits.count * logits.length;
  std::vector<double> summaries(6), results(2), upstream(2), workspace(100);
  store_element(upstream.data(), wide, 0, 1.5);
  store_element(upstream.data(), wide, 1, -2.0);
  void* const apart = allocate(count);

  DeviceCopies copies;
  const auto copy = [&](auto& vector) { return copies.of(vector.data(), std::ssize(vector)); };
  void* const in_place = copies.of(const_cast<void*>(logits.data), count, GetParam());
  const Inputs in{matrix_rows(in_place, GetParam(), 2, logits.length, logits.length),
                  copy(problem.labels)};
  BackwardArgs args{
      in, copy(summaries), wide, copy(upstream), nullptr, copies.of(apart, count, GetParam())};
  forward_cuda({in, wide, copy(results), nullptr, const_cast<void*>(args.summaries)},
               copy(workspace), nullptr);
  backward_cuda(args, nullptr);
  args.grad_logits = in_place;
#ifdef ASSAY_EMULATED
  const emulator::Meter meter(in_place, count * bytes());
#endif
  in_another_order([&] { backward_cuda(args, nullptr); });
  copies.copy_back();
  EXPECT_EQ(std::memcmp(apart, logits.data, count * bytes()), 0);
#ifdef ASSAY_EMULATED
  EXPECT_EQ(std::tuple(meter.reads(), meter.writes(), meter.launches), std::tuple(1, 1, 1));
#endif
}

TEST_P(CudaLogits, NoRows) { check(matrix(0, 50257)); }

TEST_P(CudaLogits, LogprobsOrEntropyAlone) {
  for (const int64_t length : {int64_t{100}, batch() + 3}) {
    Problem problem = matrix(2, length);
    problem.entropy = false;
    check(problem);
    problem.entropy = true;
    problem.labels.clear();
    check(problem);
  }
}

TEST_P(CudaLogits, Temperatures) {
  for (const double scale : {1e-20, 0.1, 1 / 0.7, 30.0}) {
    Problem problem = matrix(2, batch() + 3);
    problem.scale = scale;
    check(problem);
  }
}

TEST_P(CudaLogits, EachRowHasItsOwnScaleAndMaskedRowsAreNotRead) {
  for (const int64_t length : {int64_t{101}, 4 * batch() + 3}) {
    for (const double gain : {0.0, 0.2}) {
      Problem problem = matrix(3, length);
      fill(problem.logits, [](int64_t row, int64_t i) { return row == 1 ? NAN : noise(row, i); });
      problem.labels[1] = -7;
      problem.scales = {5, 0, 0.5};
      problem.gain = gain;
      check(problem);
    }
  }
}

TEST_P(CudaLogits, TheLabelsGradientLandsInEveryColumn) {
  Problem problem = matrix(41, 41);
  for (int row = 0; row < 41; ++row) problem.labels[row] = row;
  check(problem);

  // A skewed gradient moves the cut between slices, and lengthens the last one.
  problem = matrix(4, 2 * batch());
  problem.gradient_skew = 1;
  problem.labels = {0, batch() - 2, batch() - 1, 2 * batch() - 1};
  check(problem);
}

TEST_P(CudaLogits, BitsDoNotDependOnAlignmentStrideOrSchedule) {
  for (const int64_t length : {int64_t{1500}, 2 * batch() + 5}) {
    const Results expected = run_kernels(matrix(1, length));
    for (int skew = 1; skew < 16 / bytes(); ++skew) {
      Problem problem = matrix(1, length, skew);
      problem.gradient_skew = 3 * skew + 1;
      EXPECT_TRUE(run_kernels(problem) == expected) << "skew " << skew;
    }
    Rows strided = matrix_rows(allocate(3 * length), GetParam(), 1, length, 0);
    strided.step = 3;
    EXPECT_TRUE(run_kernels(with_noise(strided)) == expected);

    EXPECT_TRUE(in_another_order([&] { return run_kernels(matrix(1, length)); }) == expected);
  }
}

TEST_P(CudaLogits, BitsDoNotDependOnTheBatch) {
  const int64_t length = 9 * batch() + 5;
  const Results alone = run_kernels(matrix(1, length)), among = run_kernels(matrix(9, length));
  EXPECT_EQ(alone.logprobs[0], among.logprobs[0]);
  EXPECT_EQ(alone.entropy[0], among.entropy[0]);
  EXPECT_TRUE(std::equal(alone.gradient.begin(), alone.gradient.end(), among.gradient.begin()));
}

TEST_P(CudaLogits, Views) {
  // logits[:, :-1] of a 3 x 4 x 301 tensor, a transpose, and one value broadcast along each row.
  check(with_noise({allocate(3 * 4 * 301), GetParam(), 9, 301, 1, 2, {3, 3}, {301, 4 * 301}}));
  check(with_noise({allocate(5 * 301), GetParam(), 5, 301, 5, 1, {5}, {1}}));
  check(with_noise({allocate(5), GetParam(), 5, 301, 0, 1, {5}, {1}}));
}

TEST_P(CudaLogits, BadLabelsGiveNaNAndIgnoredOnesZero) {
  for (const int64_t length : {int64_t{50}, batch() + 3}) {
    Problem problem = matrix(5, length);
    problem.labels = {-1, length, kIgnored, kIgnored, (int64_t{1} << 32) + 1};
    // Padding may hold anything.
    fill(problem.logits, [](int64_t row, int64_t i) { return row == 3 ? kNaN : noise(row, i); });
    check(problem);
    problem.entropy = false;
    check(problem);
  }
}

TEST_P(CudaLogits, LogitsThatAreNotFinite) {
  for (const int64_t length : {int64_t{70}, batch() + 70}) {
    Problem problem = matrix(7, length);
    fill(problem.logits, [&](int64_t row, int64_t i) {
      const double rows[] = {i % 3 == 0 ? -kInfinity : noise(row, i),
                             i < length - 2 ? -kInfinity : 0,
                             i > 0 ? -kInfinity : 5,
                             -kInfinity,
                             i == 9 ? kInfinity : 0,
                             i == 10 ? kNaN : 0,
                             i == length - 1 ? kNaN : -kInfinity};
      return rows[row];
    });
    check(problem);
  }
}

TEST_P(CudaLogits, LargeRisingEqualAndMaskedLogits) {
  const double lowest = GetParam() == DType::kFloat16 ? -65504 : -3.38e38;
  for (const int64_t length : {batch(), batch() + 70}) {
    Problem problem = matrix(4, length);
    fill(problem.logits, [&](int64_t row, int64_t i) {
      const double rows[] = {30000 + noise(row, i), static_cast<double>(i) / 256, 0,
                             i < length / 2 ? lowest : noise(row, i)};
      return rows[row];
    });
    problem.labels[3] = length - 1;
    check(problem);
  }
}

TEST_P(CudaLogits, APeakedRowKeepsItsDigits) {
  Problem problem = matrix(1, 1001);
  fill(problem.logits, [](int64_t, int64_t i) { return i == 333 ? 40 : 0; });
  problem.labels = {333};
  const Results results = run_kernels(problem);
  const double rest = 1000 * std::exp(-40.0);
  EXPECT_NEAR(results.logprobs[0] / -rest, 1, 1e-5);
  EXPECT_NEAR(results.entropy[0] / (41 * rest), 1, 1e-5);
}

std::string dtype_name(const testing::TestParamInfo<DType>& test) {
  const char* names[] = {"float64", "float32", "bfloat16", "float16"};
  return names[static_cast<int>(test.param)];
}

INSTANTIATE_TEST_SUITE_P(, CudaLogits,
                         testing::Values(DType::kFloat64, DType::kFloat32, DType::kBFloat16,
                                         DType::kFloat16),
                         dtype_name);

#ifdef ASSAY_EMULATED
// Address space that reads as zeros, and costs memory only where it is written.
auto reserve(int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const auto release = [bytes](void* mapped) { munmap(mapped, bytes); };
  return std::unique_ptr<void, decltype(release)>(data == MAP_FAILED ? nullptr : data, release);
}

TEST_P(CudaLogits, OffsetsBeyond32Bits) {
  constexpr int64_t kFar = (int64_t{1} << 32) + 3;
  const auto memory = reserve((kFar + 1000) * bytes());
  if (!memory) GTEST_SKIP() << "the system refused the address space";
  for (const Rows& logits : {matrix_rows(memory.get(), GetParam(), 2, 1000, kFar),
                             Rows{memory.get(), GetParam(), 2, 2, kFar, 1, {2}, {1}}}) {
    const Problem problem = with_noise(logits);
    expect_exact(problem, run_kernels_in_place(problem));
  }
}

struct Shape {
  int64_t rows, length;
};

// Too large to emulate whole, so only each grid's last block runs. The logits are zeros but for the
// last two, which are so large that the rest of their row does not count.
class CudaLogitsAtScale : public testing::TestWithParam<Shape> {};

TEST_P(CudaLogitsAtScale, TheLastBlockReachesTheLastLogit) {
  const auto [rows, length] = GetParam();
  const int64_t last = rows * length - 1;
  const auto logits = reserve(2 * rows * length);
  const auto gradient = reserve(2 * rows * length);
  if (!logits || !gradient) GTEST_SKIP() << "the system refused the address space";
  store_element(logits.get(), DType::kBFloat16, last - 1, 512.0F);
  store_element(logits.get(), DType::kBFloat16, last, 512.0F);
  const emulator::ScopedSchedule schedule({emulator::Order::kDescending, 1});

  const std::vector<int64_t> labels(rows, length - 1);
  const Inputs in{matrix_rows(logits.get(), DType::kBFloat16, rows, length, length), labels.data()};
  std::vector<float> logprobs(rows), entropy(rows);
  std::vector<RowSummary<float>> summaries(rows);
  const ForwardArgs args{in, DType::kFloat32, logprobs.data(), entropy.data(), summaries.data()};
  // The slices that do not run stay empty.
  std::vector<RowSummary<float>> workspace(forward_cuda_workspace_bytes(args) /
                                           sizeof(RowSummary<float>));
  forward_cuda(args, workspace.data(), nullptr);
  EXPECT_FLOAT_EQ(logprobs.back(), -std::log(2.0F));
  EXPECT_FLOAT_EQ(entropy.back(), std::log(2.0F));

  const std::vector<float> ones(rows, 1);
  backward_cuda({in, summaries.data(), DType::kFloat32, ones.data(), nullptr, gradient.get()},
                nullptr);
  EXPECT_EQ(load_element<float>(gradient.get(), DType::kBFloat16, last - 1), -0.5F);
  EXPECT_EQ(load_element<float>(gradient.get(), DType::kBFloat16, last), 0.5F);
}

INSTANTIATE_TEST_SUITE_P(, CudaLogitsAtScale,
                         testing::Values(Shape{(1 << 20) + 3, 4099}, Shape{32768, 151937},
                                         Shape{1, (int64_t{1} << 32) + 5}),
                         [](const auto& test) {
                           return std::to_string(test.param.rows) + "x" +
                                  std::to_string(test.param.length);
                         });
#else
using CudaLogitsManyLongRows = DeviceTest;

// The emulator would be too slow.
TEST_F(CudaLogitsManyLongRows, MatchTheExactResults) {
  constexpr int64_t kRows = 2048;
  constexpr int64_t kLength = 8192 + 2049;
  std::vector<BFloat16> logits(kRows * kLength);
  Problem problem{matrix_rows(logits.data(), DType::kBFloat16, kRows, kLength, kLength)};
  for (int64_t row = 0; row < kRows; ++row) problem.labels.push_back(5 * row);
  fill(problem.logits, noise);
  expect_exact(problem, run_kernels(problem));
}
#endif

}  // namespace
}  // namespace assay::logits
