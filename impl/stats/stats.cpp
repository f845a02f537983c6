// The public functions: each joins the operators to one collective.
#include "assay/stats/stats.h"

#include <ATen/ATen.h>

#include <bit>
#include <cmath>

#include "assay/operator/storage.h"
#include "assay/stats/moments.h"
#include "assay/stats/operators.h"

namespace assay {
namespace {

using at::Tensor;

// Gathered rather than summed: sums of squares cancel, and a backend may sum in any order.
Tensor global_moments(const char* caller, const Tensor& xs, const std::optional<Tensor>& mask,
                      const Group& group) {
  const Tensor mine = stats::local_moments(caller, xs, mask);
  Tensor all = world_size(group) == 1 ? mine : stats::merge_moments(all_gather(mine, group));
  stats::check_weights(caller, all);
  return all;
}

}  // namespace

GlobalStatistics get_global_statistics(const Tensor& xs, const std::optional<Tensor>& mask,
                                       const Group& group) {
  const Tensor moments = global_moments("get_global_statistics", xs, mask, group);
  const at::ScalarType dtype = xs.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  // Copies, so that changing one result in place leaves the others' version counters alone.
  const auto own = [](const Tensor& view, at::ScalarType as) {
    return view.to(as, /*non_blocking=*/false, /*copy=*/true);
  };
  return {own(moments[1], dtype), own(moments[2], dtype), own(moments[0], at::kDouble)};
}

Tensor whiten(const Tensor& xs, const std::optional<Tensor>& mask, bool shift_mean,
              const Group& group) {
  if (world_size(group) == 1) return stats::local_whiten(xs, mask, shift_mean);
  return stats::local_whiten(xs, mask, shift_mean,
                             all_gather(stats::local_moments("whiten", xs, mask), group));
}

Tensor reduce_mean(const Tensor& tensor, const Group& group) {
  if (!group) return tensor;
  check_storage("reduce_mean", "a tensor", tensor);
  const bool integers = at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  const at::ScalarType result =
      integers ? at::get_default_dtype_as_scalartype() : tensor.scalar_type();
  const int world = world_size(group);
  if (world == 1) return tensor.to(result, /*non_blocking=*/false, /*copy=*/true);

  const at::ScalarType wide = integers ? at::kDouble : at::promote_types(result, at::kFloat);
  // Scaling by a power of two does not round, and keeps the sum from overflowing.
  const double scale = 1.0 / std::bit_ceil(static_cast<unsigned>(world));
  const auto format =
      tensor.is_sparse() ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous;
  const Tensor sum = tensor.to(wide, /*non_blocking=*/false, /*copy=*/true, format).mul_(scale);
  {
    const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
    all_reduce_sum(sum, group);
  }
  if (world * scale != 1) sum.div_(world * scale);
  return sum.to(result);
}

RunningMoments::Batch RunningMoments::update(const Tensor& xs, const Group& group) {
  const Tensor moments = global_moments("RunningMoments.update", xs, std::nullopt, group).cpu();
  const auto* fields = moments.const_data_ptr<double>();
  const stats::Moments batch{fields[0], fields[1], fields[2]};
  if (batch.count == 0) return {};

  const auto sample_std = [](const stats::Moments& of, double otherwise) {
    return of.count > 1 ? std::sqrt(of.variance * of.count / (of.count - 1)) : otherwise;
  };
  const stats::Moments all = stats::merge({count, mean, var}, batch);
  *this = {all.mean, sample_std(all, std), all.variance, all.count};
  return {batch.mean, sample_std(batch, 0), batch.count};
}

}  // namespace assay
