// Configuring and saving a run of transformers' Trainer, or of DeepSpeed.
#include "assay/training/bindings.h"

namespace assay::python {
namespace {

void prepare_config_for_training(const py::object& config, const py::object& /*model_args*/,
                                 const py::object& training_args, const py::object& /*data_args*/) {
  for (const char* flag : {"tune_language_model", "tune_vision_tower", "tune_mm_projector"}) {
    py::setattr(config, flag, py::getattr(training_args, flag));
  }
}

void safe_save_model_for_hf_trainer(const py::object& trainer, const py::object& output_dir) {
  if (truthy(trainer.attr("deepspeed"))) {
    import("torch.cuda").attr("synchronize")();
    trainer.attr("save_model")(output_dir, "_internal_call"_a = true);
    return;
  }
  // Every rank asks, because a sharded model gathers its weights here.
  py::object state = trainer.attr("model").attr("state_dict")();
  if (!truthy(trainer.attr("args").attr("should_save"))) return;
  py::dict on_host;
  for (const py::handle item : state.attr("items")()) {
    const auto [key, value] = item.cast<std::pair<py::object, py::object>>();
    on_host[key] = value.attr("cpu")();
  }
  state = py::none();  // Frees gathered weights on the device before the slow part.
  trainer.attr("_save")(output_dir, "state_dict"_a = on_host);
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
                      "offload_param"_a = py::dict("device"_a = truthy(offload) ? "cpu" : "none"));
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
