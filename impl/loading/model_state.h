#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "assay/loading/bindings.h"
#include "assay/loading/shard.h"

// A model's parameters and buffers: their names, ties and shards, and the memory under them.
namespace assay::python {

struct ModuleNode {
  py::object module;
  std::string prefix;  // Empty or ending in a dot, and without wrappers' names.
  int64_t parent = -1;
  std::string name;  // Among its parent's children.
  bool under_ddp = false;
};

// One place where a tensor is registered.
struct Slot {
  int64_t node = 0;
  py::object registry;  // The module's `_parameters` or `_buffers`.
  py::object attribute;
  std::string name;                  // As a checkpoint spells it.
  std::vector<std::string> aliases;  // With wrappers' names, or without LoRA's `base_layer`.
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

  // Makes `name` a weight of its own, apart from `other`, or returns null if the two are not ends
  // of a declared tie. The model changes only in `materialize`. Throws CheckpointError if FSDP or
  // DDP already holds the two as one parameter.
  Weight* untie(const std::string& name, const std::string& other);

  // Raises ValueError if `materialize` would break a DDP or FSDP wrapper.
  void check_wrappers(at::Device device, at::ScalarType dtype) const;

  // Gives each tensor memory on `device` and makes the ties. Memory that already fits is reused,
  // and otherwise values are carried over.
  void materialize(at::Device device, at::ScalarType dtype) const;

 private:
  void survey(const py::object& module, const std::string& prefix, const std::string& full_prefix,
              int64_t parent, const std::string& own_name);
  void add_base_layer_aliases();
  void add_declared_ties();
  void declare_tie(Weight* target, Weight* source);

  std::vector<ModuleNode> nodes_;
  std::vector<std::unique_ptr<Weight>> owned_;
  std::vector<Weight*> weights_;
  std::unordered_map<std::string, Weight*> by_name_;
  std::unordered_map<PyObject*, Weight*> by_tensor_;
  std::vector<std::string> untied_names_;
  py::object ddp_type_, data_parallel_types_;
  size_t root_ = 0;
  bool spans_ranks_ = false;
};

// Whether a part of a dotted name was put there by torch.compile or activation checkpointing.
bool is_wrapper_name(std::string_view part);

// Looks at the class alone, since wrappers forward attributes and a miss on a module is slow.
inline bool class_has(const py::handle& object, const char* attribute) {
  return py::hasattr(py::type::handle_of(object), attribute);
}

// Registers the weight's tensor in all of its slots, and with FSDP.
void install(const Weight& weight);

bool is_dtensor(const py::handle& tensor);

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
