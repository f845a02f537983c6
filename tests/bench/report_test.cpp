#include "bench/report/report.h"

#include <gmock/gmock.h>

#include "bench/protocol/repeat.h"
#include "bench/render/terminal.h"
#include "bench/supervise/merge.h"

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
  const Check merged = merge(std::vector<event::Checked>{
      {{row("tuned"), Status::kPass, "", 0.5}}, {{row("tuned"), Status::kFail, "wrong", 0.1}}});
  EXPECT_EQ(merged.status, Status::kFail);
  EXPECT_EQ(merged.reason, "rank 1: wrong");
  EXPECT_EQ(merged.max_error, 0.5);
}

TEST(Merge, RanksThatAreEachRightButDifferInBitsFail) {
  const Check good{row("tuned"), Status::kPass};
  EXPECT_EQ(merge(std::vector<event::Checked>{{good, "a"}, {good, "a"}}).status, Status::kPass);
  EXPECT_THAT(merge(std::vector<event::Checked>{{good, "a"}, {good, "a"}, {good, "b"}}).reason,
              HasSubstr("rank 2 got other bits"));
}

TEST(Merge, EachRoundTakesTheSlowestRankAndMemoryTheLargest) {
  const Measurement merged = merge(std::vector<Measurement>{
      {.seconds = {1, 4}, .host_peak_bytes = 10}, {.seconds = {2, 3}, .host_peak_bytes = 30}});
  EXPECT_THAT(merged.seconds, ElementsAre(2, 4));
  EXPECT_EQ(merged.peak_bytes(), 30);
}

TEST(Terminal, RatiosComeFromTheMeanCallsOfRowsThatDidTheSameWork) {
  const Report report{
      .checks = {{row("tuned"), Status::kPass}, {row("original"), Status::kPass}},
      .measurements = {
          {.row = row("tuned"), .seconds = {0.004, 0.001, 0.001}, .floor_rounds = {0.001}},
          {.row = row("original"), .seconds = {0.05}}}};
  EXPECT_THAT(render::for_terminal(report, false), testing::ContainsRegex("2 ms +25.0x +2.00x"));
}

TEST(Terminal, AReasonCannotCarryEscapeSequences) {
  const Report report{.checks = {{row("tuned"), Status::kFail, "\033[2Jgone"}}};
  EXPECT_THAT(render::for_terminal(report, false),
              testing::AllOf(HasSubstr("gone"), Not(HasSubstr("\033"))));
}

TEST(Terminal, ACandidatesFailuresLeadWithAWrongResultAndAreGroupedByKind) {
  const Row mine = row("candidate:a.py:f");
  const Report report{.checks = {failed(mine, {Kind::kNotRaised, "got Tensor"}),
                                 failed(mine, {Kind::kValue, "is 0, expected 3.5"}),
                                 failed(mine, {Kind::kValue, "in other words"})}};
  EXPECT_THAT(render::failures_text(report, false),
              testing::ContainsRegex("expected 3.5\n.*\n  1 more like it\n  also 'batch': got"));
}

TEST(Terminal, AWrongPeerIsCountedAndShownOnlyOnRequest) {
  const Report report{.checks = {failed(row("peer:rival"), {Kind::kValue, "is far off"})}};
  EXPECT_THAT(render::for_terminal(report, false),
              testing::AllOf(HasSubstr("peers failed"), Not(HasSubstr("far off"))));
  EXPECT_THAT(render::for_terminal(report, true), HasSubstr("far off"));
}

TEST(Events, OneArrivesAsItWasSentAndOtherMessagesAreNone) {
  const Check sent = failed(row("tuned"), {Kind::kRaised, "why", "KeyError"});
  const event::Event heard =
      event::decode(event::encode(event::Checked{sent})).value_or(event::Bye());
  EXPECT_EQ(Json(std::get<event::Checked>(heard).check), Json(sent));
  for (const Json& other : {Json(), Json::array({99, nullptr}), Json::array({0, "hello"})}) {
    EXPECT_FALSE(event::decode(other));
  }
}

TEST(Repeat, AReportsEnvironmentGivesTheRowsOwnCandidate) {
  const Options job = options_of({{"command", "verify"},
                                  {"shapes", {"1,8x50"}},
                                  {"candidates", {"whiten=a/k.py:f", "whiten=b/k.py:f"}}});
  EXPECT_THAT(repeat_command(job, row("candidate:b/k.py:f")),
              testing::EndsWith(" verify whiten --case batch --device cpu --shape 1,8x50 "
                                "--candidate whiten=b/k.py:f"));
}

TEST(Repeat, AnEnvironmentOfAnyFormIsAccepted) {
  const Json odd{{"command", "; rm"}, {"size", 3}, {"model", nullptr}, {"candidates", {1, "="}}};
  for (const Json& environment : {odd, Json(), Json::array({1})}) {
    EXPECT_THAT(repeat_command(options_of(environment), row("tuned")),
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
