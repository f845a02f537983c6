#include "assay/training/trainer_state.h"

#include <cctype>
#include <iterator>
#include <nlohmann/json.hpp>
#include <regex>
#include <string>

namespace assay {
namespace {

// Python writes what a strict parser refuses: a bare NaN or Infinity for a loss that is not finite,
// and a lone surrogate for a path that is not UTF-8. So those become 0, and escapes are dropped.
std::string as_strict_json(std::istream& file) {
  std::string text;
  bool quoted = false;
  for (char next = 0; file.get(next);) {
    if (next == '"') quoted = !quoted;
    if (quoted && next == '\\') {
      file.ignore();
    } else if (!quoted && (next == 'N' || next == 'I')) {
      while (std::isalpha(file.peek()) != 0) file.ignore();
      text += '0';
    } else {
      text += next;
    }
  }
  return text;
}

}  // namespace

std::optional<TrainerState> read_trainer_state(std::istream& file) {
  using nlohmann::json;
  json state = json::parse(as_strict_json(file), nullptr, /*allow_exceptions=*/false);
  if (!state.is_object()) return std::nullopt;
  const json::json_pointer stop("/stateful_callbacks/TrainerControl/args/should_training_stop");
  const json step = state["global_step"], steps = state["max_steps"];
  return TrainerState{.has_steps_left = step.is_number() && step < steps,
                      .asked_to_stop = state.contains(stop) && state.at(stop) == true};
}

bool has_settings(std::istream& file) {
  const auto settings = nlohmann::json::parse(as_strict_json(file), nullptr, false);
  return settings.is_object() && !settings.empty();
}

bool pushes_to_hub(std::istream& file) {
  // torch.save does not compress. In its pickle the key is followed by the instruction that
  // memoises it, with an index of one byte or four, and then by the one for True.
  static const std::regex flag("push_to_hub(q[\\s\\S]|r[\\s\\S]{4})\x88");
  return std::regex_search(std::string(std::istreambuf_iterator<char>(file), {}), flag);
}

}  // namespace assay
