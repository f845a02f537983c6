#include "bench/report/statistics.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace assay::bench {
namespace {

// How often the 95% interval for the ratio of two like series holds 1. Each round keeps the share
// `memory` of the noise in the one before.
double coverage(std::size_t rounds, double memory) {
  constexpr int kTrials = 4000;
  std::mt19937 generator(1);
  std::normal_distribution<double> noise(0, 0.1);
  const auto series = [&] {
    std::vector<double> values(rounds);
    double log = noise(generator) / std::sqrt(1 - memory * memory);
    for (double& value : values) value = std::exp(log = memory * log + noise(generator));
    return typical(values);
  };
  int held = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Estimate first = series();
    const Interval found = (first / series()).interval();
    held += found.low <= 1 && 1 <= found.high;
  }
  return static_cast<double>(held) / kTrials;
}

TEST(Statistics, IntervalsHoldTheTruthAsOftenAsTheySay) {
  for (const std::size_t rounds : {kFewestRounds, std::size_t{7}, std::size_t{40}}) {
    EXPECT_NEAR(coverage(rounds, 0), 0.96, 0.02) << rounds << " rounds";
  }
}

// Taken as independent, these rounds give about 0.75.
TEST(Statistics, IntervalsWidenWhereRoundsResembleTheirNeighbours) {
  EXPECT_GT(coverage(40, 0.5), 0.9);
}

// Taken as one group, these rounds give about 0.6.
TEST(Statistics, IntervalsHoldTheTruthWhereEachGroupHasAnErrorOfItsOwn) {
  constexpr int kTrials = 2000;
  std::mt19937 generator(1);
  std::lognormal_distribution<double> of_group(0, 0.03), of_round(0, 0.04);
  const auto series = [&] {
    std::vector<double> values, groups;
    for (int group = 0; group < 4; ++group) {
      const double shared = of_group(generator);
      for (int round = 0; round < 25; ++round) {
        values.push_back(shared * of_round(generator));
        groups.push_back(group);
      }
    }
    return typical(values, groups);
  };
  int held = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Estimate first = series();
    const Interval found = (first / series()).interval();
    held += found.low <= 1 && 1 <= found.high;
  }
  EXPECT_NEAR(static_cast<double>(held) / kTrials, 0.95, 0.03);
}

TEST(Statistics, GroupsThatAgreeByChanceDoNotNarrowAnInterval) {
  const std::vector<double> values{1, 2, 3, 1, 2, 3};
  EXPECT_EQ(typical(values, {0, 0, 0, 1, 1, 1}).variance, typical(values).variance);
}

TEST(Statistics, TheTypicalValueIgnoresAFifthAtEachEnd) {
  EXPECT_DOUBLE_EQ(typical({1e-9, 2, 4, 8, 1e9}).interval().estimate, 4);
}

TEST(Statistics, OneRoundHasNoBoundsAndEqualRoundsHaveNoSpread) {
  EXPECT_TRUE(std::isinf(typical({3}).interval().high));
  const Interval equal = (typical({6, 6, 6}) / typical({3, 3, 3})).interval();
  EXPECT_DOUBLE_EQ(equal.low, 2);
  EXPECT_DOUBLE_EQ(equal.high, 2);
}

}  // namespace
}  // namespace assay::bench
