// ATen on the device. Copies and fills are queued. Other operators wait for the current stream, and
// then fall back to the CPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <regex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "tests/rehearsal/memory.h"
#include "tests/rehearsal/streams.h"

// A seed and an offset, as CUDA's generator has, and as DTensor expects. Python gets and sets them.
[[gnu::visibility("default")]] std::array<uint64_t, 2> assay_rehearsal_random_state;

namespace assay::rehearsal {
namespace {

using at::Tensor;
template <typename T>
using Maybe = std::optional<T>;

// The same elements as a CPU tensor. It does not keep them alive, and nor does a GPU's queue.
Tensor on_host(const Tensor& tensor) {
  void* data = const_cast<void*>(tensor.const_data_ptr());
  Tensor view = at::from_blob(tensor.is_cpu() ? data : host_address(data), tensor.sizes(),
                              tensor.strides(), tensor.scalar_type());
  view._set_neg(tensor.is_neg());
  view._set_conj(tensor.is_conj());
  return view;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  const Tensor& outer = source.is_cpu() ? source : target;
  const auto pinned = outer.is_cpu() ? pinned_owner(outer.const_data_ptr()) : nullptr;
  Tensor to = on_host(target);
  const Tensor from = on_host(source).expand_as(to);  // Unlike shapes raise now, as on CUDA.
  const Mark copied =
      enqueue(current_stream(), [from, to, pinned]() mutable { at::native::copy_(to, from); });
  if (outer.is_cpu() && !(pinned && non_blocking)) {
    ++counts().waits;
    run_to(copied);
  }
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  at::native::resize_output(target, source.sizes());
  return copy_from(source, target, false);
}

Tensor& fill(Tensor& self, const at::Scalar& value) {
  return self.copy_(at::native::scalar_tensor(value, self.scalar_type(), {}, at::kCPU).pin_memory(),
                    true);
}

c10::Allocator* allocator() { return c10::GetAllocator(at::kPrivateUse1); }
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor poisoned_if_asked(Tensor tensor) {
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory()) {
    at::native::fill_empty_deterministic_(tensor);
  }
  return tensor;
}

Tensor empty(at::IntArrayRef shape, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
             Maybe<at::Device>, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  return poisoned_if_asked(
      at::detail::empty_generic(shape, allocator(), kKeys, c10::dtype_or_default(dtype), format));
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>) {
  return poisoned_if_asked(at::detail::empty_strided_generic(shape, strides, allocator(), kKeys,
                                                             c10::dtype_or_default(dtype)));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): ATen fixes the signature.
const Tensor& resize(const Tensor& self, at::IntArrayRef shape, Maybe<at::MemoryFormat> format) {
  if (self.sizes() == shape && !format) return self;
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  tensor.set_sizes_contiguous(shape);
  if (format) tensor.empty_tensor_restride(*format);
  const size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
  if (bytes > self.storage().nbytes()) {
    at::native::resize_bytes_nocuda(self.storage(), static_cast<int64_t>(bytes));
  }
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// CUDA has these two, and the CPU does not.
Tensor histc_of_any_dtype(const Tensor& self, int64_t bins, const at::Scalar& min,
                          const at::Scalar& max) {
  return self.cpu().to(at::kDouble).histc(bins, min, max).to(self.options());
}

// What would be one kernel on a GPU counts as one, whatever copies stand in for it here.
class OneLaunch {
 public:
  OneLaunch() = default;
  OneLaunch(const OneLaunch&) = delete;
  OneLaunch& operator=(const OneLaunch&) = delete;
  ~OneLaunch() { counts().launches = before_ + 1; }

 private:
  int64_t before_ = counts().launches;
};

// What Torch asks on CUDA.
void check_widening(const Tensor& left, const Tensor& right, at::ScalarType wide) {
  TORCH_CHECK(left.dtype() == right.dtype() && left.element_size() == 2 && wide == at::kFloat,
              "only 16-bit matrices of one dtype are widened, and only to float32");
  TORCH_CHECK(left.dtype() != at::kHalf || !at::globalContext().allowFP16AccumulationCuBLAS(),
              "float16 is not widened under allow_fp16_accumulation");
}

Tensor& widening_addmm(const Tensor& self, const Tensor& left, const Tensor& right,
                       at::ScalarType wide, const at::Scalar& beta, const at::Scalar& alpha,
                       Tensor& out) {
  check_widening(left, right, wide);
  const OneLaunch counted;
  return out.copy_(self.to(wide).addmm(left.to(wide), right.to(wide), beta, alpha));
}

Tensor& widening_mm(const Tensor& left, const Tensor& right, at::ScalarType wide, Tensor& out) {
  check_widening(left, right, wide);
  const OneLaunch counted;
  return out.copy_(left.to(wide).mm(right.to(wide)));
}

Tensor convolution(const Tensor& input, const Tensor& weight, const Maybe<Tensor>& bias,
                   at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                   bool transposed, at::IntArrayRef output_padding, int64_t groups) {
  const Tensor added = bias && bias->defined() ? bias->cpu() : Tensor();
  return at::convolution(input.cpu(), weight.cpu(), added, stride, padding, dilation, transposed,
                         output_padding, groups)
      .to(input.device());
}

// Calls visit(value) on each tensor of a boxed argument, and puts back what that returns.
template <typename Visit>
c10::IValue map_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) return value.toTensor().defined() ? visit(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), visit));
  return list;
}

// CUDA takes a CPU tensor as a scalar that is only read, or as indices, and otherwise raises.
void refuse_cpu_tensors(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  const auto values = torch::jit::last(stack, schema.arguments().size());
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const bool is_written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    if (argument.name() == "indices" && values[i].isList()) continue;
    map_tensors(values[i], [&](const Tensor& tensor) {
      const bool is_scalar = tensor.dim() == 0 && !is_written && schema.name() != "aten::equal" &&
                             !(values[i].isList() && schema.name() == "aten::cat");
      TORCH_CHECK(!tensor.is_cpu() || is_scalar,
                  "Expected all tensors to be on the same device, but ", argument.name(), " of ",
                  schema.name(), " is on the CPU");
      return c10::IValue(tensor);
    });
  }
}

void draw_from_the_devices_state(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const std::optional<int> place = schema.argumentIndexWithName("generator");
  if (!place) return;
  c10::IValue& generator = torch::jit::peek(stack, *place, schema.arguments().size());
  TORCH_CHECK(generator.isNone(), "Expected a generator of the device, but found the CPU's");
  auto& [seed, offset] = assay_rehearsal_random_state;
  generator = at::detail::createCPUGenerator(c10::get_hash(seed, offset += 4));
}

template <c10::DispatchKey kTo = c10::DispatchKey::CPU>
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const OneLaunch counted;
  refuse_cpu_tensors(op.schema(), *stack);
  draw_from_the_devices_state(op.schema(), *stack);
  try {
    at::native::cpu_fallback(op, stack, /*error_on_views=*/true, kTo);
  } catch (const c10::Error& error) {
    // On CUDA a bad index is found by the kernel, and spoils the device.
    static const std::regex bad_index("(index|Target) .*out of (bounds|range)");
    if (!std::regex_search(error.msg(), bad_index)) throw;
    run_to(enqueue(current_stream(), [&] { throw std::runtime_error(error.msg()); }));
  }
}

// CUDA multiplies by a number's reciprocal, so its quotients differ from the CPU's in the last bit.
void divide(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor by = torch::jit::peek(*stack, 1, 3).toTensor();
  if (!by.is_cpu() || by.dim() > 0) return fall_back(op, stack);
  const Tensor self = torch::jit::peek(*stack, 0, 3).toTensor();
  Tensor out = torch::jit::peek(*stack, 2, 3).toTensor();
  torch::jit::drop(*stack, 3);
  stack->emplace_back(out.copy_(self.to(out.scalar_type()).mul(1 / by.item<double>())));
}

// Gloo stands in for NCCL: the group serves this device alone, and is shown host addresses.
void collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::DispatchKeySet next =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (next.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1) {
    return op.redispatchBoxed(next, stack);
  }
  refuse_cpu_tensors(op.schema(), *stack);
  run_to(end_of(current_stream()));
  const torch::jit::Stack alive = *stack;
  for (c10::IValue& value : *stack) {
    value = map_tensors(value, [](const Tensor& tensor) { return c10::IValue(on_host(tensor)); });
  }
  op.redispatchBoxed(next, stack);
  if (const auto work = stack->back().toCustomClass<c10d::Work>()) work->wait();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  namespace native = at::native;
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("fill_.Scalar", fill);
  library.impl("zero_", [](Tensor& self) -> Tensor& { return fill(self, 0); });
  library.impl("record_stream", [](Tensor&, at::Stream stream) { stream.synchronize(); });
  library.impl("addmm.dtype_out", widening_addmm);
  library.impl("mm.dtype_out", widening_mm);
  library.impl("mm.dtype",
               [](const Tensor& left, const Tensor& right, at::ScalarType wide) -> Tensor {
                 Tensor out = left.new_empty({left.size(0), right.size(1)}, wide);
                 return widening_mm(left, right, wide, out);
               });
  library.impl("histc", histc_of_any_dtype);
  library.impl("div.out", torch::CppFunction::makeFromBoxedFunction<divide>());
  library.impl("convolution_overrideable", convolution);
  // So that a parameter keeps its identity, and its ties, as it moves between devices.
  library.impl("_has_compatible_shallow_copy_type",
               [](const Tensor&, const Tensor&) { return true; });
  // These touch no element.
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("is_set_to", native::is_set_to);
  library.impl("set_.source_Tensor", native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(native::set_));
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back<>>());
}

// A sparse tensor is two dense ones, so the code that takes it apart serves any device.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  namespace native = at::native;
  library.impl("_sparse_coo_tensor_with_dims", native::new_with_dims_sparse);
  library.impl("_sparse_coo_tensor_with_dims_and_tensors",
               native::new_with_dims_and_tensor_sparse_symint);
  library.impl("empty.memory_format", native::empty_sparse);
  library.impl("empty_like", native::empty_like_sparse_coo);
  library.impl("copy_", native::copy_sparse_wrapper_);
  library.impl("copy_sparse_to_sparse_", native::copy_sparse_);
  library.impl("clone", native::clone_sparse);
  library.impl("_values", native::_values_sparse);
  library.impl("_indices", native::_indices_sparse);
  library.impl("values", native::values_sparse);
  library.impl("_nnz", native::_nnz_sparse);
  library.impl("sparse_dim", native::sparse_dim_sparse);
  library.impl("dense_dim", native::dense_dim_sparse);
  library.impl("is_coalesced", native::is_coalesced_sparse);
  library.impl("_coalesced_", native::_coalesced_sparse_);
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) {
  library.fallback(
      torch::CppFunction::makeFromBoxedFunction<fall_back<c10::DispatchKey::SparseCPU>>());
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const char* name :
       {"allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "allreduce_",
        "allreduce_coalesced_", "barrier", "broadcast_", "gather_", "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_", "scatter_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<collective>());
  }
}

}  // namespace assay::rehearsal
