#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "assay/lora/lora.h"
#include "assay/python/bindings.h"

namespace assay::python {

// What takes a merged layer's base parameters back to the bit: the remainders of fused merges, and
// copies of what else was changed. Between a merge and its unmerge it is kept where PEFT keeps its
// own state, in `_caches`, as plain values that pickle.
class Saved {
 public:
  // One fused merge, of this many of the layer's merged adapters.
  struct Step {
    size_t adapters;
    Remainder remainder;
  };

  // `base` is the layer's innermost base layer.
  explicit Saved(py::object base) : base_(std::move(base)) {}

  static bool is_in(const py::handle& module);
  // Whether the weight was a DTensor then. The layer must have something saved.
  static bool was_sharded(const py::handle& module);
  static void forget(const py::handle& module);
  // Nothing if the layer has merged other adapters since, or a copied parameter has changed. It is
  // for the caller to check the steps.
  static std::optional<Saved> from(const py::handle& module, const py::object& base);

  // An earlier copy stays.
  void copy(const std::string& parameter);
  // Notes what the copied parameters hold now, as the merged values, and drops needless copies.
  void seal();
  // For a fused merge, which knows the merged values before it writes them.
  void expect(const std::string& parameter, const at::Tensor& merged);

  // It runs no Python code, so that no signal can part it from the merge.
  void store(const py::handle& module) const;

  // Each copied parameter's memory, with its copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> targets() const;
  void restore() const;

  std::vector<Step> steps;
  std::map<std::string, at::Tensor> copies;

 private:
  at::Tensor memory_of(const std::string& parameter) const;

  py::object base_;
  std::map<std::string, uint64_t> checksums_;
};

}  // namespace assay::python
