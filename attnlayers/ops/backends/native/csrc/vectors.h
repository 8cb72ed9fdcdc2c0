// Vectors of floats. This file and product_bf16.h hold all the code that depends on the instruction set.
#pragma once

#include <algorithm>
#include <cstdint>

#if defined(__AVX2__)
#pragma GCC diagnostic push
#if !defined(__clang__)  // GCC 12 warns about its own AVX-512 header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The kernels need AVX2, AVX-512 or NEON."
#endif

using Index = std::int64_t;

// kTileVectors is the width of the tile of a matrix product that the registers hold.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#else
constexpr int kLanes = 4, kTileVectors = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

constexpr Index divide_up(Index number, Index divisor) { return (number + divisor - 1) / divisor; }
constexpr Index round_up(Index number, Index multiple) { return divide_up(number, multiple) * multiple; }

inline Floats load(const float* source) { return *reinterpret_cast<const UnalignedFloats*>(source); }
inline void store(float* target, Floats value) { *reinterpret_cast<UnalignedFloats*>(target) = value; }

inline Integers lane_numbers() {
  Integers numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// A mask of the first `count` lanes.
inline Integers first_lanes(Index count) { return lane_numbers() < std::int32_t(count); }

// `value` in the lanes of the mask, and zero in the others, whatever they held.
inline Floats keep(Floats value, Integers mask) { return Floats(Integers(value) & mask); }

// In what follows, maximum and minimum return their second argument if that is NaN. load_part and store_part touch
// only the first `count` floats in memory, which are fewer than a vector, and load_part fills the other lanes with
// zero.
#if defined(__AVX512F__)

inline Floats broadcast(float value) { return _mm512_set1_ps(value); }
inline Floats maximum(Floats bound, Floats value) { return _mm512_max_ps(bound, value); }
inline Floats minimum(Floats bound, Floats value) { return _mm512_min_ps(bound, value); }
inline Floats square_root(Floats value) { return _mm512_sqrt_ps(value); }
inline float sum_of_lanes(Floats value) { return _mm512_reduce_add_ps(value); }

inline Floats load_part(const float* source, Index count) {
  return _mm512_maskz_loadu_ps(__mmask16((1 << count) - 1), source);
}

inline void store_part(float* target, Floats value, Index count) {
  _mm512_mask_storeu_ps(target, __mmask16((1 << count) - 1), value);
}

inline Floats interleave_first_halves(Floats even, Floats odd) {
  const Integers sources = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return _mm512_permutex2var_ps(even, __m512i(sources), odd);
}

inline Floats interleave_second_halves(Floats even, Floats odd) {
  const Integers sources = {8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return _mm512_permutex2var_ps(even, __m512i(sources), odd);
}

#elif defined(__AVX2__)

inline Floats broadcast(float value) { return _mm256_set1_ps(value); }
inline Floats maximum(Floats bound, Floats value) { return _mm256_max_ps(bound, value); }
inline Floats minimum(Floats bound, Floats value) { return _mm256_min_ps(bound, value); }
inline Floats square_root(Floats value) { return _mm256_sqrt_ps(value); }

inline float sum_of_lanes(Floats value) {
  const __m128 halves = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  const __m128 quarters = halves + _mm_movehl_ps(halves, halves);
  return quarters[0] + quarters[1];
}

inline Floats load_part(const float* source, Index count) {
  return _mm256_maskload_ps(source, __m256i(first_lanes(count)));
}

// AVX2's masked store is several times slower than this on AMD's processors.
inline void store_part(float* target, Floats value, Index count) {
  __m128 rest = _mm256_castps256_ps128(value);
  if (count & 4) {
    _mm_storeu_ps(target, rest);
    rest = _mm256_extractf128_ps(value, 1);
  }
  if (count & 2) {
    _mm_storel_pi(reinterpret_cast<__m64*>(target + (count & 4)), rest);
    rest = _mm_movehl_ps(rest, rest);
  }
  if (count & 1) target[count - 1] = rest[0];
}

#else

inline Floats broadcast(float value) { return vdupq_n_f32(value); }
inline Floats maximum(Floats bound, Floats value) { return vmaxq_f32(bound, value); }
inline Floats minimum(Floats bound, Floats value) { return vminq_f32(bound, value); }
inline Floats square_root(Floats value) { return vsqrtq_f32(value); }
inline float sum_of_lanes(Floats value) { return vaddvq_f32(value); }
inline Floats interleave_first_halves(Floats even, Floats odd) { return vzip1q_f32(even, odd); }
inline Floats interleave_second_halves(Floats even, Floats odd) { return vzip2q_f32(even, odd); }

inline Floats load_part(const float* source, Index count) {
  Floats value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = source[lane];
  return value;
}

inline void store_part(float* target, Floats value, Index count) {
  for (int lane = 0; lane < count; ++lane) target[lane] = value[lane];
}

#endif

// A whole vector, or the part of one that an array with only `remaining` floats left can hold.
inline Floats load_at_most(const float* source, Index remaining) {
  return remaining >= kLanes ? load(source) : load_part(source, remaining);
}

inline void store_at_most(float* target, Floats value, Index remaining) {
  if (remaining >= kLanes) {
    store(target, value);
  } else {
    store_part(target, value, remaining);
  }
}

// Put before a loop of a few steps over vectors, so that they can stay in registers.
#define UNROLLED _Pragma("GCC unroll 16")

// Swaps the rows and the columns of a square of floats.
[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 shuffles cheaply only within the halves of a vector, so the halves are swapped last.
  Floats pairs[8], quads[8];
  UNROLLED for (int row = 0; row < 8; row += 2) {
    pairs[row] = _mm256_unpacklo_ps(rows[row], rows[row + 1]);
    pairs[row + 1] = _mm256_unpackhi_ps(rows[row], rows[row + 1]);
  }
  UNROLLED for (int row = 0; row < 8; row += 2) {
    const int source = row / 4 * 4 + row / 2 % 2;
    quads[row] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], _MM_SHUFFLE(1, 0, 1, 0));
    quads[row + 1] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], _MM_SHUFFLE(3, 2, 3, 2));
  }
  constexpr int kFirstHalves = 0x20, kSecondHalves = 0x31;
  UNROLLED for (int row = 0; row < 4; ++row) {
    rows[row] = _mm256_permute2f128_ps(quads[row], quads[row + 4], kFirstHalves);
    rows[row + 4] = _mm256_permute2f128_ps(quads[row], quads[row + 4], kSecondHalves);
  }
#else
  // Each round moves one bit of the row number into the column number.
  UNROLLED for (int done = 1; done < kLanes; done *= 2) {
    Floats mixed[kLanes];
    UNROLLED for (int row = 0; row < kLanes / 2; ++row) {
      mixed[2 * row] = interleave_first_halves(rows[row], rows[row + kLanes / 2]);
      mixed[2 * row + 1] = interleave_second_halves(rows[row], rows[row + kLanes / 2]);
    }
    UNROLLED for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
#endif
}
