// The exponential and GELU, on vectors. The polynomials are minimax fits. NaN stays NaN throughout.
#pragma once

#include <limits>
#include <type_traits>

#include "vectors.h"

constexpr float kLog2OfE = 1.44269504f, kInfinity = std::numeric_limits<float>::infinity();

// Several vectors that go through a function side by side. Each step of a polynomial waits for the step before it,
// so one vector alone would leave the processor idle for half of the time.
template <int kCount>
struct Bundle {
  static constexpr int kSize = kCount;
  Floats parts[kCount];

  // The bundle whose parts are make(0), make(1) and so on.
  template <class Make>
  [[gnu::always_inline]] static Bundle of(Make make) {
    Bundle bundle;
    UNROLLED for (int part = 0; part < kCount; ++part) bundle.parts[part] = make(part);
    return bundle;
  }

  Floats operator[](int part) const { return parts[part]; }
};

constexpr int kBundleSize = 4;

// Calls visit(first pixel, size) for bundles of vectors that cover these pixels. The size is a std::integral_constant.
template <class Visit>
[[gnu::always_inline]] inline void for_each_bundle_of(Index pixels, Visit visit) {
  Index first = 0;
  for (; first + (kBundleSize - 1) * kLanes < pixels; first += kBundleSize * kLanes) {
    visit(first, std::integral_constant<int, kBundleSize>());
  }
  for (; first + kLanes < pixels; first += 2 * kLanes) visit(first, std::integral_constant<int, 2>());
  if (first < pixels) visit(first, std::integral_constant<int, 1>());
}

// Calls visit(first, bundle) for the vectors 0 to count - 1, in bundles that read(number) fills.
template <class Read, class Visit>
[[gnu::always_inline]] inline void for_each_bundle(Index count, Read read, Visit visit) {
  for_each_bundle_of(count * kLanes, [&](Index pixel, auto size) __attribute__((always_inline)) {
    const Index first = pixel / kLanes;
    visit(first, Bundle<decltype(size)::value>::of([&](int part) { return read(first + part); }));
  });
}

// For each part of a bundle, the sum of term(channel, part) over the channels.
template <int kCount, class Term>
[[gnu::always_inline]] inline Bundle<kCount> sum_channels(Index channels, Term term) {
  Bundle<kCount> even{}, odd{};
  Index channel = 0;
  for (; channel + 2 <= channels; channel += 2) {
    UNROLLED for (int part = 0; part < kCount; ++part) {
      even.parts[part] += term(channel, part);
      odd.parts[part] += term(channel + 1, part);
    }
  }
  return Bundle<kCount>::of(
      [&](int part) { return even[part] + odd[part] + (channel < channels ? term(channel, part) : Floats{}); });
}

// The coefficients go from the highest power to the constant.
template <int kCount, int kTerms>
[[gnu::always_inline]] inline Bundle<kCount> polynomial(const float (&coefficients)[kTerms], Bundle<kCount> x) {
  auto value = Bundle<kCount>::of([&](int) { return broadcast(coefficients[0]); });
  UNROLLED for (int term = 1; term < kTerms; ++term) {
    value = Bundle<kCount>::of([&](int part) { return value[part] * x[part] + coefficients[term]; });
  }
  return value;
}

// 2^x for x from -126 to 127, with a relative error of 2e-7.
template <int kCount>
[[gnu::always_inline]] inline Bundle<kCount> power_of_two(Bundle<kCount> x) {
  // Adding this rounds to a whole number, and leaves that number, as a biased exponent, in the lowest bits.
  constexpr float kRounder = 1.5f * (1 << 23) + 127;
  constexpr float kNearZero[] = {0.00132647291f, 0.00967151264f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
  const auto rounded = Bundle<kCount>::of([&](int part) { return x[part] + kRounder; });
  const auto fraction = Bundle<kCount>::of([&](int part) { return x[part] - (rounded[part] - kRounder); });
  const auto power = polynomial(kNearZero, fraction);
  return Bundle<kCount>::of([&](int part) { return power[part] * Floats(Bits(rounded[part]) << 23); });
}

// 2^x for x up to 0. It stops at 2^-80, so that products with it are not subnormal, which would be very slow. That
// floor is then subtracted, so that a forbidden pair has a weight of exactly zero.
template <int kCount>
[[gnu::always_inline]] inline Bundle<kCount> softmax_weights(Bundle<kCount> x) {
  const auto powers = power_of_two(Bundle<kCount>::of([&](int part) { return maximum(broadcast(-80), x[part]); }));
  return Bundle<kCount>::of([&](int part) { return powers[part] - 0x1p-80f; });
}

inline Floats softmax_weight(Floats x) { return softmax_weights(Bundle<1>{{x}})[0]; }

// |x|, capped where the normal distribution has no tail left in float32.
inline Floats capped_magnitude(Floats x) { return minimum(broadcast(9), Floats(Bits(x) & 0x7fffffffu)); }

// The chance that a standard normal value exceeds |x|, to within 7e-7.
template <int kCount>
[[gnu::always_inline]] inline Bundle<kCount> normal_tail(Bundle<kCount> x) {
  constexpr float kLogarithm[] = {-0.00050287006f, 0.00730067573f, -0.0523880578f, -0.459368189f, -1.15107016f, -1};
  return power_of_two(polynomial(kLogarithm, Bundle<kCount>::of([&](int part) { return capped_magnitude(x[part]); })));
}

// GELU and its derivative, given normal_tail of the same values.
inline Floats gelu(Floats x, Floats tail) { return maximum(Floats{}, x) - capped_magnitude(x) * tail; }

// Calls write(number, GELU(read(number))) for the vectors 0 to count - 1.
template <class Read, class Write>
[[gnu::always_inline]] inline void write_gelu(Index count, Read read, Write write) {
  for_each_bundle(count, read, [=](Index first, auto values) {
    const auto tails = normal_tail(values);
    UNROLLED for (int part = 0; part < values.kSize; ++part) write(first + part, gelu(values[part], tails[part]));
  });
}

template <int kCount>
[[gnu::always_inline]] inline Bundle<kCount> gelu_slopes(Bundle<kCount> x, Bundle<kCount> tail) {
  constexpr float kLog2OfPeakDensity = -1.32574806f;  // of 1 / sqrt(2 pi)
  const auto density = power_of_two(Bundle<kCount>::of([&](int part) {
    return kLog2OfPeakDensity - 0.5f * kLog2OfE * capped_magnitude(x[part]) * capped_magnitude(x[part]);
  }));
  return Bundle<kCount>::of([&](int part) {
    const Floats if_negative = tail[part] - capped_magnitude(x[part]) * density[part];
    return x[part] < 0 ? if_negative : 1.0f - if_negative;
  });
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
