// The CPU kernels, without Torch, on every Highway target that this machine can run.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "assay/logits/kernel.h"
#include "assay/logits/row_summary.h"
#include "tests/impl/threads.h"

namespace assay::logits {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kGradLogprob = 0.75;
constexpr double kGradEntropy = -1.25;

struct Format {
  DType dtype;
  double epsilon;
  double smallest;
  double largest;
};

constexpr Format kFormats[] = {{DType::kFloat64, 0x1p-52, 1e-300, 1.7e308},
                               {DType::kFloat32, 0x1p-23, 1e-35, 3.4e38},
                               {DType::kBFloat16, 0x1p-7, 1e-35, 3.38e38},
                               {DType::kFloat16, 0x1p-10, 0x1p-24, 65504}};

struct Result {
  double logprob = kNaN;
  double entropy = kNaN;
  std::vector<double> gradient;

  bool operator==(const Result&) const = default;
};

struct Problem {
  std::vector<double> logits;
  int64_t label = 0;
  double scale = 1;
  int64_t step = 1;
  int64_t copies = 1;  // The row is repeated this often, and the last copy's result is returned.
};

// Rounds the problem's logits to T, and runs both passes on an unaligned row among NaNs.
template <typename T>
Result run_as(DType dtype, Problem& problem) {
  const auto length = static_cast<int64_t>(problem.logits.size());
  const int64_t rows = problem.copies;
  const T poison = narrow<T>(static_cast<Wide<T>>(kNaN));
  std::vector<T> storage(length * problem.step + 2, poison);
  for (int64_t i = 0; i < length; ++i) {
    storage[1 + i * problem.step] = narrow<T>(static_cast<Wide<T>>(problem.logits[i]));
    problem.logits[i] = widen(storage[1 + i * problem.step]);
  }
  const std::vector<int64_t> labels(rows, problem.label);
  Inputs in{matrix_rows(storage.data() + 1, dtype, rows, length, 0), labels.data()};
  in.logits.step = problem.step;
  in.scale = problem.scale;

  std::vector<double> logprobs(rows), entropy(rows);
  std::vector<RowSummary<Wide<T>>> summaries(rows);
  forward_cpu({in, DType::kFloat64, logprobs.data(), entropy.data(), summaries.data()});
  const std::vector<double> grad_logprobs(rows, kGradLogprob), grad_entropy(rows, kGradEntropy);
  std::vector<T> gradient(rows * length + 2, poison);
  backward_cpu({in, summaries.data(), DType::kFloat64, grad_logprobs.data(), grad_entropy.data(),
                gradient.data() + 1});
  EXPECT_TRUE(std::isnan(widen(gradient.front())) && std::isnan(widen(gradient.back())));

  Result result{logprobs.back(), entropy.back(), std::vector<double>(length)};
  std::transform(gradient.end() - 1 - length, gradient.end() - 1, result.gradient.begin(),
                 [](T value) { return widen(value); });
  return result;
}

Result run(DType dtype, Problem& problem) {
  return visit_dtype(dtype,
                     [&]<typename T>(std::type_identity<T>) { return run_as<T>(dtype, problem); });
}

// Compares with the definitions, in long double. Bounds are relative, so small results count too.
void expect_accurate(const Format& format, Problem problem) {
  SCOPED_TRACE(testing::Message() << "dtype " << static_cast<int>(format.dtype) << ", length "
                                  << problem.logits.size() << ", label " << problem.label);
  const Result result = run(format.dtype, problem);
  const std::vector<double>& x = problem.logits;
  const auto peak = std::max_element(x.begin(), x.end());
  const auto shifted = [&](double logit) {
    return (static_cast<long double>(logit) - *peak) * problem.scale;
  };
  long double rest = 0;
  for (const double& logit : x) rest += &logit == &*peak ? 0 : std::exp(shifted(logit));
  const auto logp = [&](double logit) { return shifted(logit) - std::log1p(rest); };
  long double entropy = 0;
  for (const double logit : x) entropy -= logit == -kInf ? 0 : std::exp(logp(logit)) * logp(logit);

  // A distance of 30 from the maximum, rounded once, is already 8 epsilons of its exponential.
  const double accumulation = 32 * std::min(format.epsilon, 0x1p-23);
  EXPECT_NEAR(result.entropy, entropy, accumulation * entropy);
  EXPECT_NEAR(result.logprob, logp(x[problem.label]), -accumulation * logp(x[problem.label]));
  for (size_t i = 0; i < x.size(); ++i) {
    const long double p = std::exp(logp(x[i]));
    const long double first =
        static_cast<int64_t>(i) == problem.label ? -std::expm1(logp(x[i])) : -p;
    const long double second = p == 0 ? 0 : -p * logp(x[i]);
    const long double exact =
        problem.scale * (kGradLogprob * first + kGradEntropy * (second - p * entropy));
    const long double terms = problem.scale * (std::abs(first) + second + p * entropy);
    ASSERT_NEAR(result.gradient[i], exact,
                format.epsilon / 2 * std::abs(exact) + 2 * accumulation * terms + format.smallest)
        << "at column " << i;
  }
}

std::vector<double> normal_logits(size_t length, double mean = 0) {
  std::mt19937 random(length);
  std::normal_distribution<double> normal(mean, 3);
  std::vector<double> logits(length);
  for (double& logit : logits) logit = normal(random);
  return logits;
}

class LogitsKernel : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    threads = 1;
  }
};

TEST_P(LogitsKernel, IsAccurateAroundVectorBlockAndSegmentBoundaries) {
  for (const Format& format : kFormats) {
    for (const int64_t length : {1, 2, 31, 32, 33, 65, 2047, 2048, 2049, 32768, 32769, 70001}) {
      expect_accurate(format, {normal_logits(length), length - 1});
    }
  }
}

TEST_P(LogitsKernel, IsAccurateWithNegativeLogitsTemperaturesAndStrides) {
  for (const Format& format : kFormats) {
    expect_accurate(format, {normal_logits(30000, -100), 7});
    expect_accurate(format, {normal_logits(30000, 650), 7});
    expect_accurate(format, {normal_logits(30000, 1e4), 7});
    expect_accurate(format, {normal_logits(34000), 32768, 1 / 0.7, 3});
  }
}

TEST_P(LogitsKernel, FollowsAMaximumThatKeepsRisingOrRepeats) {
  std::vector<double> rising(40000);
  for (size_t i = 0; i < rising.size(); ++i) rising[i] = 5e-4 * static_cast<double>(i);
  for (const Format& format : kFormats) {
    expect_accurate(format, {rising, 0});
    expect_accurate(format, {std::vector<double>(40000, 2.5), 0});
  }
}

TEST_P(LogitsKernel, KeepsTheDigitsOfAPeakedRow) {
  for (const Format& format : kFormats) {
    for (const int64_t peak : {0, 5000, 39999}) {
      Problem problem{normal_logits(40000), peak};
      problem.logits[peak] = 40;
      expect_accurate(format, problem);
    }
  }
}

TEST_P(LogitsKernel, GivesMaskedLogitsNoWeight) {
  for (const Format& format : kFormats) {
    for (const double mask : {-kInf, -format.largest, -2e4}) {
      Problem problem{normal_logits(40000), 36001};
      std::fill_n(problem.logits.begin(), 35000, mask);
      problem.logits[38000] = mask;
      expect_accurate(format, problem);

      std::fill(problem.logits.begin(), problem.logits.end(), mask);
      problem.logits[problem.label] = format.largest;
      EXPECT_EQ(run(format.dtype, problem), (Result{0, 0, std::vector<double>(40000)}));
    }
  }
}

TEST_P(LogitsKernel, MakesTheWholeRowNaNWhenItIsNoDistribution) {
  const auto expect_nan = [](DType dtype, Problem problem) {
    const Result result = run(dtype, problem);
    EXPECT_TRUE(std::isnan(result.logprob) && std::isnan(result.entropy));
    EXPECT_TRUE(std::ranges::all_of(result.gradient, [](double g) { return std::isnan(g); }));
  };
  for (const Format& format : kFormats) {
    expect_nan(format.dtype, {std::vector<double>(34000, -kInf)});
    for (const double bad : {kNaN, -kNaN, kInf}) {
      for (const int64_t column : {1, 5000, 33999}) {
        Problem problem{normal_logits(34000)};
        problem.logits[column] = bad;
        expect_nan(format.dtype, problem);
      }
    }
  }
}

TEST_P(LogitsKernel, GivesTheSameBitsWhateverTheThreadsBatchOrStride) {
  for (const Format& format : kFormats) {
    Problem problem{normal_logits(35000), 3};
    threads = 1;
    const Result alone = run(format.dtype, problem);
    problem.copies = 33;
    EXPECT_EQ(run(format.dtype, problem), alone);
    problem.copies = 2;
    problem.step = 2;
    threads = 5;
    EXPECT_EQ(run(format.dtype, problem), alone);
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, LogitsKernel,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

template <typename T>
void expect_ties_to_even(uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const auto next = static_cast<uint16_t>(bits + 1);
    const float low = widen(T{bits});
    const float middle = low + (widen(T{next}) - low) / 2;
    ASSERT_EQ(narrow<T>(-low).bits, bits | 0x8000);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(middle).bits, bits % 2 == 0 ? bits : next);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, HUGE_VALF)).bits, next);
  }
  EXPECT_EQ(narrow<T>(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(bit_cast<float>(0x7FFFFFFF)))));
}

TEST(Half, NarrowsEveryValueToTheNearestWithTiesToEven) {
  expect_ties_to_even<BFloat16>(0x7F80);
  expect_ties_to_even<Float16>(0x7C00);
}

}  // namespace
}  // namespace assay::logits
