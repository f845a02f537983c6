#pragma once

#include <cmath>
#include <limits>

#include "assay/kernel/host_device.h"

namespace assay::logits {

// All that softmax needs to know about some of a row's logits x. With the shifted logits
// d = (x - max) * scale, where scale is 1 / temperature:
//
//   rest     = sum of exp(d), less the 1 that one maximum contributes
//   weighted = sum of exp(d) * d, in which a logit of -inf counts as 0
//
// Leaving out the 1 keeps the digits of a peaked row, whose entropy and top log-prob are about as
// small as `rest`. Logits that are all -inf have the default summary, which merges as a no-op. A
// NaN or +inf among the logits makes `rest` NaN.
template <typename Real>
struct RowSummary {
  Real max = -std::numeric_limits<Real>::infinity();
  Real rest = 0;
  Real weighted = 0;

  ASSAY_HOST_DEVICE static RowSummary invalid() {
    constexpr Real kNaN = std::numeric_limits<Real>::quiet_NaN();
    return {0, kNaN, kNaN};
  }

  ASSAY_HOST_DEVICE bool empty() const { return max == -std::numeric_limits<Real>::infinity(); }

  template <typename To>
  ASSAY_HOST_DEVICE RowSummary<To> to() const {
    return {static_cast<To>(max), static_cast<To>(rest), static_cast<To>(weighted)};
  }
};

// The summary of two disjoint parts of a row. It rounds, so kernels merge in a fixed order.
template <typename Real>
ASSAY_HOST_DEVICE inline RowSummary<Real> merge(RowSummary<Real> a, RowSummary<Real> b,
                                                Real scale) {
  if (std::isnan(a.rest) || std::isnan(b.rest)) return RowSummary<Real>::invalid();
  const RowSummary<Real> high = b.max > a.max ? b : a;
  const RowSummary<Real> low = b.max > a.max ? a : b;
  if (low.empty()) return high;
  const Real shift = (low.max - high.max) * scale;
  const Real factor = std::exp(shift);
  if (factor == 0) return high;  // The shift may have overflowed to -inf.
  const Real mass = factor * (1 + low.rest);
  return {high.max, high.rest + mass, high.weighted + (factor * low.weighted + mass * shift)};
}

// The functions below take the summary of a whole row. A row of only -inf gives NaN.

template <typename Real>
ASSAY_HOST_DEVICE inline Real entropy(RowSummary<Real> row) {
  if (row.empty()) return std::numeric_limits<Real>::quiet_NaN();
  return std::log1p(row.rest) - row.weighted / (1 + row.rest);
}

template <typename Real>
ASSAY_HOST_DEVICE inline Real logprob(RowSummary<Real> row, Real logit, Real scale) {
  return (logit - row.max) * scale - std::log1p(row.rest);
}

// The gradient of one row. A logit x, with d = (x - max) * scale, gets
// exp(d) * (offset + slope * d), which is 0 at x = -inf. The label's logit gets `at_label`.
template <typename Real>
struct RowGradient {
  Real max;
  Real offset;
  Real slope;
  Real at_label;
};

// `label_logit` may be anything when there is no label; `grad_logprob` is then 0.
template <typename Real>
ASSAY_HOST_DEVICE inline RowGradient<Real> row_gradient(RowSummary<Real> row, Real label_logit,
                                                        Real grad_logprob, Real grad_entropy,
                                                        Real scale) {
  if (row.empty()) row = RowSummary<Real>::invalid();
  const Real total = 1 + row.rest;
  const Real mean = row.weighted / total;
  const Real unit = scale / total;
  const Real shifted = (label_logit - row.max) * scale;
  const Real mass = std::exp(shifted);
  // This is total - mass, in a form that does not cancel when the label is the peak.
  const Real others = row.rest - std::expm1(shifted);
  const Real spread = mass == 0 ? 0 : mass * (shifted - mean);
  return {row.max, (grad_entropy * mean - grad_logprob) * unit, -grad_entropy * unit,
          (grad_logprob * others - grad_entropy * spread) * unit};
}

}  // namespace assay::logits
