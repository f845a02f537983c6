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
#include "assay/logits/soft_cap-inl.h"

namespace assay::logits::HWY_NAMESPACE {
namespace {

constexpr int64_t kSegment = 32768;

int64_t segments_per_row(const Rows& logits) { return (logits.length + kSegment - 1) / kSegment; }

// How many pieces of this length are worth waking a thread for. Even a tiny piece has a set-up.
int64_t grain(int64_t length) { return std::max<int64_t>(1, kSegment / (length + 256)); }

template <typename T>
RowSummary<double> summarize(const ForwardArgs& args, int64_t row, int64_t segment) {
  const Rows& logits = args.in.logits;
  const T* first = logits.row<T>(row) + segment * kSegment * logits.step;
  const int64_t length = std::min(kSegment, logits.length - segment * kSegment);
  const double scale = scale_of(args.in, row);
  if (args.in.gain != 0) {
    return summarize_capped(first, logits.step, length, scale, SoftCap<Wide<T>>(args.in.gain));
  }
  const bool coarse = args.result_dtype == DType::kBFloat16 || args.result_dtype == DType::kFloat16;
  return wants_entropy(args) ? summarize_segment<true>(first, logits.step, length, scale, coarse)
                             : summarize_segment<false>(first, logits.step, length, scale, coarse);
}

template <typename T, typename Cap>
void forward_as(const ForwardArgs& args, const Cap& cap) {
  const Rows& logits = args.in.logits;
  // Padding comes in runs, so the threads share only the rows that must be read.
  const bool may_skip =
      args.in.scales != nullptr || (args.in.has_ignore_index && !wants_entropy(args));
  std::vector<int64_t> wanted;
  for (int64_t row = 0; may_skip && row < logits.count; ++row) {
    can_skip(args, row) ? finish_row<T, double>(args, row, {}, cap) : wanted.push_back(row);
  }
  const int64_t count = may_skip ? std::ssize(wanted) : logits.count;
  const auto row_at = [&](int64_t index) { return may_skip ? wanted[index] : index; };

  const int64_t segments = segments_per_row(logits);
  const auto finish = [&](int64_t row, const auto& summary_of) {
    RowSummary<double> summary = summary_of(0);
    for (int64_t segment = 1; segment < segments; ++segment) {
      summary = merge(summary, summary_of(segment), scale_of(args.in, row));
    }
    finish_row<T>(args, row, summary, cap);
  };

  if (segments == 1 || count >= 32 * thread_count()) {
    parallel_for(count, grain(logits.length), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        finish(row_at(i), [&](int64_t segment) { return summarize<T>(args, row_at(i), segment); });
      }
    });
    return;
  }

  // Whole rows would load the threads unevenly, so they share segments.
  std::vector<RowSummary<double>> parts(count * segments);
  parallel_for(count * segments, grain(kSegment), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      parts[i] = summarize<T>(args, row_at(i / segments), i % segments);
    }
  });
  for (int64_t i = 0; i < count; ++i) {
    finish(row_at(i), [&](int64_t segment) { return parts[i * segments + segment]; });
  }
}

// Writes the gradient of columns [begin, end) of a row.
template <typename T, typename Cap>
void differentiate(const BackwardArgs& args, const Cap& cap, int64_t row, int64_t begin,
                   int64_t end) {
  const Rows& logits = args.in.logits;
  T* out = static_cast<T*>(args.grad_logits) + row * logits.length;
  if (has_no_gradient(args, row)) {
    std::fill(out + begin, out + end, T{});
    return;
  }
  // In place, another thread may be overwriting a label's logit that is in its columns.
  const int64_t label = label_column(args.in, row);
  const bool has_label = label >= begin && label < end;
  const RowGradient<double> gradient = begin_row<T, double>(args, row, cap, has_label);
  if (std::isnan(gradient.offset)) {
    std::fill(out + begin, out + end, narrow<T>(std::numeric_limits<Wide<T>>::quiet_NaN()));
    return;
  }
  differentiate_segment(logits.row<T>(row) + begin * logits.step, logits.step, end - begin,
                        scale_of(args.in, row), gradient, cap, out + begin);
  if (has_label) out[label] = narrow<T>(static_cast<Wide<T>>(gradient.at_label));
}

template <typename T, typename Cap>
void backward_as(const BackwardArgs& args, const Cap& cap) {
  const Rows& logits = args.in.logits;
  const int64_t segments = segments_per_row(logits);
  parallel_for(logits.count * segments, grain(std::min(kSegment, logits.length)),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const int64_t first = i % segments * kSegment;
                   differentiate<T>(args, cap, i / segments, first,
                                    std::min(first + kSegment, logits.length));
                 }
               });
}

void forward(const ForwardArgs& args) {
  visit_dtype(args.in.logits.dtype, [&]<typename T>(std::type_identity<T>) {
    args.in.gain == 0 ? forward_as<T>(args, NoCap())
                      : forward_as<T>(args, SoftCap<Wide<T>>(args.in.gain));
  });
}

void backward(const BackwardArgs& args) {
  visit_dtype(args.in.logits.dtype, [&]<typename T>(std::type_identity<T>) {
    args.in.gain == 0 ? backward_as<T>(args, NoCap())
                      : backward_as<T>(args, SoftCap<Wide<T>>(args.in.gain));
  });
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
