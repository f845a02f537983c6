#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "assay/loading/bindings.h"
#include "assay/loading/shard.h"
#include "assay/python/lookup.h"

// A model's parameters and buffers: their names, ties and shards, and the memory under them.
namespace assay::python {

struct ModuleNode {
  py::object module;
  std::string prefix;       // Empty or ending in a dot, and without the model's wrappers' names.
  std::string base_prefix;  // Also without the names that adapters put around a layer.
  int64_t parent = -1;
  std::string name;  // Among its parent's children.
  bool under_ddp = false;
  int64_t pretrained = -1;  // The outermost transformers model that it is, or is in.
  int64_t adapter_of = -1;  // The PEFT layer or model that added it.
  bool is_copy = false;     // It is in one of PEFT's `modules_to_save`.
};

// One place where a tensor is registered.
struct Slot {
  int64_t node = 0;
  py::object registry;  // The module's `_parameters` or `_buffers`.
  py::object attribute;
  std::string name;                  // As a checkpoint of this model spells it.
  std::string base_name;             // As a checkpoint of the model without adapters spells it.
  std::vector<std::string> aliases;  // That, and the name with wrappers' names.
  bool in_declared_tie = false;

  bool answers_to(const std::string& other) const {
    return other == name || std::ranges::find(aliases, other) != aliases.end();
  }
  // What the module holds there now, or None.
  py::object held() const { return registry.attr("get")(attribute); }
};

// A parameter or buffer, once however many names it has.
struct Weight {
  py::object tensor;
  std::vector<Slot> slots;  // The source of a tie comes first.
  std::vector<int64_t> shape;
  at::ScalarType dtype = at::ScalarType::Undefined;  // The one that `materialize` gives it.
  bool is_parameter = false;
  bool is_persistent = true;
  bool is_dtensor = false;
  bool had_values = false;  // It was not on the meta device when the model was surveyed.
  // The other end of a declared tie that cannot be made, since the two are sharded differently.
  Weight* twin = nullptr;
  std::vector<py::object> fsdp_params;

  const std::string& name() const { return slots.front().name; }
};

// Surveying a model reshards its FSDP modules, and changes nothing else.
class ModelState {
 public:
  enum class Ties : uint8_t { kExisting, kAlsoDeclared };

  ModelState(const py::object& model, Ties ties);
  ModelState(const ModelState&) = delete;
  ModelState& operator=(const ModelState&) = delete;

  // The model inside any wrappers.
  const py::object& root() const { return nodes_[root_].module; }
  // Each module comes before its children.
  const std::vector<ModuleNode>& nodes() const { return nodes_; }
  const std::vector<Weight*>& weights() const { return weights_; }
  // It holds a DTensor or a DistributedDataParallel.
  bool spans_ranks() const { return spans_ranks_; }

  // By any of its names, with or without wrappers' names. Null if there is none.
  Weight* find(const std::string& name) const;

  // The module that owns the weight's first name.
  const ModuleNode& node_of(const Weight& weight) const {
    return nodes_[weight.slots.front().node];
  }
  bool is_adapter(const Weight& weight) const { return node_of(weight).adapter_of >= 0; }
  // What one of PEFT's `modules_to_save` was copied from. Null for any other weight.
  Weight* original_of(const Weight& weight) const;
  // The weight that the config ties to a name which this model lacks, as a pipeline stage does.
  Weight* tied_to_absent(const std::string& name) const;

  // Makes `name` a weight of its own, apart from `other`, or returns null if the two are not ends
  // of a declared tie. The model changes only in `materialize`. Throws CheckpointError if FSDP or
  // DDP already holds the two as one parameter.
  Weight* untie(const std::string& name, const std::string& other);

  // Raises ValueError if `materialize` would break a DDP or FSDP wrapper, or cannot make a tie
  // that training needs.
  void check_wrappers(at::Device device) const;

  // Gives each tensor memory on `device` and makes the ties. Memory that already fits is reused,
  // and otherwise values are carried over.
  void materialize(at::Device device) const;

 private:
  struct Hosts;
  // Prefixes that a module has besides those in its node.
  struct Spellings {
    std::string full;       // As named_parameters gives it.
    std::string with_peft;  // As a PeftModel's state dict does.
  };

  void survey(ModuleNode visited, const Spellings& spellings, const Hosts& hosts);
  void add_tensors(int64_t node, const Spellings& spellings);
  void add_fsdp_groups();
  void add_base_aliases();
  void check_fsdp_dtypes() const;
  void add_declared_ties();
  void declare_tie(Weight* target, Weight* source);

  std::vector<ModuleNode> nodes_;
  std::vector<std::unique_ptr<Weight>> owned_;
  std::vector<Weight*> weights_;
  std::unordered_map<std::string, Weight*> by_name_;
  std::unordered_map<PyObject*, Weight*> by_tensor_;
  std::unordered_map<std::string, std::string> absent_ends_;
  std::vector<py::object> fsdp_groups_;
  std::vector<std::string> untied_names_;
  size_t root_ = 0;
  bool spans_ranks_ = false;
};

// Looks at the class alone, since wrappers forward attributes and a miss on a module is slow.
inline bool class_has(const py::handle& object, const char* attribute) {
  return py::hasattr(py::type::handle_of(object), attribute);
}

// The module's class before fully_shard gave it a new one.
py::type unsharded_class(const py::handle& module);

// Registers the weight's tensor in all of its slots, and with FSDP.
void install(const Weight& weight);

// This rank's elements of a tensor or DTensor, outside autograd.
at::Tensor local_tensor(const py::handle& tensor);

// Which elements those are. Nothing for a rank outside the mesh.
std::optional<Shard> local_shard(const py::handle& tensor, const std::string& name);

// Copies between a whole tensor and a rank's shard of it, on any devices.
void copy_to_shard(const at::Tensor& whole, const Shard& shard, const at::Tensor& local);
void copy_from_shard(const at::Tensor& whole, const Shard& shard, const at::Tensor& local);

// As Python prints a tuple.
std::string shape_text(at::IntArrayRef shape);

// The first few, and a count of the rest.
std::string names_text(const std::vector<std::string>& names);

}  // namespace assay::python
