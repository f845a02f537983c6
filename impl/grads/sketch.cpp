#include "assay/grads/sketch.h"

#include <ATen/ATen.h>

#include <unordered_map>

#include "assay/cuda/kernels.h"
#include "assay/grads/kernel.h"
#include "assay/grads/multi_tensor.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/tensors.h"

namespace assay::grads {
namespace {

using at::Tensor;

Array array_of(const Tensor& tensor, uint32_t salt) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.numel(),
          kernel_dtype(tensor.scalar_type()), 1, salt};
}

Tensor tuned_sketch(Arrays arrays, at::Device device) {
  const c10::DeviceGuard guard(device);
  Tensor sums = at::empty({kSketchLength}, at::device(device).dtype(at::kDouble));
  if (device.is_cpu()) {
    sketch_cpu(arrays, sums.mutable_data_ptr<double>());
    return sums;
  }
  const cuda::Kernels& kernels = kernels_for(device);
  const Tensor room = sums.new_empty({kSketchLength * kernels.sum_of_squares_workspace(arrays)});
  kernels.sketch(arrays, room.mutable_data_ptr<double>(), sums.mutable_data_ptr<double>(),
                 current_stream(device));
  return sums;
}

// `runs` is a float64 matrix of kSlots columns. This is run_factor in 64-bit integers.
Tensor aten_sketch(const Tensor& runs, int64_t first_run) {
  constexpr int64_t kLow = 0xFFFFFFFF, kSign = int64_t{1} << 31;
  Tensor bits = at::arange(first_run, first_run + runs.size(0), runs.options().dtype(at::kLong));
  bits.mul_(kRunMultipliers[0]).bitwise_and_(kLow);
  bits.bitwise_xor_(bits.bitwise_right_shift(15)).mul_(kRunMultipliers[1]).bitwise_and_(kLow);
  const Tensor factors = bits.bitwise_xor_(kSign).sub_(kSign).to(at::kDouble).mul_(kRunScale);
  return at::cat({runs.square().sum().view(1), runs.mul(factors.unsqueeze(1)).sum(0)});
}

// A part of a tensor, copied between zeros that fill its first and last run.
Tensor sketch_of_part(const Tensor& part, int64_t first, uint32_t salt) {
  const int64_t lead = first % kSlots;
  const Tensor runs = part.new_zeros({(lead + part.numel() - 1) / kSlots + 1, kSlots}, at::kDouble);
  runs.view(-1).narrow(0, lead, part.numel()).view_as(part).copy_(part);
  const auto run = static_cast<uint32_t>(salt + first / kSlots);
  if (!use_tuned_kernel(runs)) return aten_sketch(runs, run);
  return tuned_sketch(std::array{array_of(runs, run)}, runs.device());
}

}  // namespace

Tensor sketch(const std::vector<Salted>& tensors, at::Device device) {
  Tensor total;
  const auto add = [&](const Tensor& sums) {
    total = total.defined() ? total + sums.to(device) : sums.to(device);
  };
  std::unordered_map<at::Device, std::vector<Array>> in_place;
  for (const Salted& each : tensors) {
    const Tensor& numbers = each.numbers;
    if (numbers.numel() == 0) continue;
    if (use_tuned_kernel(numbers) && is_kernel_dtype(numbers.scalar_type()) &&
        numbers.is_contiguous() && !numbers.is_neg()) {
      in_place[numbers.device()].push_back(array_of(numbers, each.salt));
      continue;
    }
    int64_t first = 0;
    for_each_part(numbers, [&](const Tensor& part) {
      add(sketch_of_part(part, first, each.salt));
      first += part.numel();
    });
  }
  for (const auto& [where, arrays] : in_place) add(tuned_sketch(arrays, where));
  return total.defined() ? total
                         : at::zeros({kSketchLength}, at::device(device).dtype(at::kDouble));
}

}  // namespace assay::grads
