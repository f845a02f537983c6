#pragma once

#include <string>
#include <vector>

#include "bench/gate/policy.h"
#include "bench/protocol/options.h"

namespace assay::bench::gate {

// Gathers what stands against a report, and applies the policy's waivers to it.
class Findings {
 public:
  Findings(const Report& report, const Policy& policy)
      : options_(options_of(report.environment)), policy_(policy) {}

  void add(Topic topic, ExitCode code, const Row& row, std::string reason);
  void add_failed(const Check& check);
  // A finding about a whole utility, or with no utility, about the whole report.
  void add(Topic topic, ExitCode code, const std::string& utility, std::string reason);
  void note(std::string text) { notes_.push_back(std::move(text)); }

  Verdict conclude(bool has_baseline, std::vector<RowVerdict> rows) &&;

 private:
  void waive();

  const Options options_;
  const Policy& policy_;
  std::vector<Finding> findings_;
  std::vector<std::string> notes_;
};

}  // namespace assay::bench::gate
