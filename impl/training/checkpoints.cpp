// Reading a run's folder: which checkpoint to resume from, and whether the run is over.
#include <algorithm>
#include <cerrno>
#include <fstream>
#include <functional>
#include <regex>
#include <string>
#include <tuple>

#include "assay/training/trainer_state.h"
#include "assay/training/training.h"

namespace assay {
namespace {

namespace fs = std::filesystem;

// The system would read such a path only up to the NUL, and so find another file.
bool has_nul(const fs::path& path) { return path.native().find('\0') != std::string::npos; }

// Any other failure leaves open what is there, and to assume nothing would restart a run.
void throw_unless_absent(const std::error_code& error, const fs::path& path) {
  if (error && error != std::errc::no_such_file_or_directory &&
      error != std::errc::not_a_directory && error != std::errc::too_many_symbolic_link_levels) {
    throw fs::filesystem_error("cannot search for checkpoints", path, error);
  }
}

fs::file_status status_of(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  throw_unless_absent(error, path);
  return status;
}

bool is_file(const fs::path& path) { return fs::is_regular_file(status_of(path)); }

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  throw_unless_absent(error, folder);
  return {fs::begin(entries), fs::end(entries)};
}

std::ifstream opened(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw_unless_absent({errno, std::generic_category()}, path);
  return file;
}

// The folders named `prefix`-N, from the largest N down.
std::vector<fs::path> numbered_folders(const fs::path& folder, std::string_view prefix) {
  // A prefix may start with subfolders.
  const fs::path pattern = folder / fs::path(std::string(prefix) + '-').relative_path();
  if (has_nul(pattern)) return {};
  const std::string stem = pattern.filename().native();

  // Steps of any length sort as numbers by their count of digits, and then by the digits.
  std::vector<std::tuple<std::size_t, std::string, fs::path>> found;
  for (const fs::path& path : entries_of(pattern.has_parent_path() ? pattern.parent_path() : ".")) {
    const std::string name = path.filename().native();
    if (!name.starts_with(stem)) continue;
    std::string step = name.substr(stem.size());
    if (step.empty() || step.find_first_not_of("0123456789") != std::string::npos) continue;
    step.erase(0, step.find_first_not_of('0'));
    if (fs::is_directory(status_of(path))) found.emplace_back(step.size(), step, path);
  }
  std::ranges::sort(found, std::greater<>());
  std::vector<fs::path> folders;
  folders.reserve(found.size());
  for (const auto& [digits, step, path] : found) folders.push_back(path);
  return folders;
}

// A Trainer writes this file last.
fs::path state_file(const fs::path& checkpoint) { return checkpoint / "trainer_state.json"; }

std::optional<TrainerState> state_of(const fs::path& checkpoint) {
  if (!is_file(state_file(checkpoint))) return std::nullopt;
  std::ifstream file = opened(state_file(checkpoint));
  return read_trainer_state(file);
}

// training_args.bin alone does not show it: Trainer.save_model leaves that beside the weights.
bool is_trainers(const fs::path& checkpoint) {
  return is_file(state_file(checkpoint)) ||
         (is_file(checkpoint / "training_args.bin") && is_file(checkpoint / "optimizer.pt"));
}

std::vector<fs::path> weights_in(const fs::path& folder) {
  static const std::regex weights(R"(.*\.safetensors|.*model.*\.bin)");
  std::vector<fs::path> files = entries_of(folder);
  std::erase_if(files, [](const fs::path& path) {
    return !std::regex_match(path.filename().native(), weights) || !is_file(path);
  });
  return files;
}

// A config.json that says nothing can only be there to mark the end. One with settings is written
// before the weights, or by the run's launcher, and needs a model of some format beside it.
bool is_only_settings(const fs::path& folder) {
  static const std::regex weights(R"(.*\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|h5|msgpack))");
  const auto may_be_weights = [](const fs::path& path) {
    return std::regex_match(path.filename().native(), weights) &&
           path.filename() != "training_args.bin";
  };
  if (!is_file(folder / "config.json") || std::ranges::any_of(entries_of(folder), may_be_weights))
    return false;
  std::ifstream file = opened(folder / "config.json");
  return has_settings(file);
}

bool lacks_a_shard(const std::vector<fs::path>& files) {
  static const std::regex shard(R"(-of-(\d{5})\.\w+$)");
  return std::ranges::any_of(files, [&](const fs::path& file) {
    std::smatch found;
    return std::regex_search(file.native(), found, shard) && files.size() < std::stoul(found[1]);
  });
}

// Whether two files of at least `bytes` start with the same ones.
bool start_alike(const fs::path& first, const fs::path& second, std::uintmax_t bytes) {
  constexpr std::uintmax_t kBlock = 1 << 20;
  std::ifstream one = opened(first), other = opened(second);
  std::string ones, others;
  for (; bytes > 0 && ones == others; bytes -= ones.size()) {
    ones.resize(std::min(bytes, kBlock));
    others.resize(ones.size());
    one.read(ones.data(), std::ssize(ones));
    other.read(others.data(), std::ssize(others));
  }
  return ones == others;
}

// A file that starts as the checkpoint's does lists the same tensors, so it must be as long.
bool is_cut_short(const fs::path& file, const fs::path& checkpoint) {
  constexpr std::uintmax_t kHeader = 4096;
  const fs::path twin = checkpoint / file.filename();
  return is_file(twin) && fs::file_size(file) < fs::file_size(twin) &&
         start_alike(file, twin, std::min(kHeader, fs::file_size(file)));
}

bool is_copy(const fs::path& file, const fs::path& checkpoint) {
  const fs::path twin = checkpoint / file.filename();
  return is_file(twin) && fs::file_size(file) == fs::file_size(twin) &&
         start_alike(file, twin, fs::file_size(file));
}

// Whether the model in `folder`, with these weights, ends the run whose latest whole checkpoint is
// this one.
bool ends_the_run(const fs::path& folder, const std::vector<fs::path>& files,
                  const fs::path& checkpoint, const TrainerState& state) {
  const auto cut_short = [&](const fs::path& file) { return is_cut_short(file, checkpoint); };
  const auto copied = [&](const fs::path& file) { return is_copy(file, checkpoint); };
  if (std::ranges::any_of(files, cut_short)) return false;
  if (!state.has_steps_left) return true;
  std::ifstream arguments = opened(checkpoint / "training_args.bin");
  if (state.asked_to_stop && !pushes_to_hub(arguments)) return true;
  // A run may have stopped early and then saved its model. But a model that is older than the
  // checkpoint is not final, nor is the copy of it that push_to_hub makes.
  return fs::last_write_time(folder / "config.json") >=
             fs::last_write_time(state_file(checkpoint)) &&
         (files.empty() || !std::ranges::all_of(files, copied));
}

}  // namespace

bool holds_final_model(const fs::path& folder, std::string_view prefix) {
  if (has_nul(folder) || !fs::exists(status_of(folder / "config.json"))) return false;
  const std::vector<fs::path> files = weights_in(folder),
                              folders = numbered_folders(folder, prefix);
  if (lacks_a_shard(files) || is_only_settings(folder)) return false;
  // save_pretrained writes config.json before the weights.
  const auto has_weights = [](const fs::path& checkpoint) {
    return !weights_in(checkpoint).empty();
  };
  if (files.empty() && std::ranges::any_of(folders, has_weights)) return false;
  for (const fs::path& checkpoint : folders) {
    if (const auto state = state_of(checkpoint))
      return ends_the_run(folder, files, checkpoint, *state);
  }
  return true;
}

std::optional<fs::path> latest_checkpoint(const fs::path& folder, std::string_view prefix,
                                          bool complete) {
  const std::vector<fs::path> folders = numbered_folders(folder, prefix);
  for (const fs::path& checkpoint : folders) {
    if (state_of(checkpoint)) return checkpoint;
  }
  if (complete || folders.empty() || std::ranges::any_of(folders, is_trainers)) return std::nullopt;
  return folders.front();
}

}  // namespace assay
