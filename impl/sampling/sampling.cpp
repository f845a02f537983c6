// top_p_logits, and under it the operator assay::_top_p: what it accepts, its choice of kernel, and
// its autograd.
#include "assay/sampling/sampling.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "assay/cuda/kernels.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/dispatch.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"
#include "assay/sampling/aten_version.h"
#include "assay/sampling/kernel.h"

namespace assay {
namespace sampling {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Outputs = std::tuple<Tensor, Tensor>;  // The result, and each row's last kept column.

// The filter value as a tensor of this dtype holds it.
double rounded(double filter_value, at::ScalarType dtype) {
  return visit_dtype(kernel_dtype(dtype), [&]<typename T>(std::type_identity<T>) -> double {
    return widen(narrow<T>(static_cast<Wide<T>>(filter_value)));
  });
}

void check_arguments(const Tensor& probabilities, double topp, double filter_value) {
  const at::ScalarType dtype = probabilities.scalar_type();
  TORCH_CHECK(is_kernel_dtype(dtype),
              "top_p_logits: needs probabilities in float64, float32, bfloat16 or float16, got ",
              dtype);
  TORCH_CHECK_NOT_IMPLEMENTED(probabilities.layout() == at::kStrided,
                              "top_p_logits: needs dense probabilities, got ",
                              probabilities.layout());
  TORCH_CHECK_VALUE(filter_value >= 0 && std::isfinite(rounded(filter_value, dtype)),
                    "top_p_logits: filter_value stands in for a probability, so it needs to be 0 "
                    "or more and finite in ",
                    dtype, ", got ", filter_value);
  TORCH_CHECK(probabilities.dim() > 0 && topp > 0,
              "_top_p: needs one dimension or more and a positive topp, got ", probabilities.dim(),
              " and ", topp);
}

void refuse_bad_rows(const Tensor& probabilities, const Tensor& last_kept) {
  const auto* begin = last_kept.const_data_ptr<int64_t>();
  const auto* end = begin + last_kept.numel();
  if (std::find(begin, end, kBadRow) == end) return;
  const Tensor bad = ~(probabilities.isfinite() & (probabilities >= 0)).flatten();
  int64_t index = bad.view(at::kByte).argmax().item<int64_t>();
  const auto value = probabilities.flatten()[index].item<double>();
  std::vector<int64_t> position(probabilities.dim());
  for (int64_t dim = probabilities.dim() - 1; dim >= 0; --dim) {
    position[dim] = index % probabilities.size(dim);
    index /= probabilities.size(dim);
  }
  TORCH_CHECK_VALUE(false, "top_p_logits: needs probabilities, got ", value, " at ",
                    at::IntArrayRef(position), "; pass logits through softmax first");
}

Goal goal_for(int64_t length, double topp, std::optional<int64_t> min_topk) {
  if (topp >= 1 || !min_topk) return {topp, length};
  const int64_t count = *min_topk < 0 ? length + *min_topk : *min_topk;
  return {topp, std::clamp<int64_t>(count, 1, length)};
}

void launch(const Args& args, const Tensor& probabilities) {
  if (probabilities.is_cpu()) return top_p_cpu(args);
  const cuda::Kernels& kernels = kernels_for(probabilities.device());
  const Tensor workspace =
      workspace_on(probabilities.device(), kernels.top_p_workspace_bytes(args));
  kernels.top_p(args, workspace.mutable_data_ptr(), current_stream(probabilities.device()));
}

Tensor allocate_last_kept(const Tensor& probabilities) {
  std::vector<c10::SymInt> shape = probabilities.sym_sizes().vec();
  shape.back() = 1;
  return probabilities.new_empty_symint(shape, at::kLong);
}

Outputs run_fake(const Tensor& probabilities, double topp, double filter_value,
                 std::optional<int64_t> /*min_topk*/) {
  check_arguments(probabilities, topp, filter_value);
  return {probabilities.new_empty_symint(probabilities.sym_sizes()),
          allocate_last_kept(probabilities)};
}

Outputs run(const Tensor& probabilities, double topp, double filter_value,
            std::optional<int64_t> min_topk) {
  check_arguments(probabilities, topp, filter_value);
  check_storage("top_p_logits", "probabilities", probabilities);
  const c10::DeviceGuard device(probabilities.device());
  const Tensor filtered = output_like(probabilities);
  const Tensor last_kept = allocate_last_kept(probabilities);
  if (probabilities.numel() == 0) return {filtered, last_kept.zero_()};

  const int64_t length = probabilities.size(-1);
  const Goal goal = goal_for(length, topp, min_topk);
  filter_value = rounded(filter_value, probabilities.scalar_type());
  if (use_tuned_kernel(probabilities) && (probabilities.is_cpu() || length <= kMaxCudaLength)) {
    Tensor source = probabilities;
    launch({rows_of(source), goal, filter_value, filtered.mutable_data_ptr(),
            last_kept.mutable_data_ptr<int64_t>()},
           probabilities);
  } else {
    top_p_aten(probabilities, goal, filter_value, filtered, last_kept);
  }
  // Elsewhere, looking at the values would cost a synchronisation.
  if (probabilities.is_cpu()) refuse_bad_rows(probabilities, last_kept);
  return {filtered, last_kept};
}

Outputs dispatch(const Tensor& probabilities, double topp, double filter_value,
                 std::optional<int64_t> min_topk) {
  static const auto op = find_operator<decltype(run)>("assay::_top_p");
  return op.call(probabilities, topp, filter_value, min_topk);
}

// The kept set is constant almost everywhere, so the gradient is that of the division.
struct TopP : torch::autograd::Function<TopP> {
  static variable_list forward(AutogradContext* context, const Tensor& probabilities, double topp,
                               double filter_value, std::optional<int64_t> min_topk) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [filtered, last_kept] = dispatch(probabilities, topp, filter_value, min_topk);
    context->save_for_backward({probabilities, last_kept});
    context->saved_data["filter_value"] = rounded(filter_value, probabilities.scalar_type());
    context->mark_non_differentiable({last_kept});
    return {filtered, last_kept};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    check_storage("top_p_logits", "probabilities", saved[0]);
    check_storage("top_p_logits", "an upstream gradient", grads[0]);
    const double filter_value = context->saved_data["filter_value"].toDouble();
    const bool empty = TORCH_GUARD_OR_FALSE(saved[0].sym_size(-1).sym_eq(0));
    return {empty ? grads[0] : gradient_composite(saved[0], saved[1], filter_value, grads[0]),
            Tensor(), Tensor(), Tensor()};
  }
};

Outputs record(const Tensor& probabilities, double topp, double filter_value,
               std::optional<int64_t> min_topk) {
  if (!probabilities.requires_grad()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return dispatch(probabilities, topp, filter_value, min_topk);
  }
  const variable_list outputs = TopP::apply(probabilities, topp, filter_value, min_topk);
  return {outputs[0], outputs[1]};
}

Tensor filter_rows(const Tensor& probabilities, double topp, double filter_value,
                   std::optional<int64_t> min_topk) {
  if (!needs_composite_derivative(probabilities)) {
    return std::get<0>(dispatch(probabilities, topp, filter_value, min_topk));
  }
  const Tensor last_kept =
      std::get<1>(dispatch(probabilities.detach(), topp, filter_value, min_topk));
  if (probabilities.sym_size(-1) == 0) return probabilities.clone();
  return filtered_composite(probabilities, last_kept,
                            rounded(filter_value, probabilities.scalar_type()));
}

}  // namespace
}  // namespace sampling

at::Tensor top_p_logits(const at::Tensor& logits, double topp, double filter_value,
                        std::optional<int64_t> min_topk) {
  TORCH_CHECK_VALUE(!std::isnan(topp),
                    "top_p_logits: needs a number for topp, got NaN; pass 0 to filter nothing");
  check_storage("top_p_logits", "probabilities", logits);
  if (topp <= 0) return logits.clone();
  if (logits.dim() > 0) return sampling::filter_rows(logits, topp, filter_value, min_topk);
  return sampling::filter_rows(logits.unsqueeze(0), topp, filter_value, min_topk).squeeze(0);
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  library.def(
      "_top_p(Tensor probabilities, float topp, float filter_value, int? min_topk) -> "
      "(Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("_top_p", c10::DispatchKey::CompositeExplicitAutograd, sampling::run);
  library.impl("_top_p", c10::DispatchKey::Meta, sampling::run_fake);
  library.impl("_top_p", c10::DispatchKey::Autograd, sampling::record);

  library.def(
      "top_p_logits(Tensor logits, float topp=0.9, float filter_value=0., int? min_topk=1) -> "
      "Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("top_p_logits", c10::DispatchKey::CompositeImplicitAutograd, top_p_logits);
}

}  // namespace assay
