// From logits that are a DTensor to a shard of the vocabulary, and from the results back.
#include "assay/python/bindings.h"

#include <algorithm>
#include <vector>

#include "assay/logits/sharded.h"
#include "assay/operator/storage.h"

namespace assay::python {
namespace {

py::tuple dtensor_stats(const py::object& logits, const py::object& labels, double temperature,
                        std::optional<int64_t> ignore_index, std::optional<at::ScalarType> dtype,
                        bool inplace_backward) {
  const py::module_ tensors = import("torch.distributed.tensor");
  const py::object dtensor = tensors.attr("DTensor"), replicate = tensors.attr("Replicate")();
  const py::object mesh = logits.attr("device_mesh");
  auto shape = logits.attr("shape").cast<std::vector<int64_t>>();
  TORCH_CHECK(!shape.empty(), "needs logits of one dimension or more, got a scalar");
  VocabularyShard shard{logits.attr("to_local")().cast<at::Tensor>(), 0, shape.back()};
  shard.owner = logits.cast<at::Tensor>();
  shape.pop_back();

  py::list of_rows, whole;
  for (const py::handle placement : logits.attr("placements")) {
    const size_t axis = whole.size();
    whole.append(replicate);
    const bool is_shard = py::type::of(placement).is(tensors.attr("Shard"));
    const bool of_vocabulary = is_shard && placement.attr("dim").cast<size_t>() == shape.size();
    TORCH_CHECK_NOT_IMPLEMENTED(
        (is_shard || placement.equal(replicate)) && !(of_vocabulary && shard.group),
        "needs logits whose placements are Shard or Replicate, with the vocabulary sharded at most "
        "once, got ",
        py::str(logits.attr("placements")).cast<std::string>(), "; redistribute them first");
    of_rows.append(of_vocabulary ? replicate : py::reinterpret_borrow<py::object>(placement));
    if (!of_vocabulary) continue;
    shard.group = core_group(mesh.attr("get_group")(axis));
    // Shard divides as torch.chunk does.
    const int64_t world = world_size(shard.group), width = (shard.vocabulary + world - 1) / world;
    shard.first =
        std::min(shard.vocabulary, width * mesh.attr("get_local_rank")(axis).cast<int64_t>());
    TORCH_CHECK(shard.logits.size(-1) == std::min(width, shard.vocabulary - shard.first),
                "this rank has ", shard.logits.size(-1),
                " columns, which is not its share of a vocabulary of ", shard.vocabulary,
                "; give from_local the whole shape");
  }

  at::Tensor local_labels;
  if (!labels.is_none()) {
    const auto given = labels.attr("shape").cast<std::vector<int64_t>>();
    TORCH_CHECK(given == shape, "needs labels of shape ", at::IntArrayRef(shape),
                " for these sharded logits, got ", at::IntArrayRef(given));
    check_storage("token_stats of sharded logits", "labels", labels.cast<at::Tensor>());
    const py::object spread =
        py::isinstance(labels, dtensor) ? labels : dtensor.attr("from_local")(labels, mesh, whole);
    local_labels = spread.attr("redistribute")(mesh, of_rows).attr("to_local")().cast<at::Tensor>();
  }
  at::Tensor logprobs, entropy;
  {
    const py::gil_scoped_release others_may_run;
    std::tie(logprobs, entropy) = sharded_token_stats(shard, local_labels, temperature,
                                                      ignore_index, dtype, inplace_backward);
  }
  const py::object like = import("torch").attr("empty")(shape, "device"_a = "meta");
  const auto spread = [&](const at::Tensor& local) -> py::object {
    if (!local.defined()) return py::none();
    return dtensor.attr("from_local")(local, mesh, of_rows, "shape"_a = like.attr("shape"),
                                      "stride"_a = like.attr("stride")());
  };
  return py::make_tuple(spread(logprobs), spread(entropy));
}

}  // namespace

void bind_logits(py::module_& module) { module.def("dtensor_stats", &dtensor_stats); }

}  // namespace assay::python
