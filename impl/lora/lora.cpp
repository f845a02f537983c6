// Validation, the choice of kernel, the ATen version, and updates composed of several adapters.
#include "assay/lora/lora.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include "assay/cuda/kernels.h"
#include "assay/lora/oriented.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/dispatch.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay {

using at::Tensor;
using lora::Oriented;

namespace {

at::ScalarType accumulator(const Tensor& weight) {
  return at::promote_types(weight.scalar_type(), at::kFloat);
}

void merge_aten(const Oriented& whole, double scale) {
  const at::NoTF32Guard full_precision;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = accumulator(whole.weight);
  const std::vector<Tensor> rights = whole.right.to(wide).split(lora::kRunOfRanks);
  whole.for_each_part([&](const Oriented& part, int64_t) {
    Tensor sum = part.weight.to(wide);
    if (part.factor.defined()) sum.mul_(part.factor);
    const std::vector<Tensor> lefts = part.left.to(wide).split(lora::kRunOfRanks, 1);
    Tensor product = lefts[0].mm(rights[0]);
    for (size_t run = 1; run < lefts.size(); ++run) product += lefts[run].mm(rights[run]);
    part.weight.copy_(sum.add_(product, scale));
  });
}

lora::Operand operand(const Tensor& matrix) {
  if (!matrix.defined()) return {};
  // The stride of a dimension of one is arbitrary, and the kernels tell a factor's kind by it.
  const auto stride = [&](int dim) { return matrix.size(dim) == 1 ? 0 : matrix.stride(dim); };
  return {matrix.const_data_ptr(), kernel_dtype(matrix.scalar_type()), stride(0), stride(1)};
}

// This is the fake kernel too.
void check_merge(const Tensor& weight, const Tensor& b, const Tensor& a, double /*scale*/,
                 const std::optional<Tensor>& optional_factor) {
  const Tensor factor = optional_factor.value_or(Tensor());
  for (const Tensor* tensor : {&weight, &b, &a, &factor}) {
    if (tensor == &factor && !factor.defined()) continue;
    TORCH_CHECK_TYPE(is_kernel_dtype(tensor->scalar_type()) && tensor->layout() == at::kStrided,
                     "lora_merge_: needs strided floating-point tensors of 16 bits or more, got a ",
                     tensor->layout(), " ", tensor->scalar_type());
    check_storage("lora_merge_", "a matrix", *tensor);
    TORCH_CHECK(tensor->device() == weight.device(),
                "lora_merge_: needs tensors on one device, got ", weight.device(), " and ",
                tensor->device());
  }
  TORCH_CHECK_VALUE(weight.dim() == 2 && b.dim() == 2 && a.dim() == 2 &&
                        b.sym_size(0) == weight.sym_size(0) && b.sym_size(1) == a.sym_size(0) &&
                        a.sym_size(1) == weight.sym_size(1),
                    "lora_merge_: needs shapes [outputs, inputs], [outputs, rank] and [rank, "
                    "inputs], got ",
                    weight.sym_sizes(), ", ", b.sym_sizes(), " and ", a.sym_sizes());
  TORCH_CHECK_VALUE(
      !factor.defined() || (factor.dim() == 1 && factor.sym_size(0) == weight.sym_size(0)),
      "lora_merge_: needs a factor for each of ", weight.sym_size(0), " outputs, got shape ",
      factor.sym_sizes());
}

void merge_in_place(const Tensor& weight, const Tensor& b, const Tensor& a, double scale,
                    const std::optional<Tensor>& factor) {
  const Oriented matrices = lora::begin_merge(weight, b, a, factor.value_or(Tensor()));
  const at::NoGradGuard no_grad;
  if (weight.numel() > 0) matrices.merge(scale);
}

}  // namespace

bool Oriented::suits_kernel() const {
  return use_tuned_kernel(weight) && (weight.stride(1) == 1 || weight.size(1) <= 1);
}

lora::Problem Oriented::problem(double scale) const {
  return {.weight = weight.mutable_data_ptr(),
          .dtype = kernel_dtype(weight.scalar_type()),
          .rows = weight.size(0),
          .columns = weight.size(1),
          .row_stride = weight.stride(0),
          .rank = left.size(1),
          .left = operand(left),
          .right = operand(right),
          .factor = operand(factor),
          .scale = scale};
}

void Oriented::merge(double scale) const {
  if (!suits_kernel()) return merge_aten(*this, scale);
  if (weight.is_cpu()) return merge_cpu(problem(scale));
  const c10::DeviceGuard device(weight.device());
  kernels_for(weight.device())
      .lora_merge(problem(scale), workspace().mutable_data_ptr(), current_stream(weight.device()));
}

Tensor Oriented::workspace() const {
  return workspace_on(weight.device(),
                      kernels_for(weight.device()).lora_workspace_bytes(problem(1)));
}

Oriented lora::begin_merge(const Tensor& weight, const Tensor& b, const Tensor& a,
                           const Tensor& factor) {
  check_merge(weight, b, a, 1, factor);
  TORCH_CHECK(!weight.requires_grad() || !at::GradMode::is_enabled(),
              "lora_merge_: has no derivative, so it needs torch.no_grad() or a detached weight");
  const at::NoGradGuard no_grad;
  Oriented matrices(weight, b, a, factor);
  if (weight.numel() == 0) return matrices;
  const Tensor& rows = matrices.weight;
  TORCH_CHECK((rows.size(1) == 1 || rows.stride(1) > 0) &&
                  (rows.size(0) == 1 || rows.stride(0) > (rows.size(1) - 1) * rows.stride(1)),
              "lora_merge_: needs a weight whose rows lie apart in memory, got shape ",
              weight.sizes(), " with strides ", weight.strides());
  for (const Tensor* input : {&b, &a, &factor}) {
    if (input->defined()) at::assert_no_overlap(weight, *input);
  }
  if (!weight.is_inference()) weight.unsafeGetTensorImpl()->bump_version();
  return matrices;
}

void lora_merge_(const Tensor& weight, const Tensor& b, const Tensor& a, double scale,
                 const std::optional<Tensor>& factor) {
  static const auto op = find_operator<decltype(merge_in_place)>("assay::lora_merge_");
  op.call(weight, b, a, scale, factor);
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  library.def(
      "lora_merge_(Tensor(a!) weight, Tensor b, Tensor a, float scale, Tensor? factor=None) -> ()",
      {at::Tag::pt2_compliant_tag});
  library.impl("lora_merge_", c10::DispatchKey::CompositeExplicitAutograd, merge_in_place);
  library.impl("lora_merge_", c10::DispatchKey::Meta, check_merge);
  library.impl("lora_merge_", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

LoraUpdate::LoraUpdate(Tensor weight) : weight_(std::move(weight)) {}

void LoraUpdate::merge(const Adapter& adapter) {
  check_merge(weight_, adapter.b, adapter.a, adapter.scale, adapter.factor);
  terms_.push_back({adapter.b, adapter.a, adapter.scale});
  if (adapter.factor.defined()) multiply(adapter.factor.detach().to(accumulator(weight_)));
}

void LoraUpdate::unmerge(const Adapter& adapter) {
  check_merge(weight_, adapter.b, adapter.a, adapter.scale, adapter.factor);
  if (adapter.factor.defined()) {
    multiply(adapter.factor.detach().to(accumulator(weight_)).reciprocal());
  }
  terms_.push_back({adapter.b, adapter.a, -adapter.scale});
}

void LoraUpdate::multiply(const Tensor& factor) {
  const auto times = [&](Tensor& product) {
    product = product.defined() ? product * factor : factor;
  };
  times(factor_);
  for (Adapter& term : terms_) times(term.factor);
}

Adapter LoraUpdate::joined() const {
  if (terms_.empty()) {
    return {weight_.new_empty({weight_.size(0), 0}), weight_.new_empty({0, weight_.size(1)})};
  }
  if (terms_.size() == 1 && !terms_[0].factor.defined()) {
    return {terms_[0].b, terms_[0].a, terms_[0].scale, factor_};
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<Tensor> bs, as;
  for (const Adapter& term : terms_) {
    bs.push_back(term.b.detach().to(accumulator(weight_)) * term.scale);
    if (term.factor.defined()) bs.back().mul_(term.factor.unsqueeze(1));
    as.push_back(term.a.detach());
  }
  if (terms_.size() == 1) return {bs[0], as[0], 1, factor_};
  return {at::cat(bs, 1), at::cat(as), 1, factor_};
}

void LoraUpdate::apply() const {
  if (terms_.empty()) return;
  const Adapter all = joined();
  lora_merge_(weight_, all.b, all.a, all.scale, if_defined(all.factor));
}

template <typename Body>
void LoraUpdate::preview(at::ScalarType dtype, const Body& body) const {
  const at::NoGradGuard no_grad;
  const Adapter all = joined();
  Oriented(weight_, all.b, all.a, all.factor).for_each_part([&](Oriented part, int64_t row) {
    part.weight = part.weight.to(dtype, false, /*copy=*/true, at::MemoryFormat::Contiguous);
    part.merge(all.scale);
    body(part.transposed ? part.weight.t() : part.weight, part.transposed ? 0 : row);
  });
}

Tensor LoraUpdate::norms() const {
  const Tensor squares = weight_.new_zeros({weight_.size(0)}, accumulator(weight_));
  preview(squares.scalar_type(), [&](const Tensor& part, int64_t row) {
    squares.narrow(0, row, part.size(0)).add_(part.square_().sum(1));
  });
  return squares.sqrt_();
}

bool LoraUpdate::stays_finite() const {
  // Zero times anything is zero, unless that is infinite or NaN.
  const Tensor total = weight_.new_zeros({});
  preview(weight_.scalar_type(),
          [&](const Tensor& part, int64_t) { total.add_(part.mul_(0).sum()); });
  return total.item<double>() == 0;
}

}  // namespace assay
