#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "bench/worker/task.h"
#include "bench/worker/verify/observation.h"

namespace assay::bench {

// What the original did with one case on one rank.
struct Golden {
  std::string inputs;  // Their digest.
  Observation result;  // Sampled.
};

// One utility's goldens at one world size, by the case's key. On disk it is STEM.json, for the
// forms and the provenance, and STEM.safetensors, for the numbers.
using GoldenFile = std::map<std::string, Golden>;

// "whiten" without a process group, and "whiten.ranks2" on two ranks.
std::string golden_stem(const Task& task, const Job& job);

// Collects every rank's goldens, and writes them on rank 0.
void write_goldens(const std::filesystem::path& stem, const py::object& record,
                   const GoldenFile& mine, const Ranks& ranks);

// This rank's committed goldens. A file that is altered is an InputError, and so is a missing one,
// unless it is of a user's catalog that was never recorded.
class Goldens {
 public:
  Goldens(const Job& job, int rank) : job_(job), rank_(rank) {}

  const std::optional<GoldenFile>& file(const Task& task);

  // Null for a case that is not meant to have one. One that its file lacks is of no inputs.
  const Golden* find(const Task& task);

 private:
  const Job& job_;
  int rank_;
  std::map<std::string, std::optional<GoldenFile>> files_;
};

}  // namespace assay::bench
