#include "assay/logits/products.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "assay/operator/accelerator.h"

namespace assay::logits {
namespace {

using at::Tensor;

// A part is a small share of the logits. A CPU wants it in its cache. An accelerator wants few
// launches, and a row of at most 64 KiB, which one launch summarises.
int64_t part_width(const Tensor& hidden, int64_t vocabulary, at::ScalarType dtype) {
  constexpr int64_t kTile = 256, kShare = 32;
  const auto holding = [&](int bits) {
    return (int64_t{1} << bits) / std::max<int64_t>(1, hidden.size(0));
  };
  const int64_t most = hidden.is_cpu()
                           ? std::min(holding(21), vocabulary / kShare)
                           : std::min(std::clamp(vocabulary / kShare, holding(24), holding(26)),
                                      (64 << 10) / static_cast<int64_t>(at::elementSize(dtype)));
  return std::min(vocabulary, std::max(kTile, most / kTile * kTile));
}

// Whether Torch multiplies such 16-bit matrices into `wide`. On a CPU it never does.
bool widens_products(const Tensor& matrix, at::ScalarType wide) {
  const bool is_refused =
      matrix.scalar_type() == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS();
  return matrix.element_size() == 2 && wide == at::kFloat && !is_refused &&
         has_kernels(matrix.device().type());
}

// out = left right, on a CPU. BLAS cuts the width of a large product into blocks. A thin one it may
// add up in one running sum, even onto what `out` held.
void multiply_in_runs(Tensor& out, const Tensor& left, const Tensor& right) {
  const at::ScalarType dtype = out.scalar_type();
  const bool is_thin = std::min(out.size(0), out.size(1)) < 64;
  const int64_t run = dtype == at::kDouble ? 64
                      : is_thin            ? 256
                                           : std::max<int64_t>(1, left.size(1));
  const std::vector<Tensor> lefts = left.split(run, 1), rights = right.split(run);
  at::mm_out(out, lefts[0], rights[0].to(dtype));
  Tensor next = out.new_empty({0});
  for (size_t i = 1; i < lefts.size(); ++i) out += at::mm_out(next, lefts[i], rights[i].to(dtype));
}

// out = left right + bias. `bias` may be undefined.
void project(Tensor out, const Tensor& left, const Tensor& right, const Tensor& bias) {
  const at::ScalarType dtype = out.scalar_type();
  if (left.scalar_type() != dtype) {
    at::mm_out(out, left, right, dtype);
  } else if (out.is_cpu() && out.element_size() > 2) {
    multiply_in_runs(out, left, right);
  } else if (bias.defined()) {
    at::addmm_out(out, bias.to(dtype), left, right.to(dtype));
    return;
  } else {
    at::mm_out(out, left, right.to(dtype));
  }
  // Last, or each run would be rounded at the size of the bias.
  if (bias.defined()) out += bias;
}

constexpr int64_t kRun = 128;

// sum += left right. A product may add its terms one by one, and after a label's large term the
// small ones are lost. So it is cut into runs, as many at once as fit in the memory of `left`.
void add_in_runs(Tensor& sum, const Tensor& left, const Tensor& right, int64_t run) {
  const int64_t length = left.size(1), most = length / std::max<int64_t>(1, right.size(1));
  for (int64_t first = 0; first < length;) {
    const int64_t each = std::min(run, length - first);
    const int64_t runs = std::clamp<int64_t>(most, 1, (length - first) / each);
    const Tensor a = left.narrow(1, first, runs * each), b = right.narrow(0, first, runs * each);
    if (most > 1) {
      sum += a.unflatten(1, {runs, each}).transpose(0, 1).bmm(b.unflatten(0, {runs, each})).sum(0);
    } else {
      sum.addmm_(a, b);
    }
    first += runs * each;
  }
}

}  // namespace

void for_each_part(const Tensor& hidden, const Tensor& weight, const Tensor& bias,
                   at::ScalarType dtype, const std::function<void(const Tensor&, int64_t)>& body) {
  const int64_t rows = hidden.size(0), vocabulary = weight.size(0);
  const int64_t step = part_width(hidden, vocabulary, dtype);
  const Tensor buffer = hidden.new_empty({rows * step}, dtype);
  const Tensor states = widens_products(hidden, dtype) ? hidden : hidden.to(dtype);
  for (int64_t first = 0; first < vocabulary; first += step) {
    const int64_t count = std::min(step, vocabulary - first);
    const Tensor part = buffer.narrow(0, 0, rows * count).view({rows, count});
    project(part, states, weight.narrow(0, first, count).t(),
            bias.defined() ? bias.narrow(0, first, count) : bias);
    body(part, first);
  }
}

// In 16 bits, the result's own rounding outweighs that of the sum. Float64 is chosen for its
// digits.
void sum_over_rows(Tensor out, const Tensor& grad, const Tensor& hidden) {
  const int64_t run = out.element_size() < 4             ? hidden.size(0)
                      : !out.is_cpu()                    ? std::max(kRun, hidden.size(1))
                      : out.scalar_type() == at::kDouble ? 16
                                                         : kRun;
  at::mm_out(out, grad.slice(0, 0, run).t(), hidden.slice(0, 0, run));
  add_in_runs(out, grad.slice(0, run).t(), hidden.slice(0, run), run);
}

void add_product(Tensor& sum, const Tensor& grad, const Tensor& weight) {
  const at::ScalarType wide = sum.scalar_type();
  if (!widens_products(weight, wide)) {
    add_in_runs(sum, grad.to(wide), weight.to(wide), std::max(kRun, weight.size(1)));
  } else if (sum.size(0) == 1) {  // addmm would take one row for a bias, which cannot be wide.
    sum += at::mm(grad.to(weight.scalar_type()), weight, wide);
  } else {
    at::addmm_out(sum, sum, grad.to(weight.scalar_type()), weight, wide);
  }
}

}  // namespace assay::logits
