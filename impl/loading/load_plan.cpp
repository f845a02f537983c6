#include "assay/loading/load_plan.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

#include "assay/loading/adapters.h"
#include "assay/loading/load_hooks.h"

namespace assay::python {
namespace {

// A key of the same module with a name such as `weight_scale_inv`, `scale` or `weight._scale`.
const std::string* scale_beside(const std::string& key, const std::set<std::string>& unused) {
  const std::string module = key.substr(0, key.rfind('.') + 1);
  for (auto other = unused.lower_bound(module); other != unused.end() && other->starts_with(module);
       ++other) {
    const bool is_beside =
        other->starts_with(key) || other->find('.', module.size()) == std::string::npos;
    if (is_beside && other->find("scale", module.size()) != std::string::npos) return &*other;
  }
  return nullptr;
}

void check_dtype(const Weight& weight, const Source& source, const std::set<std::string>& unused) {
  const at::ScalarType stored = source.tensor->stored.dtype;
  const at::ScalarType held = THPVariable_Unpack(weight.tensor.ptr()).scalar_type();
  if (stored == at::ScalarType::Undefined || stored == at::ScalarType::Float4_e2m1fn_x2) {
    throw CheckpointError(c10::str("'", source.key, "' is stored in 4 or 6 bits, which Torch ",
                                   "cannot convert to ", held));
  }
  // Masks were once saved as floats, so a buffer may be narrowed to an integer.
  if ((at::isComplexType(stored) && !at::isComplexType(held)) ||
      (weight.is_parameter && at::isFloatingType(stored) && at::isIntegralType(held, true))) {
    throw CheckpointError(c10::str("'", source.key, "' is ", stored, " in the checkpoint and ",
                                   held, " in the model"));
  }
  if (weight.is_parameter && at::isIntegralType(stored, true) && !at::isIntegralType(held, true)) {
    throw CheckpointError(c10::str("'", source.key, "' is ", stored, " in the checkpoint and ",
                                   held, " in the model; dequantise a quantised checkpoint first"));
  }
  if (!at::isFloat8Type(stored)) return;
  if (const std::string* scale = scale_beside(source.key, unused)) {
    throw CheckpointError(c10::str("'", source.key, "' is ", stored,
                                   " and the model has no use for '", *scale,
                                   "'; dequantise a quantised checkpoint first"));
  }
}

// Reads a stretch of the flattened tensor at a time.
std::function<at::Tensor(int64_t, int64_t)> stretches_of(const CheckpointTensor& tensor,
                                                         const at::Tensor& loaded) {
  if (loaded.defined()) {
    return [flat = loaded.reshape(-1)](int64_t begin, int64_t length) {
      return flat.narrow(0, begin, length).clone(at::MemoryFormat::Contiguous);
    };
  }
  return [&tensor](int64_t begin, int64_t length) {
    StoredTensor stretch = tensor.stored;
    stretch.offset += begin * static_cast<int64_t>(at::elementSize(stretch.dtype));
    stretch.shape = {length};
    return read_tensor(stretch);
  };
}

// Reads both in full if they are equal: a sample would miss a head with a few retrained rows.
bool same_values(const CheckpointTensor& a, const CheckpointTensor& b) {
  if (a.stored.shape != b.stored.shape) return false;
  const bool same_dtype = a.stored.dtype == b.stored.dtype;
  const at::Tensor whole_a = a.load ? a.load() : at::Tensor();
  const at::Tensor whole_b = b.load ? b.load() : at::Tensor();
  if (same_dtype && a.load && b.load && whole_a.is_set_to(whole_b)) return true;
  const auto of_a = stretches_of(a, whole_a), of_b = stretches_of(b, whole_b);
  const auto comparable = [&](const at::Tensor& values) {
    return same_dtype ? values.view(at::kByte) : values.to(at::kComplexDouble);
  };
  constexpr int64_t kLength = 1 << 20;
  const int64_t elements = c10::multiply_integers(a.stored.shape);
  for (int64_t begin = 0; begin < elements; begin += kLength) {
    const int64_t length = std::min(kLength, elements - begin);
    if (!at::equal(comparable(of_a(begin, length)), comparable(of_b(begin, length)))) return false;
  }
  return true;
}

bool converts(const Source& source) { return static_cast<bool>(source.match.converter); }

// Such an operation makes its own use of packed integers and their scales.
bool dequantizes(const Source& source) {
  return converts(source) &&
         printable(source.match.converter.attr("operations")).find("Dequantize") !=
             std::string::npos;
}

class Planner {
 public:
  Planner(ModelState& state, const Checkpoint& checkpoint, LoadPlan& plan)
      : state_(state), checkpoint_(checkpoint), matcher_(state), plan_(plan) {}

  void run() {
    match_keys();
    for (const auto& entry : by_converted_name_) convert(entry.second);
    // A copy, since untying adds weights.
    for (Weight* weight : std::vector<Weight*>(state_.weights())) {
      if (matched_.contains(weight)) attempt(*weight, [&] { keep_one_key(*weight); });
    }
    for (Weight* weight : state_.weights()) {
      if (!refused_.contains(weight)) attempt(*weight, [&] { place(*weight); });
    }
    report_missing();
    report_unused();

    const std::string subject = "WeightLoader: the checkpoint in " + checkpoint_.folder.string();
    if (!problems_.empty()) {
      throw CheckpointError(subject + " does not fit the model:" + names_text(problems_));
    }
    if (matched_.empty() && !plan_.absent.empty()) {
      throw CheckpointError(
          c10::str(subject, " has no key that matches the model. The model needs ",
                   names_text(plan_.absent), "; the checkpoint has ",
                   plan_.unexpected.empty() ? "none" : names_text(plan_.unexpected)));
    }
  }

 private:
  // Problems are collected, so that one error names them all.
  void attempt(const Weight& weight, const std::function<void()>& step) {
    try {
      step();
    } catch (const CheckpointError& problem) {
      problems_.push_back(std::string("\n  ") + problem.what());
      refused_.insert(&weight);
    }
  }

  // A buffer that is not saved is derived from the config, so a stored copy may be stale. It is of
  // use only where nothing else can give the buffer values.
  bool is_loaded(const Weight& weight, const Source& source) const {
    return weight.is_persistent || (!weight.had_values && state_.node_of(weight).pretrained < 0 &&
                                    weight.shape == source.shape());
  }

  void match_keys() {
    std::vector<std::string> keys;
    keys.reserve(checkpoint_.tensors.size() + checkpoint_.objects.size());
    for (const auto& entry : checkpoint_.tensors) keys.push_back(entry.first);
    for (const auto& entry : checkpoint_.objects) keys.push_back(entry.first);
    std::ranges::sort(keys, natural_less);

    Sources used, spare;
    for (const std::string& key : keys) {
      const auto stored = checkpoint_.tensors.find(key);
      const bool is_tensor = stored != checkpoint_.tensors.end();
      const Source source{key, is_tensor ? &stored->second : nullptr, matcher_.match(key)};
      const Weight* weight = source.match.weight;
      (is_tensor && weight != nullptr && is_loaded(*weight, source) ? used : spare)
          .push_back(source);
    }
    if (!spare.empty()) find_other_uses(spare, used);

    std::set<std::string> unused;
    for (const Source& source : unused_) unused.insert(source.key);
    for (const Source& source : used) {
      const Weight& weight = *source.match.weight;
      if (!dequantizes(source)) attempt(weight, [&] { check_dtype(weight, source, unused); });
      (converts(source) ? by_converted_name_[source.match.name] : matched_[&weight])
          .push_back(source);
      plan_.used_keys.insert(source.key);
    }
  }

  // A key that names none of the model's tensors may be a module's extra state, or the one stored
  // end of a tie whose other end is here.
  void find_other_uses(const Sources& spare, Sources& used) {
    const auto extra_states = modules_with_extra_state(state_);
    std::set<const Weight*> stored;
    for (const Source& source : used) stored.insert(source.match.weight);
    const auto use_as = [&](const Source& source, const std::string& name) {
      if (const auto found = extra_states.find(name); found != extra_states.end()) {
        plan_.extra_states.emplace_back(found->second, source.key);
        plan_.used_keys.insert(source.key);
        return true;
      }
      Weight* tied = state_.tied_to_absent(name);
      if (tied == nullptr || source.tensor == nullptr || !stored.insert(tied).second) return false;
      used.push_back({source.key, source.tensor, {tied->name(), tied, {}, 0}});
      return true;
    };
    for (const Source& source : spare) {
      const auto fits = [&](const std::string& name) { return use_as(source, name); };
      if (std::ranges::none_of(matcher_.spellings(source.match.name), fits)) {
        unused_.push_back(source);
      }
    }
  }

  void convert(const Sources& sources) {
    const Weight& first = *sources.front().match.weight;
    if (refused_.contains(&first)) return;
    attempt(first, [&] {
      for (const Source& source :
           is_assembly(sources) ? sources : convert_whole(state_, sources, plan_.converted)) {
        matched_[source.match.weight].push_back(source);
      }
    });
  }

  // Of several keys for one tensor, the one for the tie's source wins, then the one spelt exactly.
  // Another that differs from it gets a weight of its own, if the tie is one that a config
  // declares.
  void keep_one_key(const Weight& weight) {
    Sources sources = matched_.at(&weight);
    if (sources.size() == 1 || refused_.contains(&weight) ||
        std::ranges::any_of(sources, converts)) {
      return;
    }
    std::ranges::stable_sort(sources, {}, [&](const Source& source) {
      return std::tuple(!weight.slots.front().answers_to(source.match.name),
                        source.match.name != weight.name(), source.key != source.match.name);
    });
    matched_[&weight] = {sources.front()};
    for (const Source& other : std::span(sources).subspan(1)) {
      // An earlier key may have untied this one's name.
      const Source chosen = matched_.at(state_.find(other.match.name)).front();
      if (same_values(*other.tensor, *chosen.tensor)) continue;
      const Weight* apart = state_.untie(other.match.name, chosen.match.name);
      if (apart == nullptr) {
        throw CheckpointError(differ(chosen, other) +
                              " but are one tensor in the model; give each its own Parameter, or "
                              "remove one from the checkpoint");
      }
      matched_[apart] = {other};
      warn_of_untying(chosen, other);
    }
  }

  static std::string differ(const Source& a, const Source& b) {
    return c10::str("'", a.key, "' and '", b.key, "' differ in the checkpoint");
  }

  void warn_of_untying(const Source& a, const Source& b) {
    plan_.warnings.push_back(differ(a, b) + ", so they are not tied as the config asks");
  }

  // Its own keys, or else those of the weight that it is to equal. Null if there are none.
  const Sources* sources_of(const Weight* weight) const {
    if (weight == nullptr) return nullptr;
    for (const Weight* stored : {weight, static_cast<const Weight*>(weight->twin)}) {
      if (const auto found = matched_.find(stored); found != matched_.end()) return &found->second;
    }
    return sources_of(state_.original_of(*weight));
  }

  void place(Weight& weight) {
    if (matched_.contains(&weight) && matched_.contains(weight.twin)) {
      const Source &own = matched_.at(&weight).front(), &other = matched_.at(weight.twin).front();
      if (!same_values(*own.tensor, *other.tensor)) {
        warn_of_untying(own, other);
        std::exchange(weight.twin, nullptr)->twin = nullptr;
      }
    }
    if (state_.original_of(weight) != nullptr && !matched_.contains(&weight) &&
        !matched_.contains(weight.twin)) {
      plan_.copies.push_back(&weight);
    }
    const Sources* sources = sources_of(&weight);
    if (sources == nullptr) {
      // transformers computes its buffers again, whatever the constructor or a cast left in them.
      if (weight.is_parameter || !weight.had_values || state_.node_of(weight).pretrained >= 0) {
        plan_.to_initialize.push_back(&weight);
      }
      if (weight.is_persistent) absent_.push_back(&weight);
      return;
    }
    plan_.found.insert(weight.name());
    if (state_.is_adapter(weight)) stored_adapters_.insert(adapter_name(state_, weight));
    std::vector<Piece> pieces = pieces_of(weight, *sources);
    if (std::optional<Shard> shard = local_shard(weight.tensor, weight.name())) {
      plan_.reads.push_back({&weight, std::move(*shard), std::move(pieces)});
    }
  }

  // A base model's checkpoint was never to hold adapters, or PEFT's copies of its modules.
  void report_missing() {
    std::vector<std::string> names;
    for (const Weight* weight : absent_) {
      plan_.absent.push_back(weight->name());
      const bool is_expected = state_.is_adapter(*weight)
                                   ? stored_adapters_.contains(adapter_name(state_, *weight))
                                   : state_.original_of(*weight) == nullptr;
      if (is_expected) names.push_back(weight->slots.front().base_name);
    }
    plan_.missing = matcher_.reported_missing(names);
  }

  // A key beside a missing weight is that weight in a form that the model cannot use, such as
  // GPTQ's `qweight`. Keys of modules that the model lacks are only unexpected.
  void report_unused() {
    // transformers' patterns are for renamed keys, but the report gives them as they are stored.
    std::vector<std::string> names;
    for (const Source& source : unused_) names.push_back(source.match.name);
    const std::vector<std::string> reported = matcher_.reported_unexpected(names);
    const std::set<std::string> is_reported(reported.begin(), reported.end());

    std::set<std::string> modules;
    if (!plan_.missing.empty()) {
      for (const ModuleNode& node : state_.nodes()) modules.insert(node.base_prefix);
    }
    std::map<std::string, std::vector<std::string>> keys_in;
    for (const Source& source : unused_) {
      if (!is_reported.contains(source.match.name)) continue;
      plan_.unexpected.push_back(source.key);
      if (source.match.weight != nullptr && !source.match.weight->is_persistent) continue;
      if (const auto module = owner_of(source.match.name, modules)) {
        keys_in[*module].push_back(source.key);
      }
    }
    for (const std::string& name : plan_.missing) {
      const auto found = keys_in.find(module_of(name));
      if (found == keys_in.end()) continue;
      constexpr size_t kShown = 3;
      found->second.resize(std::min(found->second.size(), kShown));
      problems_.push_back(c10::str("\n  '", name, "' is missing, and the model has no use for ",
                                   names_text(found->second),
                                   " beside it; dequantise or convert the checkpoint first"));
    }
  }

  // The deepest of the modules that a name is in. Being in the root, or in the base model, says
  // nothing of a name with further modules in it: so is every key of a part that the model lacks.
  std::optional<std::string> owner_of(const std::string& key,
                                      const std::set<std::string>& modules) const {
    std::optional<std::string> owner;
    for (const std::string& name : matcher_.spellings(key)) {
      std::string module = module_of(name);
      const std::string direct = module;
      while (!module.empty() && !modules.contains(module)) {
        module = module_of(module.substr(0, module.size() - 1));
      }
      const bool is_top = module.empty() || module == matcher_.base_prefix();
      if ((!is_top || module == direct) && (!owner || module.size() > owner->size()))
        owner = module;
    }
    return owner;
  }

  static std::string module_of(const std::string& name) {
    return name.substr(0, name.rfind('.') + 1);
  }

  ModelState& state_;
  const Checkpoint& checkpoint_;
  const KeyMatcher matcher_;
  LoadPlan& plan_;
  std::unordered_map<const Weight*, Sources> matched_;
  std::map<std::string, Sources> by_converted_name_;
  Sources unused_;
  std::vector<const Weight*> absent_;
  std::set<std::string> stored_adapters_;
  std::set<const Weight*> refused_;
  std::vector<std::string> problems_;
};

}  // namespace

LoadPlan plan_load(ModelState& state, const Checkpoint& checkpoint) {
  LoadPlan plan;
  Planner(state, checkpoint, plan).run();
  return plan;
}

void read_planned(const LoadPlan& plan, const Checkpoint& checkpoint,
                  const ReadProgress& progress) {
  std::vector<ShardRead> from_files;
  std::vector<std::pair<ShardRead, const CheckpointTensor*>> from_wholes;
  const auto bytes_of = [](const ShardRead& read) {
    return read.destination.numel() * static_cast<int64_t>(at::elementSize(read.source.dtype));
  };
  int64_t total = 0, file_bytes = 0;
  for (const auto& [weight, shard, pieces] : plan.reads) {
    const at::Tensor local = local_tensor(weight->tensor);
    for (const Piece& piece : pieces) {
      ShardRead read{piece.source->stored, shard, local};
      for (const auto& [dim, range] : piece.box) {
        if (local.numel() == 0) break;  // FSDP may have given it another shape.
        const int64_t begin = shard.local_index(dim, range.begin);
        read.destination =
            read.destination.narrow(dim, begin, shard.local_index(dim, range.end) - begin);
        read.shard = read.shard.narrow(dim, range);
      }
      total += bytes_of(read);
      if (piece.source->load) {
        // Even for an empty shard, since a conversion holds each result until it is taken.
        from_wholes.emplace_back(std::move(read), piece.source);
      } else if (read.destination.numel() > 0) {
        file_bytes += bytes_of(read);
        from_files.push_back(std::move(read));
      }
    }
  }

  {
    const py::gil_scoped_release released;
    read_shards(from_files, [&](int64_t done, int64_t /*total*/) {
      const py::gil_scoped_acquire acquired;
      progress(std::min(done, file_bytes), total);
    });
  }
  int64_t done = file_bytes;
  for (const auto& [read, source] : from_wholes) {
    progress(done, total);
    const at::Tensor whole = source->load();
    if (read.destination.numel() == 0) continue;
    const py::gil_scoped_release released;
    copy_to_shard(whole.reshape(read.shard.shape()), read.shard, read.destination);
    done += bytes_of(read);
  }
  for (const auto& [module, key] : plan.extra_states) {
    const auto stored = checkpoint.tensors.find(key);
    module.attr("set_extra_state")(stored == checkpoint.tensors.end()
                                       ? checkpoint.objects.at(key)
                                       : py::cast(stored->second.whole().clone()));
  }
  progress(total, total);
}

}  // namespace assay::python
