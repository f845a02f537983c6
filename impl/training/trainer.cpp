// Configuring and saving a run of transformers' Trainer, or of DeepSpeed.
#include "assay/operator/storage.h"
#include "assay/training/bindings.h"

namespace assay::python {
namespace {

void prepare_config_for_training(const py::object& config, const py::object& /*model_args*/,
                                 const py::object& training_args, const py::object& /*data_args*/) {
  for (const char* flag : {"tune_language_model", "tune_vision_tower", "tune_mm_projector"}) {
    py::setattr(config, flag, py::getattr(training_args, flag));
  }
}

// The whole weights on the host, or with no `keep` none. Every rank calls it, since it gathers.
py::dict gather_weights(const py::object& model, bool keep) {
  constexpr const char* kName = "safe_save_model_for_hf_trainer";
  const py::object state = model.attr("state_dict")();
  py::dict on_host;
  for (const py::handle item : state.attr("items")()) {
    auto [key, value] = item.cast<std::pair<py::object, py::object>>();
    const std::string name = py::repr(key);
    TORCH_CHECK_TYPE(!py::hasattr(value, "local_shards"), kName,
                     ": needs tensors or DTensors, got a ShardedTensor for ", name,
                     "; call it under FSDP's StateDictType.FULL_STATE_DICT");
    if (py::hasattr(value, "full_tensor")) {
      // An offloaded shard is on the host, where its mesh cannot gather.
      value = value.attr("to")(value.attr("device_mesh").attr("device_type")).attr("full_tensor")();
    }
    if (py::isinstance(value, import("torch").attr("Tensor")))
      check_storage(kName, name, value.cast<at::Tensor>());
    if (keep) on_host[key] = value.attr("cpu")();
  }
  return on_host;
}

void safe_save_model_for_hf_trainer(const py::object& trainer, const py::object& output_dir) {
  const bool deepspeed = truthy(trainer.attr("deepspeed"));
  if (deepspeed) import("torch.cuda").attr("synchronize")();
  // A model that from_pretrained sharded gathers its own weights, and waits for every rank to.
  const py::object gathers =
      py::getattr(trainer, "is_distributed_loading_by_transformers", py::none());
  if (deepspeed || gathers.is(py::bool_(true))) {
    trainer.attr("save_model")(output_dir, "_internal_call"_a = true);
    return;
  }
  const bool writes = truthy(trainer.attr("args").attr("should_save"));
  const py::dict weights = gather_weights(trainer.attr("model"), writes);
  if (!writes) return;

  // It is written before the weights, and left alone it would make the run look finished.
  const py::object config = import("pathlib").attr("Path")(
      output_dir.is_none() ? trainer.attr("args").attr("output_dir") : output_dir, "config.json");
  const bool was_there = truthy(config.attr("exists")());
  try {
    trainer.attr("_save")(output_dir, "state_dict"_a = weights);
  } catch (const py::error_already_set&) {
    if (!was_there && truthy(config.attr("exists")())) config.attr("unlink")();
    throw;
  }
}

// Any text is true, but "none" is DeepSpeed's own word for no offloading.
const char* offload_device(const py::object& offload) {
  if (!truthy(offload)) return "none";
  if (!py::isinstance<py::str>(offload) || offload.equal(py::str("cpu"))) return "cpu";
  TORCH_CHECK_VALUE(offload.equal(py::str("none")),
                    "get_eval_ds_config: needs an offload of True, False, 'cpu' or 'none', got ",
                    std::string(py::repr(offload)));
  return "none";
}

py::dict get_eval_ds_config(const py::object& offload, const py::object& stage) {
  const py::object plugin =
      import("accelerate.state").attr("AcceleratorState")().attr("deepspeed_plugin");
  if (plugin.is_none()) {
    raise(PyExc_AttributeError,
          "get_eval_ds_config: needs an Accelerator that uses DeepSpeed, got one with no plugin");
  }
  const char* const batch_key = "train_micro_batch_size_per_gpu";
  const py::object batch = plugin.attr("deepspeed_config")[batch_key];
  const py::dict zero("stage"_a = stage, "stage3_param_persistence_threshold"_a = 1e4,
                      "offload_param"_a = py::dict("device"_a = offload_device(offload)));
  return py::dict(py::arg(batch_key) = batch, "steps_per_print"_a = 10,
                  "zero_optimization"_a = zero, "bf16"_a = py::dict("enabled"_a = true),
                  "gradient_clipping"_a = 1.0, "prescale_gradients"_a = false,
                  "wall_clock_breakdown"_a = false);
}

}  // namespace

void bind_trainer(py::module_& module) {
  module.def("prepare_config_for_training", &prepare_config_for_training, "config"_a,
             "model_args"_a, "training_args"_a, "data_args"_a,
             "prepare_config_for_training(config, model_args, training_args, data_args)\n--\n\n"
             "Copy tune_language_model, tune_vision_tower and tune_mm_projector from\n"
             "`training_args` to `config`.");
  module.def("safe_save_model_for_hf_trainer", &safe_save_model_for_hf_trainer, "trainer"_a,
             "output_dir"_a,
             "safe_save_model_for_hf_trainer(trainer, output_dir)\n--\n\n"
             "Save a Trainer's model from a copy of its weights on the host. Call on every rank.");
  module.def("get_eval_ds_config", &get_eval_ds_config, "offload"_a = py::none(), "stage"_a = 3,
             "get_eval_ds_config(offload=None, stage=3)\n--\n\n"
             "A DeepSpeed configuration for a model that is only evaluated, in bfloat16, with the\n"
             "Accelerator's micro-batch size. `offload` keeps its parameters on the host.");
}

}  // namespace assay::python
