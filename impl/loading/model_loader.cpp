#include "assay/loading/model_config.h"
#include "assay/python/define.h"

namespace assay::python {
namespace {

py::object causal_model() { return import("transformers").attr("AutoModelForCausalLM"); }

py::object dtype_of(const py::object& self) {
  return self.attr("dtype").is_none() ? import("torch").attr("float32") : self.attr("dtype");
}

// Inside MindSpeed-LLM the size is a global argument. Elsewhere it is the caller's to give.
py::object context_parallel_size(const py::object& self) {
  if (!self.attr("cp_size").is_none()) return self.attr("cp_size");
  const py::object host =
      import("sys").attr("modules").attr("get")("mindspeed_llm.fsdp2.utils.global_vars");
  return py::getattr(host.is_none() ? self.attr("model_args") : host.attr("get_args")(), "cp_size",
                     py::int_(1));
}

void initialize(const py::object& self, const py::object& model_args, const py::object& init_device,
                const py::object& dtype, const py::object& cp_size) {
  self.attr("model_args") = model_args;
  self.attr("init_device") = init_device;
  const py::module_ os = import("os");
  const bool is_path =
      py::isinstance<py::str>(model_args) || py::isinstance(model_args, os.attr("PathLike"));
  self.attr("model_path") =
      is_path ? os.attr("fspath")(model_args) : model_args.attr("model_name_or_path");
  for (const char* flag : {"trust_remote_code", "train_from_scratch"}) {
    self.attr(flag) = py::getattr(model_args, flag, py::bool_(false));
  }
  self.attr("hf_config") = py::none();
  self.attr("dtype") = dtype;
  self.attr("cp_size") = cp_size;
}

py::object load_config(const py::object& self) {
  require_recent_transformers();
  log_loading("info", "Loading the config of " + printable(self.attr("model_path")));
  const bool eager = context_parallel_size(self) > py::int_(1);
  self.attr("hf_config") =
      import("transformers")
          .attr("AutoConfig")
          .attr("from_pretrained")(
              self.attr("model_path"), "trust_remote_code"_a = self.attr("trust_remote_code"),
              "attn_implementation"_a = eager ? py::object(py::str("eager")) : py::none());
  return self.attr("hf_config");
}

py::object create_model(const py::object& self, const py::object& model_cls) {
  if (self.attr("hf_config").is_none()) self.attr("load_config")();
  const bool meta = std::string(py::str(self.attr("init_device"))) == "meta";
  return self.attr(meta ? "_create_on_meta" : "_create_on_cpu")(model_cls);
}

// `own_dtype` lets a given class take its dtype from the config.
py::object from_config(const py::object& self, const py::object& model_cls, bool own_dtype) {
  const py::object config = self.attr("hf_config"), dtype = dtype_of(self);
  if (model_cls.is_none()) {
    return causal_model().attr("from_config")(
        config, "trust_remote_code"_a = self.attr("trust_remote_code"), "dtype"_a = dtype);
  }
  if (py::hasattr(model_cls, "_from_config")) {
    return model_cls.attr("_from_config")(config,
                                          **(own_dtype ? py::dict() : py::dict("dtype"_a = dtype)));
  }
  const py::object model = model_cls.attr("from_config")(config);
  return own_dtype ? model : model.attr("to")(dtype);
}

py::tuple create_on_cpu(const py::object& self, const py::object& model_cls) {
  if (truthy(self.attr("train_from_scratch"))) {
    log_loading("info", "Creating a model with random weights on the CPU");
    return py::make_tuple(from_config(self, model_cls, false), py::none());
  }
  log_loading("info", "Loading " + printable(self.attr("model_path")) + " on the CPU");
  const py::dict options("config"_a = self.attr("hf_config"), "dtype"_a = dtype_of(self),
                         "device_map"_a = "cpu");
  if (model_cls.is_none()) options["trust_remote_code"] = self.attr("trust_remote_code");
  const py::object type = model_cls.is_none() ? causal_model() : model_cls;
  return py::make_tuple(type.attr("from_pretrained")(self.attr("model_path"), **options),
                        py::none());
}

py::tuple create_on_meta(const py::object& self, const py::object& model_cls) {
  const bool scratch = truthy(self.attr("train_from_scratch"));
  log_loading("info", "Creating an empty model on the meta device");
  // Context managers that decorate, so each is left however the call ends.
  py::object build =
      py::cpp_function([&] { return from_config(self, model_cls, self.attr("dtype").is_none()); });
  if (!scratch || !model_cls.is_none()) {
    build = import("transformers.initialization").attr("no_init_weights")()(build);
  }
  build = import("torch_assay._C.loading").attr("init_empty_weights")()(build);
  const py::object model = build();
  if (scratch) return py::make_tuple(model, py::none());
  adopt_generation_config(model, self.attr("model_path"), self.attr("trust_remote_code"));
  return py::make_tuple(model, self.attr("model_path"));
}

}  // namespace

void bind_model_loader(py::module_& module) {
  const py::object type = define_class(
      module, "ModelLoader",
      "ModelLoader(model_args, init_device='cpu', *, dtype=None, cp_size=None)\n--\n\n"
      "Creates a Hugging Face model on the CPU, or empty on meta for WeightLoader to fill.\n"
      "`model_args` is a folder or a Hub name, or has one as its `model_name_or_path`.\n"
      "`dtype` is float32 by default. A `cp_size` above 1 selects eager attention.");
  define_method(
      type, "__init__", &initialize, "model_args"_a, "init_device"_a = "cpu", py::kw_only(),
      "dtype"_a = py::none(), "cp_size"_a = py::none(),
      "__init__(self, model_args, init_device='cpu', *, dtype=None, cp_size=None)\n--\n\n");
  define_method(type, "load_config", &load_config,
                "load_config(self)\n--\n\nRead the model's config, keep it and return it.");
  define_method(type, "create_model", &create_model, "model_cls"_a = py::none(),
                "create_model(self, model_cls=None)\n--\n\n"
                "The model, and the path of the weights that it still needs, or None.");
  define_method(type, "_create_on_cpu", &create_on_cpu, "model_cls"_a = py::none(),
                "_create_on_cpu(self, model_cls=None)\n--\n\n");
  define_method(type, "_create_on_meta", &create_on_meta, "model_cls"_a = py::none(),
                "_create_on_meta(self, model_cls=None)\n--\n\n");
}

}  // namespace assay::python
