#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "assay/loading/shard.h"
#include "assay/python/bindings.h"

// Merging into a weight that is a DTensor. Each rank merges its own shard, from whole adapters.
namespace assay::python {

// A weight that FSDP2 has gathered is a copy, and a change to it would be lost. This drops the
// copies of the model's weights, and returns the FSDP modules that held them. Raises if a
// forward or backward pass is using such a copy.
std::vector<py::object> reshard(const py::handle& model);

// This rank's part of a parameter, which may be all of it.
class OwnPart {
 public:
  OwnPart() = default;
  // `values` is undefined unless the core can work on them.
  OwnPart(const py::handle& module, const py::handle& name);

  bool is_cut(int64_t dim) const { return dim < std::ssize(kept_) && !kept_[dim].empty(); }
  // Of the whole parameter.
  int64_t size(int64_t dim) const { return shape_[dim]; }
  // Cuts dimension `its_dim` of `whole` as the parameter's `dim` is cut.
  at::Tensor cut(const at::Tensor& whole, int64_t its_dim, int64_t dim) const;
  // Whether it holds on all the ranks that share the parameter. They must all ask.
  bool holds_on_all(bool holds) const;

  at::Tensor values;

 private:
  std::vector<int64_t> shape_;
  std::vector<std::vector<Range>> kept_;  // None where a dimension is whole.
  std::vector<Group> groups_;
  std::optional<at::Device> meeting_device_;
};

// While it lives, `whole_parameter` finds these layers' adapters here. They come in one collective
// for each process group, where each would otherwise take one of its own, several times.
class GatheredAdapters {
 public:
  explicit GatheredAdapters(const std::vector<py::handle>& layers);
  GatheredAdapters(const GatheredAdapters&) = delete;
  GatheredAdapters& operator=(const GatheredAdapters&) = delete;
  ~GatheredAdapters();

 private:
  friend at::Tensor whole_parameter(const py::handle& module, const py::handle& name);

  std::unordered_map<PyObject*, at::Tensor> wholes_;
  const GatheredAdapters* outer_;
};

// As plain_parameter, but a DTensor is gathered, so all its ranks must ask.
at::Tensor whole_parameter(const py::handle& module, const py::handle& name);

}  // namespace assay::python
