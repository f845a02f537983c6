#include "bench/worker/ranks.h"

#include <ATen/ops/full.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "bench/cli/exit.h"

namespace assay::bench {
namespace {

using namespace pybind11::literals;

// The supervisor decides when a rank has hung, so Torch's own timeouts must not come first.
py::object long_wait() { return import("datetime").attr("timedelta")("days"_a = 2); }

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The store, this rank, and the world size. Ranks meet in a file, unless torchrun started them.
py::tuple meet() {
  const py::module_ dist = import("torch.distributed");
  const std::string file = variable(kStoreVariable);
  if (file.empty()) {
    return dist.attr("rendezvous")("env://", "timeout"_a = long_wait()).attr("__next__")();
  }
  const int world = std::stoi(variable("WORLD_SIZE"));
  const py::object store = dist.attr("FileStore")(file, world);
  store.attr("set_timeout")(long_wait());
  return py::make_tuple(store, std::stoi(variable("RANK")), world);
}

}  // namespace

Ranks::Ranks(bool grouped) {
  std::string address = variable(kAddressVariable);
  if (grouped) {
    const py::module_ dist = import("torch.distributed");
    const py::tuple met = meet();
    store_ = dist.attr("PrefixStore")("assay" + variable("TORCHELASTIC_RESTART_COUNT"), met[0]);
    rank_ = met[1].cast<int>();
    world_ = met[2].cast<int>();
    // Under the user's own torchrun, only rank 0 was started by the supervisor.
    if (rank_ == 0) store_.attr("set")(kAddressVariable, address);
    address = py::bytes(store_.attr("get")(kAddressVariable));
  }
  if (address.empty()) throw InputError("this program is started by `assay`, not by hand");
  channel_ = &Channel::open(address, rank_);
}

void Ranks::form_group(const std::string& backend) {
  const py::module_ dist = import("torch.distributed");
  dist.attr("init_process_group")(backend, "store"_a = store_, "rank"_a = rank_,
                                  "world_size"_a = world_, "timeout"_a = long_wait());
  control_ = dist.attr("new_group")("backend"_a = "gloo", "timeout"_a = long_wait());
}

void Ranks::begin(const std::string& task, const std::string& row, double limit) const {
  std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> groups;
  if (control_) {
    const py::dict names =
        import("torch.distributed.distributed_c10d").attr("_world").attr("pg_names");
    for (const auto& [group, name] : names) {
      if (!group.is(control_)) groups.push_back(c10d::resolve_process_group(text_of(name)));
    }
  }
  channel_->begin(task, row, limit, [groups = std::move(groups)] {
    std::int64_t entered = 0;
    for (const auto& group : groups) entered += group->getSequenceNumberForGroup();
    return entered;
  });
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
