#include "bench/report/response.h"

// With its own checks, uBLAS uses a storage that Boost 1.74 cannot compile as C++20.
#define BOOST_UBLAS_NDEBUG

#include <algorithm>
#include <boost/math/statistics/univariate_statistics.hpp>
#include <boost/numeric/ublas/lu.hpp>
#include <boost/numeric/ublas/matrix.hpp>
#include <cmath>
#include <numeric>
#include <utility>

namespace assay::bench {
namespace {

namespace statistics = boost::math::statistics;
namespace ublas = boost::numeric::ublas;

// Not the default storage, for the same reason.
using Matrix = ublas::matrix<double, ublas::row_major, std::vector<double>>;
using Vector = ublas::vector<double, std::vector<double>>;

constexpr double kPriorVariance = 0.5 * 0.5;  // Of each exponent.
constexpr double kDeviationsPerMad = 1.4826;
constexpr double kLeastDeviation = 1e-3;
// Cauchy's weights, with the usual constant, so that a stalled round does not steer the fit.
constexpr double kCauchyWidth = 2.385;
constexpr int kRefits = 4;

}  // namespace

Response::Response(const std::vector<Series>& all) : logs_(all) {
  for (Series& series : logs_) {
    series.values = logarithms(series.values);
    for (std::vector<double>& cause : series.causes) cause = logarithms(cause);
  }
  const std::size_t causes = all.at(0).causes.size();
  if (causes == 0) return;
  exponents_.assign(causes, 1 / static_cast<double>(causes));
  for (int pass = 0; pass < kRefits; ++pass) refit();
}

std::vector<double> Response::residuals(const Series& series) const {
  std::vector<double> left = series.values;
  for (std::size_t k = 0; k < exponents_.size(); ++k) {
    for (std::size_t i = 0; i < left.size(); ++i) left[i] -= exponents_[k] * series.causes[k][i];
  }
  return left;
}

// One step of reweighted least squares, with a normal prior on the exponents.
void Response::refit() {
  std::vector<std::vector<double>> errors;
  std::vector<double> sizes;
  for (const Series& series : logs_) {
    std::vector<double>& left = errors.emplace_back(residuals(series));
    std::vector<double> sorted = left;
    const double middle = statistics::median(sorted);
    for (double& error : left) sizes.push_back(std::abs(error -= middle));
  }
  const double deviation = std::max(
      kLeastDeviation, kDeviationsPerMad * statistics::median(sizes) * std::sqrt(overfit_));

  const std::size_t causes = exponents_.size();
  Matrix precision = ublas::identity_matrix<double>(causes) / kPriorVariance;
  Vector pull(causes, 1 / (static_cast<double>(causes) * kPriorVariance));
  Vector centre(causes), moved(causes);
  for (std::size_t s = 0; s < logs_.size(); ++s) {
    std::vector<double> weights = errors[s];
    for (double& w : weights)
      w = 1 / (deviation * deviation + w * w / (kCauchyWidth * kCauchyWidth));
    const double repeats = redundancy(errors[s]);
    for (double& weight : weights) weight /= repeats;
    const double total = std::reduce(weights.begin(), weights.end());
    const auto mean = [&](const std::vector<double>& logs) {
      return std::inner_product(logs.begin(), logs.end(), weights.begin(), 0.0) / total;
    };
    const auto& [values, cause, groups] = logs_[s];
    const double usual = mean(values);
    std::ranges::transform(cause, centre.begin(), mean);
    for (std::size_t i = 0; i < values.size(); ++i) {
      for (std::size_t k = 0; k < causes; ++k) moved[k] = cause[k][i] - centre[k];
      noalias(precision) += weights[i] * outer_prod(moved, moved);
      noalias(pull) += weights[i] * (values[i] - usual) * moved;
    }
  }

  Matrix covariance = ublas::identity_matrix<double>(causes);
  lu_factorize(precision);  // It is positive definite, and so needs no pivots.
  lu_substitute(std::as_const(precision), covariance);
  const Vector exponents = prod(covariance, pull);
  exponents_.assign(exponents.begin(), exponents.end());
  covariance_.assign(covariance.data().begin(), covariance.data().end());

  double fitted = 0;  // How many of the exponents came from the values, and not from the prior.
  for (std::size_t k = 0; k < causes; ++k) fitted += 1 - covariance(k, k) / kPriorVariance;
  const auto freedom = static_cast<double>(sizes.size() - logs_.size());
  overfit_ = freedom / std::max(1.0, freedom - fitted);
}

Estimate Response::level(std::size_t series) const {
  Estimate estimate = typical_of_logs(residuals(logs_.at(series)), logs_[series].groups);
  estimate.variance *= overfit_;
  estimate.freedom /= overfit_;
  return estimate;
}

Estimate Response::ratio(std::size_t numerator, std::size_t denominator) const {
  std::vector<double> shifts;
  shifts.reserve(exponents_.size());
  for (std::size_t k = 0; k < exponents_.size(); ++k) {
    shifts.push_back(typical_of_logs(logs_.at(numerator).causes[k]).log -
                     typical_of_logs(logs_.at(denominator).causes[k]).log);
  }
  Estimate estimate = level(numerator) / level(denominator);
  auto covariance = covariance_.begin();
  for (const double row : shifts) {
    for (const double column : shifts) estimate.variance += row * column * *covariance++;
  }
  return estimate;
}

}  // namespace assay::bench
