// x += MLAW(LN(x)) for one W x W image: two row heads, two column heads and four of 8x8 windows, each 8 wide.
// The first matrix gives Q and K, with LN's affine part folded in. The second takes Q/|Q| and K*q, with T folded in.
#pragma once
#include "fem.h"

template <class T> struct MlawVectors { T project[128], pool[64], output[64]; };

INLINE V exponential(V x) {
    x = _mm512_max_ps(x * 1.44269504f, all(-40));
    V t = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT);
    V power = ((((1.3333558e-3f * t + 9.6181291e-3f) * t + 5.5504109e-2f) * t + .24022651f) * t + .69314718f) * t + 1.f;
    return _mm512_scalef_ps(power, x - t);
}

// D values for each neighbourhood of each head. Pixels gather into them; finish() then joins a row's lanes.
template <int D> struct Pooled {
    Row<D> rows[W][2], columns[2], windows[W / 8][4];

    INLINE Row<D>& at(int y, int head) {
        return head < 2 ? rows[y][head] : head < 4 ? columns[head - 2] : windows[y / 8][head - 4];
    }

    void fill(float value) { EACH(i, int(sizeof(*this) / sizeof(V))) ((V*)this)[i] = all(value); }

    template <class F> INLINE void finish(F combine) {
        auto eights = [&](V x) {
            x = combine(x, _mm512_permute_ps(x, 0xb1));
            x = combine(x, _mm512_permute_ps(x, 0x4e));
            return combine(x, _mm512_shuffle_f32x4(x, x, 0xb1));
        };
        EACH(y, W) EACH(head, 2) EACH(d, D) {
            auto& row = rows[y][head][d];
            V x = row[0];
            for (int j = 1; j < J; ++j) x = combine(x, row[j]);
            x = eights(combine(x, _mm512_shuffle_f32x4(x, x, 0x4e)));
            EACH(j, J) row[j] = x;
        }
        EACH(y, W / 8) EACH(head, 4) EACH(d, D) EACH(j, J) windows[y][head][d][j] = eights(windows[y][head][d][j]);
    }
};

struct Mlaw {
    Half qk[W][128][J];
    Row<128> qk_grads[W], wide;
    Row<64> thin;
    Row<8> weights[W], inverse_norms;
    Pooled<1> peaks, totals;
    Pooled<8> summaries, summary_grads;
    LinearGradient<128, 64> project;
    LinearGradient<64, 128> output;

    static V plus(V a, V b) { return a + b; }

    // Fills qk, the softmax's weights and the summaries.
    void attend(const Normed* normed, const Bf16* w, const MlawVectors<float>& p) {
        peaks.fill(-1e30f), totals.fill(0), summaries.fill(0);
        EACH(y, W) {
            linear<128, 64>(w, [&](int c, int j) { return widen(normed[y].value[c][j]); }, wide);
            EACH(c, 128) EACH(j, J) qk[y][c][j] = narrow(wide[c][j] += p.project[c]);
            EACH(head, 8) EACH(j, J) {
                V logit = {}, &peak = peaks.at(y, head)[0][j];
                EACH(d, 8) logit += wide[8 * head + d][j] * p.pool[8 * head + d];
                weights[y][head][j] = logit, peak = _mm512_max_ps(peak, logit);
            }
        }
        peaks.finish([](V a, V b) { return _mm512_max_ps(a, b); });
        EACH(y, W) EACH(head, 8) EACH(j, J) {
            V& weight = weights[y][head][j];
            totals.at(y, head)[0][j] += weight = exponential(weight - peaks.at(y, head)[0][j]);
        }
        totals.finish(plus);
        EACH(y, W) EACH(head, 8) {
            auto& summary = summaries.at(y, head);
            EACH(j, J) {
                V weight = weights[y][head][j] /= totals.at(y, head)[0][j];
                EACH(d, 8) summary[d][j] += weight * widen(qk[y][8 * head + d][j]);
            }
        }
        summaries.finish(plus);
    }

    // Fills wide with the second matrix's input.
    INLINE void mix(int y) {
        EACH(head, 8) {
            auto& summary = summaries.at(y, head);
            EACH(j, J) {
                V q[8], square = {};
                EACH(d, 8) q[d] = widen(qk[y][8 * head + d][j]), square += q[d] * q[d];
                V inverse = inverse_norms[head][j] = _mm512_rsqrt14_ps(_mm512_max_ps(square, all(1e-24f)));
                EACH(d, 8) {
                    int c = 8 * head + d;
                    wide[c][j] = q[d] * inverse, wide[64 + c][j] = widen(qk[y][64 + c][j]) * summary[d][j];
                }
            }
        }
    }

    void forward(Row<64>* x, Normed* normed, const Bf16* w, const MlawVectors<float>& p) {
        EACH(y, W) normalise(x[y], normed[y]);
        attend(normed, w, p);
        EACH(y, W) {
            mix(y);
            linear<64, 128>(w + 8192, from(wide), thin);
            EACH(c, 64) EACH(j, J) x[y][c][j] += thin[c][j] + p.output[c];
        }
    }

    void backward(Row<64>* dx, const Normed* normed, const Bf16* w, const Bf16* transposed,
                  const MlawVectors<float>& p, float* dw, MlawVectors<V>& dp) {
        attend(normed, w, p);
        summary_grads.fill(0);
        EACH(y, W) {
            auto& grad = qk_grads[y];
            mix(y);
            output.add(dx[y], from(wide), dw + 8192, dp.output);
            linear<128, 64>(transposed + 8192, from(dx[y]), grad);
            EACH(head, 8) {
                auto &summary = summaries.at(y, head), &summary_grad = summary_grads.at(y, head);
                EACH(j, J) {
                    V along = {}, inverse = inverse_norms[head][j];
                    EACH(d, 8) along += grad[8 * head + d][j] * wide[8 * head + d][j];
                    EACH(d, 8) {
                        int c = 8 * head + d;
                        grad[c][j] = (grad[c][j] - along * wide[c][j]) * inverse;
                        summary_grad[d][j] += grad[64 + c][j] * widen(qk[y][64 + c][j]);
                        grad[64 + c][j] *= summary[d][j];
                    }
                }
            }
        }
        summary_grads.finish(plus);
        EACH(y, W) {
            auto& grad = qk_grads[y];
            EACH(head, 8) {
                auto &summary = summaries.at(y, head), &summary_grad = summary_grads.at(y, head);
                EACH(j, J) {
                    V q[8], logit_grad = {}, weight = weights[y][head][j];
                    EACH(d, 8) q[d] = widen(qk[y][8 * head + d][j]);
                    EACH(d, 8) logit_grad += summary_grad[d][j] * (q[d] - summary[d][j]);
                    logit_grad *= weight;
                    EACH(d, 8) {
                        int c = 8 * head + d;
                        grad[c][j] += weight * summary_grad[d][j] + logit_grad * p.pool[c];
                        dp.pool[c] += logit_grad * q[d];
                    }
                }
            }
            project.add(grad, [&](int c, int j) { return widen(normed[y].value[c][j]); }, dw, dp.project);
            linear<64, 128>(transposed, from(grad), thin);
            add_norm_gradient(normed[y], thin, dx[y]);
        }
    }
};
