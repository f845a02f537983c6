// The public functions: what each accepts, and how it is phrased as a Request.
#include "assay/logits/logits.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include "assay/logits/request.h"
#include "assay/operator/storage.h"

namespace assay {
namespace {

using at::Tensor;
using logits::Request;

using logits::request_for;

}  // namespace

Tensor entropy_from_logits(const Tensor& logits, int64_t chunk_size,
                           std::optional<at::ScalarType> dtype, bool inplace_backward) {
  constexpr const char* kName = "entropy_from_logits";
  TORCH_CHECK(logits.dim() > 0, kName, ": needs logits of one dimension or more, got a scalar");
  TORCH_CHECK(chunk_size > 0 || (chunk_size == 0 && logits.sym_size(0) == 0), kName,
              ": chunk_size must be positive, got ", chunk_size);
  Request request = request_for(kName, logits, dtype);
  request.with_entropy = true;
  request.inplace_backward = inplace_backward;
  return softmax_stats(request).entropy;
}

Tensor logprobs_from_logits(const Tensor& logits, const Tensor& labels,
                            std::optional<int64_t> ignore_index,
                            std::optional<at::ScalarType> dtype, bool inplace_backward) {
  Request request = request_for("logprobs_from_logits", logits, labels, ignore_index, dtype);
  request.inplace_backward = inplace_backward;
  return softmax_stats(request).logprobs;
}

Tensor get_category_distribution_entropy(c10::SymInt bsz, const Tensor& logits,
                                         std::optional<at::ScalarType> dtype) {
  constexpr const char* kName = "get_category_distribution_entropy";
  TORCH_CHECK_INDEX(logits.dim() > 0, kName,
                    ": needs logits of one dimension or more, got a scalar");
  TORCH_CHECK(logits.scalar_type() != at::kBool, kName, ": needs numbers as logits, got Bool");
  TORCH_SYM_CHECK(logits.sym_numel().sym_gt(0), kName, ": needs at least one logit, got shape ",
                  logits.sym_sizes());
  check_storage(kName, "logits", logits);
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
                                       std::optional<at::ScalarType> dtype, bool inplace_backward,
                                       const LogitOptions& options) {
  Request request = request_for("token_stats", logits, labels, ignore_index, dtype);
  logits::add_options("token_stats", request, temperature, options);
  request.inplace_backward = inplace_backward;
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
      "entropy_from_logits(Tensor logits, int chunk_size=1, *, ScalarType? dtype=None, bool "
      "inplace_backward=False) -> Tensor",
      entropy_from_logits);
  define(
      "logprobs_from_logits(Tensor logits, Tensor labels, *, int? ignore_index=None, "
      "ScalarType? dtype=None, bool inplace_backward=False) -> Tensor",
      logprobs_from_logits);
  define(
      "get_category_distribution_entropy(SymInt bsz, Tensor logits, *, ScalarType? dtype=None) "
      "-> Tensor",
      get_category_distribution_entropy);
  define(
      "token_stats(Tensor logits, Tensor labels, *, float temperature=1.0, "
      "int? ignore_index=None, ScalarType? dtype=None, bool inplace_backward=False, "
      "float logit_scale=1.0, float? softcap=None, Tensor? temperatures=None, Tensor? mask=None) "
      "-> (Tensor, Tensor)",
      +[](const Tensor& logits, const Tensor& labels, double temperature,
          std::optional<int64_t> ignore_index, std::optional<at::ScalarType> dtype,
          bool inplace_backward, double logit_scale, std::optional<double> softcap,
          const std::optional<Tensor>& temperatures, const std::optional<Tensor>& mask) {
        return token_stats(
            logits, labels, temperature, ignore_index, dtype, inplace_backward,
            {logit_scale, softcap, temperatures.value_or(Tensor()), mask.value_or(Tensor())});
      });
}

}  // namespace assay
