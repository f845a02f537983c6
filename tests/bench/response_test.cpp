#include "bench/report/response.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace assay::bench {
namespace {

// Its times grow as the first cause to the power 1.4 and the second to 0.3, and ignore the third.
Series rounds(std::mt19937& generator, int count, double code, double busy) {
  std::lognormal_distribution<double> machine(0, 0.15), noise(0, 0.02);
  Series series{{}, {{}, {}, {}}};
  for (int round = 0; round < count; ++round) {
    const double first = busy * machine(generator), second = machine(generator);
    series.values.push_back(code * std::pow(first, 1.4) * std::pow(second, 0.3) * noise(generator));
    series.causes[0].push_back(first);
    series.causes[1].push_back(second);
    series.causes[2].push_back(machine(generator) / busy);
  }
  return series;
}

TEST(Response, IntervalsHoldTheCodesChangeOnABusierMachine) {
  constexpr int kTrials = 1000;
  std::mt19937 generator(1);
  for (const int count : {7, 25}) {
    int held = 0;
    double width = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      const Response fit({rounds(generator, count, 1.15, 1.3), rounds(generator, count, 1, 1)});
      const Interval found = fit.ratio(0, 1).interval();
      held += found.low <= 1.15 && 1.15 <= found.high;
      width += std::log(found.high / found.low) / kTrials;
    }
    EXPECT_GT(held, 0.9 * kTrials) << count << " rounds";
    EXPECT_LT(width, 0.4 / std::sqrt(count)) << count << " rounds";
  }
}

TEST(Response, AStalledRoundDoesNotSteerTheFit) {
  std::mt19937 generator(2);
  Series stalled = rounds(generator, 25, 1, 1.3);
  stalled.values[3] *= 50;
  stalled.causes[0][9] *= 50;
  EXPECT_NEAR(Response({stalled, rounds(generator, 25, 1, 1)}).ratio(0, 1).log, 0, 0.03);
}

TEST(Response, AStepThatNoRoundsSpanIsTakenInProportionAndIsVague) {
  const auto steady = [](double value, double cause) {
    return Series{std::vector(9, value), {std::vector(9, cause)}};
  };
  const Estimate step = Response({steady(3, 2), steady(1, 1)}).ratio(0, 1);
  EXPECT_NEAR(step.log, std::log(1.5), 1e-9);
  EXPECT_NEAR(std::sqrt(step.variance), std::log(2) / 2, 1e-9);
}

}  // namespace
}  // namespace assay::bench
