#include "assay/lora/shards.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <string>

#include "assay/lora/peft_fields.h"
#include "assay/python/fsdp.h"

namespace assay::python {
namespace {

using at::Tensor;

thread_local const GatheredAdapters* innermost = nullptr;

py::object parameter_of(const py::handle& module, const py::handle& name) {
  return module.attr("_parameters"_name).attr("get"_name)(name);
}

// A DTensor whose shard the core can work on.
struct Layout {
  Tensor local;
  std::vector<int64_t> shape;
  std::vector<MeshAxis> axes;  // Only those that shard it.
  std::vector<Group> groups;
  at::DeviceType mesh_device = at::kCPU;

  static std::optional<Layout> of(const py::handle& parameter) {
    if (!is_dtensor(parameter)) return std::nullopt;
    const py::object spec = parameter.attr("_spec"_name), mesh = spec.attr("mesh"_name);
    const py::object local = parameter.attr("_local_tensor"_name);
    if (!THPVariable_CheckExact(local.ptr()) || mesh.attr("get_coordinate"_name)().is_none())
      return std::nullopt;
    Layout layout{THPVariable_Unpack(local.ptr()).variable_data(),
                  THPVariable_Unpack(parameter.ptr()).sizes().vec()};
    if (!is_kernel_dtype(layout.local.scalar_type()) || layout.local.is_meta()) return std::nullopt;
    layout.mesh_device = at::Device(mesh.attr("device_type"_name).cast<std::string>()).type();
    int64_t axis = -1;
    for (const py::handle placement : spec.attr("placements"_name)) {
      ++axis;
      if (truthy(placement.attr("is_replicate"_name)())) continue;
      if (!py::hasattr(placement, "dim"_name)) return std::nullopt;
      const Group& group =
          layout.groups.emplace_back(core_group(mesh.attr("get_group"_name)(axis)));
      layout.axes.push_back(
          {group->getSize(), group->getRank(), placement.attr("dim"_name).cast<int64_t>(),
           py::getattr(placement, "split_factor"_name, py::int_(1)).cast<int64_t>()});
    }
    return layout;
  }

  // As FSDP2 and HSDP have it.
  bool is_in_runs_of_rows() const {
    return axes.size() == 1 && axes[0].dim == 0 && axes[0].split_factor == 1;
  }

  // FSDP may keep shards on the CPU, where its process group cannot gather them.
  at::Device meeting_device() const {
    return local.device().type() == mesh_device ? local.device() : mesh_device;
  }
};

using Pending = std::vector<std::pair<PyObject*, Layout>>;

// They have one group and one dtype. Each is padded to its longest shard.
void gather_together(const Pending& pending, std::unordered_map<PyObject*, Tensor>& wholes) {
  const Layout& first = pending[0].second;
  const int64_t world = first.axes[0].size;
  std::vector<Tensor> pieces;
  std::vector<int64_t> lengths;
  for (const auto& [parameter, layout] : pending) {
    const int64_t row = c10::multiply_integers(c10::IntArrayRef(layout.shape).slice(1));
    lengths.push_back((layout.shape[0] + world - 1) / world * row);
    pieces.push_back(layout.local.flatten().to(first.local.device()));
    if (const int64_t rest = lengths.back() - layout.local.numel(); rest > 0) {
      pieces.push_back(first.local.new_zeros({rest}));
    }
  }
  const Tensor all = all_gather(at::cat(pieces).to(first.meeting_device()), first.groups[0]);
  const std::vector<Tensor> columns = all.split_with_sizes(lengths, 1);
  for (size_t i = 0; i < pending.size(); ++i) {
    const auto& [parameter, layout] = pending[i];
    const Tensor flat = columns[i].flatten().narrow(0, 0, c10::multiply_integers(layout.shape));
    wholes[parameter] = flat.view(layout.shape).to(layout.local.device());
  }
}

// Calls `body` on the parameters below a module.
template <typename Body>
void visit_parameters(const py::handle& module, const Body& body) {
  for (const auto& entry : py::dict(module.attr("_parameters"_name))) body(entry.second);
  for (const auto& entry : py::dict(module.attr("_modules"_name))) {
    if (!entry.second.is_none()) visit_parameters(entry.second, body);
  }
}

// Whether the caller is PEFT's MultiheadAttention, whose forward pass undoes its own merge.
bool is_called_by_attention() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back"_name)) {
    const auto function = frame.attr("f_code"_name).attr("co_name"_name).cast<std::string>();
    if (function == "merge" || function == "unmerge") continue;
    const py::object self = frame.attr("f_locals"_name).attr("get"_name)("self"_name);
    // With its adapters disabled, it unmerges for good.
    return function == "forward" &&
           is_a(self, loaded_class("peft.tuners.lora.layer", "MultiheadAttention")) &&
           !truthy(self.attr("disable_adapters"_name));
  }
  return false;
}

}  // namespace

std::vector<py::object> reshard(const py::handle& model) {
  const py::object unit_type = loaded_class("torch.distributed.fsdp", "FSDPModule");
  if (!unit_type) return {};
  py::object inside;
  const auto holds_some = [&](const py::object& group) {
    if (!inside) inside = py::set(model.attr("modules"_name)());
    for (const py::handle parameter : group.attr("fsdp_params"_name)) {
      if (inside.contains(parameter.attr("_module_info"_name).attr("module"_name))) return true;
    }
    return false;
  };
  const auto can_drop = [&](const py::object& group) {
    if (truthy(group.attr("is_sharded"_name)) || !holds_some(group)) return false;
    if ("IDLE"_name.equal(group.attr("_training_state"_name).attr("name"_name))) return true;
    if (is_called_by_attention()) return false;
    raise(
        PyExc_ValueError,
        "LoRA adapters cannot be merged or unmerged within FSDP's forward or backward pass, where "
        "the weights are only a copy of the shards; do it before or after the pass");
  };
  // A module does not know what encloses it, but Torch lists all that FSDP has been applied to.
  const py::list all(
      loaded_module("torch.distributed._composable_state").attr("_module_state_mapping"_name));
  std::vector<py::object> units;
  for (const py::handle unit : all) {
    if (is_a(unit, unit_type) && std::ranges::count_if(fsdp_groups_of(unit), can_drop) > 0)
      units.push_back(py::reinterpret_borrow<py::object>(unit));
  }
  for (const py::object& unit : units) unit.attr("reshard"_name)();
  return units;
}

OwnPart::OwnPart(const py::handle& module, const py::handle& name)
    : values(plain_parameter(module, name)) {
  if (values.defined()) {
    shape_ = values.sizes().vec();
    return;
  }
  const std::optional<Layout> layout = Layout::of(parameter_of(module, name));
  if (!layout) return;
  shape_ = layout->shape;
  groups_ = layout->groups;
  meeting_device_ = layout->meeting_device();
  kept_.resize(shape_.size());
  for (int64_t dim = 0; dim < std::ssize(shape_); ++dim) {
    std::vector<MeshAxis> axes;
    for (const MeshAxis& axis : layout->axes) {
      if (axis.dim == dim) axes.push_back({axis.size, axis.coordinate, 0, axis.split_factor});
    }
    if (axes.empty()) continue;
    kept_[dim] = Shard({shape_[dim]}, axes).byte_ranges(1);
    if (kept_[dim].empty()) kept_[dim].emplace_back();
  }
  values = layout->local;
  if (values.numel() == 0) values = values.new_empty(Shard(shape_, layout->axes).local_shape());
}

Tensor OwnPart::cut(const Tensor& whole, int64_t its_dim, int64_t dim) const {
  if (!is_cut(dim)) return whole;
  std::vector<Tensor> pieces;
  for (const Range& range : kept_[dim])
    pieces.push_back(whole.narrow(its_dim, range.begin, range.size()));
  return pieces.size() == 1 ? pieces[0] : at::cat(pieces, its_dim);
}

bool OwnPart::holds_on_all(bool holds) const {
  if (!meeting_device_) return holds;
  const Tensor failures =
      at::full({1}, holds ? 0 : 1, at::device(*meeting_device_).dtype(at::kLong));
  for (const Group& group : groups_) all_reduce_sum(failures, group);
  return failures.item<int64_t>() == 0;
}

GatheredAdapters::GatheredAdapters(const std::vector<py::handle>& layers) : outer_(innermost) {
  std::map<std::pair<std::string, at::ScalarType>, Pending> batches;
  const auto add = [&](const py::handle& parameter) {
    std::optional<Layout> layout = Layout::of(parameter);
    if (!layout || !layout->is_in_runs_of_rows()) return;
    Pending& batch = batches[{layout->groups[0]->getGroupName(), layout->local.scalar_type()}];
    batch.emplace_back(parameter.ptr(), std::move(*layout));
  };
  for (const py::handle layer : layers) {
    if (!is_dtensor(parameter_of(base_of(layer), "weight"_name))) continue;
    for (const auto& [name, part] : py::dict(layer.attr("_modules"_name))) {
      if (name.cast<std::string>().starts_with("lora_")) visit_parameters(part, add);
    }
  }
  for (const auto& entry : batches) gather_together(entry.second, wholes_);
  innermost = this;
}

GatheredAdapters::~GatheredAdapters() { innermost = outer_; }

Tensor whole_parameter(const py::handle& module, const py::handle& name) {
  if (Tensor plain = plain_parameter(module, name); plain.defined()) return plain;
  const py::object parameter = parameter_of(module, name);
  if (innermost != nullptr && innermost->wholes_.contains(parameter.ptr()))
    return innermost->wholes_.at(parameter.ptr());
  const std::optional<Layout> layout = Layout::of(parameter);
  if (!layout) return {};
  const py::object near = parameter.attr("detach"_name)().attr("to"_name)(layout->meeting_device());
  return near.attr("full_tensor"_name)().cast<Tensor>().to(layout->local.device());
}

}  // namespace assay::python
