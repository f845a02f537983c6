#pragma once

#include <cstdint>
#include <limits>

#include "assay/logits/kernel.h"
#include "assay/logits/row_summary.h"

// What every kernel does once a row, before or after its loop over the logits. The rules for
// ignored and out-of-range labels live here. T is the logits' element type, and Real the type in
// which the kernel does its per-row arithmetic.
namespace assay::logits {

// A logit after the soft cap, and its derivative. `cap(logit)` gives it, with the same bits as in
// the kernel's loop, so that a label at the peak is at a distance of exactly 0.
template <typename Real>
struct Capped {
  Real value, slope;
};

struct NoCap {
  template <typename Real>
  ASSAY_HOST_DEVICE Capped<Real> operator()(Real logit) const {
    return {logit, 1};
  }
};

ASSAY_HOST_DEVICE inline double scale_of(const Inputs& in, int64_t row) {
  return in.scales == nullptr ? in.scale : in.scales[row];
}

ASSAY_HOST_DEVICE inline bool is_masked(const Inputs& in, int64_t row) {
  return in.scales != nullptr && in.scales[row] == 0;
}

ASSAY_HOST_DEVICE inline bool is_ignored(const Inputs& in, int64_t row) {
  return is_masked(in, row) ||
         (in.labels != nullptr && in.has_ignore_index && in.labels[row] == in.ignore_index);
}

// The label's column, or -1 where it is absent, ignored, out of range or in another part.
ASSAY_HOST_DEVICE inline int64_t label_column(const Inputs& in, int64_t row) {
  if (in.labels == nullptr || is_ignored(in, row)) return -1;
  const int64_t label = in.labels[row];
  return label >= in.first && label - in.first < in.logits.length ? label - in.first : -1;
}

ASSAY_HOST_DEVICE inline bool wants_entropy(const ForwardArgs& args) {
  return args.entropy != nullptr || args.in.vocabulary != 0;
}

// Whether no result depends on the row's logits, so that any summary will do for finish_row.
ASSAY_HOST_DEVICE inline bool can_skip(const ForwardArgs& args, int64_t row) {
  return wants_entropy(args) ? is_masked(args.in, row) : is_ignored(args.in, row);
}

// Writes all of a row's outputs. The log-prob of an ignored label is 0, and of a bad one NaN.
template <typename T, typename Real, typename Cap>
ASSAY_HOST_DEVICE inline void finish_row(const ForwardArgs& args, int64_t row,
                                         RowSummary<Real> summary, const Cap& cap) {
  const Inputs& in = args.in;
  const auto scale = static_cast<Real>(scale_of(in, row));
  if (std::isnan(scale)) summary = RowSummary<Real>::invalid();
  const int64_t column = label_column(in, row);
  const Wide<T> label = column < 0 ? 0 : widen(in.logits.row<T>(row)[column * in.logits.step]);
  if (in.vocabulary != 0) {
    Wide<T>* const numbers = static_cast<Wide<T>*>(args.summaries) + 4 * row;
    *reinterpret_cast<RowSummary<Wide<T>>*>(numbers) = summary.template to<Wide<T>>();
    numbers[3] = label;
    return;
  }
  if (args.entropy != nullptr) {
    store_element(args.entropy, args.result_dtype, row, is_masked(in, row) ? 0 : entropy(summary));
  } else {
    summary.weighted = 0;
  }
  static_cast<RowSummary<Wide<T>>*>(args.summaries)[row] = summary.template to<Wide<T>>();
  if (in.labels == nullptr) return;

  Real value = is_ignored(in, row) ? 0 : std::numeric_limits<Real>::quiet_NaN();
  if (column >= 0) value = logprob<Real>(summary, cap(label).value, scale);
  store_element(args.logprobs, args.result_dtype, row, value);
}

// Whether the row's gradient is zeros whatever its logits hold, even NaN: it is padding.
ASSAY_HOST_DEVICE inline bool has_no_gradient(const BackwardArgs& args, int64_t row) {
  return is_ignored(args.in, row) &&
         (is_masked(args.in, row) || args.grad_entropy == nullptr ||
          load_element<double>(args.grad_entropy, args.result_dtype, row) == 0);
}

// The gradient of any other row. `at_label` belongs at label_column, unless that is -1, and needs
// `with_label`. A bad label makes `offset` NaN, and with it the whole row.
template <typename T, typename Real, typename Cap>
ASSAY_HOST_DEVICE inline RowGradient<Real> begin_row(const BackwardArgs& args, int64_t row,
                                                     const Cap& cap, bool with_label) {
  const Inputs& in = args.in;
  Capped<Wide<T>> label{0, 1};
  Real grad_logprob = 0;
  if (const int64_t column = label_column(in, row); column >= 0) {
    if (with_label) label = cap(widen(in.logits.row<T>(row)[column * in.logits.step]));
    grad_logprob = load_element<Real>(args.grad_logprobs, args.result_dtype, row);
  } else if (in.labels != nullptr && !is_ignored(in, row)) {
    grad_logprob = in.labels[row] >= 0 && in.labels[row] < in.vocabulary
                       ? load_element<Real>(args.grad_logprobs, args.result_dtype, row)
                       : std::numeric_limits<Real>::quiet_NaN();
  }
  const Real grad_entropy = args.grad_entropy == nullptr
                                ? 0
                                : load_element<Real>(args.grad_entropy, args.result_dtype, row);
  const auto summary = static_cast<const RowSummary<Wide<T>>*>(args.summaries)[row];
  RowGradient<Real> gradient =
      row_gradient<Real>(summary.template to<Real>(), label.value, grad_logprob, grad_entropy,
                         static_cast<Real>(scale_of(in, row)));
  gradient.at_label = args.skips_label ? 0 : gradient.at_label * label.slope;
  return gradient;
}

}  // namespace assay::logits
