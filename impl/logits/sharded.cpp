#include "assay/logits/sharded.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "assay/logits/head.h"
#include "assay/logits/parts.h"
#include "assay/logits/request.h"
#include "assay/operator/dispatch.h"

namespace assay {
namespace {

using at::Tensor;
using logits::Request;
using logits::RowsInParts;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kSharded = "token_stats of sharded logits";

struct ShardedStats : torch::autograd::Function<ShardedStats> {
  static variable_list forward(AutogradContext* context, const Tensor& part, const Request& request,
                               const VocabularyShard& shard) {
    const RowsInParts rows(request, shard.vocabulary);
    const auto [stats, summaries, label_logits] =
        rows.merge(all_gather(rows.summarize(part, shard.first), shard.group));
    context->save_for_backward({part, request.labels, summaries, request.scales});
    context->saved_data["first"] = shard.first;
    context->saved_data["vocabulary"] = shard.vocabulary;
    context->saved_data["settings"] = request.settings();
    if (request.inplace_backward) context->saved_data["owner"] = shard.owner;
    context->set_materialize_grads(false);
    if (!request.labels.defined()) return {stats.entropy};
    return {stats.entropy, stats.logprobs};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    logits::refuse_second_derivative(kSharded);
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    Request request = Request::from(data["settings"], saved[0], saved[1], saved[3]);
    const logits::Stats seeds{grads.size() > 1 ? grads[1] : Tensor(), grads[0]};
    logits::check_backward(request, seeds);
    request.inplace_backward = request.inplace_backward && logits::may_overwrite(saved[0]);
    if (request.inplace_backward && data["owner"].toTensor().defined()) {
      data["owner"].toTensor().unsafeGetTensorImpl()->bump_version();
    }
    const RowsInParts rows(request, data["vocabulary"].toInt());
    return {rows.differentiate(saved[0], data["first"].toInt(), seeds, saved[2]), Tensor(),
            Tensor()};
  }
};

// Autograd can keep only IValues and such holders.
struct Sharing : torch::CustomClassHolder {
  logits::Head place;  // With no tensors.
  int64_t unmasked = logits::kNoMask;

  logits::Head with(const Tensor& hidden, const Tensor& weight, const Tensor& bias) const {
    return {hidden, weight, bias, place.vocabulary, place.first, place.group};
  }
};

struct ShardedHeadStats : torch::autograd::Function<ShardedHeadStats> {
  static variable_list forward(AutogradContext* context, const Tensor& hidden, const Tensor& weight,
                               const std::optional<Tensor>& optional_bias, const Request& request,
                               const c10::intrusive_ptr<Sharing>& sharing) {
    const Tensor bias = optional_bias.value_or(Tensor());
    const auto [stats, summaries, slopes] =
        summarize_head(sharing->with(hidden, weight, bias), request, sharing->unmasked);
    context->save_for_backward({hidden, weight, bias, request.labels, request.scales, summaries});
    context->saved_data["settings"] = request.settings();
    context->saved_data["sharing"] = c10::IValue::make_capsule(sharing);
    context->set_materialize_grads(false);
    return {stats.logprobs, stats.entropy};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    logits::refuse_second_derivative(logits::kFromHidden);
    const variable_list saved = context->get_saved_variables();
    const Request request = Request::from(context->saved_data["settings"], {}, saved[3], saved[4]);
    const auto sharing =
        c10::static_intrusive_pointer_cast<Sharing>(context->saved_data["sharing"].toCapsule());
    const std::array wanted{context->needs_input_grad(0), context->needs_input_grad(1),
                            saved[2].defined() && context->needs_input_grad(2)};
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto [hidden, weight, bias] =
        differentiate_head(sharing->with(saved[0], saved[1], saved[2]), request, sharing->unmasked,
                           {grads[0], grads[1]}, saved[5], wanted);
    return {wanted[0] ? hidden : Tensor(), wanted[1] ? weight : Tensor(),
            wanted[2] ? bias : Tensor(), Tensor(), Tensor()};
  }
};

}  // namespace

std::tuple<Tensor, Tensor> sharded_token_stats_from_hidden(const Tensor& hidden,
                                                           const HeadShard& shard,
                                                           const Tensor& labels, double temperature,
                                                           std::optional<int64_t> ignore_index,
                                                           std::optional<at::ScalarType> dtype,
                                                           const LogitOptions& options) {
  if (world_size(shard.group) == 1 && shard.first == 0 &&
      shard.weight.size(0) == shard.vocabulary) {
    return token_stats_from_hidden(hidden, shard.weight, labels, shard.bias, temperature,
                                   ignore_index, dtype, options);
  }
  const auto [head, request] = logits::head_request(hidden, shard.weight, labels, shard.bias,
                                                    temperature, ignore_index, dtype, options);
  TORCH_CHECK(shard.vocabulary > 0 && shard.first >= 0 &&
                  shard.first + head.weight.size(0) <= shard.vocabulary,
              logits::kFromHidden, ": ", head.weight.size(0), " rows from ", shard.first,
              " do not fit a vocabulary of ", shard.vocabulary);
  const auto sharing = c10::make_intrusive<Sharing>();
  sharing->place = {.vocabulary = shard.vocabulary, .first = shard.first, .group = shard.group};
  if (options.mask.defined()) sharing->unmasked = logits::count_unmasked(request.scales);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const variable_list results =
      ShardedHeadStats::apply(head.hidden, head.weight, if_defined(head.bias), request, sharing);
  return {results[0].view(labels.sizes()), results[1].view(labels.sizes())};
}

std::tuple<Tensor, Tensor> sharded_token_stats(const VocabularyShard& shard, const Tensor& labels,
                                               double temperature,
                                               std::optional<int64_t> ignore_index,
                                               std::optional<at::ScalarType> dtype,
                                               bool inplace_backward, const LogitOptions& options) {
  const Tensor& part = shard.logits;
  TORCH_CHECK(part.dim() > 0 && shard.vocabulary > 0, kSharded, ": needs a vocabulary, got none");
  TORCH_CHECK(shard.first >= 0 && shard.first + part.size(-1) <= shard.vocabulary, kSharded, ": ",
              part.size(-1), " columns from ", shard.first, " do not fit a vocabulary of ",
              shard.vocabulary);
  Request request = logits::request_for(kSharded, part, dtype);
  logits::add_options(kSharded, request, temperature, options);
  request.with_entropy = true;
  request.inplace_backward = inplace_backward;
  if (labels.defined()) logits::add_labels(kSharded, request, labels, ignore_index);
  logits::check_rows(kSharded, request, shard.vocabulary);
  const variable_list results = ShardedStats::apply(part, request, shard);
  return {labels.defined() ? results[1] : Tensor(), results[0]};
}

}  // namespace assay
