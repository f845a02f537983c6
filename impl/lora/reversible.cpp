// Merges that can be undone to the bit. remainder.h describes the mask and the hashes.
#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <bit>
#include <span>

#include "assay/cuda/kernels.h"
#include "assay/kernel/parallel.h"
#include "assay/lora/lora.h"
#include "assay/lora/oriented.h"
#include "assay/lora/remainder.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay {
namespace {

using at::Tensor;
using lora::Oriented;

uint32_t* words_in(const Tensor& tensor) { return static_cast<uint32_t*>(tensor.data_ptr()); }

lora::Bytes bytes_of(const Tensor& rows) {
  const int64_t size = rows.element_size();
  return {const_cast<void*>(rows.const_data_ptr()), rows.size(0), rows.size(1) * size,
          rows.stride(0) * size};
}

Tensor as_integers(const Tensor& values) {
  const int64_t size = values.element_size();
  return values.view(size == 2 ? at::kShort : size == 4 ? at::kInt : at::kLong);
}

Tensor dense_copy(const Tensor& matrix) {
  return at::empty(matrix.sizes(), matrix.options()).copy_(matrix);
}

Tensor hash_rows_aten(const Tensor& rows) {
  std::vector<int32_t> keys(rows.size(1) * rows.element_size() / 2);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = lora::word_key(i % lora::kKeyPeriod);
  const Tensor by = at::tensor(keys).to(rows.device());
  std::vector<Tensor> hashes;
  for (const Tensor& part : rows.split(Oriented::part_elements(rows) / rows.size(1) + 1)) {
    hashes.push_back((dense_copy(part).view(at::kShort) * by).sum(1).to(at::kInt));
  }
  return at::cat(hashes);
}

Tensor hash_rows(const Tensor& rows) {
  if (!use_tuned_kernel(rows) || (rows.stride(1) != 1 && rows.size(1) > 1))
    return hash_rows_aten(rows);
  Tensor hashes = rows.new_empty({rows.size(0)}, at::kInt);
  if (rows.is_cpu()) {
    lora::hash_rows_cpu(bytes_of(rows), words_in(hashes));
  } else {
    const c10::DeviceGuard device(rows.device());
    kernels_for(rows.device())
        .hash_rows(bytes_of(rows), words_in(hashes), current_stream(rows.device()));
  }
  return hashes;
}

uint64_t chained(uint64_t sum, uint64_t next) {
  return (std::rotl(sum, 23) ^ next) * 0x9E3779B97F4A7C15U;
}

uint64_t checksum_of(const Tensor& rows, const Tensor& hashes) {
  const Tensor on_host = hashes.cpu();
  uint64_t sum =
      chained(chained(rows.size(0), rows.size(1)), static_cast<uint64_t>(rows.scalar_type()));
  for (const uint32_t hash : std::span(words_in(on_host), on_host.numel()))
    sum = chained(sum, hash);
  return sum;
}

uint64_t checksum_of(const Adapter& update) {
  // The rows of `b` are too short to hash quickly.
  const Tensor b = update.b.reshape({update.b.size(1), update.b.size(0)});
  const uint64_t sum =
      chained(chained(checksum(b), checksum(update.a)), std::bit_cast<uint64_t>(update.scale));
  return update.factor.defined() ? chained(sum, checksum(update.factor)) : sum;
}

// What takes the merged weight back to about the old one.
Adapter opposite(const Adapter& update) {
  if (!update.factor.defined()) return {update.b, update.a, -update.scale};
  const Tensor inverse = update.factor.reciprocal();
  return {update.b * inverse.unsqueeze(1), update.a, -update.scale, inverse};
}

Tensor bit_values(const Tensor& like) {
  const Tensor places = at::arange(32, like.options().dtype(at::kInt));
  return at::ones_like(places).bitwise_left_shift_(places);
}

Tensor packed(const Tensor& lost) {
  const Tensor padded = at::constant_pad_nd(lost, {0, -lost.size(1) & 31});
  return (padded.view({lost.size(0), -1, 32}) * bit_values(lost)).sum(2).to(at::kInt);
}

Tensor unpacked(const Tensor& mask, int64_t columns) {
  return (mask.unsqueeze(2) & bit_values(mask)).ne(0).flatten(1).narrow(1, 0, columns);
}

// A part's subtraction, on a copy. Both directions use this, so they get the same bits.
Tensor undone(const Oriented& back, double scale, int64_t row, const Tensor& merged) {
  Oriented part = back.rows(row, merged.size(0));
  part.weight = dense_copy(merged);
  part.merge(scale);
  return part.weight;
}

// The distance that says that the value is kept instead.
constexpr int kFar = -128;

void merge_by_parts(const Oriented& forth, const Oriented& back, double scale,
                    Remainder& remainder) {
  std::vector<Tensor> values, distances{remainder.distances};
  forth.for_each_part([&](const Oriented& part, int64_t row) {
    const Tensor old = as_integers(dense_copy(part.weight));
    part.merge(scale);
    const Tensor distance = old - as_integers(undone(back, -scale, row, part.weight));
    Tensor lost = distance != 0;
    remainder.mask.narrow(0, row, lost.size(0)).copy_(packed(lost));
    if (part.factor.defined()) {
      const Tensor far = (distance <= kFar) | (distance >= -kFar);
      distances.push_back(distance.masked_fill(far, kFar).masked_select(lost).to(at::kChar));
      lost = far;
    }
    values.push_back(old.masked_select(lost));
  });
  remainder.values = at::cat(values).view(forth.weight.scalar_type());
  remainder.distances = at::cat(distances);
}

void revert_by_parts(const Oriented& back, double scale, const Remainder& remainder) {
  Tensor values = as_integers(remainder.values), distances = remainder.distances;
  const auto scatter = [](Tensor& rest, const Tensor& where, const Tensor& into) {
    into.masked_scatter_(where, rest);
    rest = rest.slice(0, where.sum().item<int64_t>());
    return into;
  };
  back.for_each_part([&](const Oriented& part, int64_t row) {
    Tensor lost = unpacked(remainder.mask.narrow(0, row, part.weight.size(0)), part.weight.size(1));
    const Tensor old = as_integers(undone(back, scale, row, part.weight));
    if (part.factor.defined()) {
      const Tensor distance = scatter(distances, lost, distances.new_zeros(lost.sizes()));
      old.add_(distance);
      lost = distance == kFar;
    }
    as_integers(part.weight).copy_(scatter(values, lost, old));
  });
}

Tensor merge_on_cpu(const Oriented& forth, double scale, const Tensor& mask, const Tensor& hashes) {
  auto pieces = lora::merge_reversibly_cpu(forth.problem(scale), words_in(mask), words_in(hashes));
  std::vector<int64_t> starts{0};
  for (const std::vector<char>& piece : pieces) starts.push_back(starts.back() + std::ssize(piece));
  Tensor values = forth.weight.new_empty({starts.back() / forth.weight.element_size()});
  auto* bytes = static_cast<char*>(values.data_ptr());
  // Each thread copies and frees about the pieces that it made, which are still in its cache.
  constexpr int64_t kGrainBytes = 1 << 14;
  const int64_t count = std::ssize(pieces);
  parallel_for(count, kGrainBytes * count / (starts.back() + 1) + 1,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i)
                   std::ranges::copy(std::exchange(pieces[i], {}), bytes + starts[i]);
               });
  return values;
}

// A weight's lost values on an accelerator, and where each row's end.
class DeviceRows {
 public:
  DeviceRows(const Tensor& weight, const Tensor& mask)
      : guard_(weight.device()),
        kernels_(kernels_for(weight.device())),
        ends_(weight.new_empty({weight.size(0)}, at::kLong)),
        lost_{bytes_of(weight), static_cast<int>(weight.element_size()), words_in(mask),
              ends_.data_ptr<int64_t>()} {
    kernels_.count_lost(lost_, current_stream(ends_.device()));
    ends_.cumsum_(0);
  }

  int64_t count() const { return ends_[-1].item<int64_t>(); }

  void move(const Tensor& values, bool back) {
    lost_.values = values.data_ptr();
    lost_.count = values.numel();
    kernels_.move_lost(lost_, back, current_stream(ends_.device()));
  }

 private:
  c10::DeviceGuard guard_;
  const cuda::Kernels& kernels_;
  Tensor ends_;
  lora::Lost lost_;
};

// How many values there are must be known before they can be moved, so the product is made twice.
Tensor merge_on_device(const Oriented& forth, double scale, const Tensor& mask) {
  const at::Device device = mask.device();
  const c10::DeviceGuard guard(device);
  kernels_for(device).find_lost(forth.problem(scale), words_in(mask.zero_()),
                                forth.workspace().mutable_data_ptr(), current_stream(device));
  DeviceRows rows(forth.weight, mask);
  Tensor values = forth.weight.new_empty({rows.count()});
  rows.move(values, /*back=*/false);
  forth.merge(scale);
  return values;
}

bool is_fused(const Oriented& matrices) {
  return matrices.suits_kernel() && !matrices.factor.defined();
}

}  // namespace

uint64_t checksum(const Tensor& tensor) {
  TORCH_CHECK_TYPE(is_kernel_dtype(tensor.scalar_type()) && tensor.layout() == at::kStrided,
                   "checksum: needs a strided floating-point tensor of 16 bits or more, got a ",
                   tensor.layout(), " ", tensor.scalar_type());
  check_storage("checksum", "a tensor", tensor);
  if (tensor.numel() == 0) return 0;
  const at::NoGradGuard no_grad;
  Tensor rows = tensor.dim() < 2 ? tensor.reshape({1, -1}) : tensor.flatten(1);
  if (lora::is_transposed(rows)) rows = rows.t();
  return checksum_of(rows, hash_rows(rows));
}

uint64_t LoraUpdate::operands() const { return checksum_of(joined()); }

Remainder LoraUpdate::apply_reversibly() const {
  const Adapter all = joined();
  const Oriented forth = lora::begin_merge(weight_, all.b, all.a, all.factor);
  const at::NoGradGuard no_grad;
  const Tensor& rows = forth.weight;
  Remainder remainder{
      .mask = rows.new_empty({rows.size(0), lora::mask_words(rows.size(1))}, at::kInt),
      .values = rows.new_empty({0}),
      .distances = rows.new_empty({0}, at::kChar),
      .operands = checksum_of(all)};
  if (rows.numel() == 0) return remainder;
  if (is_fused(forth) && rows.is_cpu()) {
    const Tensor hashes = rows.new_empty({rows.size(0)}, at::kInt);
    remainder.values = merge_on_cpu(forth, all.scale, remainder.mask, hashes);
    remainder.merged = checksum_of(rows, hashes);
    return remainder;
  }
  if (is_fused(forth)) {
    remainder.values = merge_on_device(forth, all.scale, remainder.mask);
  } else {
    const Adapter back = opposite(all);
    merge_by_parts(forth, {weight_, back.b, back.a, back.factor}, all.scale, remainder);
  }
  remainder.merged = checksum(weight_);
  return remainder;
}

void LoraUpdate::revert(const Remainder& given) const {
  const Adapter all = opposite(joined());
  const Oriented back = lora::begin_merge(weight_, all.b, all.a, all.factor);
  const at::NoGradGuard no_grad;
  const Tensor& rows = back.weight;
  const Remainder remainder{given.mask.to(rows.device()).contiguous(),
                            given.values.to(rows.device()).contiguous(),
                            given.distances.to(rows.device())};
  const Tensor &mask = remainder.mask, &values = remainder.values;
  TORCH_CHECK_VALUE(
      mask.scalar_type() == at::kInt && values.dtype() == rows.dtype() && mask.dim() == 2 &&
          mask.size(0) == rows.size(0) && mask.size(1) == lora::mask_words(rows.size(1)),
      "revert: needs the remainder of a ", rows.scalar_type(), " weight of shape ", weight_.sizes(),
      ", got ", values.scalar_type(), " values and a mask of shape ", mask.sizes());
  if (rows.numel() == 0) return;
  if (!is_fused(back)) return revert_by_parts(back, all.scale, remainder);
  if (rows.is_cpu()) {
    return lora::revert_cpu(back.problem(all.scale), words_in(mask), values.const_data_ptr(),
                            values.numel());
  }
  DeviceRows lost(rows, mask);
  back.merge(all.scale);
  lost.move(values, /*back=*/true);
}

}  // namespace assay
