#include "bench/worker/verify/generator.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace assay::bench {
namespace {

constexpr int kCount = 400'000;

double moment(const Stream& stream, int power) {
  std::vector<double> values(kCount);
  generate(stream, 0, kCount, values.data());
  double sum = 0;
  for (const double value : values) sum += std::pow(value, power);
  return sum / kCount;
}

TEST(Generator, NormalDrawsHaveTheMomentsAskedFor) {
  EXPECT_NEAR(moment({1, true, 2, 5}, 1), 5, 0.02);
  EXPECT_NEAR(moment({1, true, 2, 0}, 2), 4, 0.04);
  EXPECT_NEAR(moment({1, true, 1, 0}, 4), 2.85, 0.06);  // A sum of eight uniform numbers.
}

TEST(Generator, UniformDrawsFillTheUnitInterval) {
  EXPECT_NEAR(moment({2, false, 1, 0}, 1), 1.0 / 2, 0.003);
  EXPECT_NEAR(moment({2, false, 1, 0}, 2), 1.0 / 3, 0.003);
}

TEST(Generator, AnElementDoesNotDependOnHowTheWorkWasSplit) {
  std::vector<float> whole(100), parts(100), other(100);
  generate({7, true, 1, 0}, 0, 100, whole.data());
  generate({7, true, 1, 0}, 37, 100, parts.data());
  generate({7, true, 1, 0}, 0, 37, parts.data());
  generate({8, true, 1, 0}, 0, 100, other.data());
  EXPECT_EQ(whole, parts);
  EXPECT_NE(whole, other);
}

}  // namespace
}  // namespace assay::bench
