// token_stats_from_hidden, and the operators assay::_hidden_stats and its backward pass.
#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <vector>

#include "assay/logits/logits.h"
#include "assay/logits/parts.h"
#include "assay/logits/request.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/dispatch.h"
#include "assay/operator/storage.h"

namespace assay::logits {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

constexpr const char* kName = "token_stats_from_hidden";

void check_storages(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                    const Tensor& labels) {
  check_storage(kName, "hidden states", hidden);
  check_storage(kName, "a weight", weight);
  check_storage(kName, "a bias", bias.value_or(Tensor()));
  check_storage(kName, "labels", labels);
}

// The logits of all rows, some columns at a time. Parts of the vocabulary, and not of the rows, so
// that the weight is read once and each part of its gradient is finished at once.
class Projection {
 public:
  Projection(Tensor hidden, Tensor weight, const MaybeTensor& bias)
      : hidden_(std::move(hidden)), weight_(std::move(weight)), bias_(bias.value_or(Tensor())) {}

  // Calls body(logits, first column). The logits are the body's to overwrite.
  template <typename Body>
  void for_each_part(const Body& body) const {
    const int64_t rows = hidden_.size(0), vocabulary = weight_.size(0), step = width();
    const Tensor buffer = hidden_.new_empty({rows * step});
    for (int64_t first = 0; first < vocabulary; first += step) {
      const int64_t count = std::min(step, vocabulary - first);
      Tensor part = buffer.narrow(0, 0, rows * count).view({rows, count});
      const Tensor columns = weight_.narrow(0, first, count).t();
      if (!bias_.defined()) {
        at::mm_out(part, hidden_, columns);
      } else if (part.is_cpu() && part.element_size() > 2) {
        // BLAS would add each block of the width to the bias, and round at its size every time.
        at::mm_out(part, hidden_, columns).add_(bias_.narrow(0, first, count));
      } else {
        at::addmm_out(part, bias_.narrow(0, first, count), hidden_, columns);
      }
      body(part, first);
    }
  }

 private:
  // A CPU wants a part in its cache, and an accelerator wants few launches.
  int64_t width() const {
    constexpr int64_t kTile = 256, kFewestParts = 32;
    const int64_t elements = hidden_.is_cpu() ? int64_t{1} << 21 : int64_t{1} << 26;
    const int64_t most =
        std::min(elements / std::max<int64_t>(1, hidden_.size(0)), weight_.size(0) / kFewestParts);
    return std::min(weight_.size(0), std::max(kTile, most / kTile * kTile));
  }

  Tensor hidden_, weight_, bias_;
};

Three allocate_outputs(const Tensor& hidden, const Tensor& /*weight*/, const MaybeTensor& /*bias*/,
                       const Tensor& labels, at::ScalarType dtype, double /*scale*/,
                       std::optional<int64_t> /*ignore_index*/) {
  const at::ScalarType wide = Request{hidden, {}, dtype}.accumulation_dtype();
  return {hidden.new_empty_symint(labels.sym_sizes(), dtype),
          hidden.new_empty_symint(labels.sym_sizes(), dtype),
          hidden.new_empty_symint({hidden.sym_size(0), 3}, wide)};
}

Three run_forward(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                  const Tensor& labels, at::ScalarType dtype, double scale,
                  std::optional<int64_t> ignore_index) {
  check_storages(hidden, weight, bias, labels);
  const Request request{{}, labels, dtype, scale, ignore_index, true};
  check_labels(kName, request, weight.size(0));
  const RowsInParts rows(request, weight.size(0));
  std::vector<Tensor> parts;
  Projection(hidden, weight, bias).for_each_part([&](const Tensor& part, int64_t first) {
    parts.push_back(rows.summarize(part, first));
  });
  const auto [stats, summaries] = rows.merge(at::stack(parts));
  return {stats.logprobs.contiguous(), stats.entropy.contiguous(), summaries};
}

// A gradient that is not wanted is an empty tensor.
Three allocate_gradients(const Tensor& hidden, const Tensor& weight, const MaybeTensor& /*bias*/,
                         const Tensor& /*labels*/, const Tensor& /*summaries*/,
                         const MaybeTensor& /*grad_logprobs*/, const MaybeTensor& /*grad_entropy*/,
                         at::ScalarType /*dtype*/, double /*scale*/,
                         std::optional<int64_t> /*ignore_index*/, std::array<bool, 3> wanted) {
  const auto make = [&](bool is_wanted, c10::SymIntArrayRef shape) {
    return is_wanted ? hidden.new_empty_symint(shape) : hidden.new_empty({0});
  };
  return {make(wanted[0], hidden.sym_sizes()), make(wanted[1], weight.sym_sizes()),
          make(wanted[2], weight.sym_sizes().slice(0, 1))};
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

// out = grad' hidden. In 16 bits, the result's own rounding outweighs that of the sum.
void sum_over_rows(Tensor out, const Tensor& grad, const Tensor& hidden) {
  const bool is_cheap = out.is_cpu() && out.scalar_type() == at::kFloat;
  const int64_t run = out.element_size() < 4 ? hidden.size(0)
                      : is_cheap             ? kRun
                                             : std::max(kRun, hidden.size(1));
  at::mm_out(out, grad.slice(0, 0, run).t(), hidden.slice(0, 0, run));
  add_in_runs(out, grad.slice(0, run).t(), hidden.slice(0, run), run);
}

// sum += grad weight, with no rounding to 16 bits on the way. A CPU has no such product of its own.
void add_product(Tensor& sum, const Tensor& grad, const Tensor& weight) {
  const at::ScalarType wide = sum.scalar_type();
  if (grad.scalar_type() != wide && has_kernels(sum.device().type())) {
    at::addmm_out(sum, sum, grad, weight, wide);
  } else {
    add_in_runs(sum, grad.to(wide), weight.to(wide), std::max(kRun, weight.size(1)));
  }
}

Three run_backward(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                   const Tensor& labels, const Tensor& summaries, const MaybeTensor& grad_logprobs,
                   const MaybeTensor& grad_entropy, at::ScalarType dtype, double scale,
                   std::optional<int64_t> ignore_index, std::array<bool, 3> wanted) {
  check_storages(hidden, weight, bias, labels);
  auto [grad_hidden, grad_weight, grad_bias] =
      allocate_gradients(hidden, weight, bias, labels, summaries, grad_logprobs, grad_entropy,
                         dtype, scale, ignore_index, wanted);
  const bool narrow = hidden.element_size() < 4;
  Tensor sum = narrow ? at::zeros_like(grad_hidden, at::kFloat) : grad_hidden.zero_();
  const RowsInParts rows({.labels = labels,
                          .dtype = dtype,
                          .scale = scale,
                          .ignore_index = ignore_index,
                          .inplace_backward = true},
                         weight.size(0));
  const Stats seeds{grad_logprobs.value_or(Tensor()), grad_entropy.value_or(Tensor())};
  Projection(hidden, weight, bias).for_each_part([&](const Tensor& part, int64_t first) {
    const Tensor grad = rows.differentiate(part, first, seeds, summaries);
    const auto own = [&](const Tensor& whole) { return whole.narrow(0, first, part.size(1)); };
    if (wanted[0]) add_product(sum, grad, own(weight));
    if (wanted[1]) sum_over_rows(own(grad_weight), grad, hidden);
    if (wanted[2]) own(grad_bias).copy_(grad.sum(0));
  });
  if (narrow) grad_hidden.copy_(sum);
  return {grad_hidden, grad_weight, grad_bias};
}

Three dispatch_forward(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                       const Request& request) {
  static const auto op = find_operator<decltype(run_forward)>("assay::_hidden_stats");
  return op.call(hidden, weight, bias, request.labels, request.dtype, request.scale,
                 request.ignore_index);
}

struct HiddenStats : torch::autograd::Function<HiddenStats> {
  static variable_list forward(AutogradContext* context, const Tensor& hidden, const Tensor& weight,
                               const MaybeTensor& bias, const Request& request) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [logprobs, entropy, summaries] = dispatch_forward(hidden, weight, bias, request);
    context->save_for_backward(
        {hidden, weight, bias.value_or(Tensor()), request.labels, summaries});
    context->saved_data["settings"] = request.settings();
    context->set_materialize_grads(false);
    context->mark_non_differentiable({summaries});
    return {logprobs, entropy, summaries};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op = find_operator<decltype(run_backward)>("assay::_hidden_stats_backward");
    if (!grads[0].defined() && !grads[1].defined()) return variable_list(4);
    refuse_second_derivative(kName);
    const variable_list saved = context->get_saved_variables();
    const Request request = Request::from(context->saved_data["settings"], {}, saved[3]);
    const std::array wanted{context->needs_input_grad(0), context->needs_input_grad(1),
                            saved[2].defined() && context->needs_input_grad(2)};
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto [hidden, weight, bias] = op.call(
        saved[0], saved[1], if_defined(saved[2]), request.labels, saved[4], if_defined(grads[0]),
        if_defined(grads[1]), request.dtype, request.scale, request.ignore_index, wanted);
    return {wanted[0] ? hidden : Tensor(), wanted[1] ? weight : Tensor(),
            wanted[2] ? bias : Tensor(), Tensor()};
  }
};

Three record_forward(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias,
                     const Tensor& labels, at::ScalarType dtype, double scale,
                     std::optional<int64_t> ignore_index) {
  const variable_list outputs =
      HiddenStats::apply(hidden, weight, bias, Request{{}, labels, dtype, scale, ignore_index});
  return {outputs[0], outputs[1], outputs[2]};
}

// As `linear` would cast it.
Tensor under_autocast(const Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device))
    return tensor;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

void check_fits(const char* what, const Tensor& tensor, const Tensor& hidden,
                c10::SymIntArrayRef shape) {
  TORCH_CHECK(tensor.sym_sizes() == shape && tensor.scalar_type() == hidden.scalar_type() &&
                  tensor.device() == hidden.device(),
              kName, ": needs a ", what, " of shape ", shape, " in ", hidden.scalar_type(), " on ",
              hidden.device(), ", got ", tensor.sym_sizes(), " in ", tensor.scalar_type(), " on ",
              tensor.device());
}

}  // namespace
}  // namespace assay::logits

namespace assay {

std::tuple<at::Tensor, at::Tensor> token_stats_from_hidden(
    const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& labels,
    const std::optional<at::Tensor>& bias, double temperature, std::optional<int64_t> ignore_index,
    std::optional<at::ScalarType> dtype) {
  using namespace logits;
  TORCH_CHECK(hidden.dim() > 0 && weight.dim() == 2 && weight.sym_size(0) > 0, kName,
              ": needs hidden states and a weight of shape [vocabulary, width], got ",
              hidden.sym_sizes(), " and ", weight.sym_sizes());
  check_storages(hidden, weight, bias, labels);
  const Tensor states = under_autocast(hidden), matrix = under_autocast(weight);
  const MaybeTensor offsets =
      bias && bias->defined() ? MaybeTensor(under_autocast(*bias)) : std::nullopt;
  check_fits("weight", matrix, states, {weight.sym_size(0), hidden.sym_size(-1)});
  if (offsets) check_fits("bias", *offsets, states, {weight.sym_size(0)});
  Request request = request_for(kName, states, dtype);
  request.scale = scale_of(kName, temperature);
  add_labels(kName, request, labels, ignore_index);
  request.labels = labels.flatten();

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor rows = states.reshape_symint({labels.sym_numel(), hidden.sym_size(-1)});
  const auto [logprobs, entropy, summaries] = dispatch_forward(rows, matrix, offsets, request);
  return {logprobs.view_symint(labels.sym_sizes()), entropy.view_symint(labels.sym_sizes())};
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  using c10::DispatchKey;
  library.def(
      "token_stats_from_hidden(Tensor hidden, Tensor weight, Tensor labels, *, Tensor? bias=None, "
      "float temperature=1.0, int? ignore_index=None, ScalarType? dtype=None) -> (Tensor, Tensor)",
      token_stats_from_hidden, {at::Tag::pt2_compliant_tag});

  library.def(
      "_hidden_stats(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, ScalarType dtype, "
      "float scale, int? ignore_index) -> (Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("_hidden_stats", DispatchKey::CompositeExplicitAutograd, logits::run_forward);
  library.impl("_hidden_stats", DispatchKey::Meta, logits::allocate_outputs);
  library.impl("_hidden_stats", DispatchKey::Autograd, logits::record_forward);

  library.def(
      "_hidden_stats_backward(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor "
      "summaries, Tensor? grad_logprobs, Tensor? grad_entropy, ScalarType dtype, float scale, int? "
      "ignore_index, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("_hidden_stats_backward", DispatchKey::CompositeExplicitAutograd,
               logits::run_backward);
  library.impl("_hidden_stats_backward", DispatchKey::Meta, logits::allocate_gradients);
}

}  // namespace assay
