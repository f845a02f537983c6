#include "bench/verify/golden.h"

#include <fmt/format.h>

#include "assay/loading/read.h"
#include "bench/report/files.h"
#include "bench/worker/environment.h"

namespace assay::bench {
namespace {

namespace fs = std::filesystem;

constexpr char kSchema[] = "assay.golden/1";

fs::path with_suffix(const fs::path& stem, const char* suffix) { return stem.string() + suffix; }

std::string tensor_name(const std::string& key, int rank, const std::string& path) {
  return fmt::format("{}|{}|{}", key, rank, path);
}

// Of the content and not of the text, so that line endings and the order of keys do not matter.
std::string content_digest(Json document) {
  document.erase("sha256");
  return sha256(py::bytes(to_text(document)));
}

// The fingerprints of the file that the utility comes from, or of all files for an addition.
Json fingerprints(const std::string& utility) {
  const py::object pins = import("assay_reference.originals").attr("PINS");
  const Json files = Json::parse(text_of(import("json").attr("dumps")(pins)));
  Json all = Json::object();
  for (const Json& file : files) {
    if (file.at("definitions").contains(utility)) return file.at("definitions");
    all.update(file.at("definitions"));
  }
  return all;
}

GoldenFile read_goldens(const fs::path& stem, const std::string& utility, int rank) {
  const fs::path index = with_suffix(stem, ".json"), numbers = with_suffix(stem, ".safetensors");
  const Json document = read_json(index);
  if (!document.contains("schema") || document.at("schema") != kSchema) {
    throw InputError(fmt::format("{} is not in the format {}", index.string(), kSchema));
  }
  if (document.value("sha256", Json()) != content_digest(document)) {
    throw InputError(index.string() + " was altered: its content does not match its digest");
  }
  if (document.at("file") != stem.filename().string()) {
    throw InputError(
        fmt::format("{} holds the goldens of {}", index.string(), to_text(document.at("file"))));
  }
  if (document.at("provenance").at("fingerprints") != fingerprints(utility)) {
    throw InputError(index.string() + " was recorded from other originals");
  }
  const py::bytes bytes(read_file(numbers, kMaxJsonBytes));
  if (document.at("tensors_sha256") != sha256(bytes)) {
    throw InputError(numbers.string() + " was altered: its content does not match its digest");
  }
  const auto tensors = open_safetensors(numbers).tensors;

  GoldenFile file;
  for (const auto& [key, ranks] : document.at("cases").items()) {
    Golden& golden = file[key] = {ranks.at(rank).at("inputs")};
    for (const Json& line : ranks.at(rank).at("result")) {
      Leaf leaf{.path = line.at("path"), .form = line.at("form")};
      leaf.sampled = line.value("sampled", false);
      if (const auto found = tensors.find(tensor_name(key, rank, leaf.path));
          found != tensors.end()) {
        leaf.values = read_tensor(found->second);
      }
      golden.result.push_back(std::move(leaf));
    }
  }
  return file;
}

}  // namespace

std::string golden_stem(const Task& task, const Job& job) {
  const std::string utility = text_of(task.record.attr("utility"));
  return task.spec.attr("worlds").is_none() ? utility
                                            : fmt::format("{}.ranks{}", utility, job.ranks);
}

void write_goldens(const fs::path& stem, const std::string& utility, const GoldenFile& mine,
                   const Ranks& ranks) {
  Json my_cases = Json::object();
  const py::dict my_tensors;
  for (const auto& [key, golden] : mine) {
    Json& entry = my_cases[key] = {{"inputs", golden.inputs}};
    for (const Leaf& leaf : golden.result) {
      entry["result"].push_back({{"path", leaf.path}, {"form", leaf.form}});
      if (leaf.sampled) entry["result"].back()["sampled"] = true;
      if (!leaf.values.defined()) continue;
      my_tensors[py::str(tensor_name(key, ranks.rank(), leaf.path))] = leaf.values;
    }
  }
  const py::list cases_by_rank = ranks.gather(py::str(to_text(my_cases)));
  const py::list tensors_by_rank = ranks.gather(my_tensors);
  if (ranks.rank() != 0) return;

  Json cases = Json::object();
  const py::dict tensors;
  for (int rank = 0; rank < ranks.world(); ++rank) {
    const Json theirs = Json::parse(text_of(cases_by_rank[rank]));
    for (const auto& [key, entry] : theirs.items()) cases[key].push_back(entry);
    tensors.attr("update")(tensors_by_rank[rank]);
  }
  const py::bytes bytes = import("safetensors.torch").attr("save")(tensors);
  Json document{
      {"schema", kSchema},
      {"file", stem.filename().string()},
      {"provenance", {{"fingerprints", fingerprints(utility)}, {"packages", package_versions()}}},
      {"cases", cases},
      {"tensors_sha256", sha256(bytes)}};
  document["sha256"] = content_digest(document);
  write_atomically(with_suffix(stem, ".safetensors"), std::string_view(bytes));
  write_atomically(with_suffix(stem, ".json"), to_text(document, 1) + '\n');
}

const GoldenFile& Goldens::file(const Task& task) {
  const std::string stem = golden_stem(task, job_), utility = text_of(task.record.attr("utility"));
  try {
    if (!files_.contains(stem)) {
      files_[stem] = read_goldens(fs::path(job_.goldens) / stem, utility, rank_);
    }
  } catch (const InputError& error) {
    throw InputError(
        fmt::format("a golden is missing or damaged: {}; restore it, or run "
                    "`assay record {} --originals DIR`",
                    error.what(), utility));
  }
  return files_.at(stem);
}

const Golden* Goldens::find(const Task& task) {
  const py::object worlds = task.spec.attr("worlds");
  if (!task.spec.attr("has_golden").cast<bool>() ||
      (!worlds.is_none() && (job_.ranks > kLargestRecordedWorld || !worlds.contains(job_.ranks)))) {
    return nullptr;
  }
  const GoldenFile& goldens = file(task);
  const auto found = goldens.find(text_of(task.spec.attr("key")));
  static const Golden missing;
  return found == goldens.end() ? &missing : &found->second;
}

}  // namespace assay::bench
