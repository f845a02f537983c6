#pragma once

#include <optional>
#include <string>

#include "bench/report/problem.h"
#include "bench/worker/verify/observation.h"

namespace assay::bench {

// How far a number may be from the expected one: the sum of these parts.
struct Margin {
  // The record's tolerance for the original's rounding.
  double absolute = 0;
  double relative = 0;
  // The record's bound. It applies where the expected leaf has terms.
  double ulps = 0;
  double terms = 0;
  // The same for plain arithmetic: this share of the terms, times their growth, if that is more.
  double plain = 0;

  Margin operator+(const Margin& other) const {
    return {absolute + other.absolute, relative + other.relative, ulps + other.ulps,
            terms + other.terms, plain + other.plain};
  }
};

struct Comparison {
  Problem problem;  // The first difference in form, or the worst element.
  bool same_form = true;
  bool is_near = false;  // The problem is one of rounding, and no worse than the original's.
  std::optional<double> max_error;
  std::optional<double> margin_used;  // The largest share of its margin that an element used.

  bool agrees() const { return !problem; }
};

double epsilon_of(at::ScalarType dtype);

// Forms must be equal, and so must integers. NaN and infinities match only themselves.
Comparison compare(const Observation& actual, const Observation& expected, const Margin& margin);

}  // namespace assay::bench
