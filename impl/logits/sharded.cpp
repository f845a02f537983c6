#include "assay/logits/sharded.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "assay/logits/parts.h"
#include "assay/logits/request.h"

namespace assay {
namespace {

using at::Tensor;
using logits::Request;
using logits::RowsInParts;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kName = "token_stats of sharded logits";

struct ShardedStats : torch::autograd::Function<ShardedStats> {
  static variable_list forward(AutogradContext* context, const Tensor& part, const Request& request,
                               const VocabularyShard& shard) {
    const RowsInParts rows(request, shard.vocabulary);
    const auto [stats, summaries] =
        rows.merge(all_gather(rows.summarize(part, shard.first), shard.group));
    context->save_for_backward({part, request.labels, summaries});
    context->saved_data["first"] = shard.first;
    context->saved_data["vocabulary"] = shard.vocabulary;
    context->saved_data["settings"] = request.settings();
    if (request.inplace_backward) context->saved_data["owner"] = shard.owner;
    context->set_materialize_grads(false);
    if (!request.labels.defined()) return {stats.entropy};
    return {stats.entropy, stats.logprobs};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    logits::refuse_second_derivative(kName);
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    Request request = Request::from(data["settings"], saved[0], saved[1]);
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

}  // namespace

std::tuple<Tensor, Tensor> sharded_token_stats(const VocabularyShard& shard, const Tensor& labels,
                                               double temperature,
                                               std::optional<int64_t> ignore_index,
                                               std::optional<at::ScalarType> dtype,
                                               bool inplace_backward) {
  const Tensor& part = shard.logits;
  TORCH_CHECK(part.dim() > 0 && shard.vocabulary > 0, kName, ": needs a vocabulary, got none");
  TORCH_CHECK(shard.first >= 0 && shard.first + part.size(-1) <= shard.vocabulary, kName, ": ",
              part.size(-1), " columns from ", shard.first, " do not fit a vocabulary of ",
              shard.vocabulary);
  Request request = logits::request_for(kName, part, dtype);
  request.scale = logits::scale_of(kName, temperature);
  request.with_entropy = true;
  request.inplace_backward = inplace_backward;
  if (labels.defined()) logits::add_labels(kName, request, labels, ignore_index);
  logits::check_labels(kName, request, shard.vocabulary);
  const variable_list results = ShardedStats::apply(part, request, shard);
  return {labels.defined() ? results[1] : Tensor(), results[0]};
}

}  // namespace assay
