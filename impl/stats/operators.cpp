// The operators assay::whiten, assay::_moments and assay::_merge_moments: what they accept, their
// outputs, and their choice of kernel.
#include "assay/stats/operators.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <torch/library.h>

#include <cmath>

#include "assay/cuda/kernels.h"
#include "assay/kernel/huge_pages.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/dispatch.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"
#include "assay/stats/aten_version.h"
#include "assay/stats/kernel.h"

namespace assay::stats {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

constexpr int64_t kFields = sizeof(Moments) / sizeof(double);

void check_sample(std::string_view name, const Tensor& xs, const MaybeTensor& mask) {
  const at::ScalarType dtype = xs.scalar_type();
  TORCH_CHECK(is_kernel_dtype(dtype) || at::isIntegralType(dtype, /*includeBool=*/false), name,
              ": needs integers or floats of 16 bits or more, got ", dtype);
  TORCH_CHECK_NOT_IMPLEMENTED(xs.layout() == at::kStrided, name, ": needs dense values, got ",
                              xs.layout());
  check_storage(name, "values", xs);
  if (!mask || !mask->defined()) return;
  check_storage(name, "a mask", *mask);
  TORCH_CHECK_NOT_IMPLEMENTED(!mask->is_complex() && mask->layout() == at::kStrided, name,
                              ": needs a dense mask of real numbers, got ", mask->toString());
  TORCH_CHECK(mask->device() == xs.device() || (mask->dim() == 0 && mask->is_cpu()), name,
              ": needs the mask on ", xs.device(), " with the values, got it on ", mask->device());
  for (int64_t dim = -std::min(xs.dim(), mask->dim()); dim < 0; ++dim) {
    const c10::SymInt size = xs.sym_size(dim);
    const c10::SymInt other = mask->sym_size(dim);
    TORCH_SYM_CHECK(size.sym_eq(other) | size.sym_eq(1) | other.sym_eq(1), name,
                    ": needs a mask that broadcasts with values of shape ", xs.sym_sizes(),
                    ", got ", mask->sym_sizes());
  }
}

void check_parts(std::string_view name, const Tensor& parts, at::Device device) {
  TORCH_CHECK(parts.scalar_type() == at::kDouble && parts.dim() == 2 && parts.sym_size(0) > 0 &&
                  parts.sym_size(1) == kFields && parts.device() == device,
              name, ": needs rows of count, mean and variance in float64 on ", device, ", got ",
              parts.toString(), " of shape ", parts.sym_sizes());
  check_storage(name, "moments", parts);
}

// What (xs - xs.sum() / mask.sum()) promotes to.
at::ScalarType whitened_dtype(const Tensor& xs, const MaybeTensor& mask) {
  const at::ScalarType dtype = xs.scalar_type();
  if (!mask || !mask->defined() || !is_kernel_dtype(mask->scalar_type())) {
    return xs.is_floating_point() ? dtype : at::get_default_dtype_as_scalartype();
  }
  return xs.is_floating_point() && xs.dim() > 0 ? dtype
                                                : at::promote_types(dtype, mask->scalar_type());
}

std::optional<Element> element_of(at::ScalarType dtype) {
  if (dtype == at::kDouble) return Element::kFloat64;
  if (dtype == at::kFloat) return Element::kFloat32;
  if (dtype == at::kBFloat16) return Element::kBFloat16;
  if (dtype == at::kHalf) return Element::kFloat16;
  if (dtype == at::kBool || dtype == at::kByte) return Element::kUInt8;
  if (dtype == at::kInt) return Element::kInt32;
  if (dtype == at::kLong) return Element::kInt64;
  return std::nullopt;
}

// The tensor in place. Only for a rare dtype, or too many strides, is it replaced by a copy.
Strided strided(Tensor& tensor) {
  const std::optional<Element> element = element_of(tensor.scalar_type());
  if (!element) return strided(tensor = tensor.to(at::kDouble));
  Strided view{tensor.const_data_ptr(), *element};
  if (tensor.numel() == 0) return view;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    const int64_t size = tensor.size(dim);
    const int64_t stride = tensor.stride(dim);
    if (size == 1) continue;
    const int last = view.rank - 1;
    if (view.sizes[last] == 1) view.strides[last] = stride;
    if (stride == view.sizes[last] * view.strides[last]) {
      view.sizes[last] *= size;
    } else if (view.rank < Strided::kMaxRank) {
      view.sizes[view.rank] = size;
      view.strides[view.rank++] = stride;
    } else {
      return strided(tensor = tensor.contiguous());
    }
  }
  return view;
}

Parts parts_of(const Tensor& contiguous) {
  return {static_cast<const Moments*>(contiguous.const_data_ptr()), contiguous.size(0)};
}

Moments* moments_in(const Tensor& tensor) {
  return static_cast<Moments*>(tensor.mutable_data_ptr());
}

// The moments of each part of the sample, a row each.
Tensor summarize(const Tensor& xs, const MaybeTensor& mask) {
  Tensor values = xs;
  Tensor weights = mask && mask->defined() ? mask->to(xs.device()) : Tensor();
  if (weights.defined() && weights.sizes() != values.sizes()) {
    const at::DimVector shape = at::infer_size_dimvector(values.sizes(), weights.sizes());
    values = values.expand(shape);
    weights = weights.expand(shape);
  }
  if (!use_tuned_kernel(xs)) return summarize_aten(values, weights);

  const Sample sample{values.numel(), strided(values),
                      weights.defined() ? strided(weights) : Strided()};
  const at::TensorOptions options = xs.options().dtype(at::kDouble);
  if (!xs.is_cpu()) {
    const cuda::Kernels& kernels = kernels_for(xs.device());
    Tensor parts = at::empty({kernels.part_count(sample.length), kFields}, options);
    kernels.summarize(sample, moments_in(parts), current_stream(xs.device()));
    return parts;
  }
  Tensor parts = at::empty({part_count_cpu(sample.length), kFields}, options);
  summarize_cpu(sample, moments_in(parts));
  return parts;
}

// The three allocate_ functions validate, and are the fake kernels.

Tensor allocate_merged(const Tensor& parts) {
  check_parts("_merge_moments", parts, parts.device());
  return parts.new_empty({kFields});
}

Tensor run_merge(const Tensor& parts) {
  const c10::DeviceGuard device(parts.device());
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  Tensor merged = allocate_merged(parts);
  if (!use_tuned_kernel(parts)) return merge_aten(parts);
  const Tensor rows = parts.contiguous();
  if (parts.is_cpu()) {
    *moments_in(merged) = merge_cpu(parts_of(rows));
  } else {
    kernels_for(parts.device())
        .merge_moments(parts_of(rows), moments_in(merged), current_stream(parts.device()));
  }
  return merged;
}

Tensor allocate_moments(const Tensor& xs, const MaybeTensor& mask) {
  check_sample("_moments", xs, mask);
  return xs.new_empty({kFields}, at::kDouble);
}

Tensor run_moments(const Tensor& xs, const MaybeTensor& mask) {
  const c10::DeviceGuard device(xs.device());
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  check_sample("_moments", xs, mask);
  return run_merge(summarize(xs, mask));
}

Tensor allocate_whitened(const Tensor& xs, const MaybeTensor& mask, bool /*shift_mean*/,
                         const MaybeTensor& parts) {
  check_sample("whiten", xs, mask);
  if (parts && parts->defined()) check_parts("whiten", *parts, xs.device());
  return at::empty_symint(xs.sym_sizes(), xs.options().dtype(whitened_dtype(xs, mask)));
}

Tensor run_whiten(const Tensor& xs, const MaybeTensor& mask, bool shift_mean,
                  const MaybeTensor& given_parts) {
  const c10::DeviceGuard device(xs.device());
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  Tensor out = allocate_whitened(xs, mask, shift_mean, given_parts);
  const Tensor parts =
      given_parts && given_parts->defined() ? given_parts->contiguous() : summarize(xs, mask);
  check_weights("whiten", parts);
  if (!use_tuned_kernel(xs)) {
    whiten_aten(xs, parts, shift_mean, out);
    return out;
  }
  Tensor values = xs;
  const WhitenArgs args{xs.numel(),
                        strided(values),
                        parts_of(parts),
                        shift_mean,
                        kernel_dtype(out.scalar_type()),
                        out.mutable_data_ptr()};
  if (xs.is_cpu()) {
    prefer_huge_pages(args.out, out.nbytes());
    whiten_cpu(args);
  } else {
    kernels_for(xs.device()).whiten(args, current_stream(xs.device()));
  }
  return out;
}

}  // namespace

void check_weights(const char* caller, const Tensor& moments) {
  // Elsewhere, looking at the values would cost a synchronisation.
  if (!moments.is_cpu() || !is_in_memory(moments)) return;
  const auto* fields = moments.const_data_ptr<double>();
  for (int64_t count = 0; count < moments.numel(); count += kFields) {
    TORCH_CHECK_VALUE(std::isfinite(fields[count]), caller,
                      ": needs a mask of finite weights that are not negative, got others on some "
                      "rank; for an additive mask pass mask == 0, and for labels labels != -100");
  }
}

Tensor local_moments(const char* caller, const Tensor& xs, const MaybeTensor& mask) {
  static const auto op = find_operator<decltype(run_moments)>("assay::_moments");
  check_sample(caller, xs, mask);
  return op.call(xs, mask);
}

Tensor merge_moments(const Tensor& parts) {
  static const auto op = find_operator<decltype(run_merge)>("assay::_merge_moments");
  return op.call(parts);
}

Tensor local_whiten(const Tensor& xs, const MaybeTensor& mask, bool shift_mean,
                    const MaybeTensor& parts) {
  static const auto op = find_operator<decltype(run_whiten)>("assay::whiten");
  return op.call(xs, mask, shift_mean, parts);
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  const auto define = [&](const char* name, const char* signature, auto run, auto fake) {
    library.def(c10::str(name, signature).c_str(), {at::Tag::pt2_compliant_tag});
    library.impl(name, c10::DispatchKey::CompositeExplicitAutograd, run);
    library.impl(name, c10::DispatchKey::Meta, fake);
    library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  };
  define("whiten",
         "(Tensor xs, Tensor? mask, bool shift_mean=True, *, Tensor? parts=None) -> Tensor",
         run_whiten, allocate_whitened);
  define("_moments", "(Tensor xs, Tensor? mask) -> Tensor", run_moments, allocate_moments);
  define("_merge_moments", "(Tensor parts) -> Tensor", run_merge, allocate_merged);
}

}  // namespace assay::stats
