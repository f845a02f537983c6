#include "bench/worker/measure/ticks.h"

#include <gtest/gtest.h>

#include <random>

namespace assay::bench {
namespace {

TEST(Ticks, AShortCallStartsWithinAPeriodAndEndsBeforeTheNextTick) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<double> unit;
  for (const double period : {0.001, 0.004, 0.01}) {
    for (int trial = 0; trial < 1000; ++trial) {
      const double time = 1e6 * unit(random), seconds = 0.7 * period * unit(random);
      const double start = start_between_ticks(time, seconds, period);
      ASSERT_GE(start, time);
      ASSERT_LT(start, time + period);
      ASSERT_EQ(std::floor((start - 200e-6) / period), std::floor((start + seconds) / period));
    }
  }
}

TEST(Ticks, ACallWaitsOnlyIfThatHelps) {
  EXPECT_EQ(start_between_ticks(1.001, 0.002, 0.004), 1.001);
  EXPECT_EQ(start_between_ticks(1.003, 0.005, 0.004), 1.003);
  EXPECT_EQ(start_between_ticks(1.003, HUGE_VAL, 0.004), 1.003);
}

}  // namespace
}  // namespace assay::bench
