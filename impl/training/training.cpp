#include "assay/training/training.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <string>
#include <tuple>

namespace assay {
namespace {

namespace fs = std::filesystem;

// The system would read such a path only up to the NUL, and so find another file.
bool has_nul(const fs::path& path) { return path.native().find('\0') != std::string::npos; }

bool is_absent(const std::error_code& error) {
  return error == std::errc::no_such_file_or_directory || error == std::errc::not_a_directory ||
         error == std::errc::too_many_symbolic_link_levels || error == std::errc::permission_denied;
}

// Whether the file starts a JSON object and closes it. A strict parser would not do, because a
// Trainer logs a loss that is not finite as a bare NaN or Infinity.
bool is_whole_object(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return false;
  std::ifstream file(path, std::ios::binary);
  char next = 0;
  if (!(file >> next) || next != '{') return false;
  std::int64_t depth = 1;
  bool quoted = false;
  while (depth > 0 && file.get(next)) {
    if (next == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      depth += static_cast<int>(next == '{') - static_cast<int>(next == '}');
    } else if (next == '\\') {
      file.ignore();
    }
  }
  return depth == 0;
}

}  // namespace

std::vector<std::vector<std::int64_t>> round_robin(std::int64_t requests, std::int64_t workers) {
  TORCH_CHECK_VALUE(workers > 0, "round_robin: needs at least one worker, got ", workers);
  std::vector<std::vector<std::int64_t>> shares(workers);
  if (requests <= 0) return shares;
  for (auto& share : shares) share.reserve(requests / workers + 1);
  for (std::int64_t request = 0; request < requests; ++request) {
    shares[request % workers].push_back(request);
  }
  return shares;
}

c10::ScalarType dtype_from_string(std::string_view name) {
  if (name == "bfloat16") return c10::kBFloat16;
  if (name == "float16") return c10::kHalf;
  TORCH_CHECK_VALUE(name == "float32",
                    "dtype_from_string: needs 'bfloat16', 'float16' or 'float32', got '", name,
                    "'");
  return c10::kFloat;
}

std::optional<std::int64_t> accumulation_steps(std::int64_t global_batch, std::int64_t batch,
                                               std::int64_t world) {
  TORCH_CHECK_VALUE(global_batch > 0 && batch > 0 && world > 0,
                    "accumulation_steps: needs positive sizes, got a global batch of ",
                    global_batch, ", a batch of ", batch, " and a world of ", world);
  // Dividing twice cannot overflow, as batch * world could.
  if (global_batch % batch != 0 || global_batch / batch % world != 0) return std::nullopt;
  return global_batch / batch / world;
}

bool holds_final_model(const fs::path& folder) {
  std::error_code ignored;
  return !has_nul(folder) && fs::exists(folder / "config.json", ignored);
}

std::optional<fs::path> latest_checkpoint(const fs::path& folder, std::string_view prefix,
                                          bool complete) {
  // A prefix may start with subfolders.
  const fs::path pattern = folder / fs::path(std::string(prefix) + '-').relative_path();
  if (has_nul(pattern)) return std::nullopt;
  const std::string stem = pattern.filename().native();
  const fs::path parent = pattern.has_parent_path() ? pattern.parent_path() : fs::path(".");

  std::error_code error;
  const fs::directory_iterator entries(parent, error);
  if (is_absent(error)) return std::nullopt;
  if (error) throw fs::filesystem_error("latest_checkpoint: cannot list", parent, error);

  // Steps of any length sort as numbers by their count of digits, and then by the digits.
  std::vector<std::tuple<std::size_t, std::string, fs::path>> found;
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename().native();
    if (!name.starts_with(stem)) continue;
    std::string step = name.substr(stem.size());
    if (step.empty() || step.find_first_not_of("0123456789") != std::string::npos) continue;
    step.erase(0, step.find_first_not_of('0'));
    if (entry.is_directory(error)) found.emplace_back(step.size(), step, entry.path());
  }
  std::sort(found.begin(), found.end(), std::greater<>());
  for (const auto& [digits, step, path] : found) {
    // A Trainer writes this file last.
    if (!complete || is_whole_object(path / "trainer_state.json")) return path;
  }
  return std::nullopt;
}

}  // namespace assay
