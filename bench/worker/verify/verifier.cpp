#include "bench/worker/verify/verifier.h"

#include <fmt/format.h>

#include <algorithm>

#include "bench/protocol/clock.h"
#include "bench/worker/threads.h"
#include "bench/worker/verify/timed_inputs.h"

namespace assay::bench {
namespace {

constexpr int kNewVariant = 1;
constexpr double kLeastDelay = 0.005, kMostDelay = 0.5;

// It also puts back what the candidate has replaced.
Problem tampering(const Contender& contender) {
  if (!contender.row.is_candidate()) return {};
  const std::string name = text_of(import("assay_worker.candidates.tampering").attr("undo")());
  if (name.empty()) return {};
  return {Kind::kSideEffect, "it replaced " + name + ", on which its checks or times rest", name};
}

Problem changed_late() {
  return {
      Kind::kUnfinished,
      "its result changed after it had returned: it left work running on another thread or stream"};
}

// A result that was right at first, and is wrong in a later call.
Problem later(const std::string& when, const Problem& problem) {
  return {Kind::kLaterCall, when + problem.text, problem.subject};
}

}  // namespace

Verifier::Verifier(const Worker& worker, const Task& task, const Golden* golden)
    : worker_(worker),
      task_(task),
      golden_(golden),
      exact_(worker, task),
      unprepared_(task.unprepared) {
  worker.begin(task);
  worker.use_tuned_kernels(true);
  prepare();
  if (unprepared_.empty() && golden_ != nullptr) golden_problem_ = judge_golden();
}

bool Verifier::attempt(const std::function<void()>& step) {
  try {
    if (unprepared_.empty()) step();
  } catch (const py::error_already_set& error) {
    unprepared_ = std::string("the case or its exact version raised ") + error.what();
  }
  worker_.device.synchronize();  // A fault on the device must end this task, not the next.
  if (!worker_.ranks.any(!unprepared_.empty())) return true;
  for (const py::handle theirs : worker_.ranks.gather(py::bytes(unprepared_))) {
    if (unprepared_.empty()) unprepared_ = theirs.cast<std::string>();
  }
  return false;
}

void Verifier::prepare() {
  std::optional<Inputs> first, other;
  const auto build = [&] {
    first.emplace(worker_, task_, 0);
    if (golden_ == nullptr || first->were_recorded_as(golden_->inputs, worker_.device)) return;
    unprepared_ = golden_->inputs.empty() ? "its golden is missing"
                                          : "its golden was recorded from other inputs";
    unprepared_ += "; run `assay record`";
  };
  if (!attempt(build) || !exact_.depend_on_inputs()) return;
  if (!attempt([&] { exact_.add(0, *first); }) || !spec_.is_repeated) return;

  const auto add_variant = [&](int variant) {
    other.reset();
    return attempt([&] { other.emplace(worker_, task_, variant); }) &&
           worker_.ranks.any(first->can_refill_from(*other)) &&
           attempt([&] { exact_.add(variant, *other); });
  };
  if (add_variant(kNewVariant)) new_values_ = other;
  if (worker_.job.step == Step::kRun && spec_.is_workload && is_rechecked() && !spec_.mutates &&
      add_variant(TimedInputs::kLastVariant)) {
    last_variant_ = TimedInputs::kLastVariant;
  }
}

Comparison Verifier::against_golden(const Observation& result, const Observation& golden,
                                    const Margin& margin) const {
  const std::string device = worker_.device.type();
  return compare(as_on_cpu(sample(result), device), as_on_cpu(golden, device), margin);
}

std::string Verifier::judge_golden() const {
  const bool declared = spec_.diverges_on("cpu");
  if (!exact_.exist()) {
    if (declared) return "the case declares a divergence, but gives no right result";
    if (!is_exception(golden_->result)) return "";
    return "the original " + golden_->result.front().form + ", which the case does not declare";
  }
  const Comparison found = against_golden(golden_->result, exact_.sampled(), spec_.tolerance);
  if (!declared) {
    return found.agrees() ? "" : "an undeclared divergence: the golden's " + found.problem.text;
  }
  return worker_.ranks.any(!found.agrees())
             ? ""
             : "a divergence is declared, but the golden agrees with the exact version";
}

Margin Verifier::margin(const Contender& contender) const {
  if (contender.is_guest()) return spec_.fair;
  if (contender.row.is_judged()) return spec_.bound;
  return contender.row.contender == "original" ? spec_.tolerance : spec_.tolerance + spec_.bound;
}

Comparison Verifier::against_exact(const Contender& contender, const Judged& judged,
                                   int variant) const {
  const auto within = [&](const Margin& margin) {
    return judged.expected.empty() ? exact_.compare(judged.result, variant, margin)
                                   : compare(judged.result, judged.expected, margin);
  };
  Comparison found = within(margin(contender));
  found.is_near =
      found.problem.kind == Kind::kValue && contender.is_guest() && within(spec_.near).agrees();
  if (found.is_near) {
    found.problem.text +=
        "; that is within the original's tolerance, but the bound allows less rounding";
  }
  return found;
}

Comparison Verifier::judge(const Contender& contender, const Judged& judged) const {
  Comparison found;
  if (exact_.exist()) found = against_exact(contender, judged, 0);
  const bool golden_is_right = golden_ && golden_problem_.empty() && !spec_.diverges_on("cpu");
  if (found.agrees() && golden_is_right && judged.expected.empty() &&
      (contender.row.is_judged() || !exact_.exist())) {
    const Comparison against =
        against_golden(judged.result, with_terms(golden_->result, exact_.sampled()),
                       spec_.tolerance + (contender.is_guest() ? spec_.fair : spec_.bound));
    found.same_form = against.same_form;
    found.problem = against.problem;
    found.problem.text.insert(0, "against the golden, ");
  }
  return found;
}

Verifier::Called Verifier::call(const Contender& contender, const Inputs& inputs, Trial& trial,
                                double late_seconds) const {
  const py::module_ settings = import("assay_worker.settings");
  worker_.ranks.barrier();
  worker_.begin(task_, contender);
  const py::object before = settings.attr("current")();
  const ThreadWatch threads(spec_.is_workload);
  if (late_seconds > 0) inputs.write_late(worker_.device, late_seconds);
  const double start = now();
  Called called{run_poisoned(worker_, task_, contender, inputs)};
  called.seconds = now() - start;
  trial.unfinished.keep_first(tampering(contender));
  // NCCL's own threads poll, and nothing tells them from a contender's.
  if (contender.row.is_judged() && contender.row.backend != "nccl" && !threads.settles()) {
    trial.unfinished.keep_first(
        {Kind::kUnfinished, "it left a thread running after it had returned"});
  }
  if (const py::list changes = settings.attr("restore")(before); !changes.empty()) {
    trial.later_problem.keep_first({Kind::kSideEffect, "it changed " + text_of(changes[0])});
  }
  worker_.begin(task_);
  const Outcome& outcome = called.outcome;
  called.judged = outcome.value ? with_leeway(task_, contender, inputs, outcome.value)
                                : Judged{outcome.observation};
  return called;
}

std::string Verifier::explain(const Contender& contender, const Called& called) const {
  if (!exact_.exist() || !contender.row.is_candidate()) return "";
  const auto is_like_the_golden = [&](const Observation& result) {
    return against_golden(result, golden_->result, spec_.tolerance).agrees();
  };
  // On several ranks, the original may be wrong on the others only.
  if (golden_ != nullptr && spec_.diverges_on("cpu") && !is_like_the_golden(exact_.sampled()) &&
      (is_like_the_golden(called.judged.result) ||
       is_like_the_golden(called.outcome.observation))) {
    return fmt::format("; it repeats a known fault of the original ({})", spec_.divergence.reason);
  }
  return "";
}

Verifier::Trial Verifier::run(const Contender& contender) const {
  worker_.begin(task_);
  const Inputs inputs(worker_, task_, 0);
  const bool mutates = spec_.mutates;
  const Observation before = mutates ? Observation() : inputs.snapshot();

  Trial trial;
  const Called first = call(contender, inputs, trial);
  const Outcome& outcome = first.outcome;
  trial.first = judge(contender, first.judged);
  // After judging: a result that was completed late is then either wrong, or changed.
  if (outcome.changed_since_return()) trial.unfinished = changed_late();
  if (!trial.first.agrees()) trial.explanation = explain(contender, first);
  if (spec_.replicated && outcome.value && trial.first.same_form && contender.row.is_judged()) {
    trial.bits = digest(observe(spec_.replicated(outcome.value)));
  }
  if (const auto changed = inputs.change_since(before)) {
    trial.later_problem.keep_first(
        {Kind::kSideEffect, "it changed its input " + *changed, *changed});
  }
  if (!new_values_) return trial;

  // Where changing tensors is the job, a contender may put others in their place.
  const bool replaced = mutates && worker_.ranks.any(!inputs.is_laid_out_like(*new_values_));
  const Inputs refilled = replaced ? Inputs(worker_, task_, kNewVariant) : inputs;
  refilled.refill_from(*new_values_);
  const std::string first_result = digest(sample(outcome.observation));
  // This call is warm, so it has launched everything long before twice the first one's time.
  const bool late = !worker_.device.is_cpu() && contender.row.is_judged();
  const Called second = call(contender, refilled, trial,
                             late ? std::clamp(2 * first.seconds, kLeastDelay, kMostDelay) : 0);
  const Comparison again = against_exact(contender, second.judged, kNewVariant);
  if (second.outcome.changed_since_return()) trial.unfinished = changed_late();
  if (!mutates && digest(sample(outcome.observation)) != first_result) {
    trial.later_problem.keep_first(
        {Kind::kSideEffect, "its second call overwrote the result of its first"});
  }
  // The original's tolerance, and its divergences, are facts about the first values only.
  if (!again.agrees() && (contender.row.is_judged() || spec_.divergence.reason.empty())) {
    const std::string how = late ? "written late on the current stream, " : "";
    (again.is_near ? trial.later_near_miss : trial.later_problem)
        .keep_first(later("with new values at the same address, " + how, again.problem));
  }
  return trial;
}

Verdict Verifier::check(const Contender& contender) const {
  const Row& row = contender.row;
  if (!unprepared_.empty()) return {{failed(row, {Kind::kCatalog, unprepared_})}};
  if (!exact_.exist() && golden_ == nullptr) {
    return {{{row, Status::kSkipped, "there is no golden and no exact version for it"}}};
  }
  if (row.is_candidate() && spec_.promise) {
    return {{{row, Status::kSkipped, "only assay promises " + *spec_.promise}}};
  }
  const Trial trial = run(contender);
  Verdict verdict{{{.row = row, .max_error = trial.first.max_error}, trial.bits}};
  Check& check = verdict.result.check;
  if (exact_.exist()) check.oracles.emplace_back("exact");
  if (golden_ != nullptr) check.oracles.emplace_back("golden");

  const bool declared = spec_.diverges_on(worker_.device.kind());
  bool diverges = declared && (golden_ != nullptr || spec_.divergence.is_certain);
  Problem wrong, near, problem;
  (trial.first.is_near ? near : wrong) = trial.first.problem;
  near.keep_first(trial.later_near_miss);
  if (row.is_judged()) {
    check.bound_used = trial.first.margin_used;
    (wrong ? wrong : near).text += trial.explanation;
    problem = trial.unfinished;
    problem.keep_first(wrong ? wrong : trial.later_problem);
    if (const double error = check.max_error.value_or(0);
        error > spec_.max_error && !contender.is_guest()) {
      problem.keep_first(
          {Kind::kValue, fmt::format("off by {:.2g}, allowed {:.2g}", error, spec_.max_error)});
    }
    if (!golden_problem_.empty()) problem.keep_first({Kind::kCatalog, golden_problem_});
  } else if (declared && !row.is_peer()) {
    const bool does_diverge = worker_.ranks.any(static_cast<bool>(wrong));
    if (diverges && !does_diverge && row.contender == "original") {
      problem = {Kind::kCatalog, "a divergence is declared, but the original is right here"};
    }
    diverges = does_diverge;
  } else {
    problem = wrong ? wrong : trial.later_problem;
    diverges = false;
  }

  check.status = diverges ? Status::kDiverges : Status::kPass;
  if (diverges) check.reason = spec_.divergence.reason;
  if (problem || near) check.fail(problem ? problem : near);
  check.near_miss = near && !problem;
  if (check.status == Status::kFail && row.is_candidate() && spec_.excuse && !trial.unfinished &&
      check.kind != Kind::kCatalog) {
    check.excuse(*spec_.excuse);
  }
  // An original that strays only as declared did the same work, so it is still the yardstick.
  verdict.may_be_timed = !problem && trial.first.same_form;
  return verdict;
}

std::optional<Check> Verifier::recheck(const Contender& contender, const Judged& result) const {
  if (const Problem patch = tampering(contender)) return failed(contender.row, patch);
  if (!is_exception(result.result) && !(is_rechecked() && contender.row.is_judged()))
    return std::nullopt;
  const Comparison found = last_variant_ == 0 ? judge(contender, result)
                                              : against_exact(contender, result, last_variant_);
  if (found.agrees()) return std::nullopt;
  Check check{.row = contender.row, .max_error = found.max_error, .bound_used = found.margin_used};
  check.fail(later("while it was timed, ", found.problem));
  check.near_miss = found.is_near;
  return check;
}

std::optional<Check> Verifier::check_after_timing(const Contender& contender) const {
  if (is_rechecked() || !contender.row.is_candidate()) return std::nullopt;
  Check again = check(contender).result.check;
  if (!again.is_wrong()) return std::nullopt;
  again.fail(later("after it was timed, ", again.problem()));
  return again;
}

bool Verifier::is_rechecked() const { return !spec_.timed && (!spec_.mutates || spec_.reset); }

}  // namespace assay::bench
