// The statistics on a real Accelerator.
#include <ATen/ops/scalar_tensor.h>

#include <optional>

#include "assay/operator/storage.h"
#include "assay/python/define.h"
#include "assay/stats/advantages.h"
#include "assay/stats/stats.h"

namespace assay::python {
namespace {

using at::Tensor;

// AttributeError is what the originals raise, at their first call of a tensor's method.
Tensor tensor_argument(const char* caller, const py::handle& value) {
  if (!py::isinstance(value, import("torch").attr("Tensor"))) {
    raise(PyExc_AttributeError,
          c10::str(caller, ": needs a tensor, got ", Py_TYPE(value.ptr())->tp_name));
  }
  auto tensor = value.cast<Tensor>();
  check_storage(caller, "a tensor", tensor);
  return tensor;
}

Tensor on_device(const char* caller, const py::handle& value, const py::handle& accelerator) {
  const py::object device = import("torch").attr("device")(accelerator.attr("device"));
  return tensor_argument(caller, value).to(device.cast<at::Device>());
}

std::optional<Tensor> mask_on_device(const char* caller, const py::handle& mask,
                                     const py::handle& accelerator) {
  if (mask.is_none()) return std::nullopt;
  return on_device(caller, mask, accelerator);
}

Group group_of(const char* caller, const py::handle& accelerator) {
  if (!truthy(accelerator.attr("use_distributed"))) return {};
  Group group = default_group();
  TORCH_CHECK(group, caller,
              ": needs a torch.distributed process group, got a distributed accelerator with none");
  return group;
}

// Other Python threads may run while this one computes, or waits for its peers.
template <typename Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release released;
  return work();
}

py::tuple global_statistics(const py::object& accelerator, const py::object& xs,
                            const py::object& mask, const py::object& device) {
  constexpr const char* kName = "get_global_statistics";
  const Tensor values = on_device(kName, xs, accelerator);
  const std::optional<Tensor> weights = mask_on_device(kName, mask, accelerator);
  const Group group = group_of(kName, accelerator);
  const auto found = without_gil([&] { return get_global_statistics(values, weights, group); });
  const auto moved = [&](const Tensor& tensor) { return py::cast(tensor).attr("to")(device); };
  return py::make_tuple(moved(found.mean), moved(found.variance), moved(found.count));
}

Tensor whiten_on_ranks(const py::object& xs, const py::object& mask, bool shift_mean,
                       const py::object& accelerator) {
  constexpr const char* kName = "whiten";
  const Tensor values = on_device(kName, xs, accelerator);
  const std::optional<Tensor> weights = mask_on_device(kName, mask, accelerator);
  const Group group = group_of(kName, accelerator);
  const at::Device home = xs.cast<Tensor>().device();
  return without_gil([&] { return whiten(values, weights, shift_mean, group).to(home); });
}

Tensor advantages_on_ranks(const py::object& rewards, const py::object& ids, int64_t size,
                           double eps, double correction, bool scale,
                           const py::object& accelerator) {
  constexpr const char* kName = "group_advantages";
  const Tensor values = on_device(kName, rewards, accelerator);
  const std::optional<Tensor> keys = mask_on_device(kName, ids, accelerator);
  const Group group = group_of(kName, accelerator);
  const AdvantageOptions options{eps, correction, scale};
  const at::Device home = rewards.cast<Tensor>().device();
  return without_gil([&] {
    return (keys ? group_advantages(values, *keys, options, group)
                 : group_advantages(values, size, options, group))
        .to(home);
  });
}

py::object mean_over_ranks(const py::object& tensor) {
  const Group group = default_group();
  if (!group) return tensor;
  const Tensor mine = tensor_argument("reduce_mean", tensor);
  return py::cast(without_gil([&] { return reduce_mean(mine, group); }));
}

void init_moments(const py::object& self, const py::object& accelerator) {
  self.attr("mean") = 0;
  self.attr("std") = 1;
  self.attr("var") = 1;
  self.attr("count") = RunningMoments().count;
  self.attr("accelerator") = accelerator;
}

// The attributes are float32, in which a long stream's mean would stop moving. So the float64
// values are kept too, and each holds for as long as its attribute is still its rounding.
constexpr const char* kUnrounded = "_unrounded";

double read_moment(const py::object& self, const char* name) {
  const double shown = py::float_(self.attr(name));
  const py::object kept = py::getattr(self, kUnrounded, py::dict()).attr("get")(name, shown);
  const auto unrounded = kept.cast<double>();
  return static_cast<float>(unrounded) == shown ? unrounded : shown;
}

py::tuple update_moments(const py::object& self, const py::object& xs) {
  constexpr const char* kName = "RunningMoments.update";
  const py::object accelerator = self.attr("accelerator");
  const Group group = group_of(kName, accelerator);
  const Tensor values = group ? on_device(kName, xs, accelerator) : tensor_argument(kName, xs);
  RunningMoments moments{.mean = read_moment(self, "mean"),
                         .var = read_moment(self, "var"),
                         .count = py::float_(self.attr("count"))};
  const auto batch = without_gil([&] { return moments.update(values, group); });

  if (batch.count > 0) {
    // Devices and dtypes are the original's, which differ between one rank and several.
    const auto options = at::device(group ? at::Device(at::kCPU) : values.device());
    const at::ScalarType dtype =
        group && values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    const auto rounded = [&](double value, at::ScalarType to) {
      return at::scalar_tensor(to == at::kFloat ? static_cast<float>(value) : value,
                               options.dtype(to));
    };
    self.attr("mean") = rounded(moments.mean, dtype);
    self.attr("var") = rounded(moments.var, dtype);
    if (moments.count > 1) self.attr("std") = rounded(moments.std, at::kFloat);
    self.attr("count") =
        group ? py::cast(at::scalar_tensor(moments.count, at::kDouble)) : py::cast(moments.count);
    self.attr(kUnrounded) = py::dict("mean"_a = moments.mean, "var"_a = moments.var);
  }
  return py::make_tuple(batch.mean, batch.std);
}

}  // namespace

void bind_stats(py::module_& module) {
  module.def("get_global_statistics", &global_statistics, "accelerator"_a, "xs"_a,
             "mask"_a = py::none(), "device"_a = "cpu",
             "get_global_statistics(accelerator, xs, mask=None, device='cpu')\n--\n\n"
             "The mean, variance and count of the unmasked values on all ranks, on `device`.");
  module.def("whiten_on_ranks", &whiten_on_ranks, "xs"_a, "mask"_a, "shift_mean"_a, "accelerator"_a,
             "whiten_on_ranks(xs, mask, shift_mean, accelerator)\n--\n\n"
             "`whiten`, by the statistics of all ranks.");
  module.def("advantages_on_ranks", &advantages_on_ranks);
  module.def("reduce_mean", &mean_over_ranks, "tensor"_a,
             "reduce_mean(tensor)\n--\n\n"
             "The mean of each element over the ranks. Without a process group, `tensor` itself.");
  const py::object type =
      define_class(module, "RunningMoments",
                   "RunningMoments(accelerator)\n--\n\n"
                   "The `mean`, `std`, `var` and `count` of a stream of batches, on all ranks.");
  define_method(type, "__init__", &init_moments, "accelerator"_a,
                "__init__(self, accelerator)\n--\n\nStart with no values.");
  define_method(type, "update", &update_moments, "xs"_a,
                "update(self, xs)\n--\n\n"
                "Add every rank's batch, and return its mean and sample standard deviation.");
}

}  // namespace assay::python
