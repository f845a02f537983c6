#include "bench/supervise/watchdog.h"

#include <gtest/gtest.h>

namespace assay::bench {
namespace {

class ThreeRanks : public testing::Test {
 protected:
  ThreeRanks() {
    for (int rank = 0; rank < 3; ++rank) {
      dog.heard(rank, event::Begun{"t", "r"}, 0);
    }
  }
  void beat(int rank, int collectives, bool waiting, double now = 9) {
    dog.heard(rank, event::Beat{collectives, waiting}, now);
  }
  std::string reason(double now) const { return dog.fault(now).value_or(Fault{}).problem.text; }

  Watchdog dog{3, 10, 0};
};

TEST_F(ThreeRanks, NothingIsWrongBeforeTheLimit) { EXPECT_EQ(reason(9.9), ""); }

TEST_F(ThreeRanks, TheRankThatHasNotEnteredTheCollectiveHung) {
  beat(0, 1, false), beat(1, 1, false), beat(2, 0, false);
  EXPECT_EQ(reason(11), "rank 2 hung for 10 s in t");
}

TEST_F(ThreeRanks, TheRankThatTheOthersWaitForHung) {
  beat(0, 1, true), beat(1, 1, false), beat(2, 1, true);
  EXPECT_EQ(reason(11), "rank 1 hung for 10 s in t");
}

TEST_F(ThreeRanks, ARankThatSkippedTheCollectiveIsBlamed) {
  beat(0, 1, false), beat(1, 0, true), beat(2, 1, false);
  EXPECT_EQ(reason(11), "rank 1 missed a collective, and the others hung for 10 s in t");
}

TEST_F(ThreeRanks, ASilentRankIsBlamed) {
  beat(0, 0, false), beat(1, 0, false);
  EXPECT_EQ(reason(11), "rank 2 hung, silent for 10 s, in t");
}

TEST_F(ThreeRanks, ARankThatVanishedIsBlamedBeforeOneThatLostIt) {
  dog.heard(0, event::Broken{"connection closed"}, 1);
  dog.lost(0), dog.lost(2);
  EXPECT_EQ(reason(1), "rank 2 crashed in t");
}

TEST_F(ThreeRanks, TimeInWhichTheyWereStoppedDoesNotCount) {
  dog.restart(100);
  EXPECT_EQ(reason(109), "");
  EXPECT_NE(reason(111), "");
}

TEST_F(ThreeRanks, LeavingAfterTheEndIsNoCrash) {
  dog.heard(0, event::Bye(), 1);
  dog.lost(0);
  EXPECT_EQ(reason(2), "");
  EXPECT_FALSE(dog.finished());
}

}  // namespace
}  // namespace assay::bench
