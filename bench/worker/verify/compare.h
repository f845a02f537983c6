#pragma once

#include <optional>
#include <string>

#include "bench/report/problem.h"
#include "bench/worker/verify/observation.h"

namespace assay::bench {

// How far a number may be from the expected one: the sum of the four parts.
struct Margin {
  // The record's tolerance for the original's rounding.
  double absolute = 0;
  double relative = 0;
  // The record's bound. It applies where the expected leaf has terms.
  double ulps = 0;
  double terms = 0;
};

struct Comparison {
  Problem problem;  // The first difference in form, or the worst element.
  bool same_form = true;
  std::optional<double> max_error;
  std::optional<double> margin_used;  // The largest share of its margin that an element used.

  bool agrees() const { return !problem; }
};

// Forms must be equal, and so must integers. NaN and infinities match only themselves.
Comparison compare(const Observation& actual, const Observation& expected, const Margin& margin);

}  // namespace assay::bench
