// The utilities that share the process's one Accelerator.
#include <vector>

#include "assay/operator/storage.h"
#include "assay/training/bindings.h"

namespace assay::python {
namespace {

// These are never released: the interpreter is gone by the time statics are destroyed.
py::handle shared_accelerator, logged_once;

py::handle accelerator(const char* caller) {
  if (!shared_accelerator) {
    raise(PyExc_AttributeError, std::string(caller) + ": call setup_accelerator() first");
  }
  return shared_accelerator;
}

py::handle setup_accelerator() {
  if (!shared_accelerator) {
    const py::module_ accelerate = import("accelerate");
    const py::object config = accelerate.attr("DataLoaderConfiguration")("split_batches"_a = true);
    shared_accelerator = accelerate.attr("Accelerator")("dataloader_config"_a = config).release();
  }
  return shared_accelerator;
}

void synchronize_if_distributed() {
  const py::handle shared = accelerator("synchronize_if_distributed");
  if (truthy(shared.attr("use_distributed"))) shared.attr("wait_for_everyone")();
}

void synchronize_forward_on_stage3(const py::object& done, const py::object& fake_forward_fn,
                                   const py::kwargs& kwargs) {
  const py::handle shared = accelerator("synchronize_forward_on_stage3");
  const auto count_busy_ranks = [&](double busy) {
    return shared.attr("reduce")(
        import("torch").attr("full")(py::tuple(), busy, "device"_a = shared.attr("device")));
  };
  // A busy rank does not read the count, so its host need not wait for the device.
  if (!truthy(done)) return static_cast<void>(count_busy_ranks(1));
  do {
    fake_forward_fn(**kwargs);
  } while (truthy(count_busy_ranks(0)));
}

void to_cuda(const py::object& batch) {
  const py::object tensor_type = import("torch").attr("Tensor");
  // The batch changes only once every tensor has moved, so running out of memory leaves it whole.
  std::vector<std::pair<py::object, py::object>> moved;
  for (const py::handle item : batch.attr("items")()) {
    const auto [key, value] = item.cast<std::pair<py::object, py::object>>();
    if (!py::isinstance(value, tensor_type)) continue;
    check_storage("to_cuda", "a tensor", value.cast<at::Tensor>());
    moved.emplace_back(
        key, value.attr("to")(accelerator("to_cuda").attr("device"), "non_blocking"_a = true));
  }
  for (const auto& [key, value] : moved) batch[key] = value;
}

void print_rank_0(const py::object& info, const py::object& only_on_cuda0) {
  if (shared_accelerator && !truthy(shared_accelerator.attr("is_main_process"))) return;
  if (truthy(only_on_cuda0)) {
    if (logged_once.contains(info)) return;
    logged_once.attr("add")(info);
  }
  import("logging").attr("info")(info);
}

}  // namespace

void bind_accelerator(py::module_& module) {
  logged_once = py::set().release();
  module.def("setup_accelerator", &setup_accelerator,
             "setup_accelerator()\n--\n\n"
             "The process's one Accelerator, which splits each batch between the ranks.");
  module.def("synchronize_if_distributed", &synchronize_if_distributed,
             "synchronize_if_distributed()\n--\n\nWait for the other ranks, if there are any.");
  module.def("synchronize_forward_on_stage3", &synchronize_forward_on_stage3, "done"_a,
             "fake_forward_fn"_a,
             "synchronize_forward_on_stage3(done, fake_forward_fn, **kwargs)\n--\n\n"
             "Call after each forward pass under ZeRO-3. A rank that is done keeps calling\n"
             "`fake_forward_fn(**kwargs)` until all ranks are, so that none waits for its shards.");
  module.def(
      "to_cuda", &to_cuda, "batch"_a,
      "to_cuda(batch)\n--\n\nMove a mapping's tensors to the Accelerator's device, in place.");
  module.def("print_rank_0", &print_rank_0, "info"_a, "only_on_cuda0"_a = false,
             "print_rank_0(info, only_on_cuda0=False)\n--\n\n"
             "Log at INFO level on the main process. With `only_on_cuda0`, each message once.");
}

}  // namespace assay::python
