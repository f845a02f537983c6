#include "assay/logits/head.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <vector>

#include "assay/cuda/kernels.h"
#include "assay/logits/label_logits.h"
#include "assay/logits/logprob_slopes.h"
#include "assay/logits/products.h"
#include "assay/logits/request.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/storage.h"

namespace assay::logits {
namespace {

using at::Tensor;

void check_storages(const Head& head, const Tensor& labels) {
  check_storage(kFromHidden, "hidden states", head.hidden);
  check_storage(kFromHidden, "a weight", head.weight);
  check_storage(kFromHidden, "a bias", head.bias);
  check_storage(kFromHidden, "labels", labels);
}

int64_t count_now(const Tensor& scales) {
  const at::Device device = scales.device();
  const bool is_captured =
      has_kernels(device.type()) && kernels_for(device).is_capturing(current_stream(device));
  return is_captured ? kCaptured : scales.count_nonzero().item<int64_t>();
}

// From all rows to those that are multiplied, and back.
class Selection {
 public:
  Selection(const Tensor& scales, int64_t unmasked) {
    if (unmasked == kTraced) unmasked = count_now(scales);
    if (unmasked == kNoMask || unmasked == scales.numel()) return;
    masked_ = scales == 0;
    if (unmasked == kCaptured) return;
    index_ = masked_.to(at::kByte).argsort(/*stable=*/true, 0).narrow(0, 0, unmasked);
  }

  Tensor take(const Tensor& all) const {
    return index_.defined() && all.defined() ? all.index_select(0, index_) : all;
  }

  Request take(Request request) const {
    request.labels = take(request.labels);
    request.scales = take(request.scales);
    return request;
  }

  // A masked row that stays must be finite, or its zero gradient would spoil the weight's.
  Tensor take_hidden(const Tensor& hidden) const {
    if (index_.defined() || !masked_.defined()) return take(hidden);
    return hidden.masked_fill(masked_.unsqueeze(1), 0);
  }

  Tensor put(const Tensor& some) const {
    if (!index_.defined()) return some.contiguous();
    std::vector<int64_t> shape = some.sizes().vec();
    shape[0] = masked_.numel();
    return some.new_zeros(shape).index_copy_(0, index_, some);
  }

 private:
  Tensor masked_, index_;
};

// `for_each_part` for the selected rows. Far into a soft cap, its slope magnifies a logit's error
// many times, so the logits must be more accurate than `linear` makes them.
void for_each_part_of(const Head& head, const Tensor& hidden, const Request& selected,
                      const std::function<void(const Tensor&, int64_t)>& body) {
  if (selected.gain == 0 || head.weight.size(0) == 0)
    return for_each_part(hidden, head.weight, head.bias, hidden.scalar_type(), body);
  if (hidden.element_size() == 2)
    return for_each_part(hidden, head.weight, head.bias, at::kFloat, body);
  const LabelLogits labels(hidden, head.weight, head.bias,
                           selected.labels.to(at::kLong) - head.first);
  for_each_part(hidden, head.weight, head.bias, hidden.scalar_type(),
                [&](const Tensor& part, int64_t first) {
                  labels.write(part, first);
                  body(part, first);
                });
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
              kFromHidden, ": needs a ", what, " of shape ", shape, " in ", hidden.scalar_type(),
              " on ", hidden.device(), ", got ", tensor.sym_sizes(), " in ", tensor.scalar_type(),
              " on ", tensor.device());
}

}  // namespace

int64_t count_unmasked(const Tensor& scales) {
  return at::isTensorSubclassLike(scales) ? kTraced : count_now(scales);
}

HeadSummary summarize_head(const Head& head, const Request& request, int64_t unmasked,
                           bool with_slopes) {
  check_storages(head, request.labels);
  check_rows(kFromHidden, request, head.vocabulary);
  const Selection selection(request.scales, unmasked);
  const Request selected = selection.take(request);
  const RowsInParts rows(selected, head.vocabulary);
  const Tensor hidden = selection.take_hidden(head.hidden);
  std::vector<Tensor> parts;
  std::optional<LogprobSlopes> slopes;
  if (with_slopes) slopes.emplace(rows, hidden, head.weight);
  for_each_part_of(head, hidden, selected, [&](const Tensor& part, int64_t first) {
    parts.push_back(rows.summarize(part, head.first + first));
    if (slopes) slopes->add(part, first, parts.back());
  });
  if (parts.empty()) parts.push_back(rows.summarize(hidden.narrow(1, 0, 0), head.first));
  Tensor all = at::stack(parts);
  if (world_size(head.group) > 1) all = all_gather(rows.join(all), head.group);
  const RowsInParts::Whole whole = rows.merge(all);
  return {{selection.put(whole.stats.logprobs), selection.put(whole.stats.entropy)},
          selection.put(whole.summaries),
          slopes ? selection.put(slopes->finish(whole)) : Tensor()};
}

HeadGradients allocate_gradients(const Head& head, std::array<bool, 3> wanted) {
  const auto make = [&](bool is_wanted, c10::SymIntArrayRef shape) {
    return is_wanted ? head.hidden.new_empty_symint(shape) : head.hidden.new_empty({0});
  };
  return {make(wanted[0], head.hidden.sym_sizes()), make(wanted[1], head.weight.sym_sizes()),
          make(wanted[2], head.weight.sym_sizes().slice(0, 1))};
}

HeadGradients differentiate_head(const Head& head, const Request& request, int64_t unmasked,
                                 const Stats& grads, const Tensor& summaries,
                                 std::array<bool, 3> wanted) {
  check_storages(head, request.labels);
  const Selection selection(request.scales, unmasked);
  const Tensor hidden = selection.take_hidden(head.hidden), saved = selection.take(summaries);
  const auto seed = [&](const Tensor& grad) {
    return grad.defined() ? selection.take(grad).contiguous() : grad;
  };
  const Stats seeds{seed(grads.logprobs), seed(grads.entropy)};
  Request selected = selection.take(request);
  selected.inplace_backward = true;
  const RowsInParts rows(selected, head.vocabulary);

  auto [grad_hidden, grad_weight, grad_bias] = allocate_gradients({hidden, head.weight}, wanted);
  const bool narrow = hidden.element_size() < 4;
  Tensor sum = narrow ? at::zeros_like(grad_hidden, at::kFloat) : grad_hidden.zero_();
  for_each_part_of(head, hidden, selected, [&](const Tensor& part, int64_t first) {
    const Tensor unrounded = rows.differentiate(part, head.first + first, seeds, saved);
    const Tensor grad = unrounded.to(hidden.scalar_type());
    const auto own = [&](const Tensor& whole) { return whole.narrow(0, first, part.size(1)); };
    if (wanted[0]) add_product(sum, sum.is_cpu() ? unrounded : grad, own(head.weight));
    if (wanted[1]) sum_over_rows(own(grad_weight), grad, hidden);
    if (Tensor out = wanted[2] ? own(grad_bias) : Tensor(); wanted[2]) at::sum_out(out, grad, 0);
  });
  if (wanted[0]) all_reduce_sum(sum, head.group);
  if (narrow) grad_hidden.copy_(sum);
  return {wanted[0] ? selection.put(grad_hidden) : grad_hidden, grad_weight, grad_bias};
}

std::pair<Head, Request> head_request(const Tensor& hidden, const Tensor& weight,
                                      const Tensor& labels, const std::optional<Tensor>& bias,
                                      double temperature, std::optional<int64_t> ignore_index,
                                      std::optional<at::ScalarType> dtype,
                                      const LogitOptions& options) {
  TORCH_CHECK(hidden.dim() > 0 && weight.dim() == 2, kFromHidden,
              ": needs hidden states and a weight of shape [vocabulary, width], got ",
              hidden.sym_sizes(), " and ", weight.sym_sizes());
  Head head{hidden, weight, bias.value_or(Tensor())};
  check_storages(head, labels);
  for (Tensor* tensor : {&head.hidden, &head.weight, &head.bias}) {
    if (tensor->defined()) *tensor = under_autocast(*tensor);
  }
  check_fits("weight", head.weight, head.hidden, {weight.sym_size(0), hidden.sym_size(-1)});
  if (head.bias.defined()) check_fits("bias", head.bias, head.hidden, {weight.sym_size(0)});
  Request request = request_for(kFromHidden, head.hidden, dtype);
  add_labels(kFromHidden, request, labels, ignore_index);
  add_options(kFromHidden, request, temperature, options);
  request.logits = Tensor();
  request.labels = labels.flatten();
  if (request.scales.defined()) request.scales = request.scales.flatten();
  head.hidden = head.hidden.reshape_symint({labels.sym_numel(), hidden.sym_size(-1)});
  return {head, request};
}

}  // namespace assay::logits
