#include "bench/statistics/estimate.h"

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <boost/math/statistics/univariate_statistics.hpp>
#include <functional>
#include <limits>
#include <map>
#include <numeric>

namespace assay::bench {

Interval Estimate::interval(double risk_low, double risk_high) const {
  // Six digits are plenty, and several times quicker than the default.
  namespace policies = boost::math::policies;
  using Quick = policies::policy<policies::promote_double<false>, policies::digits10<6>>;
  const boost::math::students_t_distribution<double, Quick> distribution(std::max(1.0, freedom));
  const double error = std::sqrt(variance);
  return {std::exp(log + error * quantile(distribution, risk_low)), value(),
          std::exp(log - error * quantile(distribution, risk_high))};
}

Estimate ratio_of_sums(const std::vector<double>& numerators,
                       const std::vector<double>& denominators, const std::vector<int>& groups) {
  const double above = std::reduce(numerators.begin(), numerators.end());
  const double below = std::reduce(denominators.begin(), denominators.end());
  const bool grouped = std::ranges::adjacent_find(groups, std::not_equal_to()) != groups.end();
  std::map<int, std::pair<double, double>> without;
  for (int i = 0; i < std::ssize(numerators); ++i) {
    auto& sums = without.try_emplace(grouped ? groups.at(i) : i, above, below).first->second;
    sums = {sums.first - numerators[i], sums.second - denominators.at(i)};
  }
  std::vector<double> logs;
  logs.reserve(without.size());
  for (const auto& [group, sums] : without) logs.push_back(std::log(sums.first / sums.second));
  const auto freedom = static_cast<double>(logs.size() - 1);
  const double variance = freedom * boost::math::statistics::variance(logs);
  const bool is_known = freedom > 0 && std::isfinite(variance);
  return {std::log(above / below), is_known ? variance : std::numeric_limits<double>::infinity(),
          freedom};
}

Estimate mean(const std::vector<double>& values, const std::vector<int>& groups) {
  return ratio_of_sums(values, std::vector<double>(values.size(), 1), groups);
}

Estimate operator/(const Estimate& numerator, const Estimate& denominator) {
  const double a = numerator.variance, b = denominator.variance;
  const double freedom =
      (a + b) * (a + b) / (a * a / numerator.freedom + b * b / denominator.freedom);
  return {numerator.log - denominator.log, a + b, std::isfinite(freedom) ? freedom : 1};
}

}  // namespace assay::bench
