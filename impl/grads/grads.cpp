// Every rank gathers every rank's sums and merges them in rank order, so all get the same bits.
#include "assay/grads/grads.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "assay/grads/multi_tensor.h"

namespace assay {
namespace {

using at::Tensor;

// The stored numbers, as a real strided view.
Tensor numbers_of(const Tensor& tensor) {
  Tensor values = tensor;
  if (tensor.layout() != at::kStrided) {
    values = tensor.is_sparse() ? tensor._values() : tensor.values();
  }
  if (!values.is_complex()) return values;
  return at::view_as_real(values.is_conj() ? values.conj() : values);
}

bool may_repeat_indices(const Tensor& tensor) {
  return tensor.is_sparse() && !tensor.is_coalesced();
}

// A copy of a sparse tensor with each index once, and its total in float64.
Tensor totals_of(const Tensor& sparse) {
  return sparse.to(at::promoteTypes(sparse.scalar_type(), at::kDouble)).coalesce();
}

// Tensors sorted by device, since an operator takes those of one.
class Batches {
 public:
  void add(const Tensor& tensor, double weight = 1) {
    if (tensor.numel() == 0) return;
    auto batch = std::ranges::find(batches_, tensor.device(), &Batch::device);
    if (batch == batches_.end()) batch = batches_.insert(batch, {tensor.device()});
    batch->tensors.push_back(tensor);
    batch->weights.push_back(weight);
  }

  Tensor sum_of_squares(at::Device device) const {
    Tensor total;
    for (const Batch& batch : batches_) {
      const Tensor sum = grads::sum_of_squares(batch.tensors, batch.weights).to(device);
      total = total.defined() ? total + sum : sum;
    }
    return total.defined() ? total : at::zeros({}, at::device(device).dtype(at::kDouble));
  }

  void scale(double factor) const {
    for (const Batch& batch : batches_) grads::scale_(batch.tensors, factor);
  }

 private:
  struct Batch {
    at::Device device;
    std::vector<Tensor> tensors;
    std::vector<double> weights;
  };
  std::vector<Batch> batches_;
};

// Where the sums meet. Its type depends on the group alone: a rank with no gradients, or with
// offloaded ones, must use the same backend as the others.
at::Device meeting_device(c10::ArrayRef<Gradient> gradients, const Group& group) {
  if (world_size(group) == 1) return gradients.empty() ? at::kCPU : gradients[0].local.device();
  const std::vector<at::Device> served = group->getDeviceTypes();
  if (served.empty() || std::ranges::any_of(served, &at::Device::is_cpu)) return at::kCPU;
  for (const Gradient& gradient : gradients) {
    if (gradient.local.device().type() == served[0].type()) return gradient.local.device();
  }
  return group->getBoundDeviceId().value_or(served[0]);
}

// What one rank tells the others.
struct Tally {
  double sharded;     // Its share of the squares of what is not replicated.
  double replicated;  // The squares of its copies of whole gradients.
  double replicas;    // How many of those it has.
  double partials;    // How many partial gradients it has, which neither sum includes.
};

std::vector<Tally> gather_tallies(c10::ArrayRef<Gradient> gradients, at::Device device,
                                  const Group& group) {
  Batches sharded, replicated;
  double replicas = 0, partials = 0;
  for (const Gradient& gradient : gradients) {
    if (!gradient.partial_over.empty()) {
      ++partials;
      continue;
    }
    const Tensor& local = gradient.local;
    const Tensor numbers = numbers_of(may_repeat_indices(local) ? totals_of(local) : local);
    if (gradient.copies == Gradient::kReplicated) {
      ++replicas;
      replicated.add(numbers);
    } else {
      sharded.add(numbers, 1.0 / gradient.copies);
    }
  }
  const auto number = [&](double value) {
    return at::scalar_tensor(value, at::device(device).dtype(at::kDouble));
  };
  const Tensor mine = at::stack({sharded.sum_of_squares(device), replicated.sum_of_squares(device),
                                 number(replicas), number(partials)});
  const Tensor all = all_gather(mine, group).cpu();
  const auto rows = all.accessor<double, 2>();
  std::vector<Tally> tallies(rows.size(0));
  for (int64_t rank = 0; rank < rows.size(0); ++rank) {
    tallies[rank] = {rows[rank][0], rows[rank][1], rows[rank][2], rows[rank][3]};
  }
  return tallies;
}

// The mean over the ranks that have the most replicas, so a rank that lacks some does not dilute
// them. A NaN or infinity on any rank still shows.
double replicated_squares(const std::vector<Tally>& tallies) {
  const double most = std::ranges::max(tallies, {}, &Tally::replicas).replicas;
  double sum = 0, ranks = 0;
  for (const Tally& tally : tallies) {
    if (tally.replicas < most && std::isfinite(tally.replicated)) continue;
    sum += tally.replicated;
    ++ranks;
  }
  return sum / ranks;
}

// Terms may cancel, so they are summed across ranks, in float64, before they are squared.
double partial_squares(c10::ArrayRef<Gradient> gradients, at::Device device, const Group& group) {
  Tensor mine = at::zeros({1}, at::device(device).dtype(at::kDouble));
  for (const Gradient& gradient : gradients) {
    if (gradient.partial_over.empty() || gradient.local.numel() == 0) continue;
    const bool everywhere = gradient.copies == Gradient::kReplicated;
    const double copies = everywhere ? world_size(group) : gradient.copies;
    const double weight = 1 / (copies * gradient.divisor * gradient.divisor);
    const Tensor terms = numbers_of(gradient.local.to_dense().resolve_conj());
    Tensor squares = terms.new_zeros({}, at::kDouble);
    grads::for_each_part(terms, [&](const Tensor& part) {
      const Tensor sum = grads::widened(part).to(part.is_cpu() ? device : part.device());
      for (const Group& peers : gradient.partial_over) all_reduce_sum(sum, peers);
      squares.add_(grads::sum_of_squares(sum, weight).to(squares.device()));
    });
    mine.add_(squares.to(device));
  }
  const Tensor all = all_gather(mine, group).cpu();
  double sum = 0;
  for (int64_t rank = 0; rank < all.numel(); ++rank) sum += all.const_data_ptr<double>()[rank];
  return sum;
}

// Repeated indices are merged first, so that each total is rounded once.
void scale(c10::ArrayRef<Gradient> gradients, double factor) {
  const at::NoGradGuard no_grad;
  Batches all;
  std::vector<std::pair<Tensor, Tensor>> merged;
  for (const Gradient& gradient : gradients) {
    const Tensor& local = gradient.local;
    all.add(numbers_of(
        may_repeat_indices(local) ? merged.emplace_back(local, totals_of(local)).second : local));
  }
  all.scale(factor);
  for (const auto& [local, totals] : merged) local.copy_(totals);
}

}  // namespace

double grad_norm(c10::ArrayRef<Gradient> gradients, const Group& group) {
  for (const Gradient& gradient : gradients) {
    TORCH_CHECK_VALUE(gradient.local.defined(), "grad_norm: needs tensors, got an undefined one");
    TORCH_CHECK_VALUE(
        gradient.copies >= 0 && gradient.copies <= world_size(group) && gradient.divisor > 0,
        "grad_norm: needs at most ", world_size(group), " copies and a positive divisor, got ",
        gradient.copies, " and ", gradient.divisor);
  }
  const at::NoGradGuard no_grad;
  const at::Device device = meeting_device(gradients, group);
  const std::vector<Tally> tallies = gather_tallies(gradients, device, group);
  double squares = replicated_squares(tallies);
  for (size_t rank = 0; rank < tallies.size(); ++rank) {
    // Every rank raises, where summing would leave some waiting for ever.
    TORCH_CHECK(tallies[rank].partials == tallies[0].partials,
                "grad_norm: needs the same partial gradients on every rank, got ",
                tallies[0].partials, " on rank 0 and ", tallies[rank].partials, " on rank ", rank);
    squares += tallies[rank].sharded;
  }
  if (tallies[0].partials > 0) squares += partial_squares(gradients, device, group);
  return std::sqrt(squares);
}

double clip_grad_norm(c10::ArrayRef<Gradient> gradients, double max_norm, const Group& group) {
  const double norm = grad_norm(gradients, group);
  if (norm > max_norm && norm > 0) scale(gradients, max_norm / norm);
  return norm;
}

}  // namespace assay
