// LayerNorm over 64 channels, without its affine part. Its result is all that the backward pass is given.
#pragma once
#include "rows.h"

struct Normed {
    Half value[64][J];
    V scale[J];
};

INLINE void normalise(const Row<64>& x, Normed& out) {
    V mean[J] = {}, variance[J] = {};
    EACH(c, 64) EACH(j, J) mean[j] += x[c][j] * (1.f / 64);
    EACH(c, 64) EACH(j, J) variance[j] += (x[c][j] - mean[j]) * (x[c][j] - mean[j]);
    EACH(j, J) out.scale[j] = variance[j] = 1.f / _mm512_sqrt_ps(variance[j] * (1.f / 64) + 1e-5f);
    EACH(c, 64) EACH(j, J) out.value[c][j] = narrow((x[c][j] - mean[j]) * variance[j]);
}

INLINE void add_norm_gradient(const Normed& normed, const Row<64>& grad, Row<64>& dx) {
    V mean[J] = {}, along[J] = {};
    EACH(c, 64) EACH(j, J) mean[j] += grad[c][j], along[j] += grad[c][j] * widen(normed.value[c][j]);
    EACH(j, J) mean[j] *= 1.f / 64, along[j] *= 1.f / 64;
    EACH(c, 64) EACH(j, J) dx[c][j] += (grad[c][j] - mean[j] - along[j] * widen(normed.value[c][j])) * normed.scale[j];
}
