#include "bench/worker/verify/golden.h"

#include <fmt/format.h>

namespace assay::bench {
namespace {

// As assay_worker/goldens.py has them.
using StoredLeaf = std::tuple<std::string, std::string, bool, std::optional<at::Tensor>>;
using Stored = std::map<std::string, std::pair<std::string, std::vector<StoredLeaf>>>;

}  // namespace

std::string golden_stem(const Task& task, const Job& job) {
  const std::string& utility = task.spec.utility;
  return task.spec.is_grouped ? fmt::format("{}.ranks{}", utility, job.options.ranks) : utility;
}

void write_goldens(const std::filesystem::path& stem, const py::object& record,
                   const GoldenFile& mine, const Ranks& ranks) {
  Stored stored;
  for (const auto& [key, golden] : mine) {
    stored[key].first = golden.inputs;
    for (const Leaf& leaf : golden.result) {
      stored[key].second.emplace_back(
          leaf.path, leaf.form, leaf.sampled,
          leaf.values.defined() ? std::optional(leaf.values) : std::nullopt);
    }
  }
  const py::list all = ranks.gather(py::cast(stored));
  if (ranks.rank() == 0) import("assay_worker.goldens").attr("write")(stem.string(), record, all);
}

const std::optional<GoldenFile>& Goldens::file(const Task& task) {
  const std::string stem = golden_stem(task, job_);
  if (files_.contains(stem)) return files_.at(stem);
  const py::object read = import("assay_worker.goldens")
                              .attr("read")(job_.options.goldens, stem, task.spec.record, rank_,
                                            /*required=*/job_.records());
  if (read.is_none()) return files_[stem];
  GoldenFile file;
  for (const auto& [key, stored] : read.cast<Stored>()) {
    Golden& golden = file[key] = {stored.first};
    for (const auto& [path, form, sampled, values] : stored.second) {
      golden.result.push_back({path, form, values.value_or(at::Tensor()), "", sampled});
    }
  }
  return files_[stem] = std::move(file);
}

const Golden* Goldens::find(const Task& task) {
  const Case& spec = task.spec;
  const bool is_recorded = !spec.is_grouped || job_.options.ranks <= kLargestRecordedWorld;
  if (!spec.has_golden || !spec.fits_world || !is_recorded) return nullptr;
  const std::optional<GoldenFile>& goldens = file(task);
  if (!goldens) return nullptr;
  const auto found = goldens->find(spec.key);
  static const Golden missing;
  return found == goldens->end() ? &missing : &found->second;
}

}  // namespace assay::bench
