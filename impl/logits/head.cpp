#include "assay/logits/head.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <vector>

#include "assay/cuda/kernels.h"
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

// The logits of all rows, some columns at a time. Parts of the vocabulary, and not of the rows, so
// that the weight is read once and each part of its gradient is finished at once.
class Projection {
 public:
  Projection(Tensor hidden, Tensor weight, Tensor bias)
      : hidden_(std::move(hidden)), weight_(std::move(weight)), bias_(std::move(bias)) {}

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

RowsInParts::Whole summarize_head(const Head& head, const Request& request, int64_t unmasked) {
  check_storages(head, request.labels);
  check_rows(kFromHidden, request, head.vocabulary);
  const Selection selection(request.scales, unmasked);
  Request selected = selection.take(request);
  selected.with_entropy = true;
  const RowsInParts rows(selected, head.vocabulary);
  const Tensor hidden = selection.take_hidden(head.hidden);
  std::vector<Tensor> parts;
  Projection(hidden, head.weight, head.bias).for_each_part([&](const Tensor& part, int64_t first) {
    parts.push_back(rows.summarize(part, head.first + first));
  });
  if (parts.empty()) parts.push_back(rows.summarize(hidden.narrow(1, 0, 0), head.first));
  Tensor all = at::stack(parts);
  if (world_size(head.group) > 1) all = all_gather(rows.join(all), head.group);
  const auto [stats, summaries] = rows.merge(all);
  return {{selection.put(stats.logprobs), selection.put(stats.entropy)}, selection.put(summaries)};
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
  const Stats seeds{selection.take(grads.logprobs), selection.take(grads.entropy)};
  Request selected = selection.take(request);
  selected.inplace_backward = true;
  const RowsInParts rows(selected, head.vocabulary);

  auto [grad_hidden, grad_weight, grad_bias] = allocate_gradients({hidden, head.weight}, wanted);
  const bool narrow = hidden.element_size() < 4;
  Tensor sum = narrow ? at::zeros_like(grad_hidden, at::kFloat) : grad_hidden.zero_();
  Projection(hidden, head.weight, head.bias).for_each_part([&](const Tensor& part, int64_t first) {
    const Tensor grad = rows.differentiate(part, head.first + first, seeds, saved);
    const auto own = [&](const Tensor& whole) { return whole.narrow(0, first, part.size(1)); };
    if (wanted[0]) add_product(sum, grad, own(head.weight));
    if (wanted[1]) sum_over_rows(own(grad_weight), grad, hidden);
    if (wanted[2]) own(grad_bias).copy_(grad.sum(0));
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
