#include "logits_problem.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "device.h"

namespace assay::logits {
namespace {

using Exact = long double;
constexpr Exact kNaN = std::numeric_limits<Exact>::quiet_NaN();

// All ones is a NaN in every dtype.
constexpr unsigned char kPoison = 0xFF;
using Bytes = std::vector<unsigned char>;

// The gradients that flow in. Every fourth row has none for its entropy.
double grad_logprob(int64_t row) { return 1.5 - static_cast<double>(row % 3); }
double grad_entropy(int64_t row) { return 0.25 * static_cast<double>((row + 1) % 4); }

const void* row_data(const Rows& logits, int64_t row) {
  return visit_dtype(logits.dtype, [&]<typename T>(std::type_identity<T>) -> const void* {
    return logits.row<T>(row);
  });
}

std::vector<double> widened(const void* data, DType dtype, int64_t count) {
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = load_element<double>(data, dtype, i);
  return values;
}

bool close(double got, Exact want, Exact bound) {
  if (std::isnan(want)) return std::isnan(got);
  if (std::isinf(want)) return got == want;
  return std::abs(got - want) <= bound;
}

// Half a unit in the last place, as a fraction of the value and at its least.
struct Rounding {
  Exact relative, absolute;
};

Rounding rounding_of(DType dtype) {
  if (dtype == DType::kFloat64) return {0x1p-53L, 0x1p-1022L};
  if (dtype == DType::kFloat32) return {0x1p-24L, 0x1p-120L};
  if (dtype == DType::kBFloat16) return {0x1p-8L, 0x1p-120L};
  return {0x1p-11L, 0x1p-25L};
}

void expect_exact_row(const Problem& problem, const Results& results, int64_t row) {
  const Rows& logits = problem.logits;
  const void* data = row_data(logits, row);
  const Exact scale = problem.scales.empty() ? problem.scale : problem.scales[row];
  if (scale == 0) {
    ASSERT_EQ(results.logprobs[row], 0);
    ASSERT_EQ(results.entropy[row], 0);
    ASSERT_EQ(std::count(&results.gradient[row * logits.length],
                         &results.gradient[row * logits.length] + logits.length, 0),
              logits.length);
    return;
  }
  std::vector<Exact> slope(logits.length, 1);
  std::vector<Exact> logp(logits.length);
  std::vector<Exact> p(logits.length);
  for (int64_t i = 0; i < logits.length; ++i) {
    logp[i] = load_element<double>(data, logits.dtype, i * logits.step);
    if (problem.gain == 0) continue;
    slope[i] = problem.gain / std::pow(std::cosh(problem.gain * logp[i]), 2);
    logp[i] = std::tanh(problem.gain * logp[i]);
  }
  const Exact max = *std::ranges::max_element(logp);
  Exact total = 0;
  for (int64_t i = 0; i < logits.length; ++i) {
    logp[i] = (logp[i] - max) * scale;
    total += p[i] = std::exp(logp[i]);
  }
  const Exact log_total = std::log(total);
  Exact entropy = 0;
  for (int64_t i = 0; i < logits.length; ++i) {
    logp[i] -= log_total;
    p[i] /= total;
    if (p[i] != 0) entropy -= p[i] * logp[i];
  }

  // Eight roundings of the arithmetic type: in float32, under 1e-5 for an entropy of up to 20.
  // A capped logit is itself rounded.
  const Exact unit = (problem.gain == 0 ? 8 : 8 + 4 * scale) *
                     (logits.dtype == DType::kFloat64 ? 0x1p-53L : 0x1p-24L);
  if (problem.entropy) {
    ASSERT_PRED3(close, results.entropy[row], entropy, unit * (1 + entropy));
  }
  const int64_t label = problem.labels.empty() ? kIgnored : problem.labels[row];
  const bool valid = label >= 0 && label < logits.length;
  if (valid) {
    ASSERT_PRED3(close, results.logprobs[row], logp[label], unit * (1 - logp[label]));
  } else if (!problem.labels.empty()) {
    ASSERT_PRED3(close, results.logprobs[row], label == kIgnored ? 0 : kNaN, 0);
  }

  const Exact of_logprob = valid ? grad_logprob(row) : label == kIgnored ? 0 : kNaN;
  const Exact of_entropy = problem.entropy ? grad_entropy(row) : 0;
  const bool padding = !problem.labels.empty() && label == kIgnored && of_entropy == 0;
  const Rounding rounding = rounding_of(logits.dtype);
  for (int64_t i = 0; i < logits.length; ++i) {
    const Exact nats = p[i] == 0 ? 0 : -logp[i];
    const Exact hot = i == label ? 1 : 0;
    const Exact want =
        scale * slope[i] * (of_logprob * (hot - p[i]) + of_entropy * p[i] * (nats - entropy));
    // A rounded exponent costs the probability a relative error in proportion to its size.
    const Exact terms = scale * slope[i] * (hot + p[i] * (1 + nats)) *
                        (std::abs(of_logprob) + of_entropy * (1 + nats + entropy));
    const Exact bound = unit * terms + rounding.relative * std::abs(want) + rounding.absolute;
    const double got = results.gradient[row * logits.length + i];
    if (padding ? got != 0 : !close(got, want, bound)) {
      FAIL() << "the gradient at column " << i << " is " << got << ", not " << want;
    }
  }
}

// `on_device` stands for the problem's logits.
Results run_on(const Problem& problem, const Rows& on_device, DeviceCopies& copies) {
  const Rows& logits = problem.logits;
  const DType wide = logits.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const int64_t row_bytes = logits.count * element_bytes(wide);
  const bool labelled = !problem.labels.empty();
  const auto copy = [&](auto& vector) { return copies.of(vector.data(), std::ssize(vector)); };
  const Inputs in{on_device,     copy(problem.labels), true,        kIgnored,
                  problem.scale, copy(problem.scales), problem.gain};

  Bytes logprobs(labelled ? row_bytes : 0, kPoison);
  Bytes entropy(problem.entropy ? row_bytes : 0, kPoison);
  Bytes summaries(3 * row_bytes, kPoison);
  const ForwardArgs forward{in, wide, copy(logprobs), copy(entropy), copy(summaries)};
  Bytes workspace(forward_cuda_workspace_bytes(forward), kPoison);
  forward_cuda(forward, copy(workspace), nullptr);

  Bytes of_logprobs(row_bytes), of_entropy(row_bytes);
  for (int64_t row = 0; row < logits.count; ++row) {
    store_element(of_logprobs.data(), wide, row, grad_logprob(row));
    store_element(of_entropy.data(), wide, row, grad_entropy(row));
  }
  const int64_t elements = logits.count * logits.length;
  const int64_t lead = problem.gradient_skew * element_bytes(logits.dtype);
  Bytes padded(lead + elements * element_bytes(logits.dtype), kPoison);
  void* const gradient = padded.data() + lead;
  backward_cuda({in, forward.summaries, wide, labelled ? copy(std::as_const(of_logprobs)) : nullptr,
                 problem.entropy ? copy(std::as_const(of_entropy)) : nullptr,
                 copies.of(gradient, elements, logits.dtype)},
                nullptr);
  copies.copy_back();

  return {widened(logprobs.data(), wide, labelled ? logits.count : 0),
          widened(entropy.data(), wide, problem.entropy ? logits.count : 0),
          widened(gradient, logits.dtype, elements)};
}

}  // namespace

double noise(int64_t row, int64_t column) {
  uint64_t bits = (static_cast<uint64_t>(row) << 32) + column + 1;
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 29) * 0x9E3779B97F4A7C15;
  return static_cast<double>(bits >> 11) * 0x1p-53 * 24 - 12;
}

void fill(const Rows& logits, const std::function<double(int64_t, int64_t)>& value) {
  for (int64_t row = 0; row < logits.count; ++row) {
    void* data = const_cast<void*>(row_data(logits, row));
    for (int64_t i = 0; i < logits.length; ++i) {
      store_element(data, logits.dtype, i * logits.step, value(row, i));
    }
  }
}

Results run_kernels(const Problem& problem) {
  DeviceCopies copies;
  return run_on(problem, copies.of(problem.logits), copies);
}

Results run_kernels_in_place(const Problem& problem) {
  DeviceCopies copies;
  return run_on(problem, problem.logits, copies);
}

void expect_exact(const Problem& problem, const Results& results) {
  for (int64_t row = 0; row < problem.logits.count; ++row) {
    ASSERT_NO_FATAL_FAILURE(expect_exact_row(problem, results, row))
        << "in row " << row << " of " << problem.logits.count << " x " << problem.logits.length;
  }
}

}  // namespace assay::logits
