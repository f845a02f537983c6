#include "assay/python/bindings.h"

#include "assay/grads/model.h"

namespace assay::python {
namespace {

double kai_zhang_clip_grad(const py::object& model, double max_norm, int64_t pipeline_stage,
                           const py::object& per_rank, const py::object& per_rank_group,
                           const py::object& tied) {
  const Group group = default_group();
  const auto clip = [&](bool trusts_listed_ties) {
    const std::vector<Gradient> gradients =
        gradients_of(model, {pipeline_stage, per_rank, per_rank_group, tied, trusts_listed_ties},
                     world_size(group));
    const py::gil_scoped_release unlocked;
    return clip_grad_norm(gradients, max_norm, group);
  };
  try {
    return clip(true);
  } catch (const c10::ValueError&) {
    // Every rank gets here. Stages that leave the ends of a tie unreduced train two parameters.
    return clip(false);
  }
}

}  // namespace

void bind_grads(py::module_& module) {
  module.def(
      "kai_zhang_clip_grad", &kai_zhang_clip_grad, "model"_a, "max_norm"_a, py::kw_only(),
      "pipeline_stage"_a = 0, "per_rank"_a = py::none(), "per_rank_group"_a = py::none(),
      "tied"_a = py::none(),
      "kai_zhang_clip_grad(model, max_norm, *, pipeline_stage=0, per_rank=None, "
      "per_rank_group=None, tied=None)\n--\n\n"
      "The L2 norm of the model's gradients over all ranks. If it exceeds `max_norm`, they\n"
      "are scaled down to that. Every rank must call it.\n\n"
      "Parameters of one name are copies, and must have equal gradients, unless their ranks\n"
      "give different `pipeline_stage`s, or list them in `per_rank`. Those differ between\n"
      "the ranks of `per_rank_group`, or else between all ranks. `tied` gives a common\n"
      "name to a parameter that several stages share: `{\"embedding\": head.weight}`.");
}

}  // namespace assay::python
