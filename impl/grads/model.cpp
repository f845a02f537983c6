#include "assay/grads/model.h"

#include <c10/util/hash.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "assay/python/lookup.h"

namespace assay::python {
namespace {

struct Named {
  py::object parameter;
  std::string name;
};

// What Module.named_parameters() yields, less the names that wrappers add, which may differ between
// ranks. Its nested generators take a good part of the time in which a GPU reads the gradients.
class ParameterWalk {
 public:
  std::vector<Named> found;
  std::vector<py::object> fsdp_handles;  // Of FSDP1.
  // From both ends of each tie that a transformers model lists, to the name of its source.
  std::unordered_map<std::string, std::string> listed_ties;

  void visit(const py::handle& module, const std::string& prefix) {
    if (!is_new(module)) return;
    if (is_a(module, fsdp_) && !module.attr("_handle").is_none()) {
      fsdp_handles.emplace_back(module.attr("_handle"));
    }
    if (is_a(module, pretrained_)) note_ties(module, prefix);
    for (const auto& [name, parameter] : entries(module, "_parameters"_name)) {
      if (!is_new(parameter)) continue;
      found.push_back(
          {py::reinterpret_borrow<py::object>(parameter), prefix + name.cast<std::string>()});
    }
    for (const auto& [key, child] : entries(module, "_modules"_name)) {
      const auto name = key.cast<std::string>();
      const bool is_wrapped = is_wrapper_name(name) || name == "_fsdp_wrapped_module" ||
                              (name == "module" && is_a(module, ddp_));
      visit(child, is_wrapped ? prefix : prefix + name + ".");
    }
  }

 private:
  void note_ties(const py::handle& model, const std::string& prefix) {
    const py::dict ties = py::getattr(model, "all_tied_weights_keys", py::dict());
    for (const auto& [target, source] : ties) {
      const std::string name = prefix + source.cast<std::string>();
      listed_ties.emplace(prefix + target.cast<std::string>(), name);
      listed_ties.emplace(name, name);
    }
  }

  // A script module's are no dicts, and cannot be iterated over.
  static py::dict entries(const py::handle& module, const py::handle& registry) {
    const py::object held = module.attr(registry);
    return PyDict_Check(held.ptr()) ? py::dict(held) : py::dict(py::object(held.attr("items")()));
  }

  bool is_new(const py::handle& item) {
    if (item.is_none() || !seen_.insert(item.ptr()).second) return false;
    alive_.push_back(py::reinterpret_borrow<py::object>(item));
    return true;
  }

  const py::object ddp_ = loaded_class("torch.nn.parallel", "DistributedDataParallel");
  const py::object fsdp_ = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel");
  const py::object pretrained_ = loaded_class("transformers.modeling_utils", "PreTrainedModel");
  std::unordered_set<PyObject*> seen_;
  std::vector<py::object> alive_;
};

// A model may choose its own parameters. Those that are not its modules' are named by their place.
ParameterWalk parameters_of(const py::object& model) {
  const py::object base = loaded_class("torch.nn", "Module");
  const auto inherits = [&](const py::handle& name) {
    const py::object method = py::getattr(model, name, py::none());
    return py::getattr(method, "__func__"_name, py::none()).is(base.attr(name));
  };
  ParameterWalk walk;
  if (py::isinstance(model, base)) walk.visit(model, "");
  if (inherits("parameters"_name) && inherits("named_parameters"_name) &&
      inherits("named_modules"_name)) {
    return walk;
  }
  std::unordered_map<PyObject*, std::string> names;
  for (const Named& named : walk.found) names.emplace(named.parameter.ptr(), named.name);
  walk.found.clear();
  for (const py::handle parameter : model.attr("parameters")()) {
    const auto name = names.try_emplace(parameter.ptr(), std::to_string(walk.found.size())).first;
    walk.found.push_back({py::reinterpret_borrow<py::object>(parameter), name->second});
  }
  return walk;
}

// Notes that the gradient is cut in one more `way`, and which piece this rank has.
void cut(Gradient& gradient, int64_t way, int64_t piece) {
  gradient.split = static_cast<int64_t>(c10::twang_mix64(gradient.split) + way + 1);
  gradient.shard = static_cast<int64_t>(c10::twang_mix64(gradient.shard) + piece);
}

constexpr int64_t kByFsdp = 0, kByRank = 1;

struct Read {
  Gradient gradient;
  int64_t shards = 1;
  py::object mesh;  // Of a DTensor.
};

// Reads DTensors. Most gradients share a mesh, so each mesh is asked once.
class DTensorReader {
 public:
  // Nothing on a rank outside the mesh.
  std::optional<Read> read(const py::object& grad) {
    if (!is_a(grad, dtensor_)) return Read{{unwrap(grad)}};
    const py::object spec = grad.attr("_spec"_name), device_mesh = spec.attr("mesh"_name);
    const Mesh& mesh = describe(device_mesh);
    Read found{{unwrap(grad.attr("_local_tensor"_name))}, 1, device_mesh};
    Gradient& gradient = found.gradient;
    int64_t dim = 0;
    for (const py::handle placement : spec.attr("placements"_name)) {
      if (py::isinstance(placement, shard_) || py::isinstance(placement, strided_shard_)) {
        found.shards *= mesh.shape[dim];
        if (mesh.coordinate) cut(gradient, mesh.tag + dim, (*mesh.coordinate)[dim]);
      } else if (!py::isinstance(placement, replicate_)) {
        if (is_average(placement)) gradient.divisor *= mesh.shape[dim];
        if (mesh.coordinate)
          gradient.partial_over.push_back(core_group(device_mesh.attr("get_group")(dim)));
      }
      ++dim;
    }
    return mesh.coordinate ? std::optional(std::move(found)) : std::nullopt;
  }

 private:
  struct Mesh {
    std::vector<int64_t> shape;
    std::optional<std::vector<int64_t>> coordinate;
    int64_t tag;  // Tells the slices of one mesh along different dimensions apart.
  };

  // The result of a functional collective may still be on its way.
  static at::Tensor unwrap(const py::object& tensor) {
    if (THPVariable_CheckExact(tensor.ptr())) return THPVariable_Unpack(tensor.ptr());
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

  const Mesh& describe(const py::object& mesh) {
    if (const auto known = meshes_.find(mesh.ptr()); known != meshes_.end()) return known->second;
    const py::object coordinate = mesh.attr("get_coordinate")();
    Mesh facts{.shape = mesh.attr("shape").cast<std::vector<int64_t>>(),
               .tag = static_cast<int64_t>(
                   std::hash<std::string>()(py::str(mesh.attr("mesh_dim_names"))) >> 2)};
    if (!coordinate.is_none()) facts.coordinate = coordinate.cast<std::vector<int64_t>>();
    return meshes_[mesh.ptr()] = std::move(facts);
  }

  const py::object dtensor_ = loaded_class("torch.distributed.tensor", "DTensor");
  static constexpr const char* kPlacements = "torch.distributed.tensor.placement_types";
  const py::object shard_ = loaded_class(kPlacements, "Shard");
  const py::object strided_shard_ = loaded_class(kPlacements, "_StridedShard");
  const py::object replicate_ = loaded_class(kPlacements, "Replicate");
  const py::object partial_ = loaded_class(kPlacements, "Partial");
  std::unordered_map<PyObject*, Mesh> meshes_;
};

// FSDP1 shards a flat parameter, whose pieces look like plain tensors.
struct FlatShard {
  int64_t rank, ranks;
  std::string first_name;  // Of the parameters inside, if they are hidden.
};

std::unordered_map<PyObject*, FlatShard> flat_shards(const std::vector<py::object>& handles) {
  std::unordered_map<PyObject*, FlatShard> shards;
  for (const py::object& handle : handles) {
    const py::object flat = handle.attr("flat_param");
    FlatShard shard{0, 1};
    if (truthy(handle.attr("uses_sharded_strategy"))) {
      shard = {handle.attr("rank").cast<int64_t>(), handle.attr("world_size").cast<int64_t>()};
    }
    if (truthy(handle.attr("_use_orig_params"))) {
      for (const py::handle parameter : flat.attr("_params")) shards[parameter.ptr()] = shard;
    }
    shard.first_name = flat.attr("_fqns")[py::int_(0)].cast<std::string>();
    shards[flat.ptr()] = shard;
  }
  return shards;
}

std::unordered_set<PyObject*> declared_parameters(const py::object& per_rank) {
  std::unordered_set<PyObject*> found;
  if (per_rank.is_none()) return found;
  const py::object module = import("torch.nn").attr("Module");
  const bool is_one = THPVariable_Check(per_rank.ptr()) || py::isinstance(per_rank, module);
  for (const py::handle item : is_one ? py::object(py::make_tuple(per_rank)) : per_rank) {
    if (THPVariable_Check(item.ptr())) {
      found.insert(item.ptr());
    } else if (py::isinstance(item, module)) {
      for (const py::handle parameter : item.attr("parameters")()) found.insert(parameter.ptr());
    } else {
      raise(PyExc_TypeError,
            c10::str("kai_zhang_clip_grad: per_rank needs parameters or modules, got ",
                     Py_TYPE(item.ptr())->tp_name));
    }
  }
  return found;
}

std::unordered_map<PyObject*, std::string> declared_ties(const py::object& tied,
                                                         const std::vector<Named>& own) {
  std::unordered_map<PyObject*, std::string> names;
  if (tied.is_none()) return names;
  const auto require = [&](bool holds, const py::handle& got) {
    if (holds) return;
    raise(PyExc_TypeError,
          c10::str("kai_zhang_clip_grad: tied needs a dict from names to parameters, got ",
                   Py_TYPE(got.ptr())->tp_name));
  };
  require(PyDict_Check(tied.ptr()), tied);
  for (const auto& [name, parameter] : py::dict(tied)) {
    require(py::isinstance<py::str>(name), name);
    require(THPVariable_Check(parameter.ptr()), parameter);
    const std::string& text = names[parameter.ptr()] = name.cast<std::string>();
    const auto address = [](const Named& named) { return named.parameter.ptr(); };
    TORCH_CHECK_VALUE(std::ranges::count(own, parameter.ptr(), address) > 0,
                      "kai_zhang_clip_grad: tied needs the model's own parameters, and '", text,
                      "' is none of them; take it after fully_shard, which replaces them");
  }
  return names;
}

int64_t rank_in(const py::object& group) {
  const py::object plain = py::hasattr(group, "get_group") ? group.attr("get_group")() : group;
  return import("torch.distributed").attr("get_rank")(plain).cast<int64_t>();
}

}  // namespace

std::vector<Gradient> gradients_of(const py::object& model, const Declarations& declared,
                                   int world) {
  ParameterWalk walk = parameters_of(model);
  const auto flat = flat_shards(walk.fsdp_handles);
  const auto per_rank = declared_parameters(declared.per_rank);
  const auto tied = declared_ties(declared.tied, walk.found);
  if (!declared.trusts_listed_ties) walk.listed_ties.clear();
  const bool has_group = !declared.per_rank_group.is_none();
  const int64_t own_rank = world > 1 && !per_rank.empty() ? rank_in(declared.per_rank_group) : 0;

  std::optional<DTensorReader> reader;
  std::vector<Gradient> gradients;
  for (auto& [parameter, name] : walk.found) {
    const auto tensor = parameter.cast<at::Tensor>();
    if (!tensor.requires_grad() || !tensor.grad().defined()) continue;
    std::optional<Read> read = Read{{tensor.grad()}};
    if (tensor.grad().key_set().has(c10::DispatchKey::Python)) {
      if (!reader) reader.emplace();
      read = reader->read(py::cast(tensor.grad()));
      if (!read) continue;
    }
    Gradient& gradient = gradients.emplace_back(std::move(read->gradient));
    const auto listed = walk.listed_ties.find(name);
    const bool is_declared = tied.contains(parameter.ptr());
    const bool is_tied = is_declared || listed != walk.listed_ties.end();
    gradient.name = std::move(name);
    if (is_tied) gradient.name = is_declared ? tied.at(parameter.ptr()) : listed->second;
    if (const auto shard = flat.find(parameter.ptr()); shard != flat.end()) {
      if (!shard->second.first_name.empty()) gradient.name += " from " + shard->second.first_name;
      if (shard->second.ranks > 1) cut(gradient, kByFsdp, shard->second.rank);
      read->shards *= shard->second.ranks;
    }
    // Inside its mesh, a DTensor's placements say which ranks have copies.
    if (per_rank.contains(parameter.ptr())) {
      const bool by_mesh = read->mesh && !has_group;
      cut(gradient, kByRank,
          by_mesh ? read->mesh.attr("mesh"_name).attr("min")().cast<int64_t>() : own_rank);
    }
    const int64_t stage = is_tied ? 0 : declared.pipeline_stage;
    gradient.shard = static_cast<int64_t>(c10::twang_mix64(gradient.shard) + stage);
    if (read->shards == world) gradient.copies = 1;
  }
  return gradients;
}

}  // namespace assay::python
