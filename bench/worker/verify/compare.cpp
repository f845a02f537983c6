#include "bench/worker/verify/compare.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <limits>

namespace assay::bench {
namespace {

constexpr std::int64_t kCachedChunk = 1 << 16, kMostChunksOnGpu = 64;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Precision {
  double epsilon, smallest_normal;
};

Precision precision(at::ScalarType dtype) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "precision", [] {
    using Limits = std::numeric_limits<scalar_t>;
    return Precision{static_cast<double>(Limits::epsilon()), static_cast<double>(Limits::min())};
  });
}

at::Tensor unit_in_last_place(const at::Tensor& magnitude, at::ScalarType dtype) {
  const Precision limits = precision(dtype);
  constexpr std::int64_t kExponentBits = 0x7ff0000000000000;
  const at::Tensor normal = magnitude.clamp_min(limits.smallest_normal);
  return normal.view(at::kLong).bitwise_and(kExponentBits).view(at::kDouble) * limits.epsilon;
}

struct Worst {
  double share = 0;  // Of its margin.
  std::int64_t index = 0;
  double got = 0, wanted = 0, allowed = 0;
  double max_error = 0;
};

Worst worst_number(const at::Tensor& actual, const Leaf& expected, const Margin& margin) {
  const at::Tensor all_wanted = expected.values.reshape(-1), all_got = actual.reshape(-1);
  const bool rounds = expected.terms.defined();
  at::Tensor terms, share;
  if (rounds) {
    terms = expected.terms.reshape(-1);
    share = (expected.growth * margin.plain).nan_to_num(0);
    share = share.clamp_min(margin.terms * epsilon_of(expected.accumulator));
    share = share.expand(expected.values.sizes()).reshape(-1);
  }
  // A GPU needs few launches. Its float64 temporaries then take about a byte an element.
  const std::int64_t chunk =
      std::max(kCachedChunk, actual.is_cpu() ? 0 : all_got.numel() / kMostChunksOnGpu);
  Worst worst;
  for (std::int64_t start = 0; start < all_got.numel(); start += chunk) {
    const auto part = [&](const at::Tensor& all) {
      return all.slice(0, start, start + chunk).to(at::kDouble);
    };
    const at::Tensor got = part(all_got), wanted = part(all_wanted), size = wanted.abs();
    at::Tensor allowed = size * margin.relative + margin.absolute;
    if (rounds) {
      allowed.add_(unit_in_last_place(size, expected.dtype), margin.ulps);
      allowed.addcmul_(part(terms), part(share));
    }
    // No margin is infinite, whatever the expected value or its terms are.
    allowed.nan_to_num_(0, 0);
    at::Tensor error = (got - wanted).abs_();
    if (!std::isfinite(error.sum().item<double>())) {
      // A result that is within a bound may also overflow the dtype that it is rounded to.
      at::Tensor rounded = wanted;
      if (rounds && margin.ulps > 0) {
        const at::Tensor slack = allowed - unit_in_last_place(size, expected.dtype) / 2;
        rounded = wanted + slack.clamp_min(0).nan_to_num(0) * wanted.sign();
      }
      if (rounds) rounded = rounded.to(expected.dtype).to(at::kDouble);
      const at::Tensor same = (got.isinf() & (got == rounded)) | (got.isnan() & wanted.isnan());
      error.nan_to_num_(kInfinity, kInfinity).masked_fill_(same, 0);
    }
    worst.max_error = std::max(worst.max_error, error.max().item<double>());
    const at::Tensor shares = (error / allowed).nan_to_num_(0, kInfinity);
    if (const auto most = shares.max().item<double>(); most > worst.share) {
      const auto at = shares.argmax().item<std::int64_t>();
      worst = {most,
               start + at,
               got[at].item<double>(),
               wanted[at].item<double>(),
               allowed[at].item<double>(),
               worst.max_error};
    }
  }
  return worst;
}

std::string position(const Leaf& leaf, std::int64_t index) {
  if (leaf.sampled)
    return fmt::format("{}, at element {} of the golden's sample,", leaf.path, index);
  std::vector<std::int64_t> coordinates(leaf.values.dim());
  for (std::int64_t d = leaf.values.dim() - 1; d >= 0; --d) {
    coordinates[d] = index % leaf.values.size(d);
    index /= leaf.values.size(d);
  }
  if (coordinates.empty()) return leaf.path;
  return fmt::format("{}[{}]", leaf.path, fmt::join(coordinates, ", "));
}

std::string form_of(const Leaf& leaf) {
  constexpr std::size_t kLongest = 300;
  const std::string text = leaf.note.empty() ? leaf.form : leaf.form + " (" + leaf.note + ")";
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

Problem difference_in_form(const Observation& actual, const Observation& expected) {
  for (std::size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    const Leaf &got = actual[i], &wanted = expected[i];
    const auto in_form = [&](const std::string& text) {
      return Problem{Kind::kForm, text, got.path};
    };
    if (got.path != wanted.path)
      return in_form(fmt::format("got {}, expected {}", got.path, wanted.path));
    if (got.form != wanted.form) {
      const std::string text =
          fmt::format("{}: got {}, expected {}", got.path, form_of(got), form_of(wanted));
      if (is_exception(expected)) return {Kind::kNotRaised, text, wanted.form};
      return is_exception(actual) ? Problem{Kind::kRaised, text, got.form} : in_form(text);
    }
    if (got.values.defined() != wanted.values.defined() ||
        (got.values.defined() && got.values.numel() != wanted.values.numel())) {
      return in_form(got.path + " has another number of values");
    }
    if (got.values.defined() && got.values.device() != wanted.values.device()) {
      return in_form(fmt::format("{} is on {}, expected {}", got.path, got.values.device().str(),
                                 wanted.values.device().str()));
    }
  }
  if (actual.size() == expected.size()) return {};
  return {Kind::kForm, "the result has another number of parts"};
}

}  // namespace

double epsilon_of(at::ScalarType dtype) { return precision(dtype).epsilon; }

Comparison compare(const Observation& actual, const Observation& expected, const Margin& margin) {
  Comparison result{difference_in_form(actual, expected)};
  result.same_form = result.agrees();
  for (std::size_t i = 0; result.same_form && i < actual.size(); ++i) {
    const at::Tensor &got = actual[i].values, &wanted = expected[i].values;
    if (!got.defined() || got.numel() == 0) continue;
    if (!got.is_floating_point()) {
      if (got.equal(wanted) || !result.agrees()) continue;
      const auto at = (got != wanted).to(at::kByte).argmax().item<std::int64_t>();
      result.problem = {Kind::kValue,
                        fmt::format("{} is {}, expected {}", position(expected[i], at),
                                    c10::str(got.reshape(-1)[at].item()),
                                    c10::str(wanted.reshape(-1)[at].item())),
                        actual[i].path};
      continue;
    }
    const Worst worst = worst_number(got, expected[i], margin);
    if (worst.share > std::max(1.0, result.margin_used.value_or(0))) {
      result.problem = {Kind::kNotFinite,
                        fmt::format("{} is {:.9g}, expected {:.9g}",
                                    position(expected[i], worst.index), worst.got, worst.wanted),
                        actual[i].path};
      if (const double error = std::abs(worst.got - worst.wanted); std::isfinite(error)) {
        result.problem.kind = Kind::kValue;
        result.problem.text += fmt::format(": off by {:.2g}, allowed {:.2g}", error, worst.allowed);
      }
    }
    result.max_error = std::max(result.max_error.value_or(0), worst.max_error);
    result.margin_used = std::max(result.margin_used.value_or(0), worst.share);
  }
  return result;
}

}  // namespace assay::bench
