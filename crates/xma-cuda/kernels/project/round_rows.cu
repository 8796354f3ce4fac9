// Rounds x, or its RMS norm, to bytes. A block takes a row, and reads it again from the cache.
#include "basic/project.cuh"
#include "project/rounded_x.cuh"

namespace xma {

struct RoundRowsArguments {
    ProjectArguments project;
    RoundedX rounded;
};

// Floats have range to spare, so all of a token's steps get one scale, which byte_gemm can then leave to the end.
template <int F, class X, class NORM>
KERNEL void round_rows(const RoundRowsArguments& arguments, ReductionScratch& scratch) {
    constexpr int N = 8;
    const ProjectArguments& a = arguments.project;
    const u32 inputs = a.inputs;
    const auto weighted = [&](Floats<N> x, float factor, u32 column) {
        if constexpr (present<NORM>) {
            const Floats<N> weight = load_floats<N>((const NORM*)a.norm_weight + column, N);
            UNROLL
            for (int i = 0; i < N; i++) {
                x.v[i] = x.v[i] * factor * weight.v[i];
            }
        }
        return x;
    };
    FOR_EACH_BLOCK(token, a.tokens) {
        const X* row = (const X*)a.x + token * a.x_stride;
        double squares = 0;
        u32 largest = 0;
        UNROLL_BY(2)
        for (u32 column = thread() * N; (present<NORM> || F == FP8) && column < inputs; column += THREADS * N) {
            const Floats<N> x = load_floats<N>(row + column, N);
            if (present<NORM>) squares += sum_of_squares(x);
            largest = greater(largest, bit_cast<u32>(largest_magnitude<1>(weighted(x, 1, column))));
        }
        const float factor = present<NORM> ? reciprocal_rms(sum_over<THREADS>(squares, &scratch), inputs, a.eps) : 1;
        const float of_row = F == FP8 ? factor * bit_cast<float>(max_over<THREADS>(largest, &scratch)) : 0;
        for (u32 first = warp() * WARP * N; first < inputs; first += THREADS * N) {
            const u32 column = first + lane() * N;
            const u32 step = column / ROUNDED_COLUMNS;
            const Floats<N> x =
                column < inputs ? weighted(load_floats<N>(row + column, N), factor, column) : Floats<N>{};
            const float of_step = F == FP8 ? of_row : largest_magnitude<ROUNDED_COLUMNS / N>(x);
            arguments.rounded.round<F>(x, of_step, token, step, step < arguments.rounded.steps);
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
