// The operators assay::_softmax_stats and assay::_softmax_stats_backward: their outputs, their
// choice of kernel, and the autograd that joins them.
#include "assay/logits/softmax_stats.h"

#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <vector>

#include "assay/cuda/kernels.h"
#include "assay/logits/aten_version.h"
#include "assay/logits/kernel.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/chunks.h"
#include "assay/operator/dispatch.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay::logits {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<Tensor>;
using Outputs = std::tuple<Tensor, Tensor, Tensor>;  // Log-probs, entropy and summaries.

// "[0, 7]", for the first true element.
std::string first_position(const Tensor& mask) {
  const Tensor position = mask.nonzero()[0].contiguous();
  return c10::str(at::IntArrayRef(position.const_data_ptr<int64_t>(), position.numel()));
}

void check_distributions(const Tensor& entropy) {
  const Tensor invalid = entropy.isnan();
  TORCH_CHECK_VALUE(!invalid.any().item<bool>(),
                    "get_category_distribution_entropy: the logits at ", first_position(invalid),
                    " are not a distribution: they have a NaN, a +inf, or only -inf");
}

// The same checks for torch.func, whose tensors have no memory to read and may be batched.
void check_composite(const Request& request, const Stats& stats) {
  const auto all = [](const Tensor& mask) { return at::_is_all_true(mask).item<bool>(); };
  if (const Tensor& labels = request.labels; labels.defined()) {
    const int64_t vocabulary = request.logits.size(-1);
    Tensor valid = (labels >= 0) & (labels < vocabulary);
    if (request.ignore_index) valid = valid | (labels == *request.ignore_index);
    if (request.scales.defined()) {
      TORCH_CHECK_VALUE(all(~request.scales.isnan()), "token_stats: a temperature is out of range");
      valid = valid | (request.scales == 0);
    }
    TORCH_CHECK(all(valid), request.with_entropy ? "token_stats" : "logprobs_from_logits",
                ": a label is outside a vocabulary of ", vocabulary,
                "; pass ignore_index= to skip padding");
  }
  TORCH_CHECK_VALUE(!request.refuse_nan || all(~stats.entropy.isnan()),
                    "get_category_distribution_entropy: some logits are not a distribution: they "
                    "have a NaN, a +inf, or only -inf");
}

// A value for each row, as the kernels read them. The operators can be called directly, so this
// does not trust the shape.
Tensor per_row(const MaybeTensor& values, const Tensor& logits, at::ScalarType dtype) {
  if (!values || !values->defined()) return {};
  TORCH_CHECK(values->device() == logits.device() &&
                  values->sizes() == logits.sizes().slice(0, logits.dim() - 1),
              "_softmax_stats: needs a value for each row of ", logits.sizes(), " on ",
              logits.device(), ", got ", values->sizes(), " on ", values->device());
  check_storage("_softmax_stats", "each row's values", *values);
  // The dispatcher spells out these two lazy kinds of tensor, but not every call comes through it.
  if (values->_is_zerotensor()) return at::zeros(values->sizes(), logits.options().dtype(dtype));
  return values->resolve_neg().to(dtype).contiguous();
}

// The kernels accumulate narrower logits in float32, which is not enough for a float64 result.
bool use_kernel(const Request& request) {
  return use_tuned_kernel(request.logits) &&
         (request.dtype != at::kDouble || request.logits.scalar_type() == at::kDouble);
}

Inputs kernel_inputs(Request& request) {
  return {rows_of(request.logits),
          static_cast<const int64_t*>(data_or_null(request.labels)),
          request.ignore_index.has_value(),
          request.ignore_index.value_or(0),
          request.scale,
          static_cast<const double*>(data_or_null(request.scales)),
          request.gain,
          request.first,
          request.vocabulary};
}

void launch(const ForwardArgs& args, const Tensor& logits) {
  if (logits.is_cpu()) return forward_cpu(args);
  const cuda::Kernels& kernels = kernels_for(logits.device());
  const Tensor workspace = workspace_on(logits.device(), kernels.logits_workspace_bytes(args));
  kernels.logits_forward(args, workspace.mutable_data_ptr(), current_stream(logits.device()));
}

void launch(const BackwardArgs& args, const Tensor& logits) {
  if (logits.is_cpu()) return backward_cpu(args);
  kernels_for(logits.device()).logits_backward(args, current_stream(logits.device()));
}

// A result that is not wanted is an empty tensor. This is the fake kernel too.
Outputs allocate_outputs(const Tensor& logits, const MaybeTensor& labels, at::ScalarType dtype,
                         double /*scale*/, std::optional<int64_t> /*ignore_index*/,
                         bool with_entropy, bool /*refuse_nan*/, bool /*inplace_backward*/,
                         const MaybeTensor& /*scales*/, double /*gain*/) {
  TORCH_CHECK(logits.dim() > 0, "_softmax_stats: needs logits of one dimension or more");
  std::vector<c10::SymInt> shape = logits.sym_sizes().vec();
  shape.back() = 3;
  const auto result = [&](bool wanted) {
    const auto rows = c10::SymIntArrayRef(shape).slice(0, shape.size() - 1);
    return wanted ? logits.new_empty_symint(rows, dtype) : logits.new_empty({0}, dtype);
  };
  return {result(labels && labels->defined()), result(with_entropy),
          logits.new_empty_symint(shape, Request{logits, {}, dtype}.accumulation_dtype())};
}

Outputs run_forward(const Tensor& logits, const MaybeTensor& labels, at::ScalarType dtype,
                    double scale, std::optional<int64_t> ignore_index, bool with_entropy,
                    bool refuse_nan, bool inplace_backward, const MaybeTensor& scales,
                    double gain) {
  check_storage("_softmax_stats", "logits", logits);
  const c10::DeviceGuard device(logits.device());
  Outputs outputs = allocate_outputs(logits, labels, dtype, scale, ignore_index, with_entropy,
                                     refuse_nan, inplace_backward, scales, gain);
  const auto& [logprobs, entropy, summaries] = outputs;
  Request request{logits,      per_row(labels, logits, at::kLong), dtype, scale, ignore_index,
                  with_entropy};
  request.scales = per_row(scales, logits, at::kDouble);
  request.gain = gain;
  check_rows(with_entropy ? "token_stats" : "logprobs_from_logits", request, logits.size(-1));

  if (logits.numel() == 0) {
    for (const Tensor& output : {logprobs, entropy, summaries}) output.zero_();
  } else if (use_kernel(request)) {
    launch(ForwardArgs{kernel_inputs(request), kernel_dtype(dtype),
                       request.labels.defined() ? logprobs.mutable_data_ptr() : nullptr,
                       with_entropy ? entropy.mutable_data_ptr() : nullptr,
                       summaries.mutable_data_ptr()},
           logits);
  } else {
    forward_aten(request, {logprobs, entropy}, summaries);
  }
  if (logits.is_cpu() && refuse_nan) check_distributions(entropy);
  return outputs;
}

Tensor allocate_gradient(const Tensor& logits, const MaybeTensor& /*labels*/,
                         const Tensor& /*summaries*/, const MaybeTensor& /*grad_logprobs*/,
                         const MaybeTensor& /*grad_entropy*/, at::ScalarType /*dtype*/,
                         double /*scale*/, std::optional<int64_t> /*ignore_index*/,
                         const MaybeTensor& /*scales*/, double /*gain*/) {
  return logits.new_empty_symint(logits.sym_sizes());
}

Tensor write_gradient(Request request, const Stats& seeds, const Tensor& summaries,
                      Tensor grad_logits) {
  const Tensor logits = request.logits = request.logits.resolve_neg();
  const at::ScalarType dtype = request.dtype;
  if (logits.numel() == 0) return grad_logits;

  const Stats grads{per_row(seeds.logprobs, logits, dtype), per_row(seeds.entropy, logits, dtype)};
  request.labels = per_row(request.labels, logits, at::kLong);
  request.scales = per_row(request.scales, logits, at::kDouble);
  const Tensor saved = summaries.contiguous();
  TORCH_CHECK(request.labels.defined() == grads.logprobs.defined() &&
                  saved.numel() == logits.numel() / logits.size(-1) * 3 &&
                  saved.scalar_type() == request.accumulation_dtype() &&
                  saved.device() == logits.device(),
              "_softmax_stats_backward: needs the summaries of these logits, and labels exactly "
              "when there is a gradient of log-probs");
  if (use_kernel(request)) {
    launch(BackwardArgs{kernel_inputs(request), saved.const_data_ptr(), kernel_dtype(dtype),
                        data_or_null(grads.logprobs), data_or_null(grads.entropy),
                        grad_logits.mutable_data_ptr(), request.skips_label},
           logits);
  } else {
    backward_aten(request, grads, saved, grad_logits);
  }
  return grad_logits;
}

Tensor run_backward(const Tensor& logits, const MaybeTensor& labels, const Tensor& summaries,
                    const MaybeTensor& grad_logprobs, const MaybeTensor& grad_entropy,
                    at::ScalarType dtype, double scale, std::optional<int64_t> ignore_index,
                    const MaybeTensor& scales, double gain) {
  return differentiate({.logits = logits,
                        .labels = labels.value_or(Tensor()),
                        .dtype = dtype,
                        .scale = scale,
                        .ignore_index = ignore_index,
                        .scales = scales.value_or(Tensor()),
                        .gain = gain},
                       {grad_logprobs.value_or(Tensor()), grad_entropy.value_or(Tensor())},
                       summaries);
}

Outputs dispatch_forward(const Request& request) {
  static const auto op = find_operator<decltype(run_forward)>("assay::_softmax_stats");
  return op.call(request.logits, if_defined(request.labels), request.dtype, request.scale,
                 request.ignore_index, request.with_entropy, request.refuse_nan,
                 request.inplace_backward, if_defined(request.scales), request.gain);
}

struct SoftmaxStats : torch::autograd::Function<SoftmaxStats> {
  // `logits` repeats request.logits, because autograd sees only tensors that are arguments.
  static variable_list forward(AutogradContext* context, const Tensor& logits,
                               const Request& request) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [logprobs, entropy, summaries] = dispatch_forward(request);
    context->save_for_backward({logits, request.labels, summaries, request.scales});
    context->saved_data["settings"] = request.settings();
    context->set_materialize_grads(false);
    variable_list constant{summaries};
    if (!request.labels.defined()) constant.push_back(logprobs);
    if (!request.with_entropy) constant.push_back(entropy);
    context->mark_non_differentiable(constant);
    return {logprobs, entropy, summaries};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    static const auto op = find_operator<decltype(run_backward)>("assay::_softmax_stats_backward");
    const Stats grads{grad_outputs[0], grad_outputs[1]};
    if (!grads.logprobs.defined() && !grads.entropy.defined()) return {Tensor(), Tensor()};
    const variable_list saved = context->get_saved_variables();
    const Request request = Request::from(context->saved_data["settings"], saved[0],
                                          grads.logprobs.defined() ? saved[1] : Tensor(), saved[3]);
    check_backward(request, grads);
    // Gradients are recorded here only under create_graph=True.
    if (at::GradMode::is_enabled() && request.logits.sym_size(-1) > 0) {
      return {backward_composite(request, grads), Tensor()};
    }
    // A compiler plans its own memory, and its tensors have none to write.
    if (request.inplace_backward && may_overwrite(request.logits) &&
        !at::areAnyOptionalTensorSubclassLike(
            {request.logits, if_defined(grads.logprobs), if_defined(grads.entropy)})) {
      return {differentiate(request, grads, saved[2]), Tensor()};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return {op.call(request.logits, if_defined(request.labels), saved[2],
                    if_defined(grads.logprobs), if_defined(grads.entropy), request.dtype,
                    request.scale, request.ignore_index, if_defined(request.scales), request.gain),
            Tensor()};
  }
};

Outputs record_forward(const Tensor& logits, const MaybeTensor& labels, at::ScalarType dtype,
                       double scale, std::optional<int64_t> ignore_index, bool with_entropy,
                       bool refuse_nan, bool inplace_backward, const MaybeTensor& scales,
                       double gain) {
  const variable_list outputs = SoftmaxStats::apply(
      logits, Request{logits, labels.value_or(Tensor()), dtype, scale, ignore_index, with_entropy,
                      refuse_nan, inplace_backward, scales.value_or(Tensor()), gain});
  return {outputs[0], outputs[1], outputs[2]};
}

}  // namespace

Stats softmax_stats(const Request& request) {
  if (needs_composite_derivative(request.logits) && request.logits.sym_size(-1) > 0) {
    Stats stats = forward_composite(request);
    if (request.logits.is_cpu()) check_composite(request, stats);
    return stats;
  }
  auto [logprobs, entropy, summaries] = dispatch_forward(request);
  return {std::move(logprobs), std::move(entropy)};
}

Tensor summarize(const Request& request) {
  return std::get<2>(run_forward(request.logits.resolve_neg(), std::nullopt, request.dtype,
                                 request.scale, std::nullopt, request.with_entropy, false, false,
                                 if_defined(request.scales), request.gain));
}

Tensor summarize_part(Request request) {
  const Tensor part = request.logits = request.logits.resolve_neg();
  request.with_entropy = true;
  if (part.numel() == 0 || !use_kernel(request))
    return with_label_logits(request, summarize(request));

  check_storage("_softmax_stats", "logits", part);
  const c10::DeviceGuard device(part.device());
  request.labels = per_row(request.labels, part, at::kLong);
  request.scales = per_row(request.scales, part, at::kDouble);
  std::vector<int64_t> shape = part.sizes().vec();
  shape.back() = 4;
  Tensor summaries = part.new_empty(shape, request.accumulation_dtype());
  launch(ForwardArgs{.in = kernel_inputs(request),
                     .result_dtype = kernel_dtype(request.dtype),
                     .summaries = summaries.mutable_data_ptr()},
         part);
  return summaries;
}

void check_backward(const Request& request, const Stats& grads) {
  constexpr const char* kName = "the backward pass of log-probs or entropy";
  check_storage(kName, "logits", request.logits);
  check_storage(kName, "labels", request.labels);
  check_storage(kName, "an upstream gradient", grads.logprobs);
  check_storage(kName, "an upstream gradient", grads.entropy);
}

bool may_overwrite(const Tensor& logits) {
  return is_in_memory(logits) && !logits.is_neg() && logits.is_contiguous() &&
         logits.nbytes() == logits.storage().nbytes();
}

Tensor differentiate(const Request& request, const Stats& grads, const Tensor& summaries) {
  check_backward(request, grads);
  const c10::DeviceGuard device(request.logits.device());
  if (!request.inplace_backward) {
    return write_gradient(request, grads, summaries, output_like(request.logits));
  }
  Tensor logits = request.logits.detach();
  // So that autograd refuses anything else that saved these logits.
  if (!logits.is_inference()) request.logits.unsafeGetTensorImpl()->bump_version();
  if (use_kernel(request)) return write_gradient(request, grads, summaries, logits);

  // The ATen version reads a logit after its gradient is written, so it goes through a buffer.
  const auto column = [&](const Tensor& values) {
    return values.defined() ? values.unsqueeze(-1) : summaries;
  };
  const auto row = [](const Tensor& part, const Tensor& whole) {
    return whole.defined() ? part.squeeze(-1) : Tensor();
  };
  for_each_chunk<6>(
      {logits, summaries, column(request.labels), column(grads.logprobs), column(grads.entropy),
       column(request.scales)},
      [&](const Tensor& chunk, const Tensor& summary, const Tensor& labels,
          const Tensor& grad_logprobs, const Tensor& grad_entropy, const Tensor& scales) {
        Request some = request;
        some.logits = chunk;
        some.labels = row(labels, request.labels);
        some.scales = row(scales, request.scales);
        const Stats seeds{row(grad_logprobs, grads.logprobs), row(grad_entropy, grads.entropy)};
        chunk.copy_(write_gradient(some, seeds, summary, output_like(chunk)));
      });
  return logits;
}

void check_rows(const char* name, const Request& request, int64_t vocabulary) {
  // Elsewhere, looking at the values would cost a synchronisation.
  if (!request.labels.defined() || !request.labels.is_cpu()) return;
  Tensor all = request.labels.to(at::kLong);
  if (const Tensor& scales = request.scales; scales.defined()) {
    TORCH_CHECK_VALUE(!std::isnan(scales.sum().item<double>()), name,
                      ": temperature must be positive, from 1e-20 to 1e20, but that at ",
                      first_position(scales.isnan()), " is not");
    all = all.masked_fill(scales == 0, 0);
  }
  all = all.contiguous();
  const auto* labels = all.const_data_ptr<int64_t>();
  for (int64_t row = 0, rows = all.numel(); row < rows; ++row) {
    const int64_t label = labels[row];
    TORCH_CHECK((label >= 0 && label < vocabulary) || label == request.ignore_index, name,
                ": label ", label, " at ", first_position(all == label),
                " is outside a vocabulary of ", vocabulary,
                label < 0 ? c10::str("; pass ignore_index=", label, " to skip padding") : "");
  }
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  library.def(
      "_softmax_stats(Tensor logits, Tensor? labels, ScalarType dtype, float scale, "
      "int? ignore_index, bool with_entropy, bool refuse_nan, bool inplace_backward=False, "
      "Tensor? scales=None, float gain=0.0) -> (Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("_softmax_stats", c10::DispatchKey::CompositeExplicitAutograd, run_forward);
  library.impl("_softmax_stats", c10::DispatchKey::Meta, allocate_outputs);
  library.impl("_softmax_stats", c10::DispatchKey::Autograd, record_forward);

  library.def(
      "_softmax_stats_backward(Tensor logits, Tensor? labels, Tensor summaries, "
      "Tensor? grad_logprobs, Tensor? grad_entropy, ScalarType dtype, float scale, "
      "int? ignore_index, Tensor? scales=None, float gain=0.0) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("_softmax_stats_backward", c10::DispatchKey::CompositeExplicitAutograd,
               run_backward);
  library.impl("_softmax_stats_backward", c10::DispatchKey::Meta, allocate_gradient);
}

}  // namespace assay::logits
