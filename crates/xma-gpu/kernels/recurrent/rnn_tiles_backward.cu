// The backward pass of RNN and GRU on the matrix cores. rnn.cuh has the formulas, and rnn_tiles.cuh the tiling.
//
// Chunks are taken last first, and alternate between two buffers. Each gate's dx replaces its x:
//
//   await_copies, sync_block     chunk n has arrived, and all warps have finished chunk n + 1
//   other buffer                 write dx of chunk n + 1, then start fetching chunk n − 1
//   current buffer, a few steps at a time:
//     recompute                  the gates' slopes, off the chain, with two steps as one whole tile;
//                                GRU's warps exchange r h here
//     sync_warp                  the warp has read its columns of x
//     step_back                  the chain, with one exchange for each step, or two for GRU
//   sync_warp                    the warp has stored its columns of dx
//   add_weight_gradients         off the chain
#include "recurrent/rnn_tiles.cuh"

namespace xma {

// What the chain needs of two steps. Past the end of a sequence, f is 1 and the slopes are 0.
struct Slopes {
    Accumulator dy, candidate, f, r, forget, reset;
};

template <int GATES, int STEPS, bool GEMM_DWEIGHT, class T> struct BackwardShared {
    // Whether W stays in registers, as Wᵀ always does.
    static constexpr bool HELD = !GEMM_DWEIGHT;
    // Gradients that would crowd the weights out of the registers wait in shared memory between chunks.
    static constexpr bool PARKS = !GEMM_DWEIGHT && GATES * WIDE > 6;

    struct Chunk {
        // `before` is the y before each step. The reset gate's product with it takes the place of dy.
        StepTiles<T, STEPS> x[GATES], dy, before;

        DEVICE StepTiles<T, STEPS>& input_of(int gate) { return GATES == 3 && gate == CANDIDATE ? dy : before; }
    };

    Chunk chunks[2];
    SharedWeight<T, WIDE> weights[HELD ? 1 : GATES];
    Accumulator parked[PARKS ? GATES * WIDE : 1][PARKS ? THREADS : 1];
    // Each thread's first piece of each tensor, which it needs once in a chunk.
    i64 indices[2 * GATES + 2 + GEMM_DWEIGHT][THREADS];
};

// GEMM_DWEIGHT is for heads whose weights' gradients do not fit in registers. The kernel then writes out their
// operands, and a GEMM makes them.
template <int GATES, int STEPS, bool GEMM_DWEIGHT, class T> struct Backward {
    using Shared = BackwardShared<GATES, STEPS, GEMM_DWEIGHT, T>;
    using Chunk = typename Shared::Chunk;
    static constexpr bool HELD = Shared::HELD;
    static constexpr bool PARKS = Shared::PARKS;
    static constexpr int PAIRS_AT_ONCE = lesser(STEPS / 2, (GATES == 1 ? 2 : 1) * (WIDE == 1 ? 2 : 1));
    // The rows of `shared.indices`. The GEMM's operands all have the same strides, so they share a row.
    enum { X = 0, DX = GATES, Y = 2 * GATES, DY, OPERANDS };

    const RnnArguments& a;
    Shared& shared;
    const BlockWork<T, STEPS> work;
    // W and Wᵀ of each gate.
    WeightColumn<T, false, HELD> weights[GATES];
    WeightColumn<T, true> back[GATES];
    WeightGradient<WIDE> dweight[GATES];
    // The gradient of the state after the step at hand.
    Accumulator g;
    bool flushed = false;

    DEVICE Backward(const RnnArguments& a, Shared& shared, i64 item) : a(a), shared(shared), work(a, item) {
        shared.indices[Y][thread()] = work.piece_of(a.y);
        shared.indices[DY][thread()] = work.piece_of(a.dy);
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            shared.indices[X + gate][thread()] = work.piece_of(a.gates[gate].x);
            shared.indices[DX + gate][thread()] = work.piece_of(a.gates[gate].dx);
            if constexpr (GEMM_DWEIGHT) {
                const Tokens& slopes = a.gates[gate].slopes;
                if (slopes.data.address) shared.indices[OPERANDS][thread()] = work.piece_of(slopes);
            }
            const SharedWeight<T, WIDE>& weight = work.fetch_weight(shared.weights[HELD ? 0 : gate], gate);
            weights[gate].take(weight);
            back[gate].take(weight);
        }
        g = work.load_state(a.dfinal_state);
        if constexpr (PARKS) {
            for (int i = 0; i < GATES * WIDE; i++) {
                shared.parked[i][thread()] = {};
            }
        }
    }

    DEVICE i64 piece(int which) const { return shared.indices[which][fresh_thread()]; }

    DEVICE void fetch(Chunk& chunk, Step start) const {
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            work.fetch(chunk.x[gate], a.gates[gate].x, piece(X + gate), start);
        }
        work.fetch(chunk.dy, a.dy, piece(DY), start);
        work.fetch(chunk.before, a.y, piece(Y), start, 1);
    }

    DEVICE void write(Chunk& chunk, Step start) const {
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            work.write(chunk.x[gate], a.gates[gate].dx, piece(DX + gate), start);
            if (!GEMM_DWEIGHT || !a.gates[gate].slopes.data.address) continue;
            work.write(chunk.x[gate], a.gates[gate].slopes, piece(OPERANDS), start);
            work.write(chunk.input_of(gate), a.gates[gate].inputs, piece(OPERANDS), start);
        }
    }

    // Calls body(dweight[gate]), with that in registers.
    template <class Body> DEVICE void with_dweight(int gate, Body body) {
        const int mine = fresh_thread();
        if constexpr (PARKS) {
            UNROLL
            for (int i = 0; i < WIDE; i++) {
                dweight[gate].tiles[i] = shared.parked[gate * WIDE + i][mine];
            }
        }
        body(dweight[gate]);
        if constexpr (PARKS) {
            UNROLL
            for (int i = 0; i < WIDE; i++) {
                shared.parked[gate * WIDE + i][mine] = dweight[gate].tiles[i];
            }
        }
    }

    // Moves the weights' gradients so far out to `dweight_parts`.
    DEVICE void flush() {
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            float* parts = a.gates[gate].dweight_parts;
            if (!GEMM_DWEIGHT && parts) {
                with_dweight(gate, [&](auto& sums) {
                    sums.flush(parts + work.part * a.size * a.size, a.size, warp(), flushed);
                });
            }
        }
        flushed = true;
    }

    // Works steps t and t + 1 out again. This lane's sequence has `lane_steps` steps in the chunk.
    DEVICE Slopes recompute(Chunk& chunk, int t, int lane_steps) {
        Fragment<T> row[WIDE];
        const auto load_row = [&](StepTiles<T, STEPS>& tiles) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                row[j] = load_fragment<LEFT, false>(tiles.tile(t, j));
            }
        };
        const auto tile_of = [&](StepTiles<T, STEPS>& tiles) {
            return to_accumulator(load_fragment<LEFT, false>(tiles.tile(t)));
        };
        const auto is_live = [&](int e) { return t + tile_row(e) / SEQUENCES < lane_steps; };
        Slopes slopes = {tile_of(chunk.dy)};
        Accumulator h = {};
        Accumulator forget = {};
        load_row(chunk.before);
        if constexpr (GATES == 3) {
            const Accumulator reset = weights[RESET].multiply_add(row, tile_of(chunk.x[RESET]));
            h = tile_of(chunk.before);
            forget = weights[FORGET].multiply_add(row, tile_of(chunk.x[FORGET]));
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                const Activated r = sigmoid(reset.v[e]);
                slopes.r.v[e] = r.value;
                slopes.reset.v[e] = h.v[e] * r.slope;
            }
            row[0] = to_fragment<T>(elementwise([&](int e) { return slopes.r.v[e] * h.v[e]; }));
            store_fragment(chunk.dy.tile(t), row[0]);
            if constexpr (WIDE > 1) {
                sync_block();
                load_row(chunk.dy);
            }
        }
        const Accumulator z = weights[CANDIDATE].multiply_add(row, tile_of(chunk.x[CANDIDATE]));
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            // The slope comes from the exponential, since an approximate tanh near ±1 has lost it.
            const Activated f = GATES == 3 ? sigmoid(forget.v[e]) : Activated{0, 0};
            slopes.f.v[e] = is_live(e) ? f.value : 1;
            slopes.candidate.v[e] = (is_live(e) ? 4 - 4 * f.value : 0) * sigmoid(2 * z.v[e]).slope;
            slopes.forget.v[e] = is_live(e) ? (h.v[e] - rough_tanh(z.v[e])) * f.slope : 0;
        }
        return slopes;
    }

    // Takes g back over step t, which is half `which` of the slopes, and leaves each gate's dx in the place of its x.
    DEVICE void step_back(Chunk& chunk, int t, int which, const Slopes& slopes, float limit) {
        const Accumulator given = half_of(slopes.dy, which);
        const Accumulator candidate = half_of(slopes.candidate, which);
        const Accumulator f = half_of(slopes.f, which);
        const Accumulator whole = elementwise([&](int e) { return clamp_magnitude(g.v[e] + given.v[e], limit); });
        const auto times = [](const Accumulator& left, const Accumulator& right) {
            return elementwise([&](int e) { return left.v[e] * right.v[e]; });
        };
        Fragment<T> row[WIDE], other[WIDE];
        if constexpr (GATES == 3) {
            other[0] = to_fragment<T>(twinned(times(whole, half_of(slopes.forget, which))));
            store_half(chunk.x[FORGET].tile(t), other[0]);
        }
        chunk.x[CANDIDATE].exchange(t, times(whole, candidate), row);
        if constexpr (GATES == 3) {
            if constexpr (WIDE > 1) {
                UNROLL
                for (int j = 0; j < WIDE; j++) {
                    other[j] = load_half(chunk.x[FORGET].tile(t, j));
                }
            }
            const Accumulator u = back[CANDIDATE].multiply_add(row, {});
            const Accumulator r = half_of(slopes.r, which);
            const Accumulator kept = back[FORGET].multiply_add(other, times(whole, f));
            chunk.x[RESET].exchange(t, times(u, half_of(slopes.reset, which)), row);
            g = twinned(
                back[RESET].multiply_add(row, elementwise([&](int e) { return fmaf(u.v[e], r.v[e], kept.v[e]); })));
        } else {
            g = twinned(
                back[CANDIDATE].multiply_add(row, elementwise([&](int e) { return f.v[e] != 0 ? whole.v[e] : 0; })));
        }
    }

    // Takes g back over the chunk that begins at step `start`.
    DEVICE void walk(Chunk& chunk, Step start) {
        const int count = work.steps_within(work.longest, start);
        const int lane_steps = work.steps_within(work.length, start);
        NO_UNROLL
        for (int first = (count - 1) / (2 * PAIRS_AT_ONCE) * 2 * PAIRS_AT_ONCE; first >= 0;
             first -= 2 * PAIRS_AT_ONCE) {
            Slopes slopes[PAIRS_AT_ONCE];
            UNROLL
            for (int pair = PAIRS_AT_ONCE - 1; pair >= 0; pair--) {
                slopes[pair] = recompute(chunk, first + 2 * pair, lane_steps);
            }
            sync_warp();
            UNROLL
            for (int t = 2 * PAIRS_AT_ONCE - 1; t >= 0; t--) {
                step_back(chunk, first + t, t % 2, slopes[t / 2], first + t < lane_steps ? a.limit : infinity());
            }
        }
    }

    DEVICE void add_weight_gradients(Chunk& chunk) {
        // Gates `first` to `last` multiply the same input.
        const auto add_products = [&](int first, int last) {
            UNROLL_BY(4)
            for (int t = 0; t < STEPS; t += 2) {
                Fragment<T> input[WIDE];
                UNROLL
                for (int i = 0; i < WIDE; i++) {
                    input[i] = load_fragment<RIGHT, true>(chunk.input_of(first).tile(t, i));
                }
                UNROLL
                for (int gate = first; gate <= last; gate++) {
                    const Fragment<T> dx = load_fragment<LEFT, true>(chunk.x[gate].tile(t));
                    UNROLL
                    for (int i = 0; i < WIDE; i++) {
                        multiply_add(dweight[gate].tiles[i], dx, input[i]);
                    }
                }
            }
        };
        with_dweight(CANDIDATE, [&](auto&) { add_products(CANDIDATE, CANDIDATE); });
        if constexpr (GATES == 3) {
            with_dweight(FORGET, [&](auto&) { with_dweight(RESET, [&](auto&) { add_products(FORGET, RESET); }); });
        }
    }

    DEVICE void run() {
        // The first iteration only fetches, and the last only writes and flushes.
        const Step end = ceil_div<Step>(work.longest, STEPS) * STEPS;
        int buffer = 0;
        for (Step start = end; start >= -STEPS; start -= STEPS, buffer ^= 1) {
            Chunk& chunk = shared.chunks[buffer];
            Chunk& other = shared.chunks[buffer ^ 1];
            await_copies<0>();
            sync_block();
            if (start + STEPS < end) write(other, start + STEPS);
            if (start > 0) fetch(other, start - STEPS);
            commit_copies();
            if ((start + STEPS) % FLUSH_INTERVAL == 0) flush();
            if (start < 0 || start == end) continue;

            if (start == 0) {
                // What comes before step 0 is the initial state.
                const Accumulator initial = work.load_state(a.state);
                store_half(chunk.before.tile(0), to_fragment<T>(work.length > 0 ? initial : Accumulator{}));
                sync_block();
            }
            walk(chunk, start);
            if constexpr (!GEMM_DWEIGHT) {
                sync_warp();
                add_weight_gradients(chunk);
            }
        }
        work.store_state(g);
    }
};

template <int GATES, int STEPS, bool GEMM_DWEIGHT, class T>
KERNEL void rnn_tiles_backward(const RnnArguments& a, BackwardShared<GATES, STEPS, GEMM_DWEIGHT, T>& shared) {
    FOR_EACH_BLOCK(item, ceil_div<i64>(a.sequences.count, SEQUENCES) * a.heads) {
        Backward<GATES, STEPS, GEMM_DWEIGHT, T>(a, shared, item).run();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
