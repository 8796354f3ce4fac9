// RNN and GRU on the matrix cores, for 16-bit inputs; rnn.cuh has the formulas.
//
// A block takes one head of eight sequences, and each warp 16 of its columns. The chain of steps works on half tiles,
// which halves its load on the tanh unit. Backward's work off the chain takes two steps as one whole tile.
// Results replace their inputs in shared memory, which is also how the warps pass them to each other.
#include "recurrent/rnn.cuh"
#include "recurrent/chunk_loader.cuh"
#include "recurrent/square_weight.cuh"

namespace xma {

constexpr int SEQUENCES = 8;
constexpr int WIDE = WARPS;
constexpr int COLUMNS = WIDE * TILE;

// A chunk of one per-token tensor.
template <class T, int STEPS> struct StepTiles {
    Swizzled<T, STEPS * SEQUENCES, COLUMNS> rows;

    DEVICE auto tile(int t, int j = warp()) const { return rows.tile(t * SEQUENCES, j * TILE); }

    // Stores this warp's columns of step t, and returns all the columns. A lone warp stores only what it is to KEEP.
    template <bool KEEP = true> DEVICE void share(int t, const Accumulator& mine, Fragment<T> (&row)[WIDE]) {
        row[0] = to_fragment<T>(twinned(mine));
        if (KEEP || WIDE > 1) store_half(tile(t), row[0]);
        if constexpr (WIDE > 1) {
            sync_block();
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                row[j] = load_half(tile(t, j));
            }
        }
    }
};

// A block's work. A thread moves one piece of one sequence's rows, and computes on another sequence's.
template <class T, int STEPS> struct Batch {
    const RnnArguments& a;
    i64 head;
    i64 part;
    i64 longest = 0;
    i64 state_index;
    i64 length;
    bool exists;
    Sequence moved;
    ChunkLoader<T, STEPS, COLUMNS, SEQUENCES> loader;

    DEVICE Batch(const RnnArguments& a, i64 item) : a(a), loader(thread()) {
        const i64 group = divide(item, a.heads);
        const i64 first = group * SEQUENCES;
        const i64 index = first + tile_row(0) % SEQUENCES;
        const auto sequence = [&](i64 at) { return at < a.sequences.count ? a.sequences[at] : Sequence{}; };
        head = item - group * a.heads;
        part = head * ceil_div<i64>(a.sequences.count, SEQUENCES) + group;
        for (int row = 0; row < SEQUENCES; row++) {
            longest = greater(longest, sequence(first + row).length);
        }
        exists = index < a.sequences.count;
        length = sequence(index).length;
        state_index = (index * a.heads + head) * a.size;
        moved = sequence(first + loader.sequence());
    }

    DEVICE const SharedWeight<T, WIDE>& fetch_weight(SharedWeight<T, WIDE>& to, int gate) const {
        to.fetch(a.gates[gate].weight, divide(head, a.gates[gate].weight_readers), a.size);
        return to;
    }

    DEVICE Accumulator load_state(const AnyFloats& from) const {
        Accumulator state = {};
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const int at = fresh_thread() / WARP * TILE + tile_column(e);
            if (from.address && exists && at < a.size) state.v[e] = (from + state_index).get(at);
        }
        return twinned(state);
    }

    DEVICE void store_state(const Accumulator& state) const {
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const int at = fresh_thread() / WARP * TILE + tile_column(e);
            if (a.new_state.address && exists && at < a.size && tile_row(e) < SEQUENCES) {
                (a.new_state + state_index).set(at, state.v[e]);
            }
        }
    }

    // How many of the STEPS from `start` on a sequence of this length has.
    static DEVICE int steps_within(i64 length, i64 start) {
        return lesser<i64>(greater<i64>(length - start, 0), STEPS);
    }

    // The index of this thread's first piece of a tensor, in the first chunk.
    DEVICE i64 piece_of(const Tokens& tokens) const {
        return tokens.index(moved, head) + loader.offset(tokens.token_stride);
    }

    // Starts fetching the chunk from step `start` on. With a `lag` of 1, each step gets the row of the one before it.
    DEVICE void fetch(StepTiles<T, STEPS>& to, const Tokens& from, i64 piece, i64 start, int lag = 0) const {
        const T* source = (const T*)from.data.address + piece + (start - lag) * from.token_stride;
        loader.fetch(to.rows, source, from.step(), steps_within(moved.length, start), a.size, lag > 0 && start == 0);
    }

    DEVICE void write(const StepTiles<T, STEPS>& from, const Tokens& to, i64 piece, i64 start) const {
        loader.write(from.rows, to.data, piece + start * to.token_stride, to.step(), steps_within(moved.length, start),
                     a.size);
    }
};

// This warp's tile column of W, or with BACK of Wᵀ. Unless it is HELD in registers, it must stay in shared memory.
template <class T, bool BACK = false, bool HELD = true> struct WeightColumn {
    Fragment<T> held[HELD ? WIDE : 1];
    const SharedWeight<T, WIDE>* shared;

    DEVICE void take(const SharedWeight<T, WIDE>& weight) {
        shared = &weight;
        if constexpr (HELD) {
            UNROLL
            for (int from = 0; from < WIDE; from++) {
                held[from] = weight.tile(from, warp(), BACK);
            }
        }
    }

    // sums + row · W. Two sums side by side shorten the chain.
    DEVICE Accumulator after(const Fragment<T> (&row)[WIDE], Accumulator sums) const {
        Accumulator other = {};
        UNROLL
        for (int from = 0; from < WIDE; from++) {
            multiply_add(WIDE > 2 && from % 2 ? other : sums, row[from],
                         HELD ? held[HELD ? from : 0] : shared->tile(from, warp(), BACK));
        }
        if (WIDE > 2) {
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                sums.v[e] += other.v[e];
            }
        }
        return sums;
    }
};

template <class Element> DEVICE Accumulator elementwise(Element element) {
    Accumulator sums;
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        sums.v[e] = element(e);
    }
    return sums;
}

DEVICE float logistic(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

template <int GATES, int STEPS, class T> struct ForwardShared {
    StepTiles<T, STEPS> x[2][GATES];
    SharedWeight<T, WIDE> weight;
};

template <int GATES, int STEPS, class T>
KERNEL void rnn_tiles_forward(const RnnArguments& a, ForwardShared<GATES, STEPS, T>& shared) {

    FOR_EACH_BLOCK(item, ceil_div<i64>(a.sequences.count, SEQUENCES) * a.heads) {
        const Batch<T, STEPS> batch(a, item);
        const i64 y_piece = batch.piece_of(a.y);
        i64 x_pieces[GATES];
        WeightColumn<T> weights[GATES];
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            x_pieces[gate] = batch.piece_of(a.gates[gate].x);
            weights[gate].take(batch.fetch_weight(shared.weight, gate));
        }
        Accumulator h = batch.load_state(a.state);
        Accumulator last = h;
        Fragment<T> row[WIDE];
        shared.x[1][0].template share<false>(0, h, row);

        // The first turn only fetches, and the last only writes.
        int side = 1;
        for (i64 start = -STEPS; start < batch.longest + STEPS; start += STEPS, side ^= 1) {
            await_copies<0>();
            sync_block();
            if (start > 0) batch.write(shared.x[side ^ 1][CANDIDATE], a.y, y_piece, start - STEPS);
            if (start + STEPS < batch.longest) {
                UNROLL
                for (int gate = 0; gate < GATES; gate++) {
                    batch.fetch(shared.x[side ^ 1][gate], a.gates[gate].x, x_pieces[gate], start + STEPS);
                }
            }
            commit_copies();
            if (start < 0 || start >= batch.longest) continue;

            auto& x = shared.x[side];
            const int count = batch.steps_within(batch.longest, start);
            const int mine = batch.steps_within(batch.length, start);
            // The compiler will not move a load from shared memory above a store, so each step is loaded a turn ahead.
            Fragment<T> next[GATES];
            const auto load_step = [&](int t) {
                UNROLL
                for (int gate = 0; gate < GATES; gate++) {
                    next[gate] = load_half(x[gate].tile(t));
                }
            };
            load_step(0);
            sync_warp();
            constexpr int AT_ONCE = GATES == 1 ? 4 : 2;
            NO_UNROLL
            for (int first = 0; first < count; first += AT_ONCE) {
                UNROLL
                for (int i = 0; i < AT_ONCE; i++) {
                    const int t = first + i;
                    Accumulator sums[GATES];
                    UNROLL
                    for (int gate = 0; gate < GATES; gate++) {
                        sums[gate] = to_accumulator(next[gate]);
                    }
                    load_step(i + 1 < AT_ONCE ? t + 1 : lesser(t + 1, STEPS - 1));
                    if constexpr (GATES == 3) {
                        const Accumulator reset = weights[RESET].after(row, sums[RESET]);
                        const Accumulator forget = weights[FORGET].after(row, sums[FORGET]);
                        x[RESET].template share<false>(
                            t, elementwise([&](int e) { return logistic(reset.v[e]) * h.v[e]; }), row);
                        const Accumulator z = weights[CANDIDATE].after(row, sums[CANDIDATE]);
                        h = twinned(elementwise([&](int e) {
                            const float f = logistic(forget.v[e]);
                            return fmaf(1 - f, rough_tanh(z.v[e]), f * h.v[e]);
                        }));
                    } else {
                        const Accumulator z = weights[CANDIDATE].after(row, sums[CANDIDATE]);
                        h = twinned(elementwise([&](int e) { return rough_tanh(z.v[e]); }));
                    }
                    if (WIDE == 1) sync_warp();
                    x[CANDIDATE].share(t, h, row);
                    last = twinned(elementwise([&](int e) { return t < mine ? h.v[e] : last.v[e]; }));
                }
            }
        }
        batch.store_state(last);
    }
}

// What the chain needs of two steps. Past the end of a sequence, f is 1 and the slopes are 0.
struct Slopes {
    Accumulator dy, candidate, f, r, forget, reset;
};

template <int GATES, int STEPS, bool LEAVES_SIDES, class T> struct BackwardShared {
    // Gradients that would crowd the weights out of the registers wait in shared memory between chunks.
    static constexpr bool HELD = !LEAVES_SIDES;
    static constexpr bool PARKS = !LEAVES_SIDES && GATES * WIDE > 6;

    struct Chunk {
        // `before` is the y before each step. The reset gate's product with it takes the place of dy.
        StepTiles<T, STEPS> x[GATES], dy, before;

        DEVICE StepTiles<T, STEPS>& input_of(int gate) { return GATES == 3 && gate == CANDIDATE ? dy : before; }
    };

    Chunk chunks[2];
    SharedWeight<T, WIDE> weights[HELD ? 1 : GATES];
    Accumulator parked[PARKS ? GATES * WIDE : 1][PARKS ? THREADS : 1];
    // Each thread's place in each tensor, which it needs once in a chunk.
    i64 indices[2 * GATES + 2][THREADS];
};

// LEAVES_SIDES is for heads whose weights' gradients do not fit in registers.
template <int GATES, int STEPS, bool LEAVES_SIDES, class T>
KERNEL void rnn_tiles_backward(const RnnArguments& a, BackwardShared<GATES, STEPS, LEAVES_SIDES, T>& shared) {
    using Shared = BackwardShared<GATES, STEPS, LEAVES_SIDES, T>;
    using Chunk = typename Shared::Chunk;
    constexpr bool HELD = Shared::HELD;
    constexpr bool PARKS = Shared::PARKS;
    constexpr int PAIRS_AT_ONCE = lesser(STEPS / 2, (GATES == 1 ? 2 : 1) * (WIDE == 1 ? 2 : 1));

    FOR_EACH_BLOCK(item, ceil_div<i64>(a.sequences.count, SEQUENCES) * a.heads) {
        const Batch<T, STEPS> batch(a, item);
        enum { X = 0, DX = GATES, Y = 2 * GATES, DY };
        const auto piece = [&](int which) { return shared.indices[which][fresh_thread()]; };
        shared.indices[Y][thread()] = batch.piece_of(a.y);
        shared.indices[DY][thread()] = batch.piece_of(a.dy);
        WeightColumn<T, false, HELD> weights[GATES];
        WeightColumn<T, true> back[GATES];
        WeightGradient<WIDE> dweight[GATES];
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            shared.indices[X + gate][thread()] = batch.piece_of(a.gates[gate].x);
            shared.indices[DX + gate][thread()] = batch.piece_of(a.gates[gate].dx);
            const SharedWeight<T, WIDE>& weight = batch.fetch_weight(shared.weights[HELD ? 0 : gate], gate);
            weights[gate].take(weight);
            back[gate].take(weight);
        }
        Accumulator g = batch.load_state(a.dfinal_state);
        const auto with_dweight = [&](int gate, auto body) {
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
        };
        if constexpr (PARKS) {
            for (int i = 0; i < GATES * WIDE; i++) {
                shared.parked[i][thread()] = {};
            }
        }
        bool flushed = false;
        const auto flush = [&] {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                float* parts = a.gates[gate].dweight_parts;
                if (!LEAVES_SIDES && parts) {
                    with_dweight(gate, [&](auto& sums) {
                        sums.flush(parts + batch.part * a.size * a.size, a.size, warp(), flushed);
                    });
                }
            }
            flushed = true;
        };

        const auto recompute = [&](Chunk& chunk, int t, int mine) {
            Fragment<T> row[WIDE];
            const auto load_row = [&](StepTiles<T, STEPS>& tiles) {
                UNROLL
                for (int j = 0; j < WIDE; j++) {
                    row[j] = load_fragment<LEFT, false>(tiles.tile(t, j));
                }
            };
            const auto own = [&](StepTiles<T, STEPS>& tiles) {
                return to_accumulator(load_fragment<LEFT, false>(tiles.tile(t)));
            };
            const auto is_live = [&](int e) { return t + tile_row(e) / SEQUENCES < mine; };
            Slopes slopes = {own(chunk.dy)};
            Accumulator h = {};
            Accumulator forget = {};
            load_row(chunk.before);
            if constexpr (GATES == 3) {
                const Accumulator reset = weights[RESET].after(row, own(chunk.x[RESET]));
                h = own(chunk.before);
                forget = weights[FORGET].after(row, own(chunk.x[FORGET]));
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
            const Accumulator z = weights[CANDIDATE].after(row, own(chunk.x[CANDIDATE]));
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                // The slope comes from the exponential, since an approximate tanh near ±1 has lost it.
                const Activated f = GATES == 3 ? sigmoid(forget.v[e]) : Activated{0, 0};
                slopes.f.v[e] = is_live(e) ? f.value : 1;
                slopes.candidate.v[e] = (is_live(e) ? 4 - 4 * f.value : 0) * sigmoid(2 * z.v[e]).slope;
                slopes.forget.v[e] = is_live(e) ? (h.v[e] - rough_tanh(z.v[e])) * f.slope : 0;
            }
            return slopes;
        };

        const auto step_back = [&](Chunk& chunk, int t, int which, const Slopes& slopes, float limit) {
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
            chunk.x[CANDIDATE].share(t, times(whole, candidate), row);
            if constexpr (GATES == 3) {
                if constexpr (WIDE > 1) {
                    UNROLL
                    for (int j = 0; j < WIDE; j++) {
                        other[j] = load_half(chunk.x[FORGET].tile(t, j));
                    }
                }
                const Accumulator u = back[CANDIDATE].after(row, {});
                const Accumulator r = half_of(slopes.r, which);
                const Accumulator kept = back[FORGET].after(other, times(whole, f));
                chunk.x[RESET].share(t, times(u, half_of(slopes.reset, which)), row);
                g = twinned(
                    back[RESET].after(row, elementwise([&](int e) { return fmaf(u.v[e], r.v[e], kept.v[e]); })));
            } else {
                g = twinned(
                    back[CANDIDATE].after(row, elementwise([&](int e) { return f.v[e] != 0 ? whole.v[e] : 0; })));
            }
        };

        // The first turn only fetches, and the last only writes and flushes.
        const i64 end = ceil_div<i64>(batch.longest, STEPS) * STEPS;
        int side = 0;
        for (i64 start = end; start >= -STEPS; start -= STEPS, side ^= 1) {
            Chunk& chunk = shared.chunks[side];
            Chunk& other = shared.chunks[side ^ 1];
            await_copies<0>();
            sync_block();
            if (start + STEPS < end) {
                UNROLL
                for (int gate = 0; gate < GATES; gate++) {
                    batch.write(other.x[gate], a.gates[gate].dx, piece(DX + gate), start + STEPS);
                    if (!LEAVES_SIDES || !a.gates[gate].slopes.data.address) continue;
                    batch.write(other.x[gate], a.gates[gate].slopes, batch.piece_of(a.gates[gate].slopes),
                                start + STEPS);
                    batch.write(other.input_of(gate), a.gates[gate].inputs, batch.piece_of(a.gates[gate].inputs),
                                start + STEPS);
                }
            }
            if (start > 0) {
                UNROLL
                for (int gate = 0; gate < GATES; gate++) {
                    batch.fetch(other.x[gate], a.gates[gate].x, piece(X + gate), start - STEPS);
                }
                batch.fetch(other.dy, a.dy, piece(DY), start - STEPS);
                batch.fetch(other.before, a.y, piece(Y), start - STEPS, 1);
            }
            commit_copies();
            if ((start + STEPS) % FLUSH_INTERVAL == 0) flush();
            if (start < 0 || start == end) continue;
            if (start == 0) {
                const Accumulator initial = batch.load_state(a.state);
                store_half(chunk.before.tile(0), to_fragment<T>(batch.length > 0 ? initial : Accumulator{}));
                sync_block();
            }

            const int count = batch.steps_within(batch.longest, start);
            const int mine = batch.steps_within(batch.length, start);
            NO_UNROLL
            for (int first = (count - 1) / (2 * PAIRS_AT_ONCE) * 2 * PAIRS_AT_ONCE; first >= 0;
                 first -= 2 * PAIRS_AT_ONCE) {
                Slopes slopes[PAIRS_AT_ONCE];
                UNROLL
                for (int pair = PAIRS_AT_ONCE - 1; pair >= 0; pair--) {
                    slopes[pair] = recompute(chunk, first + 2 * pair, mine);
                }
                sync_warp();
                UNROLL
                for (int t = 2 * PAIRS_AT_ONCE - 1; t >= 0; t--) {
                    step_back(chunk, first + t, t % 2, slopes[t / 2], first + t < mine ? a.limit : infinity());
                }
            }

            if constexpr (!LEAVES_SIDES) {
                sync_warp();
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
                    with_dweight(FORGET,
                                 [&](auto&) { with_dweight(RESET, [&](auto&) { add_products(FORGET, RESET); }); });
                }
            }
        }
        batch.store_state(g);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
