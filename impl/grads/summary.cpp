#include "assay/grads/summary.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch_v2.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>

#include "assay/grads/multi_tensor.h"
#include "assay/grads/sketch.h"

namespace assay::grads {
namespace {

using at::Tensor;

constexpr int64_t kSketchAt = offsetof(Summary, squares) / sizeof(double);

// Copies may differ in their last three bits, and in a rounding to bfloat16, which many float32
// gradients were computed in.
constexpr double kUnits = 8, kLeastShare = 0x1p-8;
// A gradient that is zero but for rounding is all noise, so a small one is held against this share
// of the whole norm.
constexpr double kNoiseShare = 0x1p-6;

std::pair<double, double> epsilon_and_least(at::ScalarType dtype) {
  return AT_DISPATCH_V2(dtype, "grad_norm", AT_WRAP([] {
                          using Limits = std::numeric_limits<scalar_t>;
                          return std::pair<double, double>(Limits::epsilon(), Limits::min());
                        }),
                        AT_EXPAND(AT_FLOATING_TYPES), AT_EXPAND(AT_FLOAT8_TYPES), at::kHalf,
                        at::kBFloat16);
}

}  // namespace

Hash hash_of(uint64_t first, uint64_t second) {
  return c10::twang_mix64(c10::twang_mix64(first) + second) >> 11 | 1;
}

Hash key_of(Parts parts) {
  uint64_t sum = 0;
  for (const Part* part : parts) sum += part->id();
  return hash_of(sum, parts.size());
}

double Summary::disagreement(const Summary& other, double norm) const {
  double apart = 0, sketched = 0;
  for (int64_t slot = 0; slot < kSlots; ++slot) {
    apart = std::hypot(apart, sketch[slot] - other.sketch[slot]);
    sketched = std::hypot(sketched, sketch[slot]);
  }
  const double distance = std::max(apart, std::abs(std::sqrt(squares) - std::sqrt(other.squares)));
  if (distance == 0) return 0;
  // A large factor on an outlier overrates the gradient, and its rounding with it.
  const double size = std::max({std::sqrt(squares), sketched, kNoiseShare * norm});
  const double share = std::max({kLeastShare, kUnits * epsilon, kUnits * other.epsilon});
  return distance / (share * size + kUnits * std::sqrt(std::max(underflow, other.underflow)));
}

Tensor summarize(Parts parts, at::Device device) {
  std::vector<Salted> tensors;
  tensors.reserve(parts.size());
  for (const Part* part : parts) {
    const auto salt = static_cast<uint32_t>(part->id() >> 1);
    const bool is_dense = part->gradient->local.layout() == at::kStrided;
    // Copies of a sparse gradient need not store the same zeros, so its norm stands for it.
    tensors.push_back({is_dense ? part->numbers : sum_of_squares(part->numbers, 1.0).sqrt(), salt});
  }
  const Tensor sums = sketch(tensors, device);  // A GPU works on it meanwhile.

  Summary summary{.key = static_cast<double>(key_of(parts))};
  for (const Part* part : parts) {
    const Tensor& local = part->gradient->local;
    const auto [epsilon, least] = epsilon_and_least(c10::toRealValueType(local.scalar_type()));
    summary.epsilon = std::max(summary.epsilon, epsilon);
    summary.underflow += static_cast<double>(local.numel()) * std::pow(epsilon * least, 2);
  }
  Tensor result = at::tensor(std::bit_cast<std::array<double, kSummaryLength>>(summary))
                      .to(device, /*non_blocking=*/true);
  result.narrow(0, kSketchAt, kSketchLength).copy_(sums);
  return result;
}

}  // namespace assay::grads
