#include "assay/grads/summary.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch_v2.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>

#include "assay/grads/batches.h"
#include "assay/operator/tensors.h"

namespace assay::grads {
namespace {

using at::Tensor;

constexpr int64_t kSlots = std::tuple_size_v<decltype(Summary::sketch)>;
constexpr int64_t kSquaresAt = offsetof(Summary, squares) / sizeof(double);
constexpr int64_t kSketchAt = offsetof(Summary, sketch) / sizeof(double);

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

// Elements that are evenly spaced along the diagonal, so they are the same whatever the strides.
// Each is added to a slot of the sketch, with a weight.
class Sample {
 public:
  explicit Sample(const Part& part) : signs_(part.id() >> 1) {
    const Tensor& numbers = part.numbers;
    for (const int64_t size : numbers.sizes()) count = std::clamp(size, count, kSlots);
    for (int64_t dim = 0; count > 1 && dim < numbers.dim(); ++dim) {
      stride += (numbers.size(dim) - 1) / (count - 1) * numbers.stride(dim);
    }
    weight_ = std::sqrt(static_cast<double>(numbers.numel()) / static_cast<double>(count));
  }

  int64_t slot(int64_t i) const { return static_cast<int64_t>(((signs_ >> kSlots) + i) % kSlots); }
  double weight(int64_t i) const { return (signs_ >> i & 1) != 0 ? weight_ : -weight_; }

  int64_t count = 1, stride = 0;

 private:
  Hash signs_;
  double weight_ = 0;
};

// On the CPU, a view of each sample would cost far more than reading it.
bool add_directly(const Part& part, Summary& summary) {
  const Tensor& numbers = part.numbers;
  if (!numbers.is_cpu() || numbers.is_neg() || !is_kernel_dtype(numbers.scalar_type()))
    return false;
  const Sample sample(part);
  const void* data = numbers.const_data_ptr();
  const DType dtype = kernel_dtype(numbers.scalar_type());
  for (int64_t i = 0; i < sample.count; ++i) {
    summary.sketch[sample.slot(i)] +=
        sample.weight(i) * load_element<double>(data, dtype, i * sample.stride);
  }
  return true;
}

// The samples of one device and dtype, with the slot that each is added to, and its weight there.
struct Samples {
  std::vector<Tensor> views;
  std::vector<int64_t> slots;
  std::vector<double> weights;

  void add(const Part& part) {
    const Sample sample(part);
    views.push_back(part.numbers.as_strided({sample.count}, {sample.stride}));
    for (int64_t i = 0; i < sample.count; ++i) {
      slots.push_back(kSketchAt + sample.slot(i));
      weights.push_back(sample.weight(i));
    }
  }

  void add_to(const Tensor& summary) const {
    const auto sent = [&](const auto& values) {
      return at::tensor(values).to(summary.device(), /*non_blocking=*/true);
    };
    const Tensor values = at::cat(views).to(summary.options());
    summary.index_add_(0, sent(slots), values * sent(weights));
  }
};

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
  // A sample that hits an outlier overrates the gradient, and its rounding with it.
  const double size = std::max({std::sqrt(squares), sketched, kNoiseShare * norm});
  const double share = std::max({kLeastShare, kUnits * epsilon, kUnits * other.epsilon});
  return distance / (share * size + kUnits * std::sqrt(std::max(underflow, other.underflow)));
}

Tensor summarize(Parts parts, at::Device device) {
  Batches batches;
  for (const Part* part : parts) batches.add(part->numbers);
  const Tensor squares = batches.sum_of_squares(device);  // A GPU works on it meanwhile.

  Summary summary{.key = static_cast<double>(key_of(parts))};
  std::vector<Samples> samples;
  for (const Part* part : parts) {
    const Tensor &numbers = part->numbers, &local = part->gradient->local;
    const auto [epsilon, least] = epsilon_and_least(c10::toRealValueType(local.scalar_type()));
    summary.epsilon = std::max(summary.epsilon, epsilon);
    summary.underflow += static_cast<double>(local.numel()) * std::pow(epsilon * least, 2);
    // Copies of a sparse gradient need not store the same zeros.
    if (numbers.numel() == 0 || local.layout() != at::kStrided || add_directly(*part, summary))
      continue;
    const auto alike = std::ranges::find_if(samples, [&](const Samples& some) {
      return some.views[0].device() == numbers.device() && some.views[0].dtype() == numbers.dtype();
    });
    (alike == samples.end() ? samples.emplace_back() : *alike).add(*part);
  }
  Tensor result = at::tensor(std::bit_cast<std::array<double, kSummaryLength>>(summary))
                      .to(device, /*non_blocking=*/true);
  result[kSquaresAt].copy_(squares);
  for (const Samples& some : samples) some.add_to(result);
  return result;
}

}  // namespace assay::grads
