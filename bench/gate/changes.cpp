#include "bench/gate/changes.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "bench/gate/comparable.h"
#include "bench/gate/time.h"

namespace assay::bench::gate {
namespace {

bool ran(const Check* check) { return check != nullptr && check->status != Status::kSkipped; }

// One row in both reports. Each thing found makes its verdict worse.
class RowComparison {
 public:
  RowComparison(const Row& row, const Thresholds& limits, Findings& findings)
      : verdict_{row}, limits_(limits), findings_(findings) {}

  RowVerdict verdict() && { return std::move(verdict_); }
  void mark(Change change) { verdict_.change = std::max(verdict_.change, change); }

  void checks(const Check* before, const Check* after) {
    if (after != nullptr && !after->row.is_judged()) after = nullptr;
    if (ran(after) && after->status == Status::kFail) return mark(Change::kRegressed);
    if (!ran(before) || (after != nullptr && !after->note.empty())) return;
    if (after == nullptr) return miss("it is in the baseline, and missing from this report");
    if (!ran(after)) return miss("it ran in the baseline, and is now skipped: " + after->reason);
    if (const auto difference = incomparable(after->row, before->row)) {
      return find(Topic::kReport, Change::kInconclusive, *difference);
    }
    if (before->status == Status::kFail) return mark(Change::kImproved);
    errors(*before, *after);
  }

  void measurements(const Measurement& before, const Measurement& after, const TimeChange& time) {
    if (const auto difference = incomparable(after, before)) {
      if (verdict_.change == Change::kInconclusive) return;  // Its check has said so.
      return find(Topic::kReport, Change::kInconclusive, *difference);
    }
    memory(before.peak_bytes(), after.peak_bytes());
    counts(before.counts, after.counts);
    verdict_.time = time.decision;
    verdict_.machine = time.machine;
    time.reason.empty() ? mark(time.change) : find(Topic::kTime, time.change, time.reason);
  }

  // That says nothing of whether the old build has the row, so it must not pass as new.
  bool lost_baseline(const Check* before) {
    if (before == nullptr || !(before->problem().was_stopped() || before->kind == Kind::kCrash ||
                               before->kind == Kind::kLoading || before->kind == Kind::kHarness))
      return false;
    find(Topic::kTime, Change::kInconclusive,
         "the baseline did not get through: " + before->reason);
    return true;
  }

  // A row that has failed or is missing needs no second finding for its lack of a time.
  void untimed() {
    if (verdict_.change < Change::kMissing)
      miss("it was timed in the baseline, and is missing here");
  }

 private:
  void find(Topic topic, Change change, const std::string& reason) {
    mark(change);
    findings_.add(topic, change == Change::kInconclusive ? kCannotJudge : kFailed, verdict_.row,
                  reason);
  }
  void miss(const std::string& reason) { find(Topic::kMissing, Change::kMissing, reason); }

  bool grew(double before, double after) const {
    return after > before && after >= before * limits_.error_factor;
  }

  void errors(const Check& before, const Check& after) {
    if (!before.max_error) return;
    if (!after.max_error)
      return miss("its error was measured in the baseline, and is missing here");
    const bool share_grew =
        before.bound_used && after.bound_used && grew(*before.bound_used, *after.bound_used);
    if (!grew(*before.max_error, *after.max_error) && !share_grew) return;
    const std::string growth =
        fmt::format("its error went from {:.3g} to {:.3g}", *before.max_error, *after.max_error);
    // The baseline's bound counts too, so that a looser one hides nothing.
    std::optional<double> share = after.bound_used;
    if (before.bound_used && *before.max_error > 0) {
      share =
          std::max(share.value_or(0), *before.bound_used * *after.max_error / *before.max_error);
    }
    if (!share) {
      find(Topic::kError, Change::kInconclusive, growth + ", and the report gives no bound_used");
    } else if (*share > limits_.error_share_of_bound) {
      find(Topic::kError, Change::kRegressed,
           fmt::format("{}, and from {:.0f}% to {:.0f}% of its bound", growth,
                       before.bound_used.value_or(0) * 100, *share * 100));
    }
  }

  void memory(std::int64_t before, std::int64_t after) {
    const auto exceeds = [&](std::int64_t more, std::int64_t less) {
      const auto extra = static_cast<double>(more - less);
      return extra > limits_.memory_bytes &&
             extra * 100 > static_cast<double>(less) * limits_.memory_percent;
    };
    verdict_.extra_bytes = after - before;
    if (exceeds(before, after)) mark(Change::kImproved);
    if (!exceeds(after, before)) return;
    constexpr double kMiB = 1 << 20;
    find(Topic::kMemory, Change::kRegressed,
         fmt::format("peak memory went from {:.2f} MiB to {:.2f} MiB, with {:g}% allowed",
                     before / kMiB, after / kMiB, limits_.memory_percent));
  }

  void counts(const Counts& before, const Counts& after) {
    for (const auto& [name, now] : after) {
      const auto then = before.find(name);
      // A checkpoint's config names the version that wrote it, so its length is not quite fixed.
      const std::int64_t slack = name == "bytes_read" ? 4096 : 0;
      if (then == before.end() || std::abs(now - then->second) <= slack) continue;
      if (now < then->second) {
        mark(Change::kImproved);
      } else {
        find(Topic::kCount, Change::kRegressed,
             fmt::format("{} went from {} to {} in a call", name, then->second, now));
      }
    }
  }

  RowVerdict verdict_;
  Thresholds limits_;
  Findings& findings_;
};

// Without a stored baseline, only the workloads have another side.
std::vector<const Row*> rows_that_ran(const Report& report, const Baseline& baseline) {
  std::vector<const Row*> rows;
  std::unordered_set<std::string> ids;
  const auto add = [&](const Row& row) {
    if (row.is_judged() && ids.insert(row.id()).second) rows.push_back(&row);
  };
  for (const Report* each : {&report, baseline.stored, baseline.paired}) {
    if (each == nullptr) continue;
    const bool only_failures = each == &report && baseline.paired && !baseline.stored;
    for (const Measurement& measurement : each->measurements) add(measurement.row);
    for (const Check& check : each->checks) {
      if (only_failures ? check.status == Status::kFail : ran(&check)) add(check.row);
    }
    for (const Row& row : each->dropped) add(row);
  }
  return rows;
}

}  // namespace

std::vector<RowVerdict> compare_rows(const Index& report, const Baseline& baseline,
                                     const Policy& policy, Findings& findings) {
  const Report nothing;
  const Index stored(baseline.stored ? *baseline.stored : nothing);
  const Index paired(baseline.paired ? *baseline.paired : nothing);
  std::unordered_set<std::string> dropped;
  for (const Row& row : paired.report().dropped) dropped.insert(row.id());
  const auto side_of = [&](const std::string& id) -> const Index& {
    return paired.measurement(id) || baseline.stored == nullptr ? paired : stored;
  };
  const std::size_t timed = std::ranges::count_if(report.report().measurements, [&](auto& m) {
    return m.row.is_judged() && side_of(m.row.id()).measurement(m.row.id());
  });

  const Json retired = report.report().fact("retired");
  const auto is_retired = [&](const Row& row) {
    return std::find(retired.begin(), retired.end(), row.utility + '/' + row.case_key()) !=
           retired.end();
  };

  std::vector<RowVerdict> verdicts;
  bool has_unlike_times = false;
  for (const Row* row : rows_that_ran(report.report(), baseline)) {
    const std::string id = row->id();
    if (report.check(id) == nullptr && is_retired(*row)) continue;
    const Index& side = side_of(id);
    const Measurement *before = side.trusted(id), *after = report.trusted(id);
    const Thresholds limits = policy.thresholds_for(*row);
    RowComparison comparison(*row, limits, findings);
    const bool is_lost = &side == &paired && comparison.lost_baseline(side.check(id));
    comparison.checks(is_lost ? nullptr : side.check(id), report.check(id));
    if (!is_lost && before && after && after->row.is_judged()) {
      TimeChange time;
      if (&side == &paired) {
        time = compare_pairs(*after, limits.time_percent, timed);
      } else if (report.report().method() == stored.report().method()) {
        time = compare_stored({*after, report}, {*before, stored}, limits.time_percent, timed);
      } else {
        has_unlike_times = true;
      }
      comparison.measurements(*before, *after, time);
    } else if (!is_lost && (before || dropped.contains(id))) {
      comparison.untimed();
    } else if (after || !ran(side.check(id))) {
      comparison.mark(Change::kNew);
    }
    verdicts.push_back(std::move(comparison).verdict());
  }
  if (has_unlike_times) {
    findings.add(Topic::kReport, kCannotJudge, std::string(),
                 unlike_methods(report.report(), stored.report()) +
                     ", so no times were compared; run with --against, or make a new baseline");
  }
  return verdicts;
}

}  // namespace assay::bench::gate
