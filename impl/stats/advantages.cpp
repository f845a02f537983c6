// The operator assay::group_advantages, and how ranks get the rest of their groups.
#include "assay/stats/advantages.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "assay/cuda/kernels.h"
#include "assay/kernel/parallel.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/dispatch.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

constexpr const char* kName = "group_advantages";
constexpr int64_t kLargestSizeOnRanks = 1 << 24;

at::ScalarType result_dtype(const Tensor& rewards) {
  if (at::isIntegralType(rewards.scalar_type(), /*includeBool=*/true))
    return at::get_default_dtype_as_scalartype();
  TORCH_CHECK_TYPE(is_kernel_dtype(rewards.scalar_type()) && rewards.layout() == at::kStrided,
                   kName, ": needs dense, real rewards of 16 bits or more, got ",
                   rewards.scalar_type());
  return rewards.scalar_type();
}

bool ids_fit(const Tensor& rewards, const Tensor& ids) {
  const bool are_integers =
      at::isIntegralType(ids.scalar_type(), /*includeBool=*/true) || ids.sym_numel() == 0;
  return are_integers && ids.sym_sizes() == rewards.sym_sizes() && ids.device() == rewards.device();
}

void check_ids(const Tensor& rewards, const Tensor& ids) {
  TORCH_CHECK_VALUE(ids_fit(rewards, ids), kName,
                    ": needs an integer id for each reward, of shape ", rewards.sym_sizes(), " on ",
                    rewards.device(), ", got ", ids.scalar_type(), " of shape ", ids.sym_sizes(),
                    " on ", ids.device());
}

void check_size(const c10::SymInt& count, int64_t size) {
  TORCH_CHECK_VALUE(size > 0 && count % size == 0, kName, ": needs a group size that divides the ",
                    count, " rewards, got ", size);
}

// This is the fake kernel too.
Tensor allocate(const Tensor& rewards, const MaybeTensor& ids, int64_t size, double eps,
                double correction, bool /*scale*/) {
  TORCH_CHECK_VALUE(eps >= 0 && correction >= 0 && correction <= 1, kName,
                    ": needs an eps of 0 or more, and a correction from 0 to 1, got ", eps, " and ",
                    correction);
  ids ? check_ids(rewards, *ids) : check_size(rewards.sym_numel(), size);
  return rewards.new_empty_symint(rewards.sym_sizes(), result_dtype(rewards));
}

// normalize_group, on tensors. `first` is the place of the first reward of each one's group.
Tensor advantages_aten(const Tensor& given, const Tensor& first, const AdvantageOptions& options) {
  const auto running = [&](const Tensor& values) {
    return at::zeros_like(values).index_add_(0, first, values).index_select(0, first);
  };
  // Leading digits on a grid that fits the group's total add up exactly, in any order.
  const auto total = [&](const Tensor& values) {
    if (given.scalar_type() != at::kDouble) return running(values);
    const Tensor grid = running(values.abs()) * 4;
    const Tensor leading = (values + grid - grid).nan_to_num_(0, 0, 0);
    return running(leading) + running(values - leading);
  };
  const Tensor rewards = given.to(at::kDouble), members = running(at::ones_like(rewards)),
               offsets = rewards - rewards.index_select(0, first);
  Tensor distances = offsets - total(offsets) / members;
  if (!options.scale) return distances;
  const Tensor spread =
      (total(distances.square()) / (members - options.correction)).sqrt() + options.eps;
  return (distances / spread).masked_fill_(distances == 0, 0);
}

void launch(const stats::AdvantageArgs& args, at::Device device) {
  if (!device.is_cpu()) return kernels_for(device).advantages(args, current_stream(device));
  visit_dtype(args.dtype, [&]<typename T>(std::type_identity<T>) {
    parallel_for(args.tasks(), std::max<int64_t>(1, (1 << 14) / args.size),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t task = begin; task < end; ++task)
                     stats::normalize_group<T>(args, task);
                 });
  });
}

Tensor run(const Tensor& rewards, const MaybeTensor& ids, int64_t size, double eps,
           double correction, bool scale) {
  const at::NoGradGuard no_grad;
  Tensor result = allocate(rewards, ids, size, eps, correction, scale);
  check_storage(kName, "rewards", rewards);
  check_storage(kName, "ids", ids.value_or(Tensor()));
  if (result.numel() == 0) return result;
  const c10::DeviceGuard device(rewards.device());
  Tensor sorted, order;
  if (ids)
    std::tie(sorted, order) =
        ids->to(at::kLong).flatten().contiguous().sort(/*stable=*/true, 0, false);

  if (!use_tuned_kernel(rewards)) {
    const Tensor first =
        ids ? at::empty_like(order).scatter_(
                  0, order, order.index_select(0, at::searchsorted(sorted, sorted)))
            : at::arange(0, result.numel(), size, rewards.options().dtype(at::kLong))
                  .repeat_interleave(size);
    return result.copy_(
        advantages_aten(rewards.flatten(), first, {eps, correction, scale}).view_as(result));
  }
  // Large integers would lose their differences in the result's dtype.
  const Tensor values =
      (rewards.is_floating_point() ? rewards : rewards.to(at::kDouble)).contiguous();
  const Tensor out = rewards.is_floating_point() ? result : at::empty_like(values);
  launch({values.const_data_ptr(), out.mutable_data_ptr(), kernel_dtype(values.scalar_type()),
          values.numel(), ids ? 1 : size, static_cast<const int64_t*>(data_or_null(sorted)),
          static_cast<const int64_t*>(data_or_null(order)), eps, correction, scale},
         rewards.device());
  return out.is_same(result) ? result : result.copy_(out);
}

Tensor on_one_rank(const Tensor& rewards, const MaybeTensor& ids, int64_t size,
                   const AdvantageOptions& options) {
  static const auto op = find_operator<decltype(run)>("assay::group_advantages");
  return op.call(rewards, ids, size, options.eps, options.correction, options.scale);
}

Tensor widened(const Tensor& rewards) {
  check_storage(kName, "rewards", rewards);
  return rewards.detach().flatten().to(at::kDouble);
}

Tensor own_part(const Tensor& advantages, int64_t first, const Tensor& rewards) {
  return advantages.narrow(0, first, rewards.numel())
      .to(result_dtype(rewards), false, /*copy=*/true)
      .view(rewards.sizes());
}

}  // namespace

// No rank knows where its groups start. But what others need of it lies within `size` of its ends.
Tensor group_advantages(const Tensor& rewards, int64_t size, const AdvantageOptions& options,
                        const Group& ranks) {
  if (world_size(ranks) == 1) return on_one_rank(rewards, std::nullopt, size, options);
  TORCH_CHECK_VALUE(size > 0 && size <= kLargestSizeOnRanks, kName,
                    ": needs a group size from 1 to ", kLargestSizeOnRanks,
                    " on several ranks, got ", size);
  const Tensor values = widened(rewards), mine = values.new_zeros({2 * size + 1});
  const int64_t count = values.numel(), end = std::min(count, size);
  mine.narrow(0, 0, end).copy_(values.narrow(0, 0, end));
  mine.narrow(0, size, end).copy_(values.narrow(0, count - end, end));
  mine[-1].fill_(count);
  const Tensor all = all_gather(mine, ranks), counts = all.select(1, -1).cpu();

  std::vector<Tensor> pieces;
  int64_t total = 0, lead = 0, start = 0;
  for (int rank = 0; rank < world_size(ranks); ++rank) {
    const auto theirs = static_cast<int64_t>(counts.accessor<double, 1>()[rank]);
    const bool is_before = rank < ranks->getRank();
    if (rank == ranks->getRank()) {
      lead = total % size;
      pieces.push_back(values);
    } else {
      pieces.push_back(all[rank].narrow(0, is_before ? size : 0, std::min(theirs, size)));
    }
    if (is_before) start += pieces.back().numel();
    total += theirs;
  }
  check_size(total, size);
  const Tensor groups =
      at::cat(pieces).narrow(0, start - lead, (lead + count + size - 1) / size * size);
  return own_part(on_one_rank(groups, std::nullopt, size, options), lead, rewards);
}

Tensor group_advantages(const Tensor& rewards, const Tensor& ids, const AdvantageOptions& options,
                        const Group& ranks) {
  if (world_size(ranks) == 1) return on_one_rank(rewards, ids, 1, options);
  const Tensor values = widened(rewards);
  const Tensor counts =
      all_gather(values.new_full({}, ids_fit(rewards, ids) ? values.numel() : -1, at::kLong), ranks)
          .cpu();
  const at::IntArrayRef each(counts.const_data_ptr<int64_t>(), counts.numel());
  check_ids(rewards, ids);
  TORCH_CHECK_VALUE(std::ranges::min(each) >= 0, kName,
                    ": needs an integer id for each reward, which rank ",
                    std::ranges::min_element(each) - each.begin(), " lacks");
  const Tensor mine =
      values.new_zeros({2, std::max<int64_t>(1, std::ranges::max(each))}, at::kLong);
  mine.narrow(1, 0, values.numel())
      .copy_(at::stack({ids.flatten().to(at::kLong), values.contiguous().view(at::kLong)}));
  const Tensor padded = all_gather(mine, ranks);

  std::vector<Tensor> pieces;
  int64_t start = 0;
  for (int rank = 0; rank < world_size(ranks); ++rank) {
    pieces.push_back(padded[rank].narrow(1, 0, each[rank]));
    if (rank < ranks->getRank()) start += each[rank];
  }
  const Tensor all = at::cat(pieces, 1);
  return own_part(on_one_rank(all.view(at::kDouble)[1], all[0], 1, options), start, rewards);
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  library.def(
      "group_advantages(Tensor rewards, Tensor? ids=None, int size=1, float eps=0.0001, "
      "float correction=1.0, bool scale=True) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("group_advantages", c10::DispatchKey::CompositeExplicitAutograd, run);
  library.impl("group_advantages", c10::DispatchKey::Meta, allocate);
  library.impl("group_advantages", c10::DispatchKey::Autograd,
               torch::CppFunction::makeFallthrough());
}

}  // namespace assay
