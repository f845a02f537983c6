#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "bench/statistics/decision.h"

namespace assay::bench {
namespace {

constexpr int kTrials = 4000;

// How often the 95% interval of `estimate()` holds 1.
template <typename Draw>
double coverage(const Draw& estimate) {
  int held = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Interval found = estimate().interval();
    held += found.low <= 1 && 1 <= found.high;
  }
  return static_cast<double>(held) / kTrials;
}

// Taken as one group, the rounds of four give about 0.6.
TEST(Statistics, IntervalsHoldTheTruthAsOftenAsTheySay) {
  std::mt19937 generator(1);
  std::lognormal_distribution<double> of_group(0, 0.03), of_round(0, 0.04);
  for (const int count : {1, 4}) {
    const auto series = [&] {
      std::vector<double> values;
      std::vector<int> groups;
      for (int group = 0; group < count; ++group) {
        const double shared = count == 1 ? 1 : of_group(generator);
        for (int round = 0; round < 7; ++round) {
          values.push_back(shared * of_round(generator));
          groups.push_back(group);
        }
      }
      return mean(values, groups);
    };
    const auto ratio = [&] {
      const Estimate first = series();
      return first / series();
    };
    EXPECT_NEAR(coverage(ratio), 0.955, 0.02) << count << " groups";
  }
}

TEST(Statistics, EveryRoundCounts) { EXPECT_DOUBLE_EQ(mean({1, 1, 1, 1, 96}).value(), 20); }

TEST(Statistics, WhatBothSidesOfARoundFeltCancels) {
  const Interval found = ratio_of_sums({2, 18, 6}, {1, 9, 3}).interval();
  EXPECT_DOUBLE_EQ(found.low, 2);
  EXPECT_DOUBLE_EQ(found.high, 2);
}

TEST(Statistics, OneRoundHasNoBounds) { EXPECT_TRUE(std::isinf(mean({3}).interval().high)); }

// The share of rows that end with this speed, when each stops at the first look that decides it.
double share_decided(Speed wanted, double ratio, double noise) {
  std::mt19937 generator(1);
  std::lognormal_distribution<double> of_pair(std::log(ratio) - noise * noise / 2, noise);
  int found = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    Measurement row;
    Speed speed = Speed::kUndecided;
    for (const int look : kLooks) {
      if (speed != Speed::kUndecided) break;
      while (std::ssize(row.pairs) < look) row.pairs.push_back({of_pair(generator), 1, 1});
      speed = decide_pairs(row, 10, 50).speed;
    }
    found += speed == wanted;
  }
  return static_cast<double>(found) / kTrials;
}

TEST(Decision, LookingAgainDoesNotRaiseTheRiskOfPassingASlowRow) {
  EXPECT_LT(share_decided(Speed::kSame, 1.101, 0.05), kRisk);
}

TEST(Decision, NoiseIsNoSlowdownAndHidesNone) {
  EXPECT_LT(share_decided(Speed::kSlower, 1, 0.3), kRisk / 50);
  EXPECT_GT(share_decided(Speed::kSame, 1, 0.08), 0.99);
  EXPECT_GT(share_decided(Speed::kSlower, 1.15, 0.05), 0.98);
}

}  // namespace
}  // namespace assay::bench
