#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>

// The one operation behind all of logits.h.
namespace assay::logits {

// Validated inputs.
struct Request {
  at::Tensor logits;
  at::Tensor labels;  // One for each row, or undefined when no log-probs are wanted.
  at::ScalarType dtype = at::kFloat;
  double scale = 1;  // 1 / temperature.
  std::optional<int64_t> ignore_index;
  bool with_entropy = false;
  bool refuse_nan = false;  // Whether a NaN entropy throws, on the CPU.
  bool inplace_backward = false;
  at::Tensor scales;  // These four are as in kernel.h's Inputs.
  double gain = 0;
  int64_t first = 0;
  int64_t vocabulary = 0;
  bool skips_label = false;  // As in its BackwardArgs.

  at::ScalarType accumulation_dtype() const {
    return dtype == at::kDouble || logits.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  }

  // What a backward pass needs besides the tensors, in a form that autograd can save.
  using Settings = std::tuple<at::ScalarType, double, std::optional<int64_t>, bool, double>;
  c10::IValue settings() const {
    // Under such hooks autograd checks no version, and would miss that the logits were overwritten.
    const bool hooked = at::SavedTensorDefaultHooks::get_hooks().has_value();
    return Settings{dtype, scale, ignore_index, inplace_backward && !hooked, gain};
  }

  static Request from(const c10::IValue& settings, at::Tensor logits, at::Tensor labels,
                      at::Tensor scales) {
    Request request{
        .logits = std::move(logits), .labels = std::move(labels), .scales = std::move(scales)};
    const at::ArrayRef<c10::IValue> saved = settings.toTupleRef().elements();
    request.dtype = saved[0].toScalarType();
    request.scale = saved[1].toDouble();
    request.ignore_index = saved[2].toOptional<int64_t>();
    request.inplace_backward = saved[3].toBool();
    request.gain = saved[4].toDouble();
    return request;
  }
};

// The results, or their gradients. One that is not wanted is not to be read; an undefined gradient
// stands for zeros.
struct Stats {
  at::Tensor logprobs;
  at::Tensor entropy;
};

// Goes through the dispatcher, so that autograd and torch.compile see one operator.
Stats softmax_stats(const Request& request);

// Throws if a tensor that a backward pass reads has been freed.
void check_backward(const Request& request, const Stats& grads);

// Whether a user's logits can take their own gradient. They must be all of their storage: its other
// parts share their version counter, so autograd would take those for overwritten too.
bool may_overwrite(const at::Tensor& logits);

// The two passes on real tensors, with no autograd. A summary is a RowSummary, as three columns.
// With `inplace_backward` the logits must be contiguous, and are overwritten.
at::Tensor summarize(const Request& request);
// Of a part of the vocabulary, with the fourth column of kernel.h's ForwardArgs.
at::Tensor summarize_part(Request request);
at::Tensor differentiate(const Request& request, const Stats& grads, const at::Tensor& summaries);

// Throws for a temperature that was out of range, and for a label that is not in the vocabulary,
// ignored or masked. It reads them on the CPU.
void check_rows(const char* name, const Request& request, int64_t vocabulary);

}  // namespace assay::logits
