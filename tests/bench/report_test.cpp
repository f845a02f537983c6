#include "bench/report/report.h"

#include <gmock/gmock.h>

#include "bench/cli/repeat.h"
#include "bench/report/failures.h"
#include "bench/report/merge.h"
#include "bench/report/terminal.h"

namespace assay::bench {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

Row row(const std::string& contender) {
  return {.utility = "whiten", .case_name = "batch", .contender = contender, .device = "cpu"};
}

ExitCode outcome_of(std::vector<Check> checks) { return outcome({.checks = std::move(checks)}); }

TEST(Outcome, OnlyOwnContendersAndCandidatesFailARun) {
  const Check good{row("tuned"), Status::kPass};
  EXPECT_EQ(outcome_of({good, {row("original"), Status::kFail}}), kPassed);
  EXPECT_EQ(outcome_of({good, {row("peer:torch"), Status::kFail}}), kPassed);
  EXPECT_EQ(outcome_of({good, {row("aten"), Status::kFail}}), kFailed);
  EXPECT_EQ(outcome_of({good, {row("candidate:a.py:f"), Status::kFail}}), kFailed);
}

TEST(Outcome, SkipsAloneAreNeverAPass) {
  EXPECT_EQ(outcome_of({}), kCannotJudge);
  EXPECT_EQ(outcome_of({{row("tuned"), Status::kSkipped}}), kCannotJudge);
  EXPECT_EQ(outcome_of({{row("tuned"), Status::kSkipped}, {row("aten"), Status::kPass}}), kPassed);
}

TEST(Outcome, ACandidateThatNeverRanIsNotPassedByTheOthers) {
  const Check good{row("tuned"), Status::kPass}, skipped{row("candidate:a.py:f"), Status::kSkipped};
  EXPECT_EQ(outcome_of({good, skipped}), kCannotJudge);
  EXPECT_EQ(outcome_of({good, skipped, {skipped.row, Status::kPass}}), kPassed);
}

TEST(Merge, OneFailingRankFailsTheCheckAndIsNamed) {
  const Check merged = merge(std::vector<RankCheck>{{{row("tuned"), Status::kPass, "", 0.5}},
                                                    {{row("tuned"), Status::kFail, "wrong", 0.1}}});
  EXPECT_EQ(merged.status, Status::kFail);
  EXPECT_EQ(merged.reason, "rank 1: wrong");
  EXPECT_EQ(merged.max_error, 0.5);
}

TEST(Merge, RanksThatAreEachRightButDifferInBitsFail) {
  const Check good{row("tuned"), Status::kPass};
  EXPECT_EQ(merge(std::vector<RankCheck>{{good, "a"}, {good, "a"}}).status, Status::kPass);
  EXPECT_THAT(merge(std::vector<RankCheck>{{good, "a"}, {good, "a"}, {good, "b"}}).reason,
              HasSubstr("rank 2 got other bits"));
}

TEST(Merge, EachRoundTakesTheSlowestRankAndMemoryTheLargest) {
  const Measurement merged = merge(std::vector<Measurement>{
      {.seconds = {1, 4}, .host_peak_bytes = 10}, {.seconds = {2, 3}, .host_peak_bytes = 30}});
  EXPECT_THAT(merged.seconds, ElementsAre(2, 4));
  EXPECT_EQ(merged.peak_bytes(), 30);
}

TEST(Merge, EachPaceTakesTheSlowestRank) {
  const Measurement merged = merge(
      std::vector<Measurement>{{.paces = {{"scalar", {1, 4}}}}, {.paces = {{"scalar", {2, 3}}}}});
  EXPECT_THAT(merged.paces.at("scalar"), ElementsAre(2, 4));
}

TEST(Terminal, RatiosComeFromTheMediansOfRowsThatDidTheSameWork) {
  const Report report{
      .checks = {{row("tuned"), Status::kPass}, {row("original"), Status::kPass}},
      .measurements = {{.row = row("tuned"), .seconds = {9, 0.002, 0.001}, .floor_rounds = {0.001}},
                       {.row = row("original"), .seconds = {0.05}}}};
  EXPECT_THAT(for_terminal(report), testing::ContainsRegex("2 ms +25.0x +2.00x"));
}

TEST(Terminal, AReasonCannotCarryEscapeSequences) {
  const Report report{.checks = {{row("tuned"), Status::kFail, "\033[2Jgone"}}};
  EXPECT_THAT(for_terminal(report), testing::AllOf(HasSubstr("gone"), Not(HasSubstr("\033"))));
}

TEST(Terminal, ACandidatesFailuresLeadWithAWrongResultAndAreGroupedByKind) {
  const Row mine = row("candidate:a.py:f");
  const Report report{.checks = {{mine, Status::kFail, "got Tensor, expected raises KeyError"},
                                 {mine, Status::kFail, "result[1, 2] is 0, expected 3.5"},
                                 {mine, Status::kFail, "result[7] is -1e-05, expected 2"}}};
  EXPECT_THAT(failures_text(report),
              testing::ContainsRegex("expected 3.5\n.*\n  1 more like it\n  also 'batch': got"));
}

TEST(Repeat, AReportsEnvironmentGivesTheRowsOwnCandidate) {
  const Job job = job_of({{"command", "verify"},
                          {"shapes", {"1,8x50"}},
                          {"candidates", {"whiten=a/k.py:f", "whiten=b/k.py:f"}}});
  EXPECT_THAT(repeat_command(job, row("candidate:b/k.py:f")),
              testing::EndsWith(" verify whiten --case batch --device cpu --shape 1,8x50 "
                                "--candidate whiten=b/k.py:f"));
}

TEST(Repeat, AnEnvironmentOfAnyFormIsAccepted) {
  const Json odd{{"command", "; rm"}, {"size", 3}, {"model", nullptr}, {"candidates", {1, "="}}};
  for (const Json& environment : {odd, Json(), Json::array({1})}) {
    EXPECT_THAT(repeat_command(job_of(environment), row("tuned")),
                testing::EndsWith(" run whiten --case batch --device cpu"));
  }
}

TEST(Repeat, AUsersTextStaysOneWord) {
  EXPECT_EQ(shell_word("a/b.py:f"), "a/b.py:f");
  EXPECT_EQ(shell_word("it's $(x)"), R"('it'\''s $(x)')");
  EXPECT_EQ(shell_word(""), "''");
}

}  // namespace
}  // namespace assay::bench
