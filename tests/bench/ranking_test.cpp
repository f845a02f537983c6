#include "bench/statistics/ranking.h"

#include <gmock/gmock.h>

#include <string>

namespace assay::bench {
namespace {

using testing::ElementsAre;

std::vector<double> around(double seconds, double noise = 0.01) {
  std::vector<double> rounds;
  for (const int step : {0, 3, -2, 1, -3, 2, -1}) rounds.push_back(seconds * (1 + step * noise));
  return rounds;
}

Measurement timed(const char* contender, std::vector<double> seconds,
                  std::vector<double> anchor = {}) {
  return {.row = {.contender = contender},
          .seconds = std::move(seconds),
          .anchor_seconds = std::move(anchor)};
}

std::vector<std::string> places(const std::vector<Measurement>& measurements) {
  const Report report{.measurements = measurements};
  const std::vector<Measurement>& all = report.measurements;
  std::vector<const Measurement*> field;
  field.reserve(all.size());
  for (const Measurement& measurement : all) field.push_back(&measurement);
  std::vector<std::string> lines;
  for (const Standing& standing : ranking(field, Index(report))) {
    lines.push_back(std::to_string(standing.place) + (standing.tie ? " tie " : " ") +
                    standing.measurement->row.contender);
  }
  return lines;
}

TEST(Ranking, TimesThatNoiseCouldSwapAreATie) {
  EXPECT_THAT(places({timed("aten", around(9)), timed("tuned", around(1, 0.1)),
                      timed("peer", around(1.1, 0.1))}),
              ElementsAre("1 tie tuned", "1 tie peer", "3 aten"));
  EXPECT_THAT(places({timed("tuned", around(1)), timed("peer", around(1.1))}),
              ElementsAre("1 tuned", "2 peer"));
}

TEST(Ranking, ANoisyContenderBetweenTwoDoesNotMakeThemShareAPlace) {
  EXPECT_THAT(places({timed("tuned", around(1)), timed("peer", around(1.1, 0.1)),
                      timed("aten", around(1.2))}),
              ElementsAre("1 tie tuned", "1 tie peer", "2 tie aten"));
}

TEST(Ranking, ASteadyDifferenceOfOnePercentIsATie) {
  EXPECT_THAT(places({timed("tuned", around(1, 0)), timed("peer", around(1.01, 0))}),
              ElementsAre("1 tie tuned", "1 tie peer"));
}

TEST(Ranking, ACandidateTimedWhileTheMachineWasSlowIsJudgedByItsAnchor) {
  EXPECT_THAT(places({timed("tuned", around(1)), timed("candidate", around(1.5), around(3))}),
              ElementsAre("1 candidate", "2 tuned"));
}

TEST(Ranking, ANoisyAnchorWidensTheInterval) {
  EXPECT_THAT(places({timed("tuned", around(1)), timed("candidate", around(1.1), around(1, 0.1))}),
              ElementsAre("1 tie tuned", "1 tie candidate"));
}

TEST(Ranking, TooFewRoundsGiveNoPlaces) {
  EXPECT_THAT(places({timed("aten", {9, 9}), timed("tuned", {1, 1})}),
              ElementsAre("0 tuned", "0 aten"));
}

}  // namespace
}  // namespace assay::bench
