#include "bench/worker/ranks.h"

#include <ATen/ops/full.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "bench/report/exit.h"

namespace assay::bench {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace

Ranks::Ranks(bool grouped) {
  std::string address = variable(kAddressVariable);
  if (grouped) {
    std::tie(store_, rank_, world_) = import("assay_worker.devices")
                                          .attr("meet")(variable(kStoreVariable))
                                          .cast<std::tuple<py::object, int, int>>();
    // Under the user's own torchrun, only rank 0 was started by the supervisor.
    if (rank_ == 0) store_.attr("set")(kAddressVariable, address);
    address = py::bytes(store_.attr("get")(kAddressVariable));
  }
  if (address.empty()) throw InputError("this program is started by `assay`, not by hand");
  channel_ = &Channel::open(address, rank_);
}

void Ranks::form_group(const std::string& backend) {
  control_ = import("assay_worker.devices").attr("form_groups")(backend, store_, rank_, world_);
}

std::function<std::int64_t()> Ranks::counter() const {
  std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> groups;
  if (control_) {
    const py::dict names =
        import("torch.distributed.distributed_c10d").attr("_world").attr("pg_names");
    for (const auto& [group, name] : names) {
      if (!group.is(control_)) groups.push_back(c10d::resolve_process_group(text_of(name)));
    }
  }
  return [groups = std::move(groups)] {
    std::int64_t entered = 0;
    for (const auto& group : groups) entered += group->getSequenceNumberForGroup();
    return entered;
  };
}

double Ranks::max(double value) const {
  if (world_ == 1) return value;
  const py::module_ dist = import("torch.distributed");
  const at::Tensor shared = at::full({1}, value, at::kDouble);
  channel_->waiting = true;
  dist.attr("all_reduce")(shared, dist.attr("ReduceOp").attr("MAX"), control_);
  channel_->waiting = false;
  return shared.item<double>();
}

py::list Ranks::gather(const py::object& value) const {
  py::list all;
  for (int rank = 0; rank < world_; ++rank) all.append(value);
  if (world_ > 1) import("torch.distributed").attr("all_gather_object")(all, value, control_);
  return all;
}

}  // namespace assay::bench
