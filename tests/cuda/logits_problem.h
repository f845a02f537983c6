#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "assay/logits/kernel.h"

namespace assay::logits {

inline constexpr int64_t kIgnored = -100;

// Seeded noise in [-12, 12), as a function of position alone.
double noise(int64_t row, int64_t column);

// Inputs for both passes, in memory that the caller owns.
struct Problem {
  Rows logits;
  std::vector<int64_t> labels;  // Empty for no log-probs.
  bool entropy = true;
  double scale = 1;
  int gradient_skew = 0;       // Elements from a 16-byte boundary to the start of the gradient.
  std::vector<double> scales;  // Empty for none.
  double gain = 0;
};

// Per-row results are float64 for float64 logits, and otherwise float32.
struct Results {
  std::vector<double> logprobs, entropy, gradient;
  bool operator==(const Results&) const = default;
};

// Sets every logit that the view holds.
void fill(const Rows& logits, const std::function<double(int64_t, int64_t)>& value);

// Runs both kernels on poisoned outputs and workspace, each of exactly the size it needs.
Results run_kernels(const Problem& problem);

// For a view too large to copy, under the emulator only: the kernels read the logits where they
// are.
Results run_kernels_in_place(const Problem& problem);

// Compares with the definitions, evaluated in long double.
void expect_exact(const Problem& problem, const Results& results);

}  // namespace assay::logits
