#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "bench/report/report.h"

namespace assay::bench::gate {

// Finds the rows of a report, which must outlive it.
class Index {
 public:
  explicit Index(const Report& report) : report_(report) {
    for (const Check& check : report.checks) checks_[check.row.id()] = &check;
    for (const Measurement& measurement : report.measurements) {
      measurements_[measurement.row.id()] = &measurement;
      works_[measurement.row.work()].push_back(&measurement);
    }
  }

  const Report& report() const { return report_; }

  // Null if there is none.
  const Check* check(const std::string& id) const { return find(checks_, id); }
  const Measurement* measurement(const std::string& id) const { return find(measurements_, id); }

  // Those that did the same work as one of the report's measurements, itself included.
  const std::vector<const Measurement*>& beside(const Measurement& measurement) const {
    return works_.at(measurement.row.work());
  }

 private:
  template <typename T>
  static const T* find(const std::unordered_map<std::string, const T*>& rows,
                       const std::string& id) {
    const auto found = rows.find(id);
    return found == rows.end() ? nullptr : found->second;
  }

  const Report& report_;
  std::unordered_map<std::string, const Check*> checks_;
  std::unordered_map<std::string, const Measurement*> measurements_;
  std::unordered_map<std::string, std::vector<const Measurement*>> works_;
};

}  // namespace assay::bench::gate
