// From logits or a head that are DTensors to this rank's shards, and from the results back.
#include "assay/python/bindings.h"
#include "assay/python/lookup.h"

#include <algorithm>
#include <vector>

#include "assay/logits/sharded.h"
#include "assay/operator/storage.h"

namespace assay::python {
namespace {

using at::Tensor;

py::object api(const char* name) { return import("torch.distributed.tensor").attr(name); }

bool is_shard(const py::handle& placement) { return py::type::of(placement).is(api("Shard")); }

std::string placements_of(const py::handle& tensor) { return py::str(tensor.attr("placements")); }

// The first of this rank's `count` places in the vocabulary. Shard divides as torch.chunk does.
int64_t first_of_share(const Group& group, int64_t vocabulary, int64_t count) {
  const int64_t world = world_size(group), width = (vocabulary + world - 1) / world;
  const int64_t first = std::min(vocabulary, width * group->getRank());
  TORCH_CHECK(count == std::min(width, vocabulary - first), "this rank has ", count,
              " columns, which is not its share of a vocabulary of ", vocabulary,
              "; give from_local the whole shape");
  return first;
}

// How the ranks of a mesh share the rows of logits or hidden states.
class SpreadRows {
 public:
  explicit SpreadRows(const py::object& tensor)
      : mesh_(tensor.attr("device_mesh")),
        shape_(tensor.attr("shape").cast<std::vector<int64_t>>()) {
    TORCH_CHECK(!shape_.empty(), "needs logits of one dimension or more, got a scalar");
    shape_.pop_back();
    for (const py::handle placement : tensor.attr("placements")) {
      const bool of_rows =
          is_shard(placement) && placement.attr("dim").cast<size_t>() < shape_.size();
      placements.append(of_rows ? py::reinterpret_borrow<py::object>(placement)
                                : api("Replicate")());
    }
  }

  Tensor labels(const py::object& all) const {
    if (all.is_none()) return {};
    const auto given = all.attr("shape").cast<std::vector<int64_t>>();
    TORCH_CHECK(given == shape_, "needs labels of shape ", at::IntArrayRef(shape_),
                " for these sharded logits, got ", at::IntArrayRef(given));
    return local(all);
  }

  // Of a DTensor, or of a whole tensor that broadcasts to the rows.
  Tensor local(const py::object& values) const {
    if (values.is_none()) return {};
    check_storage("token_stats of sharded logits", "each row's values", values.cast<Tensor>());
    py::object spread = values.attr("expand")(shape_);
    if (!is_dtensor(values))
      spread = api("DTensor").attr("from_local")(spread.attr("contiguous")(), mesh_);
    return spread.attr("redistribute")(mesh_, placements).attr("to_local")().cast<Tensor>();
  }

  py::tuple spread(const std::tuple<Tensor, Tensor>& results) const {
    const py::object like = import("torch").attr("empty")(shape_, "device"_a = "meta");
    const auto one = [&](const Tensor& local) -> py::object {
      if (!local.defined()) return py::none();
      return api("DTensor").attr("from_local")(local, mesh_, placements,
                                               "shape"_a = like.attr("shape"),
                                               "stride"_a = like.attr("stride")());
    };
    return py::make_tuple(one(std::get<0>(results)), one(std::get<1>(results)));
  }

  py::list placements;

 private:
  py::object mesh_;
  std::vector<int64_t> shape_;
};

py::tuple dtensor_stats(const py::object& logits, const py::object& labels, double temperature,
                        std::optional<int64_t> ignore_index, std::optional<at::ScalarType> dtype,
                        bool inplace_backward, double logit_scale, std::optional<double> softcap,
                        const py::object& temperatures, const py::object& mask) {
  const SpreadRows rows(logits);
  VocabularyShard shard{logits.attr("to_local")().cast<Tensor>()};
  shard.owner = logits.cast<Tensor>();
  shard.vocabulary = shard.owner.size(-1);
  const py::tuple placements = logits.attr("placements");
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    if (py::object(placements[axis]).equal(rows.placements[axis])) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(
        is_shard(placements[axis]) && !shard.group,
        "needs logits whose placements are Shard or Replicate, with the vocabulary sharded at most "
        "once, got ",
        placements_of(logits), "; redistribute them first");
    shard.group = core_group(logits.attr("device_mesh").attr("get_group")(axis));
    shard.first = first_of_share(shard.group, shard.vocabulary, shard.logits.size(-1));
  }
  const Tensor own_labels = rows.labels(labels);
  const LogitOptions options{logit_scale, softcap, rows.local(temperatures), rows.local(mask)};
  std::tuple<Tensor, Tensor> results;
  {
    const py::gil_scoped_release others_may_run;
    results = sharded_token_stats(shard, own_labels, temperature, ignore_index, dtype,
                                  inplace_backward, options);
  }
  return rows.spread(results);
}

// What each dimension of a head's mesh means, which the hidden states tell:
//
//   they are replicated along it   tensor parallel, if the head is Shard(0) there
//   their rows are sharded         the head is gathered, and its gradient summed
//   their mesh lacks it            FSDP: the head is gathered, and its gradient averaged
class HeadLayout {
 public:
  HeadLayout(const py::object& hidden, const py::object& weight)
      : mesh_(weight.attr("device_mesh")) {
    py::dict of_hidden;  // Placements by process group.
    if (is_dtensor(hidden)) {
      const py::tuple placements = hidden.attr("placements");
      for (size_t axis = 0; axis < placements.size(); ++axis) {
        of_hidden[hidden.attr("device_mesh").attr("get_group")(axis)] = placements[axis];
      }
    }
    for (const py::handle placement : weight.attr("placements")) {
      const py::object peers = mesh_.attr("get_group")(used_.size());
      const py::object theirs = of_hidden.attr("pop")(peers, py::none());
      const bool same_rows = !theirs.is_none() && !is_shard(theirs);
      const bool is_parallel = same_rows && !group && placement.equal(api("Shard")(0));
      if (is_parallel) group = core_group(peers);
      if (theirs.is_none()) averaged_ *= world_size(core_group(peers));
      const py::object used = is_parallel ? api("Shard")(0) : api("Replicate")();
      used_.append(used);
      of_gradient_.append(same_rows ? used : api("Partial")());
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        of_hidden.empty(),
        "token_stats_from_hidden: needs hidden states on the weight's mesh or a "
        "slice of it, got ",
        std::string(py::str(hidden.attr("device_mesh"))), " and ", std::string(py::str(mesh_)));
  }

  Tensor local(const py::object& parameter) const {
    TORCH_CHECK_TYPE(
        is_dtensor(parameter) && mesh_.equal(parameter.attr("device_mesh")),
        "token_stats_from_hidden: needs a bias that is a DTensor on the weight's mesh");
    const auto tensor = parameter.attr("redistribute")(mesh_, used_)
                            .attr("to_local")("grad_placements"_a = of_gradient_)
                            .cast<Tensor>();
    if (averaged_ > 1 && tensor.requires_grad()) {
      tensor.register_hook(
          [ranks = averaged_](const Tensor& grad) { return grad.defined() ? grad / ranks : grad; });
    }
    return tensor;
  }

  Group group;  // Of tensor parallel.

 private:
  py::object mesh_;
  py::list used_, of_gradient_;
  int64_t averaged_ = 1;
};

py::tuple dtensor_head_stats(const py::object& given_hidden, const py::object& weight,
                             const py::object& labels, const py::object& bias, double temperature,
                             std::optional<int64_t> ignore_index,
                             std::optional<at::ScalarType> dtype, double logit_scale,
                             std::optional<double> softcap, const py::object& temperatures,
                             const py::object& mask) {
  TORCH_CHECK_TYPE(is_dtensor(weight) && weight.attr("ndim").cast<int>() == 2,
                   "token_stats_from_hidden: needs a weight that is a DTensor of shape "
                   "[vocabulary, width], since another argument is a DTensor");
  std::optional<SpreadRows> rows;
  py::object hidden = given_hidden;
  if (is_dtensor(hidden))
    hidden = hidden.attr("redistribute")("placements"_a = rows.emplace(hidden).placements);
  const HeadLayout layout(hidden, weight);
  const auto states = (rows ? hidden.attr("to_local")() : hidden).cast<Tensor>();
  const auto per_row = [&](const py::object& values) {
    return rows ? rows->local(values) : values.is_none() ? Tensor() : values.cast<Tensor>();
  };
  // FSDP's mixed precision keeps wider shards than it computes with.
  const auto own = [&](const py::object& parameter) {
    const Tensor local = layout.local(parameter);
    return local.element_size() > states.element_size() ? local.to(states.scalar_type()) : local;
  };

  HeadShard shard{
      .weight = own(weight), .vocabulary = weight.cast<Tensor>().size(0), .group = layout.group};
  if (!bias.is_none()) shard.bias = own(bias);
  if (shard.group)
    shard.first = first_of_share(shard.group, shard.vocabulary, shard.weight.size(0));
  const Tensor own_labels = rows ? rows->labels(labels) : labels.cast<Tensor>();
  const LogitOptions options{logit_scale, softcap, per_row(temperatures), per_row(mask)};
  std::tuple<Tensor, Tensor> results;
  {
    const py::gil_scoped_release others_may_run;
    results = sharded_token_stats_from_hidden(states, shard, own_labels, temperature, ignore_index,
                                              dtype, options);
  }
  return rows ? rows->spread(results) : py::tuple(py::cast(results));
}

}  // namespace

void bind_logits(py::module_& module) {
  module.def("dtensor_stats", &dtensor_stats, "logits"_a, "labels"_a, "temperature"_a = 1.0,
             "ignore_index"_a = py::none(), "dtype"_a = py::none(), "inplace_backward"_a = false,
             "logit_scale"_a = 1.0, "softcap"_a = py::none(), "temperatures"_a = py::none(),
             "mask"_a = py::none());
  module.def("dtensor_head_stats", &dtensor_head_stats, "hidden"_a, "weight"_a, "labels"_a,
             "bias"_a = py::none(), "temperature"_a = 1.0, "ignore_index"_a = py::none(),
             "dtype"_a = py::none(), "logit_scale"_a = 1.0, "softcap"_a = py::none(),
             "temperatures"_a = py::none(), "mask"_a = py::none());
}

}  // namespace assay::python
