#include "bench/report/statistics.h"

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <boost/math/statistics/bivariate_statistics.hpp>
#include <boost/math/statistics/univariate_statistics.hpp>
#include <cmath>
#include <limits>

namespace assay::bench {
namespace {

namespace policies = boost::math::policies;

// Six digits are plenty, and several times quicker than the default.
using StudentsT = boost::math::students_t_distribution<
    double, policies::policy<policies::promote_double<false>, policies::digits10<6>>>;

// Beyond this, a few rounds cannot tell a correlation from a trend.
constexpr double kMostLikeness = 0.75;

std::vector<double> logarithms(std::vector<double> values) {
  for (double& value : values) value = std::log(value);
  return values;
}

}  // namespace

Interval Estimate::interval(double risk_low, double risk_high) const {
  const StudentsT distribution(std::max(1.0, freedom));
  const double error = std::sqrt(variance);
  return {std::exp(log + error * quantile(distribution, risk_low)), std::exp(log),
          std::exp(log - error * quantile(distribution, risk_high))};
}

Estimate typical(const std::vector<double>& values) {
  namespace statistics = boost::math::statistics;
  std::vector<double> logs = logarithms(values);
  if (logs.size() < 2) return {logs.at(0), std::numeric_limits<double>::infinity()};

  std::vector<double> sorted = logs;
  std::sort(sorted.begin(), sorted.end());
  const auto trimmed = static_cast<std::ptrdiff_t>(logs.size() / 5);
  const auto first = sorted.begin() + trimmed, last = sorted.end() - trimmed;
  for (double& log : logs) log = std::clamp(log, *first, *(last - 1));

  const auto all = static_cast<double>(logs.size()), kept = static_cast<double>(last - first);
  const double spread = statistics::variance(logs);
  const std::vector<double> earlier(logs.begin(), logs.end() - 1),
      later(logs.begin() + 1, logs.end());
  const double likeness =
      spread > 0 ? std::clamp(statistics::covariance(earlier, later) / spread, 0.0, kMostLikeness)
                 : 0;
  return {statistics::mean(first, last),
          spread * all / (kept * (kept - 1)) * (1 + likeness) / (1 - likeness), kept - 1};
}

Response response(Series first, Series second) {
  namespace statistics = boost::math::statistics;
  std::vector<double> values, causes;
  const auto add_centred = [](const std::vector<double>& from, std::vector<double>& to) {
    const std::vector<double> logs = logarithms(from);
    const double mean = statistics::mean(logs);
    for (const double log : logs) to.push_back(log - mean);
  };
  for (const Series& series : {first, second}) {
    add_centred(series.values, values);
    add_centred(series.causes, causes);
  }
  const double spread = statistics::variance(causes);
  if (spread < 1e-12) return {};
  const double exponent = statistics::covariance(causes, values) / spread;
  const double unexplained = statistics::variance(values) / spread - exponent * exponent;
  return {exponent, std::max(0.0, unexplained) / static_cast<double>(values.size() - 3),
          std::sqrt(spread)};
}

Estimate operator/(const Estimate& numerator, const Estimate& denominator) {
  const double a = numerator.variance, b = denominator.variance;
  const double freedom =
      (a + b) * (a + b) / (a * a / numerator.freedom + b * b / denominator.freedom);
  return {numerator.log - denominator.log, a + b, std::isfinite(freedom) ? freedom : 1};
}

}  // namespace assay::bench
