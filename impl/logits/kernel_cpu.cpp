// Shares rows out among threads. Rows are cut into segments of a fixed length, whose summaries are
// merged from left to right, so a row's bits depend on neither the thread count nor its batch.

// On x86 GCC otherwise emits a step's four polynomials one after another, and they stall.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "assay/kernel/parallel.h"
#include "assay/logits/kernel.h"
#include "assay/logits/row_steps.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "assay/logits/kernel_cpu.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "assay/logits/segment-inl.h"

namespace assay::logits::HWY_NAMESPACE {
namespace {

constexpr int64_t kSegment = 32768;

int64_t segments_per_row(const Rows& logits) { return (logits.length + kSegment - 1) / kSegment; }

// How many pieces of this length are worth waking a thread for. Even a tiny piece has a set-up.
int64_t grain(int64_t length) { return std::max<int64_t>(1, kSegment / (length + 256)); }

template <typename T>
RowSummary<double> summarize(const ForwardArgs& args, int64_t row, int64_t segment) {
  if (can_skip(args, row)) return {};
  const Rows& logits = args.in.logits;
  const T* first = logits.row<T>(row) + segment * kSegment * logits.step;
  const int64_t length = std::min(kSegment, logits.length - segment * kSegment);
  const bool coarse = args.result_dtype == DType::kBFloat16 || args.result_dtype == DType::kFloat16;
  return args.entropy != nullptr
             ? summarize_segment<true>(first, logits.step, length, args.in.scale, coarse)
             : summarize_segment<false>(first, logits.step, length, args.in.scale, coarse);
}

template <typename T>
void forward_as(const ForwardArgs& args) {
  const Rows& logits = args.in.logits;
  const int64_t segments = segments_per_row(logits);
  const auto finish = [&](int64_t row, const auto& summary_of) {
    RowSummary<double> summary = summary_of(0);
    for (int64_t segment = 1; segment < segments; ++segment) {
      summary = merge(summary, summary_of(segment), args.in.scale);
    }
    finish_row<T>(args, row, summary);
  };

  if (segments == 1 || logits.count >= 32 * thread_count()) {
    parallel_for(logits.count, grain(logits.length), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        finish(row, [&](int64_t segment) { return summarize<T>(args, row, segment); });
      }
    });
    return;
  }

  // Whole rows would load the threads unevenly, so they share segments.
  std::vector<RowSummary<double>> parts(logits.count * segments);
  parallel_for(logits.count * segments, grain(kSegment), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) parts[i] = summarize<T>(args, i / segments, i % segments);
  });
  for (int64_t row = 0; row < logits.count; ++row) {
    finish(row, [&](int64_t segment) { return parts[row * segments + segment]; });
  }
}

// Writes the gradient of columns [begin, end) of a row.
template <typename T>
void differentiate(const BackwardArgs& args, int64_t row, int64_t begin, int64_t end) {
  const Rows& logits = args.in.logits;
  T* out = static_cast<T*>(args.grad_logits) + row * logits.length;
  if (has_no_gradient(args, row)) {
    std::fill(out + begin, out + end, T{});
    return;
  }
  // In place, another thread may be overwriting a label's logit that is in its columns.
  const int64_t label = label_column(args.in, row);
  const bool has_label = label >= begin && label < end;
  const RowGradient<double> gradient = begin_row<T, double>(args, row, has_label);
  if (std::isnan(gradient.offset)) {
    std::fill(out + begin, out + end, narrow<T>(std::numeric_limits<Wide<T>>::quiet_NaN()));
    return;
  }
  differentiate_segment(logits.row<T>(row) + begin * logits.step, logits.step, end - begin,
                        args.in.scale, gradient, out + begin);
  if (has_label) out[label] = narrow<T>(static_cast<Wide<T>>(gradient.at_label));
}

template <typename T>
void backward_as(const BackwardArgs& args) {
  const Rows& logits = args.in.logits;
  const int64_t segments = segments_per_row(logits);
  parallel_for(logits.count * segments, grain(std::min(kSegment, logits.length)),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const int64_t first = i % segments * kSegment;
                   differentiate<T>(args, i / segments, first,
                                    std::min(first + kSegment, logits.length));
                 }
               });
}

void forward(const ForwardArgs& args) {
  visit_dtype(args.in.logits.dtype,
              [&]<typename T>(std::type_identity<T>) { forward_as<T>(args); });
}

void backward(const BackwardArgs& args) {
  visit_dtype(args.in.logits.dtype,
              [&]<typename T>(std::type_identity<T>) { backward_as<T>(args); });
}

}  // namespace
}  // namespace assay::logits::HWY_NAMESPACE

#if HWY_ONCE
namespace assay::logits {

HWY_EXPORT(forward);
HWY_EXPORT(backward);

void forward_cpu(const ForwardArgs& args) { HWY_DYNAMIC_DISPATCH(forward)(args); }
void backward_cpu(const BackwardArgs& args) { HWY_DYNAMIC_DISPATCH(backward)(args); }

}  // namespace assay::logits
#endif
