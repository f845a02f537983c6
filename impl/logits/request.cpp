#include "assay/logits/request.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <c10/core/GradMode.h>

#include <limits>
#include <vector>

#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay::logits {
namespace {

using at::Tensor;

// Within this range a scale, and distances scaled by it, stay far from float32's limits.
constexpr double kLeast = 1e-20, kMost = 1e20;

Tensor for_each_row(const char* name, const char* what, const Tensor& values,
                    const Request& request) {
  const Tensor& logits = request.logits;
  const auto rows = logits.sym_sizes().slice(0, logits.dim() - 1);
  // As in Torch's own arithmetic, a single number may stay on the CPU.
  const bool is_near = values.device() == logits.device() || (values.dim() == 0 && values.is_cpu());
  TORCH_CHECK(is_near && !values.is_complex() && at::is_expandable_to(values.sym_sizes(), rows),
              name, ": needs ", what, " on ", logits.device(),
              " that broadcasts to the labels' shape ", rows, ", got ", values.sym_sizes(), " in ",
              values.scalar_type(), " on ", values.device());
  check_storage(name, what, values);
  return values.detach()
      .to(logits.device(), values.scalar_type(), /*non_blocking=*/true)
      .expand_symint(rows);
}

void check_integers(const char* name, const Tensor& labels) {
  TORCH_CHECK(labels.scalar_type() == at::kLong || labels.scalar_type() == at::kInt, name,
              ": needs labels in int64 or int32, got ", labels.scalar_type());
  check_storage(name, "labels", labels);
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
  check_integers(name, labels);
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

}  // namespace

Request request_for(const char* name, const Tensor& logits, std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_kernel_dtype(logits.scalar_type()), name,
                              ": needs logits in float64, float32, bfloat16 or float16, got ",
                              logits.scalar_type());
  TORCH_CHECK_NOT_IMPLEMENTED(logits.layout() == at::kStrided, name, ": needs dense logits, got ",
                              logits.layout());
  check_storage(name, "logits", logits);
  const at::ScalarType result =
      dtype.value_or(autocast_widens(logits) ? at::kFloat : logits.scalar_type());
  TORCH_CHECK_TYPE(is_kernel_dtype(result), name,
                   ": dtype must be float64, float32, bfloat16 or float16, got ", result);
  return {logits, {}, result};
}

Request request_for(const char* name, const Tensor& logits, const Tensor& labels,
                    std::optional<int64_t> ignore_index, std::optional<at::ScalarType> dtype) {
  Request request = request_for(name, logits, dtype);
  request.logits = labelled_rows(name, logits, labels);
  request.labels = labels;
  request.ignore_index = ignore_index;
  return request;
}

void add_labels(const char* name, Request& request, const Tensor& labels,
                std::optional<int64_t> ignore_index) {
  const auto rows = request.logits.sym_sizes().slice(0, request.logits.dim() - 1);
  TORCH_CHECK(labels.sym_sizes() == rows && labels.device() == request.logits.device(), name,
              ": needs labels of shape ", rows, " on ", request.logits.device(), ", got ",
              labels.sym_sizes(), " on ", labels.device());
  check_integers(name, labels);
  request.labels = labels;
  request.ignore_index = ignore_index;
}

void add_options(const char* name, Request& request, double temperature,
                 const LogitOptions& options) {
  const auto check = [&](const char* what, double value) {
    TORCH_CHECK_VALUE(value >= kLeast && value <= kMost, name, ": ", what,
                      " must be positive, from 1e-20 to 1e20, got ", value);
  };
  check("temperature", temperature);
  check("logit_scale", options.logit_scale);
  if (options.softcap) {
    check("softcap", *options.softcap);
    request.gain = options.logit_scale / *options.softcap;
    check("logit_scale over softcap", request.gain);
  }
  const double factor = options.softcap.value_or(options.logit_scale);
  check("temperature over logit_scale or softcap", temperature / factor);
  request.scale = 1 / temperature * factor;

  if (options.temperatures.defined()) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !options.temperatures.requires_grad() || !c10::GradMode::is_enabled(), name,
        ": has no gradient for the temperature; detach it, or divide the logits by it first");
    const Tensor scales = for_each_row(name, "a temperature", options.temperatures, request)
                              .to(at::kDouble)
                              .reciprocal() *
                          request.scale;
    request.scales = scales.masked_fill((scales < kLeast) | (scales > kMost),
                                        std::numeric_limits<double>::quiet_NaN());
  }
  if (options.mask.defined()) {
    const Tensor masked = for_each_row(name, "a mask", options.mask, request) == 0;
    if (!request.scales.defined())
      request.scales = at::full_like(masked, request.scale, at::kDouble);
    request.scales = request.scales.masked_fill(masked, 0);
  }
}

}  // namespace assay::logits
