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
    event::Planned plan{{{"k", 1}}};
    for (const char* name : {"a", "b", "c"}) plan.tasks.push_back({name, {row(name)}});
    ledger.heard(0, plan);
  }
  void pass(int rank, const std::string& name) {
    ledger.heard(rank, event::Checked{{row(name), kPass}});
    ledger.heard(rank, event::Done{name});
  }
  void crash(const std::string& name) {
    ledger.charge({{Kind::kCrash, "crashed"}, 0, name, row(name).id()}, job);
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
  Job job;
};

TEST_F(TwoRanks, ARowPassesOnlyWhenEveryRankHasReported) {
  pass(0, "a"), pass(1, "a"), pass(0, "b");
  EXPECT_THAT(statuses(), ElementsAre(kPass, kSkipped, kSkipped));
}

TEST_F(TwoRanks, AFaultFailsItsRowAndKeepsTheOthers) {
  pass(0, "a"), pass(1, "a"), crash("b");
  EXPECT_THAT(job.so_far.finished, ElementsAre("a"));
  EXPECT_TRUE(job.so_far.faults.contains(row("b").id()));
  pass(0, "c"), pass(1, "c");
  EXPECT_THAT(statuses(), ElementsAre(kPass, kFail, kPass));
}

TEST_F(TwoRanks, AContenderThatFaultsTwiceIsNotRunAgain) {
  crash("a"), crash("b");
  EXPECT_TRUE(job.so_far.faults.contains(row("c").id()));
  EXPECT_THAT(statuses(), ElementsAre(kFail, kFail, kSkipped));
}

TEST_F(TwoRanks, ACandidateAnswersForEveryFaultInItsProcess) {
  job.candidate.emplace();
  ledger.charge({.task = "a", .row = "its anchor"}, job);
  EXPECT_EQ(job.so_far.given_up, "");
  ledger.charge({.task = "b"}, job);
  EXPECT_THAT(job.so_far.finished, ElementsAre("a", "b"));
  EXPECT_NE(job.so_far.given_up, "");
  EXPECT_THAT(statuses(), ElementsAre(kFail, kFail, kSkipped));
}

}  // namespace
}  // namespace assay::bench
