#include "bench/supervise/ledger.h"

#include <gmock/gmock.h>

namespace assay::bench {
namespace {

using enum Status;
using testing::ElementsAre;

Row row(const std::string& name) {
  return {.utility = "u", .case_name = name, .contender = "tuned", .device = "cpu"};
}

class TwoRanks : public testing::Test {
 protected:
  TwoRanks() {
    Json tasks;
    for (const char* name : {"a", "b", "c"}) {
      tasks.push_back({{"name", name}, {"rows", std::vector{row(name)}}});
    }
    ledger.heard(0, {{"event", "plan"},
                     {"environment", {{"k", 1}}},
                     {"grouped", Json::array()},
                     {"tasks", tasks}});
  }
  void pass(int rank, const std::string& name) {
    ledger.heard(rank, {{"event", "check"}, {"check", Check{row(name), kPass}}, {"bits", ""}});
    ledger.heard(rank, {{"event", "done"}, {"task", name}});
  }
  void crash(const std::string& name) {
    ledger.charge({.task = name, .row = row(name).id(), .reason = "crashed"}, job);
  }
  std::vector<Status> statuses() const {
    Report report;
    ledger.add_to(report);
    std::vector<Status> all;
    all.reserve(report.checks.size());
    for (const Check& check : report.checks) all.push_back(check.status);
    return all;
  }

  Ledger ledger{2};
  Job job{.command = "run"};
};

TEST_F(TwoRanks, ARowPassesOnlyWhenEveryRankHasReported) {
  pass(0, "a"), pass(1, "a"), pass(0, "b");
  EXPECT_THAT(statuses(), ElementsAre(kPass, kSkipped, kSkipped));
}

TEST_F(TwoRanks, AFaultFailsItsRowAndKeepsTheOthers) {
  pass(0, "a"), pass(1, "a"), crash("b");
  EXPECT_THAT(job.finished, ElementsAre("a"));
  EXPECT_TRUE(job.faults.contains(row("b").id()));
  pass(0, "c"), pass(1, "c");
  EXPECT_THAT(statuses(), ElementsAre(kPass, kFail, kPass));
}

TEST_F(TwoRanks, AContenderThatFaultsTwiceIsNotRunAgain) {
  crash("a"), crash("b");
  EXPECT_TRUE(job.faults.contains(row("c").id()));
  EXPECT_THAT(statuses(), ElementsAre(kFail, kFail, kSkipped));
}

TEST_F(TwoRanks, ACandidateAnswersForEveryFaultInItsProcess) {
  job.candidate = 0;
  ledger.charge({.task = "a", .row = "its anchor"}, job);
  EXPECT_EQ(job.given_up, "");
  ledger.charge({.task = "b"}, job);
  EXPECT_THAT(job.finished, ElementsAre("a", "b"));
  EXPECT_NE(job.given_up, "");
  EXPECT_THAT(statuses(), ElementsAre(kFail, kFail, kSkipped));
}

TEST(Ledger, ACandidateFarBelowTheFloorFailsAndHasNoTime) {
  for (const auto& [seconds, status] : {std::pair{0.9, kPass}, {0.4, kFail}}) {
    Row mine = row("a");
    mine.contender = "candidate:mine.py:f";
    Ledger ledger(1);
    const Json tasks = Json::array({{{"name", "a"}, {"rows", std::vector{mine}}}});
    ledger.heard(0, {{"event", "plan"},
                     {"environment", {{"k", 1}}},
                     {"grouped", Json::array()},
                     {"tasks", tasks}});
    ledger.heard(0, {{"event", "check"}, {"check", Check{mine, kPass}}, {"bits", ""}});
    ledger.heard(0, {{"event", "measurement"},
                     {"measurement",
                      Measurement{.row = mine, .seconds = {seconds}, .floor_rounds = {1, 3, 5}}}});
    Report report;
    ledger.add_to(report);
    EXPECT_EQ(report.checks.at(0).status, status);
    EXPECT_EQ(report.measurements.empty(), status == kFail);
  }
}

}  // namespace
}  // namespace assay::bench
