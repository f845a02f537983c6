#include <algorithm>

#include "bench/report/index.h"
#include "bench/supervise/merge.h"

namespace assay::bench {
namespace {

template <typename T>
void append(std::vector<T>& values, const std::vector<T>& more) {
  values.insert(values.end(), more.begin(), more.end());
}

void pool(Check& check, const Check& later) {
  if (later.is_worse_than(check)) {
    std::tie(check.status, check.kind, check.reason, check.subject, check.near_miss) =
        std::tie(later.status, later.kind, later.reason, later.subject, later.near_miss);
    if (later.status != Status::kDiverges) check.reason += " (in a later process)";
  }
  check.max_error = std::max(check.max_error, later.max_error);
  check.bound_used = std::max(check.bound_used, later.bound_used);
}

void pool(Measurement& measurement, const Measurement& later) {
  measurement.process.resize(measurement.seconds.size(), 0);
  append(measurement.process, std::vector(later.seconds.size(), measurement.process.back() + 1));
  append(measurement.seconds, later.seconds);
  append(measurement.kernel_seconds, later.kernel_seconds);
  append(measurement.anchor_seconds, later.anchor_seconds);
  if (measurement.anchor_seconds.size() != measurement.seconds.size()) {
    measurement.anchor_seconds.clear();
  }
  append(measurement.floor_rounds, later.floor_rounds);
  measurement.gpu_state = later.gpu_state;
  measurement.near_miss |= later.near_miss;
}

}  // namespace

void pool(Report& report, const Report& later) {
  const bool is_whole = !later.is_cut_short();
  if (!is_whole) report.mark_cut_short();
  const Index again(later);
  for (const Check& found : later.checks) {
    const auto is_it = [&](const Check& check) { return check.row.id() == found.row.id(); };
    // Such as that its workers could not start.
    if (std::ranges::none_of(report.checks, is_it)) report.checks.push_back(found);
  }
  std::erase_if(report.measurements, [&](const Measurement& m) {
    const Check* found = again.check(m.row.id());
    if (found == nullptr) {
      if (is_whole) pool(report.check_of(m.row), failed(m.row, {Kind::kHarness, "it did not run"}));
      return is_whole;
    }
    if (is_whole || found->status != Status::kSkipped) pool(report.check_of(m.row), *found);
    return is_whole ? again.measurement(m.row.id()) == nullptr : found->is_wrong();
  });
  for (Measurement& m : report.measurements) {
    if (const Measurement* more = again.measurement(m.row.id())) pool(m, *more);
  }
}

}  // namespace assay::bench
