#pragma once

#include <string>
#include <unordered_map>

#include "bench/report/report.h"

namespace assay::bench {

// Finds the rows of a report, which must outlive it. What it lacks is null.
class Index {
 public:
  explicit Index(const Report& report) : report_(report) {
    for (const Check& check : report.checks) checks_[check.row.id()] = &check;
    for (const Measurement& measurement : report.measurements) {
      measurements_[measurement.row.id()] = &measurement;
      works_[measurement.row.work() + '/' + measurement.row.contender] = &measurement;
    }
  }

  const Report& report() const { return report_; }
  const Check* check(const std::string& id) const { return find(checks_, id); }
  const Measurement* measurement(const std::string& id) const { return find(measurements_, id); }
  // A measurement, unless it is of a near miss.
  const Measurement* trusted(const std::string& id) const {
    const Measurement* found = measurement(id);
    return found != nullptr && !found->near_miss ? found : nullptr;
  }

  // That contender's time for the same work.
  const Measurement* beside(const Measurement& other, const std::string& contender) const {
    return find(works_, other.row.work() + '/' + contender);
  }

 private:
  template <typename T>
  using ByName = std::unordered_map<std::string, const T*>;

  template <typename T>
  static const T* find(const ByName<T>& rows, const std::string& name) {
    const auto found = rows.find(name);
    return found == rows.end() ? nullptr : found->second;
  }

  const Report& report_;
  ByName<Check> checks_;
  ByName<Measurement> measurements_, works_;
};

}  // namespace assay::bench
