// The exponential and GELU, on vectors. The polynomials are minimax fits. NaN stays NaN throughout.
#pragma once

#include "vectors.h"

constexpr float kLog2OfE = 1.44269504f;

// 2^x for x from -126 to 127, with a relative error of 2e-7.
inline Floats power_of_two(Floats exponent) {
  // Adding this rounds to a whole number, and leaves that number, as a biased exponent, in the lowest bits.
  constexpr float kRounder = 1.5f * (1 << 23) + 127;
  const Floats rounded = exponent + kRounder;
  const Floats fraction = exponent - (rounded - kRounder);
  Floats power = 0.00132647291f * fraction + 0.00967151264f;
  power = power * fraction + 0.0555073374f;
  power = power * fraction + 0.240222421f;
  power = power * fraction + 0.693146978f;
  power = power * fraction + 1.0f;
  return power * Floats(Bits(rounded) << 23);
}

// 2^x for x up to 0. It stops at 2^-80, so that products with it are not subnormal, which would be very slow.
inline Floats softmax_weight(Floats exponent) { return power_of_two(maximum(broadcast(-80), exponent)); }

// |x|, capped where the normal distribution has no tail left in float32.
inline Floats capped_magnitude(Floats value) { return minimum(broadcast(9), Floats(Bits(value) & 0x7fffffffu)); }

// The chance that a standard normal value exceeds `magnitude`, to within 7e-7.
inline Floats normal_tail(Floats magnitude) {
  Floats logarithm = -0.00050287006f * magnitude + 0.00730067573f;
  logarithm = logarithm * magnitude - 0.0523880578f;
  logarithm = logarithm * magnitude - 0.459368189f;
  logarithm = logarithm * magnitude - 1.15107016f;
  return power_of_two(logarithm * magnitude - 1.0f);
}

inline Floats gelu(Floats value) {
  const Floats magnitude = capped_magnitude(value);
  return maximum(Floats{}, value) - magnitude * normal_tail(magnitude);
}

inline Floats gelu_slope(Floats value) {
  constexpr float kLog2OfPeakDensity = -1.32574806f;  // of 1 / sqrt(2 pi)
  const Floats magnitude = capped_magnitude(value);
  const Floats density = power_of_two(kLog2OfPeakDensity - 0.5f * kLog2OfE * magnitude * magnitude);
  const Floats slope_if_negative = normal_tail(magnitude) - magnitude * density;
  return value < 0 ? slope_if_negative : 1.0f - slope_if_negative;
}

// The sum of term(0) to term(count - 1). Four running sums keep the processor from waiting for each addition.
template <class Term>
inline Floats sum_of(Index count, Term term) {
  Floats sums[4] = {};
  Index index = 0;
  for (; index + 4 <= count; index += 4) {
    UNROLLED for (int part = 0; part < 4; ++part) sums[part] += term(index + part);
  }
  for (; index < count; ++index) sums[0] += term(index);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}
