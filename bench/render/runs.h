#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/gate/gate.h"
#include "bench/render/render.h"

namespace assay::bench::render {

// A report, and the name of its file.
struct Run {
  std::string file;
  Report report;

  // A string of the environment, or nothing if the report does not have it.
  std::string fact(const std::string& key) const;
  // The commit, or else the file.
  std::string label() const;
  // The label, the time, the hardware and the size, as far as they are known.
  std::string description() const;
};

// Everything that a format shows.
struct Runs {
  std::vector<Run> all;  // Oldest first.
  std::optional<Run> baseline;
  gate::Policy policy;
  std::string policy_file;
  gate::Verdict verdict;  // On the subject.

  const Run& subject() const { return all.back(); }
};

// Reads and judges, or throws InputError.
Runs read_runs(const Request& request);

// One page that needs no other file and no network.
std::string as_html(const Runs& runs);

// GitHub's dialect, short enough for one comment.
std::string as_markdown(const Runs& runs);

// A test case for each check and for each finding of the gate.
std::string as_junit(const Runs& runs);

// The measurements, for other tools: Google Benchmark's JSON, Bencher's metric format, and a table.
std::string as_benchmark(const Runs& runs);
std::string as_bencher(const Runs& runs);
std::string as_csv(const Runs& runs);

}  // namespace assay::bench::render
