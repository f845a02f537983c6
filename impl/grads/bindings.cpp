// From a module's gradients, with their meshes and placements, to what the core takes.
#include "assay/python/bindings.h"

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "assay/grads/grads.h"

namespace assay::python {
namespace {

// What Module.parameters() yields. Its nested generators build every name on the way, which takes
// a good part of the time in which a GPU reads the gradients.
class ParameterWalk {
 public:
  std::vector<py::object> found;

  void visit(const py::handle& module) {
    if (!is_new(module)) return;
    for (const py::handle parameter : module.attr(parameters_).attr(values_)()) {
      if (is_new(parameter)) found.push_back(py::reinterpret_borrow<py::object>(parameter));
    }
    for (const py::handle child : module.attr(modules_).attr(values_)()) visit(child);
  }

 private:
  bool is_new(const py::handle& item) { return !item.is_none() && seen_.insert(item.ptr()).second; }

  const py::str parameters_{"_parameters"}, modules_{"_modules"}, values_{"values"};
  std::unordered_set<PyObject*> seen_;
};

std::vector<py::object> parameters_of(const py::object& model) {
  const py::object base = import("torch.nn").attr("Module");
  const auto inherits = [&](const char* name) {
    const py::object method = py::getattr(model, name, py::none());
    return py::getattr(method, "__func__", py::none()).is(base.attr(name));
  };
  ParameterWalk walk;
  if (inherits("parameters") && inherits("named_parameters") && inherits("named_modules")) {
    walk.visit(model);
  } else {
    for (const py::handle parameter : model.attr("parameters")()) {
      walk.found.push_back(py::reinterpret_borrow<py::object>(parameter));
    }
  }
  return std::move(walk.found);
}

// Reads DTensors. Most gradients share a mesh, so each mesh is asked once.
class DTensorReader {
 public:
  explicit DTensorReader(int world) : world_(world) {}

  Gradient read(const py::object& grad) {
    if (!py::isinstance(grad, dtensor_)) return {unwrap(grad)};
    const py::object spec = grad.attr("_spec"), device_mesh = spec.attr("mesh");
    const Mesh& mesh = describe(device_mesh);
    Gradient gradient{unwrap(grad.attr("_local_tensor"))};
    if (!mesh.has_this_rank) gradient.local = gradient.local.new_empty({0});
    int64_t shards = 1, dim = 0;
    for (const py::handle placement : spec.attr("placements")) {
      if (py::isinstance(placement, shard_) || py::isinstance(placement, strided_shard_)) {
        shards *= mesh.shape[dim];
      } else if (!py::isinstance(placement, replicate_)) {
        if (is_average(placement)) gradient.divisor *= mesh.shape[dim];
        gradient.partial_over.push_back(
            mesh.has_this_rank ? core_group(device_mesh.attr("get_group")(dim)) : Group());
      }
      ++dim;
    }
    if (shards > 1 || mesh.holders < world_) gradient.copies = mesh.holders / shards;
    return gradient;
  }

 private:
  struct Mesh {
    std::vector<int64_t> shape;
    bool has_this_rank;
    int64_t holders;  // The ranks of this mesh, and of those that hold copies of its tensors.
  };

  // The result of a functional collective may still be on its way.
  static at::Tensor unwrap(const py::object& tensor) {
    return (py::hasattr(tensor, "trigger_wait") ? tensor.attr("trigger_wait")() : tensor)
        .cast<at::Tensor>();
  }

  // Subclasses of Partial, and its other reductions, are not sums of the local tensors.
  bool is_average(const py::handle& placement) const {
    const bool plain = py::type::handle_of(placement).is(partial_);
    const auto reduction = plain ? placement.attr("reduce_op").cast<std::string>() : "";
    if (reduction == "sum" || reduction == "avg") return reduction == "avg";
    raise(PyExc_NotImplementedError,
          "kai_zhang_clip_grad: needs Shard, Replicate, Partial(sum) or Partial(avg), got " +
              py::repr(placement).cast<std::string>());
  }

  // A slice of a mesh has a copy in each of its siblings. So has a mesh that was made from the
  // user's own group, whose siblings fill the world; Torch describes its own groups as "mesh_...".
  const Mesh& describe(const py::object& mesh) {
    if (const auto known = meshes_.find(mesh.ptr()); known != meshes_.end()) return known->second;
    const py::object root = mesh.attr("_get_root_mesh")();
    Mesh facts{mesh.attr("shape").cast<std::vector<int64_t>>(),
               !mesh.attr("get_coordinate")().is_none(), root.attr("size")().cast<int64_t>()};
    if (facts.has_this_rank && facts.holders < world_ && world_ % facts.holders == 0) {
      const auto origin = root.attr("get_group")(0).attr("group_desc").cast<std::string>();
      if (!origin.starts_with("mesh_")) facts.holders = world_;
    }
    return meshes_[mesh.ptr()] = std::move(facts);
  }

  int world_;
  const py::object dtensor_ = import("torch.distributed.tensor").attr("DTensor");
  const py::module_ placements_ = import("torch.distributed.tensor.placement_types");
  const py::object shard_ = placements_.attr("Shard");
  const py::object strided_shard_ = placements_.attr("_StridedShard");
  const py::object replicate_ = placements_.attr("Replicate");
  const py::object partial_ = placements_.attr("Partial");
  std::unordered_map<PyObject*, Mesh> meshes_;
};

double kai_zhang_clip_grad(const py::object& model, double max_norm) {
  const Group group = default_group();
  std::optional<DTensorReader> reader;
  std::vector<Gradient> gradients;
  for (const py::object& parameter : parameters_of(model)) {
    const auto tensor = parameter.cast<at::Tensor>();
    if (!tensor.requires_grad() || !tensor.grad().defined()) continue;
    if (tensor.grad().key_set().has(c10::DispatchKey::Python)) {
      if (!reader) reader.emplace(world_size(group));
      gradients.push_back(reader->read(py::cast(tensor.grad())));
    } else {
      gradients.push_back({tensor.grad()});
    }
  }
  const py::gil_scoped_release unlocked;
  return clip_grad_norm(gradients, max_norm, group);
}

}  // namespace

void bind_grads(py::module_& module) {
  module.def("kai_zhang_clip_grad", &kai_zhang_clip_grad, "model"_a, "max_norm"_a,
             "kai_zhang_clip_grad(model, max_norm)\n--\n\n"
             "The L2 norm of the model's gradients over all ranks. If it exceeds `max_norm`, they\n"
             "are scaled down to that. Every rank must call it.");
}

}  // namespace assay::python
