#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

// The helpers of a training script that work on plain values. Bad ones throw c10::ValueError.
namespace assay {

// For each worker, its requests: request i goes to worker i % workers. It needs a worker or more.
std::vector<std::vector<std::int64_t>> round_robin(std::int64_t requests, std::int64_t workers);

// One of "bfloat16", "float16" and "float32".
c10::ScalarType dtype_from_string(std::string_view name);

// How many steps of `batch` samples on each of `world` ranks make `global_batch`, or nothing if no
// whole number does. All three must be positive.
std::optional<std::int64_t> accumulation_steps(std::int64_t global_batch, std::int64_t batch,
                                               std::int64_t world);

// The two searches find nothing in a `folder` that is missing. Any other failure to read, such as a
// lack of permission, throws std::filesystem::filesystem_error.

// Whether a run has saved its final model in `folder`, which a config.json there shows. Beside a
// Trainer's checkpoints, the weights must be whole too, and not from the middle of the run.
bool holds_final_model(const std::filesystem::path& folder, std::string_view prefix = "checkpoint");

// The folder named `prefix`-N with the largest N, if there is one. In a Trainer's run, or with
// `complete`, only those with a whole trainer_state.json count.
std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& folder,
                                                       std::string_view prefix = "checkpoint",
                                                       bool complete = false);

}  // namespace assay
