// Rows of a feature map, [channels][W], and their matrix products on AMX. W is defined by the build.
#pragma once
#include <immintrin.h>
#include <cstdint>
#include <cstring>

using V = __m512;  // 16 pixels of one channel
using Bf16 = uint16_t;
using Half = __m256i;  // a V in float16
constexpr int J = W / 16;
static_assert(W % 32 == 0);

#define EACH(i, n) for (int i = 0; i < (n); ++i)
#define INLINE inline __attribute__((always_inline))
#define FENCE asm volatile("" ::: "memory")  // the tile intrinsics do not tell GCC what they read and write

template <int C> using Row = V[C][J];

INLINE V all(float x) { return _mm512_set1_ps(x); }
INLINE Half narrow(V x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE V widen(Half x) { return _mm512_cvtph_ps(x); }
INLINE __m512i join(V low, V high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }

inline void configure_tiles() {
    struct alignas(64) { uint8_t palette = 1, rest[15] = {}; uint16_t bytes[16] = {}; uint8_t rows[16] = {}; } config;
    EACH(i, 8) config.bytes[i] = 64, config.rows[i] = 16;
    FENCE;
    asm volatile("ldtilecfg %0" ::"m"(config));
}

// Tiles 0 to 3, a 32x32 square, gain the product of 32x32 squares of a and b. Strides are in bytes.
INLINE void multiply_tiles(const void* a, long a_stride, const void* b, long b_stride) {
    _tile_loadd(4, a, a_stride);
    _tile_loadd(6, b, b_stride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, (const char*)b + 64, b_stride);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, (const char*)a + 16 * a_stride, a_stride);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}

INLINE void store_tiles(float* out, long width) {
    _tile_stored(0, out, 4 * width);
    _tile_stored(1, out + 16, 4 * width);
    _tile_stored(2, out + 16 * width, 4 * width);
    _tile_stored(3, out + 16 * width + 16, 4 * width);
}

// out = weight [M][K] times the row that input(channel, j) gives.
template <int M, int K, class F> INLINE void linear(const Bf16* weight, F input, Row<M>& out) {
    __m512i pairs[K / 2][J];
    const __m512i interleave = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,
                                                23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    EACH(c, K / 2) EACH(j, J)
        pairs[c][j] = _mm512_permutexvar_epi16(interleave, join(input(2 * c, j), input(2 * c + 1, j)));
    FENCE;
    for (int j = 0; j < J; j += 2)
        for (int m = 0; m < M; m += 32) {
            _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
            for (int k = 0; k < K; k += 32) multiply_tiles(weight + m * K + k, 2 * K, &pairs[k / 2][j], 4 * W);
            store_tiles((float*)&out[m][j], W);
        }
    FENCE;
}

INLINE void transpose(__m512i (&r)[16]) {
    __m512i t[16];
    EACH(i, 8) {
        t[2 * i] = _mm512_unpacklo_epi32(r[2 * i], r[2 * i + 1]);
        t[2 * i + 1] = _mm512_unpackhi_epi32(r[2 * i], r[2 * i + 1]);
    }
    EACH(i, 4) EACH(k, 2) {
        r[4 * i + 2 * k] = _mm512_unpacklo_epi64(t[4 * i + k], t[4 * i + k + 2]);
        r[4 * i + 2 * k + 1] = _mm512_unpackhi_epi64(t[4 * i + k], t[4 * i + k + 2]);
    }
    EACH(i, 2) EACH(k, 4) {
        t[8 * i + k] = _mm512_shuffle_i32x4(r[8 * i + k], r[8 * i + k + 4], 0x88);
        t[8 * i + k + 4] = _mm512_shuffle_i32x4(r[8 * i + k], r[8 * i + k + 4], 0xdd);
    }
    EACH(k, 8) {
        r[k] = _mm512_shuffle_i32x4(t[k], t[k + 8], 0x88);
        r[k + 8] = _mm512_shuffle_i32x4(t[k], t[k + 8], 0xdd);
    }
}

// The gradients of a linear map, K to M channels. Pixels wait until there are 256, which divides every image.
template <int M, int K> struct LinearGradient {
    static constexpr int CHUNKS = 8;
    __m512i outputs[CHUNKS][M], inputs[CHUNKS][K / 32][16][2];
    int waiting = 0;

    template <class F> INLINE void add(const Row<M>& grad, F input, float* weight, V* bias) {
        for (int j = 0; j < J; j += 2, ++waiting) {
            EACH(m, M) outputs[waiting][m] = join(grad[m][j], grad[m][j + 1]), bias[m] += grad[m][j] + grad[m][j + 1];
            EACH(k, K / 16) {
                __m512i square[16];
#pragma GCC unroll 16
                EACH(i, 16) square[i] = join(input(16 * k + i, j), input(16 * k + i, j + 1));
                transpose(square);
                EACH(i, 16) inputs[waiting][k / 2][i][k % 2] = square[i];
            }
        }
        if (waiting == CHUNKS) flush(weight);
    }

    void flush(float* weight) {
        FENCE;
        for (int m = 0; m < M; m += 32)
            for (int k = 0; k < K; k += 32) {
                float* out = weight + m * K + k;
                _tile_loadd(0, out, 4 * K);
                _tile_loadd(1, out + 16, 4 * K);
                _tile_loadd(2, out + 16 * K, 4 * K);
                _tile_loadd(3, out + 16 * K + 16, 4 * K);
                EACH(i, CHUNKS) multiply_tiles(&outputs[i][m], 64, inputs[i][k / 32], 128);
                store_tiles(out, K);
            }
        FENCE;
        waiting = 0;
    }
};
