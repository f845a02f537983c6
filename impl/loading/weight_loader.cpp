// WeightLoader: survey the model, plan from the headers, agree, then allocate, read and initialise.
#include <ATen/ATen.h>
#include <torch/csrc/Dtype.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>

#include "assay/loading/adapters.h"
#include "assay/loading/dtypes.h"
#include "assay/loading/hub.h"
#include "assay/loading/load_hooks.h"
#include "assay/loading/load_plan.h"
#include "assay/loading/model_config.h"
#include "assay/loading/random_init.h"
#include "assay/python/define.h"

namespace assay::python {
namespace {

using Ties = ModelState::Ties;
using Lines = std::vector<std::string>;

// Never released: the interpreter is gone by the time statics are destroyed.
py::handle checkpoint_error;

// Every rank's value, in the order of the ranks.
template <typename Value>
std::vector<Value> from_all_ranks(const Value& mine) {
  const int ranks = world_size(default_group());
  if (ranks == 1) return {mine};
  const py::list all = py::list(py::make_tuple(py::none())) * py::int_(ranks);
  import("torch.distributed").attr("all_gather_object")(all, mine);
  return all.cast<std::vector<Value>>();
}

// Lines in the order in which they first came, once each.
struct Union {
  Lines lines;
  std::set<std::string> seen;

  void add(const Lines& more) {
    for (const std::string& line : more) {
      if (seen.insert(line).second) lines.push_back(line);
    }
  }
};

// Rank 0 logs for all, since pipeline stages have different things to say.
void warn_for_all_ranks(const Lines& mine) {
  Union warnings;
  for (const Lines& lines : from_all_ranks(mine)) warnings.add(lines);
  for (const std::string& line : warnings.lines) log_loading("warning", line);
}

// Runs a step on each rank. If it fails on any, it raises on all, so that none is left waiting.
void on_all_ranks(const std::function<void()>& step) {
  const Group group = default_group();
  const int ranks = world_size(group);
  if (ranks == 1) return step();

  // Most specific first. The last stands for any other type.
  const std::vector<py::handle> types{
      checkpoint_error,  PyExc_FileNotFoundError, PyExc_OSError,
      PyExc_ValueError,  PyExc_TypeError,         import("pickle").attr("UnpicklingError").ptr(),
      PyExc_RuntimeError};
  std::optional<py::error_already_set> failure;
  py::object report = py::none();
  size_t type = 0;
  try {
    py::cpp_function([&] { step(); })();  // Turns C++ exceptions into Python's.
  } catch (const py::error_already_set& error) {
    failure = error;
    while (type + 1 < types.size() && !error.matches(types[type])) ++type;
    const bool exact = error.matches(types[type]);
    report = py::make_tuple(type, exact ? py::str(error.value()) : py::repr(error.value()));
  }
  const std::vector<py::object> reports = from_all_ranks(report);

  const auto message = [&](int rank) {
    return c10::str(printable(reports[rank][py::int_(1)]), " (found by rank ", rank, ")");
  };
  if (failure) {
    if (!failure->matches(types[type])) throw py::error_already_set(*failure);
    py::raise_from(*failure, types[type].ptr(), message(group->getRank()).c_str());
    throw py::error_already_set();
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (reports[rank].is_none()) continue;
    raise(types[reports[rank][py::int_(0)].cast<size_t>()].ptr(), message(rank));
  }
}

// `progress=`: a callable, or whether to show a bar, which by default waits for a slow load.
class Progress {
 public:
  explicit Progress(py::object choice) : choice_(std::move(choice)) {
    if (!choice_.is_none() && !py::isinstance<py::bool_>(choice_) && !is_callable()) {
      raise(PyExc_TypeError,
            c10::str("WeightLoader: progress must be None, a bool or a callable, got ",
                     Py_TYPE(choice_.ptr())->tp_name));
    }
    const Group group = default_group();
    wants_bar_ = (!group || group->getRank() == 0) && (choice_.is_none() || truthy(choice_));
  }

  void update(int64_t done, int64_t total) {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (is_callable()) return static_cast<void>(choice_(done, total));
    if (!wants_bar_) return;
    if (!bar_) {
      if (choice_.is_none() && Clock::now() - start_ < std::chrono::seconds(2)) return;
      // tqdm takes disable=None to mean only on a terminal.
      bar_ = import("tqdm").attr("tqdm")(
          "desc"_a = "Loading weights", "total"_a = total, "initial"_a = done, "unit"_a = "B",
          "unit_scale"_a = true, "disable"_a = choice_.is_none() ? choice_ : py::bool_(false));
    }
    bar_.attr("update")(done - bar_.attr("n").cast<int64_t>());
    if (done == total) bar_.attr("close")();
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool is_callable() const { return PyCallable_Check(choice_.ptr()) != 0; }

  py::object choice_, bar_;
  bool wants_bar_ = false;
  Clock::time_point start_ = Clock::now();
};

at::Device resolve_device(const py::object& device, const ModelState& state) {
  const py::module_ torch = import("torch");
  py::object chosen = device;
  for (const Weight* weight : state.weights()) {
    if (!chosen.is_none()) break;
    if (weight->is_dtensor) chosen = weight->tensor.attr("device_mesh").attr("device_type");
  }
  if (chosen.is_none()) {
    chosen = torch.attr("accelerator").attr("current_accelerator")("check_available"_a = true);
  }
  if (chosen.is_none()) return at::kCPU;
  // An allocation turns "cuda" into the current GPU, and fails now if there is none.
  const at::Device resolved =
      torch.attr("empty")(0, "device"_a = chosen).cast<at::Tensor>().device();
  if (resolved.is_meta()) raise(PyExc_ValueError, "WeightLoader: needs a real device, got meta");
  return resolved;
}

at::ScalarType resolve_dtype(const py::object& dtype) {
  if (!THPDtype_Check(dtype.ptr()) || !truthy(dtype.attr("is_floating_point"))) {
    raise(PyExc_TypeError, "WeightLoader: dtype must be a floating-point torch.dtype, got " +
                               std::string(py::repr(dtype)));
  }
  return dtype.cast<at::ScalarType>();
}

// A collective. Ranks may hold different parts of the model, so a key is missing if any rank misses
// it, and unexpected only if none uses it.
void report_keys(const LoadPlan& plan, const Checkpoint& checkpoint, bool strict) {
  Union missing, unexpected, warnings;
  std::map<std::string, size_t> absent_on;
  const auto all =
      from_all_ranks(std::vector<Lines>{plan.absent, plan.missing, plan.unexpected, plan.warnings});
  for (size_t rank = 0; rank < all.size(); ++rank) {
    for (const std::string& name : all[rank][0]) absent_on.emplace(name, rank);
    missing.add(all[rank][1]);
    unexpected.add(all[rank][2]);
    warnings.add(all[rank][3]);
  }
  const std::string subject = "WeightLoader: the checkpoint in " + checkpoint.folder.string();
  Lines lines;
  if (!absent_on.empty() || !unexpected.lines.empty()) {
    Lines used_here = unexpected.lines;
    std::erase_if(used_here, [&](const std::string& key) { return !plan.used_keys.contains(key); });
    Union used;
    for (const Lines& keys : from_all_ranks(used_here)) used.add(keys);
    std::erase_if(unexpected.lines,
                  [&](const std::string& key) { return used.seen.contains(key); });

    if (!missing.lines.empty()) lines.push_back("missing keys: " + names_text(missing.lines));
    if (!unexpected.lines.empty())
      lines.push_back("unexpected keys: " + names_text(unexpected.lines));
    on_all_ranks([&] {
      for (const auto& [name, rank] : absent_on) {
        if (!plan.found.contains(name)) continue;
        throw CheckpointError(
            c10::str(subject, " has '", name, "', but the one that rank ", rank,
                     " sees does not; ranks that hold the same weight need the same checkpoint"));
      }
    });
    on_all_ranks([&] {
      if (!strict || lines.empty()) return;
      throw CheckpointError(subject + " must match the model under strict=True, but has " +
                            c10::Join("; ", lines));
    });
  }
  if (!missing.lines.empty()) lines.front() += ". Missing parameters are initialised at random";
  for (const std::string& line : lines) log_loading("warning", c10::str(subject, " has ", line));
  for (const std::string& line : warnings.lines) log_loading("warning", "WeightLoader: " + line);
}

void load_pretrained(const py::object& model, const py::object& weights_path,
                     const py::object& device, const py::object& dtype, bool strict,
                     const py::object& progress_choice) {
  const at::ScalarType scalar_type = resolve_dtype(dtype);
  Progress progress(progress_choice);
  ModelState state(model, Ties::kAlsoDeclared);
  at::Device target = at::kCPU;
  Checkpoint checkpoint;
  LoadPlan plan;
  py::object generation_config;
  on_all_ranks([&] {
    target = resolve_device(device, state);
    check_load_hooks(state);
    const NamedFiles named = files_named_by_config(state);
    checkpoint = open_checkpoint(checkpoint_folder(weights_path, state, named), named);
    check_plain_checkpoint(state, checkpoint.folder);
    const Dtypes dtypes(state, scalar_type);
    dtypes.assign();
    plan = plan_load(state, checkpoint);
    dtypes.assign();  // For the weights that the plan has untied.
    check_adapters(state, plan.to_initialize);
    check_none_is_trained(state, plan.to_initialize, plan.copies);
    check_derived_buffers(model, plan.to_initialize, false);
    state.check_wrappers(target);
    generation_config = read_generation_config(state, weights_path, checkpoint.folder);
  });
  report_keys(plan, checkpoint, strict);
  log_loading("info", "Loading pretrained weights from " + checkpoint.folder.string());
  on_all_ranks([&] {
    state.materialize(target);
    read_planned(plan, checkpoint,
                 [&](int64_t done, int64_t total) { progress.update(done, total); });
    update_configs(state, scalar_type, generation_config);
  });
  // Every rank takes part, since pipeline stages differ in what they miss.
  const SharedRandomState shared(state);
  Lines warnings;
  on_all_ranks([&] { warnings = initialize_weights(state, plan.to_initialize); });
  warn_for_all_ranks(warnings);
  on_all_ranks([&] { derive_magnitudes(state, plan.to_initialize); });
}

// A model that one rank holds alone may be initialised by that rank alone.
void on_its_ranks(const ModelState& state, const std::function<void()>& step) {
  state.spans_ranks() ? on_all_ranks(step) : step();
}

// `step` returns warnings.
void with_shared_randomness(const ModelState& state, const std::function<Lines()>& step) {
  if (!state.spans_ranks()) {
    // Rank 0 may not be taking part, so this rank speaks for itself.
    const py::object logger = import("logging").attr("getLogger")("torch_assay.loading");
    for (const std::string& line : step()) logger.attr("warning")("%s", line);
    return;
  }
  const SharedRandomState shared(state);
  Lines warnings;
  on_all_ranks([&] { warnings = step(); });
  warn_for_all_ranks(warnings);
}

void init_random(const py::object& model, const py::object& device, const py::object& dtype) {
  const at::ScalarType scalar_type = resolve_dtype(dtype);
  const ModelState state(model, Ties::kAlsoDeclared);
  log_loading("info", "Initializing random weights");
  at::Device target = at::kCPU;
  on_its_ranks(state, [&] {
    target = resolve_device(device, state);
    Dtypes(state, scalar_type).assign();
    check_adapters(state, state.weights());
    check_derived_buffers(model, state.weights(), true);
    state.check_wrappers(target);
  });
  on_its_ranks(state, [&] {
    state.materialize(target);
    update_configs(state, scalar_type, py::none());
  });
  with_shared_randomness(state, [&] { return initialize_model(state); });
  on_its_ranks(state, [&] { derive_magnitudes(state, state.weights()); });
}

void load(const py::object& model, const py::object& weights_path, const py::object& device,
          const py::object& dtype, bool strict, const py::object& progress) {
  if (weights_path.is_none()) return init_random(model, device, dtype);
  load_pretrained(model, weights_path, device, dtype, strict, progress);
}

py::list get_state_dict_files(const py::object& weights_path) {
  py::list paths;
  for (const auto& path : choose_files(to_path(weights_path)).paths) paths.append(to_str(path));
  return paths;
}

py::object iterate_state_dict(const py::object& filepath) {
  const std::filesystem::path path = to_path(filepath);
  if (path.extension() != ".safetensors") return py::iter(load_pickle(path, false).attr("items")());
  const auto file = std::make_shared<const SafetensorsFile>(open_safetensors(path));
  py::list keys;
  for (const auto& entry : file->tensors) keys.append(entry.first);
  const py::cpp_function read([file](const std::string& key) {
    return std::pair(key, read_tensor(file->tensors.at(key)));
  });
  return import("builtins").attr("map")(read, keys);
}

// `registry` is "_parameters" or "_buffers".
py::object registered(const py::object& model, const py::str& name, const char* registry) {
  const auto [module, attribute] = find_submodule(model, name);
  py::object tensor = module.attr(registry).attr("get")(attribute);
  if (tensor.is_none()) {
    raise(PyExc_KeyError, c10::str("WeightLoader: '", std::string(name),
                                   "' is not among the model's ", registry + 1));
  }
  return tensor;
}

void require_memory(const py::object& tensor, const std::string& name) {
  if (!local_tensor(tensor).is_meta()) return;
  raise(PyExc_ValueError,
        "WeightLoader: '" + name + "' needs memory but is on the meta device; call to_empty first");
}

void require_fit(const py::object& target, const std::string& name, const py::object& source) {
  if (!THPVariable_Check(source.ptr())) {
    raise(PyExc_TypeError, c10::str("WeightLoader: '", name, "' needs a tensor, got ",
                                    Py_TYPE(source.ptr())->tp_name));
  }
  const at::IntArrayRef held = THPVariable_Unpack(target.ptr()).sizes();
  const at::IntArrayRef given = THPVariable_Unpack(source.ptr()).sizes();
  if (held != given) {
    throw CheckpointError(c10::str("WeightLoader: '", name, "' has shape ", shape_text(held),
                                   " in the model and ", shape_text(given), " in the checkpoint"));
  }
}

void copy_into(const py::object& target, const std::string& name, const py::object& source) {
  require_fit(target, name, source);
  require_memory(target, name);
  const py::object whole = is_dtensor(source) ? source.attr("full_tensor")() : source;
  if (const auto shard = local_shard(target, name)) {
    copy_to_shard(local_tensor(whole), *shard, local_tensor(target));
  }
}

void dispatch_parameter(const py::object& model, const py::str& name, const py::object& tensor) {
  copy_into(registered(model, name, "_parameters"), name, tensor);
}

void dispatch_buffer(const py::object& model, const py::str& name, const py::object& buffer,
                     const py::object& dtensor_factory) {
  const py::object target = registered(model, name, "_buffers");
  if (!is_dtensor(target)) return copy_into(target, name, buffer);
  require_fit(target, name, buffer);
  // register_buffer would make it persistent.
  const auto [module, attribute] = find_submodule(model, name);
  module.attr("_buffers")[attribute] =
      dtensor_factory(buffer.attr("to")("dtype"_a = target.attr("dtype")),
                      target.attr("device_mesh"), target.attr("placements"));
}

void init_parameter(const py::object& model, const py::str& name) {
  const ModelState state(model, Ties::kExisting);
  const py::object tensor = registered(model, name, "_parameters");
  require_memory(tensor, name);
  std::vector<Weight*> wanted = state.weights();
  std::erase_if(wanted, [&](const Weight* weight) { return !weight->tensor.is(tensor); });
  with_shared_randomness(state, [&] { return initialize_weights(state, wanted); });
  derive_magnitudes(state, wanted);
}

void post_process(const py::object& model, const py::object& buffer_dict,
                  const py::object& parameter_names_left, const py::object& dtensor_factory) {
  for (const py::handle item : buffer_dict.attr("items")()) {
    const auto [name, buffer] = item.cast<std::pair<py::str, py::object>>();
    try {
      dispatch_buffer(model, name, buffer, dtensor_factory);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_KeyError) && !error.matches(PyExc_AttributeError)) throw;
      log_loading("warning", "WeightLoader: the model has no buffer '" + std::string(name) + "'");
    }
  }

  const ModelState state(model, Ties::kAlsoDeclared);
  std::set<PyObject*> left;
  for (const py::handle name : parameter_names_left) {
    if (state.find(py::str(name)) != nullptr) {
      const auto [module, attribute] = find_submodule(model, py::str(name));
      left.insert(module.attr(attribute).ptr());
    } else {
      log_loading("warning",
                  "WeightLoader: the model has no parameter '" + std::string(py::str(name)) + "'");
    }
  }
  std::vector<Weight*> missing;
  std::vector<std::string> names;
  for (Weight* weight : state.weights()) {
    // A tie takes its values from whichever of its names was loaded.
    const auto loaded = std::ranges::find_if(weight->slots, [&](const Slot& slot) {
      return !left.contains(py::object(slot.registry[slot.attribute]).ptr());
    });
    if (loaded == weight->slots.end()) {
      require_memory(weight->tensor, weight->name());
      missing.push_back(weight);
      names.push_back(weight->name());
    } else {
      weight->tensor = loaded->registry[loaded->attribute];
    }
    install(*weight);
  }
  with_shared_randomness(state, [&] {
    Lines warnings = initialize_weights(state, missing);
    if (!names.empty()) {
      warnings.insert(warnings.begin(),
                      "WeightLoader: initialising missing parameters: " + names_text(names));
    }
    return warnings;
  });
  derive_magnitudes(state, missing);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
void translate_errors(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const CheckpointError& error) {
    py::set_error(checkpoint_error, printable(std::string(error.what())));
  } catch (const std::filesystem::filesystem_error& error) {
    // OSError picks its subclass, such as FileNotFoundError, from the error number.
    const py::object raised = py::handle(PyExc_OSError)(
        error.code().value(), "WeightLoader: " + error.code().message(), to_str(error.path1()));
    py::set_error(py::type::handle_of(raised), raised);
  }
}

template <typename Function, typename... Extra>
void define_static(const py::object& type, const char* name, Function function,
                   const Extra&... extra) {
  type.attr(name) = py::staticmethod(py::cpp_function(function, py::name(name), extra...));
}

// A docstring's signature can hold only literals, and only a wrapper can be given another.
py::object with_dtype_default(const py::object& function, const py::object& dtype) {
  const py::module_ functools = import("functools");
  const py::object signature = import("inspect").attr("signature")(function);
  const py::dict parameters(signature.attr("parameters"));
  parameters["dtype"] = parameters["dtype"].attr("replace")("default"_a = dtype);
  py::object wrapper =
      functools.attr("update_wrapper")(functools.attr("partial")(function), function);
  wrapper.attr("__signature__") =
      signature.attr("replace")("parameters"_a = parameters.attr("values")());
  return wrapper;
}

}  // namespace

void bind_weight_loader(py::module_& module) {
  checkpoint_error =
      py::exception<CheckpointError>(module, "CheckpointError", PyExc_ValueError).release();
  checkpoint_error.attr("__doc__") = "A checkpoint is damaged, or does not fit the model.";
  py::register_local_exception_translator(&translate_errors);

  const py::object float32 = import("torch").attr("float32");
  const py::object type =
      define_class(module, "WeightLoader",
                   "WeightLoader()\n--\n\n"
                   "Loads or initialises the weights of a model that is already sharded.");
  define_static(type, "load", &load, "model"_a, "weights_path"_a, "device"_a = py::none(),
                py::kw_only(), "dtype"_a = float32, "strict"_a = false, "progress"_a = py::none(),
                "load(model, weights_path, device=None, *, dtype=None, strict=False, "
                "progress=None)\n--\n\n"
                "Read this rank's shards from the checkpoint in a folder, or initialise them at\n"
                "random if `weights_path` is None. Call it on every rank. A checkpoint that does\n"
                "not fit is refused on all of them, before the model changes.");
  type.attr("load") = py::staticmethod(with_dtype_default(type.attr("load"), float32));
  define_static(
      type, "_init_random",
      [](const py::object& model, const py::object& device) {
        init_random(model, device, import("torch").attr("float32"));
      },
      "model"_a, "device"_a, "_init_random(model, device)\n--\n\n`load` with no checkpoint.");
  define_static(
      type, "_load_pretrained",
      [](const py::object& model, const py::object& weights_path, const py::object& device) {
        load_pretrained(model, weights_path, device, import("torch").attr("float32"), false,
                        py::none());
      },
      "model"_a, "weights_path"_a, "device"_a,
      "_load_pretrained(model, weights_path, device)\n--\n\n`load` with a checkpoint.");
  define_static(type, "_get_state_dict_files", &get_state_dict_files, "weights_path"_a,
                "_get_state_dict_files(weights_path)\n--\n\n"
                "The files of the checkpoint in a folder, chosen as from_pretrained does.");
  define_static(type, "_iterate_state_dict", &iterate_state_dict, "filepath"_a,
                "_iterate_state_dict(filepath)\n--\n\nAn iterator over a file's keys and tensors.");
  define_static(type, "_dispatch_parameter", &dispatch_parameter, "model"_a, "name"_a, "tensor"_a,
                "_dispatch_parameter(model, name, tensor)\n--\n\n"
                "Copy this rank's shard of a whole tensor into a parameter.");
  define_static(type, "_dispatch_buffer", &dispatch_buffer, "model"_a, "name"_a, "buffer"_a,
                "dtensor_factory"_a,
                "_dispatch_buffer(model, name, buffer, dtensor_factory)\n--\n\n"
                "Set a buffer. A DTensor is made by `dtensor_factory(buffer, mesh, placements)`.");
  define_static(type, "_init_parameter", &init_parameter, "model"_a, "name"_a,
                "_init_parameter(model, name)\n--\n\nInitialise one parameter, and no other.");
  define_static(type, "_post_process", &post_process, "model"_a, "buffer_dict"_a,
                "parameter_names_left"_a, "dtensor_factory"_a,
                "_post_process(model, buffer_dict, parameter_names_left, dtensor_factory)\n--\n\n"
                "Set the buffers, make the ties, and initialise the parameters left unloaded.");
}

}  // namespace assay::python
