#pragma once

#include <optional>
#include <string>

#include "assay/python/bindings.h"

// Merging and unmerging one of PEFT's LoRA layers. Plain LoRA and DoRA on PEFT's own Linear,
// Embedding and convolutions go to the core, and all else to the layer's `own` method.
namespace assay::python {

struct PeftLayer {
  py::handle module;
  std::string name;       // For errors.
  std::string tied_to;    // Another user of its base weight, if there is one.
  bool selected = true;   // By the parameter group.
  bool enclosed = false;  // In a MultiheadAttention, whose merge calls this layer's.
};

// True restores every bit or raises, and false subtracts. Nothing restores wherever it can.
using Exact = std::optional<bool>;

struct MergeRequest {
  py::object adapter_names;
  bool safe = false;
  Exact exact;
};

// Raises what `merge_layer` would, as far as that is known beforehand, and changes nothing.
void check_merge(const PeftLayer& layer, const MergeRequest& request);
void merge_layer(const PeftLayer& layer, const MergeRequest& request, const py::object& own);

// Raises if the layer was merged whole and is sharded now, or the reverse, as within FSDP's passes.
void check_same_sharding(const PeftLayer& layer);
// Raises what a default `unmerge_layer` would, and changes nothing.
void check_unmerge(const PeftLayer& layer);
// Raises unless unmerging the layer would restore every bit.
void check_exact_unmerge(const PeftLayer& layer);
void unmerge_layer(const PeftLayer& layer, Exact exact, const py::object& own);

// Frees what an exact unmerge would need.
void forget_saved(const py::handle& module);

bool would_merge(const PeftLayer& layer, const py::object& adapter_names);
bool is_merged(const py::handle& module);

}  // namespace assay::python
