#include "bench/report/rounds.h"

namespace assay::bench {

double usual_contention(const Measurement& measurement) {
  return measurement.contention.empty() ? 0 : median(measurement.contention);
}

Measurement undisturbed(Measurement measurement, double most) {
  const std::size_t rounds = measurement.seconds.size();
  std::erase_if(measurement.paces, [&](const auto& job) { return job.second.size() != rounds; });
  if (measurement.contention.size() != rounds) measurement.contention.clear();
  if (measurement.contention.empty()) return measurement;

  const std::vector<double> contention = measurement.contention;
  std::vector lists{&measurement.seconds, &measurement.floor_rounds, &measurement.contention,
                    &measurement.process};
  for (auto& [job, times] : measurement.paces) lists.push_back(&times);
  for (std::vector<double>* values : lists) {
    if (values->size() != rounds) continue;
    std::size_t kept = 0;
    for (std::size_t round = 0; round < rounds; ++round) {
      if (contention[round] <= most) (*values)[kept++] = (*values)[round];
    }
    values->resize(kept);
  }
  return measurement;
}

Estimate typical_in(const Measurement& measurement, const std::vector<double>& values) {
  return values.size() == measurement.process.size() ? typical(values, measurement.process)
                                                     : typical(values);
}

Estimate typical_time(const Measurement& measurement) {
  return typical_in(measurement, measurement.seconds);
}

Estimate typical_floor(const Measurement& measurement) {
  Estimate floor = typical_in(measurement, measurement.floor_rounds);
  if (measurement.floor_rounds.size() == 1) floor.variance = 0;
  return floor;
}

Series paced(const Measurement& measurement) {
  Series series{.values = measurement.seconds, .groups = measurement.process};
  for (const auto& [job, times] : measurement.paces) series.causes.push_back(times);
  return series;
}

std::vector<double> ratios(std::vector<double> numerators,
                           const std::vector<double>& denominators) {
  for (std::size_t i = 0; i < denominators.size(); ++i) numerators.at(i) /= denominators[i];
  return numerators;
}

}  // namespace assay::bench
