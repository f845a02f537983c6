#include "bench/gate/changes.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <thread>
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
    if (!ran(before)) return;
    if (after == nullptr) return miss("it is in the baseline, and missing from this report");
    if (!ran(after)) return miss("it ran in the baseline, and is now skipped: " + after->reason);
    if (const auto difference = incomparable(after->row, before->row)) {
      return find(Topic::kReport, Change::kInconclusive, *difference);
    }
    if (before->status == Status::kFail) return mark(Change::kImproved);
    errors(*before, *after);
  }

  void measurements(Pair pair, const TimeChange& time) {
    if (const auto difference = incomparable(*pair.after, *pair.before)) {
      if (verdict_.change == Change::kInconclusive) return;  // Its check has said so.
      return find(Topic::kReport, Change::kInconclusive, *difference);
    }
    memory(pair.before->peak_bytes(), pair.after->peak_bytes());
    verdict_.time = time.ratio;
    verdict_.machine = time.machine;
    time.reason.empty() ? mark(time.change) : find(Topic::kTime, time.change, time.reason);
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

  RowVerdict verdict_;
  Thresholds limits_;
  Findings& findings_;
};

Witnesses witnesses_of(const Measurement& row, const Index& report, const Index& baseline) {
  constexpr std::size_t kMostLookedAt = 64;  // A real run has a handful.
  Witnesses found;
  const auto& beside = report.beside(row);
  for (std::size_t i = 0; i < std::min(beside.size(), kMostLookedAt); ++i) {
    const Pair pair{baseline.measurement(beside[i]->row.id()), beside[i]};
    if (pair.after == &row || pair.before == nullptr) continue;
    if (!pair.after->row.is_judged()) found.theirs.push_back(pair);
    if (pair.after->row.contender == "aten") found.aten = pair;
    if (pair.after->row.contender == "tuned") found.tuned = pair;
  }
  return found;
}

std::vector<const Row*> rows_that_ran(const Report& report, const Report& baseline) {
  std::vector<const Row*> rows;
  std::unordered_set<std::string> ids;
  const auto add = [&](const Row& row) {
    if (row.is_judged() && ids.insert(row.id()).second) rows.push_back(&row);
  };
  for (const Report* each : {&report, &baseline}) {
    for (const Measurement& measurement : each->measurements) add(measurement.row);
    for (const Check& check : each->checks) {
      if (ran(&check)) add(check.row);
    }
  }
  return rows;
}

// One for each of the report's measurements. The fits are most of a verdict's work, so every core
// takes a share.
std::vector<TimeChange> compare_times(const Index& report, const Index& baseline,
                                      const Policy& policy) {
  const std::vector<Measurement>& all = report.report().measurements;
  const auto timed = static_cast<std::size_t>(
      std::count_if(all.begin(), all.end(), [](auto& row) { return row.row.is_judged(); }));
  std::vector<TimeChange> times(all.size());
  const auto compare = [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      const Measurement& after = all[i];
      const Measurement* before = baseline.measurement(after.row.id());
      if (before == nullptr || !after.row.is_judged()) continue;
      times[i] = compare_time({before, &after}, witnesses_of(after, report, baseline),
                              policy.thresholds_for(after.row).time_percent, timed);
    }
  };
  const std::size_t share =
      all.size() / std::clamp(std::thread::hardware_concurrency(), 1U, 16U) + 1;
  std::vector<std::future<void>> shares;
  for (std::size_t begin = 0; begin < all.size(); begin += share) {
    shares.push_back(
        std::async(std::launch::async, compare, begin, std::min(begin + share, all.size())));
  }
  for (std::future<void>& each : shares) each.get();
  return times;
}

}  // namespace

std::vector<RowVerdict> compare_rows(const Index& report, const Index& baseline,
                                     const Policy& policy, Findings& findings) {
  const std::vector<TimeChange> times = compare_times(report, baseline, policy);
  std::vector<RowVerdict> verdicts;
  for (const Row* row : rows_that_ran(report.report(), baseline.report())) {
    const std::string id = row->id();
    const Pair pair{baseline.measurement(id), report.measurement(id)};
    RowComparison comparison(*row, policy.thresholds_for(*row), findings);
    comparison.checks(baseline.check(id), report.check(id));
    if (pair.before && pair.after && pair.after->row.is_judged()) {
      comparison.measurements(pair, times[pair.after - report.report().measurements.data()]);
    } else if (pair.before) {
      comparison.untimed();
    } else if (pair.after || !ran(baseline.check(id))) {
      comparison.mark(Change::kNew);
    }
    verdicts.push_back(std::move(comparison).verdict());
  }
  return verdicts;
}

}  // namespace assay::bench::gate
