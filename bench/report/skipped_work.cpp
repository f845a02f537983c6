#include "bench/report/skipped_work.h"

#include <algorithm>
#include <set>
#include <string>

namespace assay::bench {
namespace {

// assay's own kernels run so near the floor that a busy machine, by slowing the probe, would fail
// them.
bool skipped_work(const Measurement& measurement) {
  const std::vector<double>& floors = measurement.floor_rounds;
  return measurement.row.contender.starts_with("candidate") && floors.size() >= 3 &&
         median(measurement.seconds) < std::ranges::min(floors) / 2;
}

}  // namespace

void fail_skipped_work(Report& report) {
  std::set<std::string> ids;
  for (const Measurement& measurement : report.measurements) {
    if (skipped_work(measurement)) ids.insert(measurement.row.id());
  }
  std::erase_if(report.measurements, skipped_work);
  for (Check& check : report.checks) {
    if (!ids.contains(check.row.id())) continue;
    check.status = Status::kFail;
    check.reason = "it took under half the time that moving its bytes takes, so it skipped work";
  }
}

}  // namespace assay::bench
