#pragma once

#include <istream>
#include <optional>

namespace assay {

// What resuming needs of the trainer_state.json that transformers' Trainer writes.
struct TrainerState {
  bool has_steps_left = false;
  bool asked_to_stop = false;  // By a callback: for good, or because the job's time is up.
};

// Nothing unless the file is one whole JSON object.
std::optional<TrainerState> read_trainer_state(std::istream& file);

// Whether the file is a JSON object with something in it.
bool has_settings(std::istream& file);

// Whether a training_args.bin has push_to_hub set. It is searched, and never unpickled.
bool pushes_to_hub(std::istream& file);

}  // namespace assay
