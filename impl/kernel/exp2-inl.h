// A short vector exp2 for softmax, whose exponents are never positive. This header is compiled
// once for each Highway target, so its guard toggles.
#if defined(ASSAY_KERNEL_EXP2_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ASSAY_KERNEL_EXP2_INL_H_
#undef ASSAY_KERNEL_EXP2_INL_H_
#else
#define ASSAY_KERNEL_EXP2_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace assay::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Coefficients of 2^f on [-0.5, 0.5], from the constant term up. That term is exactly 1, so a
// row's maximum gets a weight of exactly 1. kCoarse is for results that are rounded to 16 bits.
template <typename Real, bool kCoarse = false>
constexpr auto exp2_polynomial() {
  if constexpr (std::is_same_v<Real, double>) {
    // Taylor, with a relative error under 1e-17.
    std::array<double, 14> terms{1};
    for (size_t k = 1; k < terms.size(); ++k) terms[k] = terms[k - 1] * std::numbers::ln2 / k;
    return terms;
  } else if constexpr (kCoarse) {
    // Minimax, with a relative error of 2.9e-6.
    return std::array{1.0F, 0.693124175F, 0.240240991F, 0.0559064262F, 0.00958285294F};
  } else {
    // Minimax, with a relative error of 9.2e-8.
    return std::array{1.0F,          0.693147004F,   0.240222424F,
                      0.0555073358F, 0.00967151299F, 0.00132647273F};
  }
}

// The lowest exponent that these functions take: -127 for float.
template <typename Real>
constexpr int kLowestExponent = 1 - std::numeric_limits<Real>::max_exponent;

template <typename Real>
constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;

// Adding this rounds to an integer, and leaves that integer in the low bits.
template <typename Real>
constexpr auto kRounder = static_cast<Real>(3LL << (kMantissaBits<Real> - 1));

// 2^(x * factor), for a product from kLowestExponent, which gives exactly 0, up to 0.
template <class D>
HWY_INLINE hn::Vec<D> exp2_of_product(D d, hn::Vec<D> x, hn::Vec<D> factor) {
  using Real = hn::TFromD<D>;
  constexpr auto kTerms = exp2_polynomial<Real>();
  const hn::RebindToUnsigned<D> du;
  const auto biased_rounder = hn::Set(d, kRounder<Real> - kLowestExponent<Real>);
  const auto rounded = hn::MulAdd(x, factor, biased_rounder);
  const auto fraction = hn::MulAdd(x, factor, hn::Sub(biased_rounder, rounded));
  auto power = hn::Set(d, kTerms.back());
#pragma GCC unroll 16
  for (int k = static_cast<int>(kTerms.size()) - 2; k >= 0; --k) {
    power = hn::MulAdd(power, fraction, hn::Set(d, kTerms[k]));
  }
  return hn::Mul(power,
                 hn::BitCast(d, hn::ShiftLeft<kMantissaBits<Real>>(hn::BitCast(du, rounded))));
}

// The polynomial at `x`, over its last coefficient.
template <auto kTerms, class D>
HWY_INLINE hn::Vec<D> monic_polynomial(D d, hn::Vec<D> x) {
  using Real = hn::TFromD<D>;
  constexpr int kDegree = static_cast<int>(kTerms.size()) - 1;
  auto sum = hn::Add(x, hn::Set(d, static_cast<Real>(kTerms[kDegree - 1] / kTerms.back())));
#pragma GCC unroll 16
  for (int k = kDegree - 2; k >= 0; --k) {
    sum = hn::MulAdd(sum, x, hn::Set(d, static_cast<Real>(kTerms[k] / kTerms.back())));
  }
  return sum;
}

// exp2_unscaled(x) is 2^x over kExp2Unit, for x from kLowestExponent up to about 0. Its polynomial
// leads with 1, which saves a multiplication; a caller that sums corrects the sum once.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

// AVX-512 takes the floor off in one instruction and puts it back in another, so the polynomial is
// moved to [0, 1].
template <typename Real, bool kCoarse>
constexpr auto exp2_polynomial_from_floor() {
  constexpr auto kCentred = exp2_polynomial<Real, kCoarse>();
  std::array<double, kCentred.size()> terms{};
  std::ranges::copy(kCentred, terms.begin());
  for (size_t done = 0; done + 1 < terms.size(); ++done) {
    for (size_t k = terms.size() - 1; k > done; --k) terms[k - 1] -= terms[k] / 2;
  }
  return terms;
}

template <typename Real, bool kCoarse>
constexpr double kExp2Unit = exp2_polynomial<Real, kCoarse>().back() * std::numbers::sqrt2;

template <bool kCoarse, class D>
HWY_INLINE hn::Vec<D> exp2_unscaled(D d, hn::Vec<D> x) {
  using Real = hn::TFromD<D>;
  constexpr auto kTerms = exp2_polynomial_from_floor<Real, kCoarse>();
  constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  if constexpr (std::is_same_v<Real, float>) {
    const hn::Vec<D> fraction{_mm512_reduce_ps(x.raw, kDown)};
    return {_mm512_scalef_ps(monic_polynomial<kTerms>(d, fraction).raw, x.raw)};
  } else {
    const hn::Vec<D> fraction{_mm512_reduce_pd(x.raw, kDown)};
    return {_mm512_scalef_pd(monic_polynomial<kTerms>(d, fraction).raw, x.raw)};
  }
}

#else

template <typename Real, bool kCoarse>
constexpr double kExp2Unit = exp2_polynomial<Real, kCoarse>().back();

template <bool kCoarse, class D>
HWY_INLINE hn::Vec<D> exp2_unscaled(D d, hn::Vec<D> x) {
  using Real = hn::TFromD<D>;
  const hn::RebindToUnsigned<D> du;
  const auto rounded = hn::Add(x, hn::Set(d, kRounder<Real>));
  const auto fraction = hn::Add(x, hn::Sub(hn::Set(d, kRounder<Real>), rounded));
  const auto power = monic_polynomial<exp2_polynomial<Real, kCoarse>()>(d, fraction);
  const auto exponent = hn::ShiftLeft<kMantissaBits<Real>>(hn::BitCast(du, rounded));
  return hn::BitCast(d, hn::Add(hn::BitCast(du, power), exponent));
}

#endif

}  // namespace assay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
