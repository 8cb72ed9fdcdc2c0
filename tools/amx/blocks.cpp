// MLAAN's stack of blocks, forward and backward, in place on a batch of [W][64][W] maps. Threads share the images.
#include <omp.h>
#include <memory>
#include "mlaw.h"

template <class T> struct Vectors { FemVectors<T> fem; MlawVectors<T> mlaw; };
template <class T> struct Matrices { T fem[2 * 8192], mlaw[2 * 8192]; };
struct Saved { Normed fem[W], mlaw[W]; };
struct Scratch { Fem fem; Mlaw mlaw; };
using Image = Row<64>[W];

static Scratch& prepare_thread() {
    static thread_local auto scratch = std::make_unique<Scratch>();
    configure_tiles();
    return *scratch;
}

extern "C" long saved_bytes() { return sizeof(Saved); }

extern "C" void forward(int batch, int depth, Image* x, Saved* saved, const Matrices<Bf16>* w,
                        const Vectors<float>* p) {
#pragma omp parallel for schedule(dynamic)
    EACH(n, batch) {
        auto& scratch = prepare_thread();
        EACH(i, depth) {
            scratch.fem.forward(x[n], saved[n * depth + i].fem, w[i].fem, p[i].fem);
            scratch.mlaw.forward(x[n], saved[n * depth + i].mlaw, w[i].mlaw, p[i].mlaw);
        }
        _tile_release();
    }
}

// dw and dp are [threads][depth], and start at zero.
extern "C" void backward(int batch, int depth, Image* dx, const Saved* saved, const Matrices<Bf16>* w,
                         const Matrices<Bf16>* transposed, const Vectors<float>* p, int threads,
                         Matrices<float>* dw, Vectors<float>* dp) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    EACH(n, batch) {
        auto& scratch = prepare_thread();
        for (int i = depth - 1; i >= 0; --i) {
            const int own = omp_get_thread_num() * depth + i;
            const auto& normed = saved[n * depth + i];
            const auto& wt = transposed[i];
            Vectors<V> lanes = {};
            scratch.mlaw.backward(dx[n], normed.mlaw, w[i].mlaw, wt.mlaw, p[i].mlaw, dw[own].mlaw, lanes.mlaw);
            scratch.fem.backward(dx[n], normed.fem, w[i].fem, wt.fem, p[i].fem, dw[own].fem, lanes.fem);
            EACH(k, int(sizeof(lanes) / sizeof(V))) ((float*)&dp[own])[k] += _mm512_reduce_add_ps(((V*)&lanes)[k]);
        }
        _tile_release();
    }
}
