#pragma once

#include <map>

#include "bench/worker/verify/inputs.h"

namespace assay::bench {

// What the exact version gives for each variant of a case's inputs. In float64 that can be many
// times the inputs' size, so a result that the device has no room for is computed again each time.
class ExactResults {
 public:
  ExactResults(const Worker& worker, const Task& task);

  // False where the golden is the only oracle.
  bool exist() const { return function_ || !kept_.empty(); }
  bool depend_on_inputs() const { return static_cast<bool>(function_); }

  // Variant 0 comes first. Every rank must make the same calls.
  void add(int variant, const Inputs& inputs);

  // Of variant 0, as a golden is sampled.
  const Observation& sampled() const { return sampled_; }

  Comparison compare(const Observation& result, int variant, const Margin& margin) const;

 private:
  const Worker& worker_;
  const Task& task_;
  py::object function_ = task_.spec.raises ? py::object() : task_.spec.exact;
  std::map<int, Observation> kept_;
  Observation sampled_;
  std::int64_t bytes_each_ = 0;
};

}  // namespace assay::bench
