// A short vector exp2 for softmax, whose exponents are never positive. This header is compiled
// once for each Highway target, so its guard toggles.
#if defined(ASSAY_KERNEL_EXP2_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ASSAY_KERNEL_EXP2_INL_H_
#undef ASSAY_KERNEL_EXP2_INL_H_
#else
#define ASSAY_KERNEL_EXP2_INL_H_
#endif

#include <hwy/highway.h>

#include <array>
#include <limits>
#include <numbers>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace assay::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Coefficients of 2^f on [-0.5, 0.5], from the constant term up. That term is exactly 1, so a
// row's maximum gets a weight of exactly 1.
template <typename Real>
constexpr auto exp2_polynomial() {
  if constexpr (std::is_same_v<Real, float>) {
    // Minimax, with a relative error of 9.2e-8.
    return std::array{1.0F,          0.693147004F,   0.240222424F,
                      0.0555073358F, 0.00967151299F, 0.00132647273F};
  } else {
    // Taylor, with a relative error under 1e-17.
    std::array<double, 14> terms{1};
    for (size_t k = 1; k < terms.size(); ++k) terms[k] = terms[k - 1] * std::numbers::ln2 / k;
    return terms;
  }
}

// The lowest exponent that exp2_of_product takes: -127 for float.
template <typename Real>
constexpr int kLowestExponent = 1 - std::numeric_limits<Real>::max_exponent;

// 2^(x * factor), for a product from kLowestExponent, which gives exactly 0, up to 0. Without
// kMayUnderflow the product must be kLowestExponent + 2 or more, which saves a multiplication.
template <bool kMayUnderflow, class D>
HWY_INLINE hn::Vec<D> exp2_of_product(D d, hn::Vec<D> x, hn::Vec<D> factor) {
  using Real = hn::TFromD<D>;
  constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
  constexpr auto kTerms = exp2_polynomial<Real>();
  const hn::RebindToUnsigned<D> du;

  // Adding this rounds to an integer, and leaves that in the low bits, biased if need be.
  const auto magic = hn::Set(d, static_cast<Real>((3LL << (kMantissaBits - 1)) -
                                                  (kMayUnderflow ? kLowestExponent<Real> : 0)));
  const auto rounded = hn::MulAdd(x, factor, magic);
  const auto fraction = hn::MulAdd(x, factor, hn::Sub(magic, rounded));
  auto power = hn::Set(d, kTerms.back());
#pragma GCC unroll 16
  for (int k = static_cast<int>(kTerms.size()) - 2; k >= 0; --k) {
    power = hn::MulAdd(power, fraction, hn::Set(d, kTerms[k]));
  }
  const auto exponent = hn::ShiftLeft<kMantissaBits>(hn::BitCast(du, rounded));
  if constexpr (kMayUnderflow) return hn::Mul(power, hn::BitCast(d, exponent));
  return hn::BitCast(d, hn::Add(hn::BitCast(du, power), exponent));
}

}  // namespace assay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
