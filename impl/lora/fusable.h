#pragma once

#include "assay/lora/peft_fields.h"
#include "assay/lora/peft_layer.h"
#include "assay/lora/saved.h"
#include "assay/lora/shards.h"

namespace assay::python {

// A layer as the core takes it: every weight a matrix of outputs by inputs, on one device. Of a
// sharded layer it is this rank's part, and all ranks must make it.
class Fusable {
 public:
  struct Part {
    std::string name;
    Adapter adapter;
    at::Tensor magnitude, bias, norm;
  };

  // Empty if the layer, or any of its merged or `pending` adapters, must be left to PEFT.
  static std::optional<Fusable> of(const PeftLayer& layer, const Names& pending);
  // DoRA's norm is that of the unmerged weight plus its own product, as in the forward pass.
  void find_norms();
  bool stays_finite() const;
  // From its first write on, this and `unmerge` run no Python code, so no signal can part the
  // weights from the list of merged adapters.
  void merge(std::optional<Saved>& saved) const;
  void unmerge(const std::optional<Saved>& saved) const;
  bool has_adapters_of(const std::vector<Saved::Step>& steps) const;
  bool has_weight_after(const std::vector<Saved::Step>& steps) const;
  // As when the base model is loaded again, or FSDP gathers it anew.
  bool has_weight_before(const std::vector<Saved::Step>& steps) const;
  // For when PEFT's own code is about to change the weight.
  void replace_steps_with_a_copy(Saved& saved) const;
  bool offloaded() const { return offloaded_; }

 private:
  explicit Fusable(const py::handle& module) : module_(module) {}

  static void set_norm(Part& part, const at::Tensor& norm);
  bool inherits(const py::module_& classes, const py::handle& name) const;
  bool read_base();
  at::Tensor as_matrix(const at::Tensor& tensor) const;
  at::Tensor nearby(const at::Tensor& tensor);
  at::Tensor read(const py::handle& container, const std::string& adapter,
                  const py::handle& parameter = "weight"_name);
  bool read_adapter(Part& part);
  LoraUpdate merging() const;
  LoraUpdate unmerging() const;
  // The base layer's new bias, or undefined if these adapters have none.
  at::Tensor moved_bias(const std::vector<Part>& parts, double sign) const;
  std::vector<LoraUpdate> merges_of(const std::vector<Saved::Step>& steps,
                                    const at::Tensor& weight) const;
  void revert(const std::vector<Saved::Step>& steps, const at::Tensor& weight) const;

  py::handle module_;
  OwnPart own_weight_, own_bias_;
  int64_t output_dim_ = 0;  // Of the weight as it is stored.
  at::Tensor weight_, bias_;
  std::vector<Part> merged_, pending_;
  bool embedding_ = false, channels_last_ = false, offloaded_ = false;
};

}  // namespace assay::python
