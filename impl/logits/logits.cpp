// The public functions: what each accepts, and how it is phrased as a Request.
#include "assay/logits/logits.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <vector>

#include "assay/logits/softmax_stats.h"
#include "assay/operator/tensors.h"

namespace assay {
namespace {

using at::Tensor;
using logits::Request;

Request request_for(const char* name, const Tensor& logits, std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_kernel_dtype(logits.scalar_type()), name,
                              ": needs logits in float64, float32, bfloat16 or float16, got ",
                              logits.scalar_type());
  TORCH_CHECK_NOT_IMPLEMENTED(logits.layout() == at::kStrided, name, ": needs dense logits, got ",
                              logits.layout());
  const at::ScalarType result =
      dtype.value_or(autocast_widens(logits) ? at::kFloat : logits.scalar_type());
  TORCH_CHECK_TYPE(is_kernel_dtype(result), name,
                   ": dtype must be float64, float32, bfloat16 or float16, got ", result);
  return {logits, {}, result};
}

// The view of the logits that has a row for each label, by the rules of gather.
Tensor labelled_rows(const char* name, const Tensor& all_logits, const Tensor& labels) {
  Tensor logits = all_logits.dim() == 0 ? all_logits.unsqueeze(0) : all_logits;
  TORCH_CHECK(labels.device() == logits.device(), name, ": needs labels on ", logits.device(),
              " with the logits, got them on ", labels.device());
  if (TORCH_GUARD_OR_FALSE(labels.sym_numel().sym_eq(0))) {
    std::vector<c10::SymInt> shape = labels.sym_sizes().vec();
    shape.emplace_back(0);
    return logits.slice(-1, 0, 0).reshape_symint(shape);
  }
  TORCH_CHECK(labels.scalar_type() == at::kLong || labels.scalar_type() == at::kInt, name,
              ": needs labels in int64 or int32, got ", labels.scalar_type());
  TORCH_CHECK(labels.dim() == logits.dim() - 1, name,
              ": needs labels with one dimension fewer than logits of shape ", logits.sym_sizes(),
              ", got ", labels.sym_sizes());
  TORCH_SYM_CHECK(logits.sym_size(-1).sym_gt(0), name, ": got labels for an empty vocabulary");
  for (int64_t dim = 0; dim < labels.dim(); ++dim) {
    const c10::SymInt count = labels.sym_size(dim);
    if (TORCH_GUARD_OR_FALSE(count.sym_eq(logits.sym_size(dim)))) continue;
    TORCH_SYM_CHECK(count.sym_le(logits.sym_size(dim)), name, ": labels of shape ",
                    labels.sym_sizes(), " outnumber the rows of logits of shape ",
                    all_logits.sym_sizes(), " in dimension ", dim);
    logits = logits.narrow_symint(dim, 0, count);
  }
  return logits;
}

Request request_for(const char* name, const Tensor& logits, const Tensor& labels,
                    std::optional<int64_t> ignore_index, std::optional<at::ScalarType> dtype) {
  Request request = request_for(name, logits, dtype);
  request.logits = labelled_rows(name, logits, labels);
  request.labels = labels;
  request.ignore_index = ignore_index;
  return request;
}

}  // namespace

Tensor entropy_from_logits(const Tensor& logits, int64_t chunk_size,
                           std::optional<at::ScalarType> dtype) {
  constexpr const char* kName = "entropy_from_logits";
  TORCH_CHECK(logits.dim() > 0, kName, ": needs logits of one dimension or more, got a scalar");
  TORCH_CHECK(chunk_size > 0 || (chunk_size == 0 && logits.sym_size(0) == 0), kName,
              ": chunk_size must be positive, got ", chunk_size);
  Request request = request_for(kName, logits, dtype);
  request.with_entropy = true;
  return softmax_stats(request).entropy;
}

Tensor logprobs_from_logits(const Tensor& logits, const Tensor& labels,
                            std::optional<int64_t> ignore_index,
                            std::optional<at::ScalarType> dtype) {
  return softmax_stats(request_for("logprobs_from_logits", logits, labels, ignore_index, dtype))
      .logprobs;
}

Tensor get_category_distribution_entropy(c10::SymInt bsz, const Tensor& logits,
                                         std::optional<at::ScalarType> dtype) {
  constexpr const char* kName = "get_category_distribution_entropy";
  TORCH_CHECK_INDEX(logits.dim() > 0, kName,
                    ": needs logits of one dimension or more, got a scalar");
  TORCH_CHECK(logits.scalar_type() != at::kBool, kName, ": needs numbers as logits, got Bool");
  TORCH_SYM_CHECK(logits.sym_numel().sym_gt(0), kName, ": needs at least one logit, got shape ",
                  logits.sym_sizes());
  // Unlike log_softmax, Categorical takes integers.
  const bool integers = at::isIntegralType(logits.scalar_type(), /*includeBool=*/false);
  Request request = request_for(
      kName, integers ? logits.to(at::get_default_dtype_as_scalartype()) : logits, dtype);
  request.with_entropy = true;
  request.refuse_nan = true;
  const Tensor entropy = softmax_stats(request).entropy;
  TORCH_CHECK(bsz > 0, kName, ": bsz must be positive, got ", bsz);
  TORCH_SYM_CHECK((entropy.sym_numel() % bsz).sym_eq(0), kName, ": bsz ", bsz,
                  " does not divide the ", entropy.sym_numel(), " rows of logits of shape ",
                  logits.sym_sizes());
  return entropy.reshape_symint({std::move(bsz), -1});
}

std::tuple<Tensor, Tensor> token_stats(const Tensor& logits, const Tensor& labels,
                                       double temperature, std::optional<int64_t> ignore_index,
                                       std::optional<at::ScalarType> dtype) {
  // Within this range the scale, and distances scaled by it, stay far from float32's limits.
  TORCH_CHECK_VALUE(temperature >= 1e-20 && temperature <= 1e20,
                    "token_stats: temperature must be positive, from 1e-20 to 1e20, got ",
                    temperature);
  Request request = request_for("token_stats", logits, labels, ignore_index, dtype);
  request.scale = 1 / temperature;
  request.with_entropy = true;
  auto [logprobs, entropy] = softmax_stats(request);
  return {std::move(logprobs), std::move(entropy)};
}

// These are composite: autograd and torch.compile see through them to assay::_softmax_stats.
TORCH_LIBRARY_FRAGMENT(assay, library) {
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, function, {at::Tag::pt2_compliant_tag});
  };
  define(
      "entropy_from_logits(Tensor logits, int chunk_size=1, *, ScalarType? dtype=None) -> Tensor",
      entropy_from_logits);
  define(
      "logprobs_from_logits(Tensor logits, Tensor labels, *, int? ignore_index=None, "
      "ScalarType? dtype=None) -> Tensor",
      logprobs_from_logits);
  define(
      "get_category_distribution_entropy(SymInt bsz, Tensor logits, *, ScalarType? dtype=None) "
      "-> Tensor",
      get_category_distribution_entropy);
  define(
      "token_stats(Tensor logits, Tensor labels, *, float temperature=1.0, "
      "int? ignore_index=None, ScalarType? dtype=None) -> (Tensor, Tensor)",
      token_stats);
}

}  // namespace assay
