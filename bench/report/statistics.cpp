#include "bench/report/statistics.h"

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <boost/math/statistics/bivariate_statistics.hpp>
#include <boost/math/statistics/univariate_statistics.hpp>
#include <cmath>
#include <limits>
#include <set>
#include <span>
#include <utility>

namespace assay::bench {
namespace {

namespace policies = boost::math::policies;
namespace statistics = boost::math::statistics;

// Six digits are plenty, and several times quicker than the default.
using StudentsT = boost::math::students_t_distribution<
    double, policies::policy<policies::promote_double<false>, policies::digits10<6>>>;

// Beyond this, a few rounds cannot tell a correlation from a trend.
constexpr double kMostLikeness = 0.75;

// Without a fifth at each end.
std::span<const double> middle_of(std::span<const double> sorted) {
  const std::size_t trimmed = sorted.size() / 5;
  return sorted.subspan(trimmed, sorted.size() - 2 * trimmed);
}

Estimate trimmed_mean(std::vector<double> logs) {
  if (logs.size() < 2) return {logs.at(0), std::numeric_limits<double>::infinity()};

  std::vector<double> sorted = logs;
  std::ranges::sort(sorted);
  const std::span middle = middle_of(sorted);
  for (double& log : logs) log = std::clamp(log, middle.front(), middle.back());

  const auto all = static_cast<double>(logs.size()), kept = static_cast<double>(middle.size());
  return {statistics::mean(middle.begin(), middle.end()),
          statistics::variance(logs) * all / (kept * (kept - 1)) * redundancy(logs), kept - 1};
}

}  // namespace

std::vector<double> logarithms(std::vector<double> values) {
  for (double& value : values) value = std::log(value);
  return values;
}

Interval Estimate::interval(double risk_low, double risk_high) const {
  const StudentsT distribution(std::max(1.0, freedom));
  const double error = std::sqrt(variance);
  return {std::exp(log + error * quantile(distribution, risk_low)), std::exp(log),
          std::exp(log - error * quantile(distribution, risk_high))};
}

double redundancy(const std::vector<double>& values) {
  const double spread = statistics::variance(values);
  if (spread <= 0) return 1;
  const std::vector<double> earlier(values.begin(), values.end() - 1),
      later(values.begin() + 1, values.end());
  const double likeness =
      std::clamp(statistics::covariance(earlier, later) / spread, 0.0, kMostLikeness);
  return (1 + likeness) / (1 - likeness);
}

Estimate typical(const std::vector<double>& values, const std::vector<double>& groups) {
  return typical_of_logs(logarithms(values), groups);
}

Estimate typical_of_logs(const std::vector<double>& logs, const std::vector<double>& groups) {
  const Estimate within = trimmed_mean(logs);
  const std::set<double> labels(groups.begin(), groups.end());
  if (labels.size() < 2) return within;

  std::vector<std::pair<double, double>> sorted(logs.size());
  for (std::size_t i = 0; i < logs.size(); ++i) sorted[i] = {logs[i], groups.at(i)};
  std::ranges::sort(sorted);

  std::vector<double> without_each, others;
  for (const double label : labels) {
    others.clear();
    for (const auto& [log, group] : sorted) {
      if (group != label) others.push_back(log);
    }
    const std::span middle = middle_of(others);
    without_each.push_back(statistics::mean(middle.begin(), middle.end()));
  }
  const auto freedom = static_cast<double>(labels.size() - 1);
  const double excess = freedom * statistics::variance(without_each) - within.variance;
  return excess > 0 ? within / Estimate{0, excess, freedom} : within;
}

Estimate operator/(const Estimate& numerator, const Estimate& denominator) {
  const double a = numerator.variance, b = denominator.variance;
  const double freedom =
      (a + b) * (a + b) / (a * a / numerator.freedom + b * b / denominator.freedom);
  return {numerator.log - denominator.log, a + b, std::isfinite(freedom) ? freedom : 1};
}

}  // namespace assay::bench
