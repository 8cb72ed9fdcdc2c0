// x += FEM(LN(x)) for one W x W image, as a pipeline over its rows.
#pragma once
#include <cmath>
#include "norm.h"

template <class T> struct FemVectors { T gain[64], offset[64], expand[128], reduce[64]; };

// GELU(x) - ReLU(x) is even. It is interpolated by 15 cubics of |x| up to 5, within 6e-5, and is zero beyond.
struct Gelu {
    V c[4] = {};

    Gelu() {
        auto tail = [](double t) { return 0.5 * std::erfc(t / std::sqrt(2.)); };
        auto slope = [&](double t) { return (t * std::exp(-t * t / 2) / std::sqrt(2 * M_PI) - tail(t)) / 3; };
        EACH(i, 15) {
            double a = i / 3., b = (i + 1) / 3., rise = a * tail(a) - b * tail(b);
            c[0][i] = -a * tail(a), c[1][i] = slope(a);
            c[2][i] = 3 * rise - 2 * slope(a) - slope(b), c[3][i] = slope(a) + slope(b) - 2 * rise;
        }
    }

    INLINE V operator()(V x, V* derivative = nullptr) const {
        V place = _mm512_min_ps(_mm512_abs_ps(x) * 3.f, all(15)), t = _mm512_reduce_ps(place, _MM_FROUND_TO_ZERO), k[4];
        EACH(i, 4) k[i] = _mm512_permutexvar_ps(_mm512_cvttps_epi32(place), c[i]);
        if (derivative) {
            V slope = (k[3] * t * 9.f + k[2] * 6.f) * t + k[1] * 3.f;
            *derivative = x > 0 ? 1.f + slope : -slope;
        }
        return ((k[3] * t + k[2]) * t + k[1]) * t + k[0] + _mm512_max_ps(x, all(0));
    }
};

// The last four rows of a map.
template <int C> struct Ring {
    Row<C> rows[4], zeros = {};

    Row<C>& operator[](int y) { return y < 0 || y >= W ? zeros : rows[y % 4]; }

    // Row y of the shift (direction 1) or of its transpose (-1).
    template <int direction> INLINE void shift(int y, Row<C>& out) {
        constexpr int G = C / 5, left = direction > 0 ? 0 : G, right = G - left;
        auto &here = (*this)[y], &after = (*this)[y + direction], &before = (*this)[y - direction];
        auto bits = [&](int c, int j) { return (__m512i)(j < 0 || j >= J ? all(0) : here[c][j]); };
        EACH(c, G) EACH(j, J) {
            out[left + c][j] = (V)_mm512_alignr_epi32(bits(left + c, j + 1), bits(left + c, j), 1);
            out[right + c][j] = (V)_mm512_alignr_epi32(bits(right + c, j), bits(right + c, j - 1), 15);
            out[2 * G + c][j] = after[2 * G + c][j];
            out[3 * G + c][j] = before[3 * G + c][j];
        }
        for (int c = 4 * G; c < C; ++c) EACH(j, J) out[c][j] = here[c][j];
    }
};

template <int C> INLINE auto from(const Row<C>& row) { return [&row](int c, int j) { return row[c][j]; }; }

struct Fem {
    Ring<64> inputs, input_grads;
    Ring<128> hidden, slopes, hidden_grads;
    Row<64> thin;
    Row<128> wide;
    LinearGradient<128, 64> expand;
    LinearGradient<64, 128> reduce;
    const Gelu table;

    // Takes in row y + 1 of the input, and makes row y of the hidden map.
    template <bool with_slopes>
    INLINE void advance(int y, const Normed* normed, const Bf16* w, const FemVectors<float>& p) {
        if (y + 1 < W) {
            auto& row = inputs[y + 1];
            EACH(c, 64) EACH(j, J) row[c][j] = widen(normed[y + 1].value[c][j]) * p.gain[c] + p.offset[c];
        }
        if (y < 0 || y >= W) return;
        inputs.shift<1>(y, thin);
        linear<128, 64>(w, from(thin), wide);
        const Gelu gelu = table;
        auto &row = hidden[y], &slope = slopes[y];
        EACH(c, 128) EACH(j, J) row[c][j] = gelu(wide[c][j] + p.expand[c], with_slopes ? &slope[c][j] : nullptr);
    }

    void forward(Row<64>* x, Normed* normed, const Bf16* w, const FemVectors<float>& p) {
        for (int y = -2; y < W; ++y) {
            if (y + 2 < W) normalise(x[y + 2], normed[y + 2]);
            advance<false>(y + 1, normed, w, p);
            if (y < 0) continue;
            hidden.shift<1>(y, wide);
            linear<64, 128>(w + 8192, from(wide), thin);
            EACH(c, 64) EACH(j, J) x[y][c][j] += thin[c][j] + p.reduce[c];
        }
    }

    void backward(Row<64>* dx, const Normed* normed, const Bf16* w, const Bf16* transposed,
                  const FemVectors<float>& p, float* dw, FemVectors<V>& dp) {
        for (int t = -1; t < W + 2; ++t) {
            advance<true>(t, normed, w, p);
            if (t >= 0 && t < W) linear<128, 64>(transposed + 8192, from(dx[t]), hidden_grads[t]);
            if (int y = t - 1; y >= 0 && y < W) {
                hidden.shift<1>(y, wide);
                reduce.add(dx[y], from(wide), dw + 8192, dp.reduce);
                hidden_grads.shift<-1>(y, wide);
                auto& slope = slopes[y];
                EACH(c, 128) EACH(j, J) wide[c][j] *= slope[c][j];
                inputs.shift<1>(y, thin);
                expand.add(wide, from(thin), dw, dp.expand);
                linear<64, 128>(transposed, from(wide), input_grads[y]);
            }
            if (int y = t - 2; y >= 0) {
                input_grads.shift<-1>(y, thin);
                EACH(c, 64) EACH(j, J) {
                    dp.offset[c] += thin[c][j], dp.gain[c] += thin[c][j] * widen(normed[y].value[c][j]);
                    thin[c][j] *= p.gain[c];
                }
                add_norm_gradient(normed[y], thin, dx[y]);
            }
        }
    }
};
