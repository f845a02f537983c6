#pragma once

#include <optional>

#include "bench/worker/verify/exact.h"
#include "bench/worker/verify/golden.h"
#include "bench/worker/verify/inputs.h"

namespace assay::bench {

struct Verdict {
  event::Checked result;
  bool may_be_timed = false;
};

// Judges the contenders of one case against its oracles. Every rank must make the same calls.
class Verifier {
 public:
  // Runs the exact version, and holds the golden to it. If the case cannot be prepared, every
  // check of it fails.
  Verifier(const Worker& worker, const Task& task, const Golden* golden);

  Verdict check(const Contender& contender) const;

  // A failed check if timing ended in an exception, or the last result of TimedInputs is wrong.
  std::optional<Check> recheck(const Contender& contender, const Judged& result) const;

  // A failed check if a candidate whose timed results cannot be judged is wrong once it is warm.
  std::optional<Check> check_after_timing(const Contender& contender) const;

 private:
  // What two calls showed: one on fresh inputs, and one on new values at the same addresses.
  struct Trial {
    Comparison first;
    std::string explanation;  // What else is known of a wrong first result.
    Problem unfinished;       // Work left running, or a patch: the cause of any other problem.
    Problem later_problem, later_near_miss;
    std::string bits;
  };

  struct Called {
    Outcome outcome;
    Judged judged;
    double seconds = 0;
  };

  void prepare();
  // False if this step, or an earlier one, failed on any rank.
  bool attempt(const std::function<void()>& step);
  Comparison against_golden(const Observation& result, const Observation& golden,
                            const Margin& margin) const;
  Comparison against_exact(const Contender& contender, const Judged& judged, int variant) const;
  std::string judge_golden() const;
  Trial run(const Contender& contender) const;
  Called call(const Contender& contender, const Inputs& inputs, Trial& trial,
              double late_seconds = 0) const;
  std::string explain(const Contender& contender, const Called& called) const;
  bool is_rechecked() const;
  Comparison judge(const Contender& contender, const Judged& judged) const;
  Margin margin(const Contender& contender) const;

  const Worker& worker_;
  const Task& task_;
  const Case& spec_ = task_.spec;
  const Golden* golden_;
  ExactResults exact_;
  std::optional<Inputs> new_values_;
  int last_variant_ = 0;        // That of the last timed call.
  std::string unprepared_;      // Why the case could not be set up.
  std::string golden_problem_;  // How the golden and the catalog contradict each other.
};

}  // namespace assay::bench
