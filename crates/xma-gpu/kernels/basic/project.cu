// h = rmsnorm(x) weightᵀ + bias for a few rows of x, and then a residual, a gate, or RoPE and the cache.
//
// A block takes PAIRS pairs of the weight's rows, where a pair is the two outputs that a gate or a rotation joins. Each
// thread holds DEPTH packs of each row at a time, so x goes from the cache to registers and no barrier precedes the
// products. The norm's factor is applied to the sums. Weights are fetched before earlier kernels have ended.
#include "basic/project.cuh"

namespace xma {

// Each warp's sums.
template <int TOKENS, int ROWS> struct Partials {
    double squares[TOKENS][WARPS];
    float sums[WARPS][TOKENS][ROWS];
};

template <int TOKENS, int PAIRS, int DEPTH, int OUTPUT, int ACTIVATION, class X, class W, class NORM, class C>
KERNEL void project(const ProjectArguments& a, Partials<TOKENS, 2 * PAIRS>& partials) {
    constexpr int N = 8;
    constexpr int ROWS = 2 * PAIRS;
    constexpr int STRIDE = THREADS * N;
    static_assert(PAIRS * TOKENS <= THREADS, "a thread finishes one pair of one token");
    const u32 pairs = ceil_div<u32>(a.outputs, 2);
    const u32 inputs = a.inputs;

    let_later_kernels_start();
    if (!a.is_fixed) await_earlier_kernels();
    FOR_EACH_BLOCK(item, ceil_div<u32>(pairs, PAIRS)) {
        u32 rows[ROWS];
        u32 start = thread() * N;
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            rows[r] = pair_at<OUTPUT>(a, item * PAIRS + r / 2).rows[r % 2];
        }
        Pack<W, N> weights[DEPTH][ROWS];
        const auto fetch = [&] {
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                UNROLL
                for (int d = 0; d < DEPTH; d++) {
                    const W* at = (const W*)a.weight + rows[r] * a.weight_stride + start + d * STRIDE;
                    if (start + d * STRIDE < inputs) {
                        weights[d][r] = bit_cast<Pack<W, N>>(load_words_once<sizeof(W) * N / 4>(at));
                    }
                }
            }
        };
        fetch();
        Epilogue<OUTPUT, ACTIVATION, C> epilogue = {pair_at<OUTPUT>(a, item * PAIRS + thread() % PAIRS),
                                                    thread() / PAIRS};
        const bool finishes = epilogue.token < a.tokens && item * PAIRS + thread() % PAIRS < pairs;
        await_earlier_kernels();
        if (finishes) epilogue.prepare(a);

        float sums[TOKENS][ROWS] = {};
        // In f32 they could overflow where the result does not.
        double squares[TOKENS] = {};
        NO_UNROLL
        while (true) {
            UNROLL
            for (int d = 0; d < DEPTH; d++) {
                const u32 column = start + d * STRIDE;
                if (column >= inputs) break;
                Floats<N> x[TOKENS];
                UNROLL
                for (int t = 0; t < TOKENS; t++) {
                    x[t] = load_floats<N>((const X*)a.x + lesser<int>(t, a.tokens - 1) * a.x_stride + column, N);
                }
                if constexpr (present<NORM>) {
                    const Floats<N> scales = load_floats<N>((const NORM*)a.norm_weight + column, N);
                    UNROLL
                    for (int t = 0; t < TOKENS; t++) {
                        UNROLL
                        for (int i = 0; i < N; i++) {
                            squares[t] += (double)x[t].v[i] * x[t].v[i];
                            x[t].v[i] *= scales.v[i];
                        }
                    }
                }
                UNROLL
                for (int r = 0; r < ROWS; r++) {
                    const Floats<N> w = widen(weights[d][r]);
                    UNROLL
                    for (int t = 0; t < TOKENS; t++) {
                        UNROLL
                        for (int i = 0; i < N; i++) {
                            sums[t][r] += w.v[i] * x[t].v[i];
                        }
                    }
                }
            }
            if ((start += DEPTH * STRIDE) >= inputs) break;
            fetch();
        }

        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            const float total = totals_by_lane(sums[t]);
            if (lane() < ROWS) partials.sums[warp()][t][lane()] = total;
            if constexpr (present<NORM>) {
                const double square = sum_over<WARP>(squares[t]);
                if (lane() == 0) partials.squares[t][warp()] = square;
            }
        }
        sync_block();
        if (finishes) {
            float h[2] = {};
            UNROLL
            for (int w = 0; w < WARPS; w++) {
                UNROLL
                for (int i = 0; i < 2; i++) {
                    h[i] += partials.sums[w][epilogue.token][thread() % PAIRS * 2 + i];
                }
            }
            if constexpr (present<NORM>) apply_norm(h, partials.squares[epilogue.token], a);
            epilogue.finish(a, h);
        }
        if (item + gridDim.x < ceil_div<u32>(pairs, PAIRS)) sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
