// token_stats_from_hidden, and the operators assay::_hidden_stats and its backward pass.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <array>
#include <limits>

#include "assay/logits/head.h"
#include "assay/operator/dispatch.h"

namespace assay::logits {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<Tensor>;
// Log-probs, entropy, summaries, and slopes or else an empty tensor.
using HeadOutputs = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Request request_of(const Tensor& labels, at::ScalarType dtype, double scale,
                   std::optional<int64_t> ignore_index, const MaybeTensor& scales, double gain) {
  return {.labels = labels,
          .dtype = dtype,
          .scale = scale,
          .ignore_index = ignore_index,
          .scales = scales.value_or(Tensor()),
          .gain = gain};
}

Head whole_head(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias) {
  return {hidden, weight, bias.value_or(Tensor()), weight.size(0)};
}

HeadOutputs allocate_head_outputs(const Tensor& hidden, const Tensor& /*weight*/,
                                  const MaybeTensor& /*bias*/, const Tensor& labels,
                                  at::ScalarType dtype, double /*scale*/,
                                  std::optional<int64_t> /*ignore_index*/,
                                  const MaybeTensor& /*scales*/, double /*gain*/,
                                  int64_t /*unmasked*/, bool with_slopes) {
  const at::ScalarType wide = Request{hidden, {}, dtype}.accumulation_dtype();
  return {hidden.new_empty_symint(labels.sym_sizes(), dtype),
          hidden.new_empty_symint(labels.sym_sizes(), dtype),
          hidden.new_empty_symint({hidden.sym_size(0), 3}, wide),
          with_slopes ? hidden.new_empty_symint(hidden.sym_sizes(), wide)
                      : hidden.new_empty({0}, wide)};
}

HeadOutputs run_head_forward(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                             const Tensor& labels, at::ScalarType dtype, double scale,
                             std::optional<int64_t> ignore_index, const MaybeTensor& scales,
                             double gain, int64_t unmasked, bool with_slopes) {
  const Request request = request_of(labels, dtype, scale, ignore_index, scales, gain);

  const auto [stats, summaries, slopes] =
      summarize_head(whole_head(hidden, weight, bias), request, unmasked, with_slopes);
  return {stats.logprobs, stats.entropy, summaries,
          with_slopes ? slopes : summaries.new_empty({0})};
}

// The hidden states' gradient, where only the log-probs have one.
Tensor along_slopes(const Tensor& slopes, Tensor upstream, const Request& request,
                    const c10::SymInt& vocabulary) {
  const Tensor& labels = request.labels;
  const Tensor is_bad = labels.clamp(0).clamp_max(vocabulary - 1) != labels;
  upstream = upstream.masked_fill(is_bad, std::numeric_limits<double>::quiet_NaN());
  const Tensor grad = slopes * upstream.unsqueeze(1);
  if (request.ignore_index) grad.masked_fill_((labels == *request.ignore_index).unsqueeze(1), 0);
  if (request.scales.defined()) grad.masked_fill_((request.scales == 0).unsqueeze(1), 0);
  return grad;
}

HeadGradients allocate_backward(const Tensor& hidden, const Tensor& weight,
                                const MaybeTensor& /*bias*/, const Tensor& /*labels*/,
                                const Tensor& /*summaries*/, int64_t /*unmasked*/,
                                const MaybeTensor& /*grad_logprobs*/,
                                const MaybeTensor& /*grad_entropy*/, at::ScalarType /*dtype*/,
                                double /*scale*/, std::optional<int64_t> /*ignore_index*/,
                                const MaybeTensor& /*scales*/, double /*gain*/,
                                std::array<bool, 3> wanted) {
  return allocate_gradients({hidden, weight}, wanted);
}

HeadGradients run_head_backward(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                                const Tensor& labels, const Tensor& summaries, int64_t unmasked,
                                const MaybeTensor& grad_logprobs, const MaybeTensor& grad_entropy,
                                at::ScalarType dtype, double scale,
                                std::optional<int64_t> ignore_index, const MaybeTensor& scales,
                                double gain, std::array<bool, 3> wanted) {
  return differentiate_head(whole_head(hidden, weight, bias),
                            request_of(labels, dtype, scale, ignore_index, scales, gain), unmasked,
                            {grad_logprobs.value_or(Tensor()), grad_entropy.value_or(Tensor())},
                            summaries, wanted);
}

HeadOutputs dispatch_head_forward(const Tensor& hidden, const Tensor& weight,
                                  const MaybeTensor& bias, const Request& request, int64_t unmasked,
                                  bool with_slopes) {
  static const auto op = find_operator<decltype(run_head_forward)>("assay::_hidden_stats");
  return op.call(hidden, weight, bias, request.labels, request.dtype, request.scale,
                 request.ignore_index, if_defined(request.scales), request.gain, unmasked,
                 with_slopes);
}

struct HiddenStats : torch::autograd::Function<HiddenStats> {
  static variable_list forward(AutogradContext* context, const Tensor& hidden, const Tensor& weight,
                               const MaybeTensor& bias, const Request& request, int64_t unmasked,
                               bool with_slopes) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [logprobs, entropy, summaries, slopes] =
        dispatch_head_forward(hidden, weight, bias, request, unmasked, with_slopes);
    context->save_for_backward({hidden, weight, bias.value_or(Tensor()), request.labels, summaries,
                                request.scales, with_slopes ? slopes : Tensor()});
    context->saved_data["unmasked"] = unmasked;
    context->saved_data["settings"] = request.settings();
    context->set_materialize_grads(false);
    context->mark_non_differentiable({summaries, slopes});
    return {logprobs, entropy, summaries, slopes};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op =
        find_operator<decltype(run_head_backward)>("assay::_hidden_stats_backward");
    if (!grads[0].defined() && !grads[1].defined()) return variable_list(6);
    refuse_second_derivative(kFromHidden);
    const variable_list saved = context->get_saved_variables();
    const Request request = Request::from(context->saved_data["settings"], {}, saved[3], saved[5]);
    const std::array wanted{context->needs_input_grad(0), context->needs_input_grad(1),
                            saved[2].defined() && context->needs_input_grad(2)};
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    variable_list found(6);
    if (saved[6].defined() && !grads[1].defined() && !wanted[1] && !wanted[2]) {
      check_backward(request, {grads[0]});
      found[0] =
          along_slopes(saved[6], grads[0], request, saved[1].sym_size(0)).to(saved[0].dtype());
      return found;
    }
    const auto [hidden, weight, bias] =
        op.call(saved[0], saved[1], if_defined(saved[2]), request.labels, saved[4],
                context->saved_data["unmasked"].toInt(), if_defined(grads[0]), if_defined(grads[1]),
                request.dtype, request.scale, request.ignore_index, if_defined(request.scales),
                request.gain, wanted);
    if (wanted[0]) found[0] = hidden;
    if (wanted[1]) found[1] = weight;
    if (wanted[2]) found[2] = bias;
    return found;
  }
};

HeadOutputs record_head_forward(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                                const Tensor& labels, at::ScalarType dtype, double scale,
                                std::optional<int64_t> ignore_index, const MaybeTensor& scales,
                                double gain, int64_t unmasked, bool with_slopes) {
  const variable_list outputs = HiddenStats::apply(
      hidden, weight, bias, request_of(labels, dtype, scale, ignore_index, scales, gain), unmasked,
      with_slopes);
  return {outputs[0], outputs[1], outputs[2], outputs[3]};
}

}  // namespace
}  // namespace assay::logits

namespace assay {

std::tuple<at::Tensor, at::Tensor> token_stats_from_hidden(
    const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& labels,
    const std::optional<at::Tensor>& bias, double temperature, std::optional<int64_t> ignore_index,
    std::optional<at::ScalarType> dtype, const LogitOptions& options) {
  using namespace logits;
  const auto [head, request] =
      head_request(hidden, weight, labels, bias, temperature, ignore_index, dtype, options);
  TORCH_CHECK(weight.sym_size(0) > 0, kFromHidden, ": needs a vocabulary, got a weight of shape ",
              weight.sym_sizes());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool is_frozen =
      !head.weight.requires_grad() && !(head.bias.defined() && head.bias.requires_grad());
  const auto [logprobs, entropy, summaries, slopes] =
      dispatch_head_forward(head.hidden, head.weight, if_defined(head.bias), request,
                            options.mask.defined() ? count_unmasked(request.scales) : kNoMask,
                            is_frozen && head.hidden.requires_grad() && at::GradMode::is_enabled());
  return {logprobs.view_symint(labels.sym_sizes()), entropy.view_symint(labels.sym_sizes())};
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  using at::Tensor;
  using c10::DispatchKey;
  using logits::MaybeTensor;
  library.def(
      "token_stats_from_hidden(Tensor hidden, Tensor weight, Tensor labels, *, Tensor? bias=None, "
      "float temperature=1.0, int? ignore_index=None, ScalarType? dtype=None, float "
      "logit_scale=1.0, "
      "float? softcap=None, Tensor? temperatures=None, Tensor? mask=None) -> (Tensor, Tensor)",
      +[](const Tensor& hidden, const Tensor& weight, const Tensor& labels, const MaybeTensor& bias,
          double temperature, std::optional<int64_t> ignore_index,
          std::optional<at::ScalarType> dtype, double logit_scale, std::optional<double> softcap,
          const MaybeTensor& temperatures, const MaybeTensor& mask) {
        return token_stats_from_hidden(
            hidden, weight, labels, bias, temperature, ignore_index, dtype,
            {logit_scale, softcap, temperatures.value_or(Tensor()), mask.value_or(Tensor())});
      },
      {at::Tag::pt2_compliant_tag});

  library.def(
      "_hidden_stats(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, ScalarType dtype, "
      "float scale, int? ignore_index, Tensor? scales, float gain, int unmasked, bool with_slopes) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("_hidden_stats", DispatchKey::CompositeExplicitAutograd, logits::run_head_forward);
  library.impl("_hidden_stats", DispatchKey::Meta, logits::allocate_head_outputs);
  library.impl("_hidden_stats", DispatchKey::Autograd, logits::record_head_forward);

  library.def(
      "_hidden_stats_backward(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor "
      "summaries, int unmasked, Tensor? grad_logprobs, Tensor? grad_entropy, ScalarType dtype, "
      "float scale, int? "
      "ignore_index, Tensor? scales, float gain, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("_hidden_stats_backward", DispatchKey::CompositeExplicitAutograd,
               logits::run_head_backward);
  library.impl("_hidden_stats_backward", DispatchKey::Meta, logits::allocate_backward);
}

}  // namespace assay
