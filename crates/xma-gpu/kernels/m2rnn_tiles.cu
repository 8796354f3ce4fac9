// M2RNN on the matrix cores, for 16-bit inputs and up to 64 columns; m2rnn.cuh has the formulas.
//
// Each wave keeps 16 rows of the state in registers, as WIDE tiles. One step's result is the next one's operand, so the
// chain of steps passes through no memory and no barrier. The waves meet once in CHUNK steps, to fetch inputs and to
// add up their outputs.
#include "m2rnn.cuh"
#include "reduce.cuh"

namespace xma {

constexpr int CHUNK = 16, BAND_ROWS = WAVES * TILE;

// Calls body(tile, element, place in the band) for this lane's elements of the state.
template <int WIDE, class Body> DEVICE void each_element(int rows, int columns, int first_row, Body body) {
    UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int e = 0; e < PER_LANE; e++) {
        const int row = first_row + tile_row(e), column = j * TILE + tile_column(e);
        if (row < rows && column < columns) body(j, e, row * columns + column);
    }
}

template <int WIDE> DEVICE void load_state(Sums (&h)[WIDE], const AnyFloats& from, i64 start, const M2RnnInputs& in, const Band& band) {
    UNROLL for (int j = 0; j < WIDE; j++) h[j] = {};
    if (!from.address) return;
    from.with([&](auto* data) {
        each_element<WIDE>(band.rows, in.value, wave() * TILE, [&](int j, int e, int place) { h[j].v[e] = widen((data + start)[place]); });
    });
}

template <int WIDE> DEVICE void store_state(const Sums (&h)[WIDE], const AnyFloats& to, i64 start, const M2RnnInputs& in, const Band& band) {
    if (!to.address) return;
    to.with([&](auto* data) {
        each_element<WIDE>(band.rows, in.value, wave() * TILE, [&](int j, int e, int place) { AnyFloats::put(data + start + place, h[j].v[e]); });
    });
}

template <class T, int WIDE> struct SharedWeight {
    static constexpr int COLUMNS = WIDE * TILE, STRIDE = COLUMNS + 8;
    alignas(16) T v[COLUMNS * STRIDE];

    // Ends with a barrier.
    DEVICE void fetch(const M2RnnInputs& in, const Band& band) {
        const i64 start = divide(band.head, in.weight_readers) * in.value * in.value;
        for (int place = thread(); place < COLUMNS * COLUMNS; place += THREADS) {
            const int row = place / COLUMNS, column = place % COLUMNS;
            const bool inside = row < in.value && column < in.value;
            v[row * STRIDE + column] = narrow<T>(inside ? in.weight.get(start + row * in.value + column) : 0);
        }
        sync_block();
    }
};

// The right side of x W, or with BACK of x Wᵀ. HELD keeps its tiles in registers.
template <class T, int WIDE, bool BACK, bool HELD> struct Weight {
    const SharedWeight<T, WIDE>& shared;
    Operand<T> held[HELD ? WIDE : 1][HELD ? WIDE : 1];

    DEVICE Operand<T> load_tile(int from, int to) const {
        constexpr int STRIDE = SharedWeight<T, WIDE>::STRIDE;
        return load_operand<RIGHT, !BACK>(shared.v + (BACK ? to * STRIDE + from : from * STRIDE + to) * TILE, STRIDE);
    }

    DEVICE Weight(const SharedWeight<T, WIDE>& shared) : shared(shared) {
        if constexpr (HELD) UNROLL for (int i = 0; i < WIDE; i++) UNROLL for (int j = 0; j < WIDE; j++) held[i][j] = load_tile(i, j);
    }

    // Adds tile `to` of the product.
    DEVICE void apply(Sums& sums, const Operand<T> (&x)[WIDE], int to) const {
        UNROLL for (int from = 0; from < WIDE; from++) {
            if constexpr (HELD) multiply_add(sums, x[from], held[from][to]);
            else multiply_add(sums, x[from], load_tile(from, to));
        }
    }
};

// One step's k, v and f, as a wave's registers hold them.
template <class T, int WIDE> struct Step {
    Factor<T> k, v[WIDE];
    float f;

    template <class Buffer> static DEVICE Step at(const Buffer& steps, int t) {
        Step step;
        step.k = load_factor<LEFT>(steps.k[t] + wave() * TILE), step.f = steps.forget[t];
        UNROLL for (int j = 0; j < WIDE; j++) step.v[j] = load_factor<RIGHT>(steps.v[t] + j * TILE);
        return step;
    }

    // Tile j of z.
    template <class W> DEVICE Sums candidate(const Operand<T> (&h)[WIDE], const W& weight, int j) const {
        Sums z = {};
        add_outer_product(z, k, v[j]);
        weight.apply(z, h, j);
        UNROLL for (int e = 0; e < PER_LANE; e++) z.v[e] = rough_tanh(z.v[e]);
        return z;
    }
};

// The state, and its copy in 16 bits.
template <class T, int WIDE> struct State {
    Sums h[WIDE];
    Operand<T> rounded[WIDE];

    DEVICE void round() { UNROLL for (int j = 0; j < WIDE; j++) rounded[j] = to_operand<T>(h[j]); }

    template <class W> DEVICE void advance(const W& weight, const Step<T, WIDE>& step) {
        UNROLL for (int j = 0; j < WIDE; j++) {
            const Sums z = step.candidate(rounded, weight, j);
            UNROLL for (int e = 0; e < PER_LANE; e++) h[j].v[e] = fmaf(1 - step.f, z.v[e], step.f * h[j].v[e]);
        }
        round();
    }
};

// Calls body(t, fetch(t)) for each step. The compiler will not move a load from shared memory above a store to it, so
// AT_ONCE steps are fetched before the first of them runs; their arithmetic can then overlap too.
template <int AT_ONCE, class Fetch, class Body> DEVICE void each_step(int count, Fetch fetch, Body body) {
    int t = 0;
    if constexpr (AT_ONCE > 1) {
        NO_UNROLL for (; t + AT_ONCE <= count; t += AT_ONCE) {
            decltype(fetch(0)) fetched[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) fetched[i] = fetch(t + i);
            UNROLL for (int i = 0; i < AT_ONCE; i++) body(t + i, fetched[i]);
        }
    }
    NO_UNROLL for (; t < count; t++) body(t, fetch(t));
}

// Each wave's share of a sum over rows, for each step of a chunk.
template <int COLUMNS> struct WaveSums {
    alignas(16) float v[WAVES][CHUNK][COLUMNS];

    DEVICE void put(int t, int j, const Column& sums) {
        if (holds_column()) v[wave()][t][j * TILE + column_row()] = column_value(sums);
    }

    DEVICE void write(const Tokens& out, i64 first, int count, int columns) const {
        for (int piece = thread(); piece < count * (COLUMNS / 4); piece += THREADS) {
            const int t = piece / (COLUMNS / 4), column = piece % (COLUMNS / 4) * 4;
            Floats<4> total = {};
            UNROLL for (int w = 0; w < WAVES; w++) {
                const Floats<4> share = load_floats<4, true>(&v[w][t][column], 4);
                UNROLL for (int i = 0; i < 4; i++) total.v[i] += share.v[i];
            }
            out.data.store(first + t * out.token_stride + column, total, columns - column);
        }
    }
};

template <int WIDE, class T> DEVICE void m2rnn_tiles_forward(const M2RnnForwardArguments& a) {
    constexpr int COLUMNS = WIDE * TILE;
    using Fetcher = StepFetcher<T, CHUNK, BAND_ROWS, COLUMNS, false>;
    struct Shared {
        SharedWeight<T, WIDE> weight;
        typename Fetcher::Buffer steps[2];
        WaveSums<COLUMNS> y[2];
    };
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host has not asked for enough shared memory");
    Shared& shared = *shared_memory<Shared>();
    const M2RnnInputs& in = a.in;

    FOR_EACH_BAND(item, in) {
        const Band band(in, item, BAND_ROWS);
        const i64 length = band.sequence.length, y_index = a.y.index(band.sequence, band.head_band);
        Fetcher fetcher(in, in.v, band);
        if (length > 0) fetcher.start(shared.steps[0], 0);
        State<T, WIDE> state;
        load_state(state.h, a.state, band.state, in, band);
        state.round();
        shared.weight.fetch(in, band);
        const Weight<T, WIDE, false, true> weight(shared.weight);
        fetcher.finish(shared.steps[0]);

        for (i64 start = 0; start < length; start += CHUNK) {
            const int side = start / CHUNK % 2, count = lesser<i64>(CHUNK, length - start);
            const auto& steps = shared.steps[side];
            if (start + CHUNK < length) fetcher.start(shared.steps[1 - side], start + CHUNK);
            if (in.checkpoints && start % CHECKPOINT_INTERVAL == 0) store_state(state.h, band.checkpoint_at(in, start), 0, in, band);
            struct Fetched { Step<T, WIDE> step; Vector<T> q; };
            const auto fetch = [&](int t) { return Fetched{Step<T, WIDE>::at(steps, t), load_vector(steps.q[t] + wave() * TILE)}; };
            each_step<WIDE == 1 ? 4 : 2>(count, fetch, [&](int t, const Fetched& now) {
                state.advance(weight, now.step);
                UNROLL for (int j = 0; j < WIDE; j++) {
                    Column y = {};
                    multiply_add(y, transposed(state.rounded[j]), now.q);
                    shared.y[side].put(t, j, y);
                }
            });
            fetcher.finish(shared.steps[1 - side]);
            shared.y[side].write(a.y, y_index + start * a.y.token_stride, count, in.value);
        }
        store_state(state.h, a.final_state, band.state, in, band);
        sync_block();
    }
}

// A checkpoint's interval is two chunks. For each chunk, last first, the states are recomputed into shared memory in
// 16 bits, which is how the products take them, and then walked in reverse.
template <int WIDE, class T> DEVICE void m2rnn_tiles_backward(const M2RnnBackwardArguments& a) {
    static_assert(CHECKPOINT_INTERVAL == 2 * CHUNK, "an interval is fetched at once and recomputed in two halves");
    // The matrix cores round their sums toward zero, so a long one is moved out to memory now and then.
    constexpr int COLUMNS = WIDE * TILE, FLUSH_INTERVAL = 1024;
    constexpr int RECOMPUTED_AT_ONCE = WIDE <= 2 ? 4 : 1, WALKED_AT_ONCE = WIDE == 1 ? 2 : 1;
    using Fetcher = StepFetcher<T, CHUNK, BAND_ROWS, COLUMNS, true>;
    struct Shared {
        SharedWeight<T, WIDE> weight;
        typename Fetcher::Buffer steps[3];
        WaveSums<COLUMNS> dv;
        alignas(16) float dq[CHUNK][BAND_ROWS], dk[CHUNK][BAND_ROWS], dforget[CHUNK][THREADS / 2];
        // Each thread's own, so it needs no barrier.
        Operand<T> history[CHUNK][WIDE][THREADS];
    };
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host has not asked for enough shared memory");
    Shared& shared = *shared_memory<Shared>();
    const M2RnnInputs& in = a.in;

    FOR_EACH_BAND(item, in) {
        const Band band(in, item, BAND_ROWS);
        const i64 length = band.sequence.length, chunks = ceil_div<i64>(length, CHUNK);
        Fetcher fetcher(in, a.dy, band);
        Sums g[WIDE], dweight[WIDE][WIDE] = {};
        load_state(g, a.dfinal_state, band.state, in, band);
        shared.weight.fetch(in, band);
        const Weight<T, WIDE, false, WIDE <= 2> weight(shared.weight);
        const Weight<T, WIDE, true, WIDE <= 2> weight_back(shared.weight);

        const i64 dq_index = a.dq.index(band.sequence, band.head) + band.first_row;
        const i64 dk_index = a.dk.index(band.sequence, band.head) + band.first_row;
        const i64 dv_index = a.dv.index(band.sequence, band.head_band), dforget_index = a.dforget.index(band.sequence, band.head_band);
        float* dweight_part = a.dweight_parts + (band.head_sequence_band * WAVES + wave()) * in.value * in.value;
        bool flushed = false;
        const auto flush = [&] {
            UNROLL for (int i = 0; i < WIDE; i++) {
                each_element<WIDE>(in.value, in.value, i * TILE, [&](int j, int e, int place) {
                    dweight_part[place] = (flushed ? dweight_part[place] : 0) + dweight[i][j].v[e];
                });
                UNROLL for (int j = 0; j < WIDE; j++) dweight[i][j] = {};
            }
            flushed = true;
        };

        // Chunk c lives in buffer c % 3, and is fetched two chunks ahead of its turn.
        NO_UNROLL for (i64 chunk = chunks - 1; chunk >= greater<i64>(chunks - 2, 0); chunk--) {
            fetcher.start(shared.steps[chunk % 3], chunk * CHUNK);
            fetcher.finish(shared.steps[chunk % 3]);
        }
        State<T, WIDE> state;
        if (chunks > 0) load_state(state.h, band.checkpoint_at(in, (chunks - 1) * CHUNK), 0, in, band);
        int slot = (chunks + 2) % 3;
        for (i64 start = (chunks - 1) * CHUNK; start >= 0; start -= CHUNK, slot = (slot + 2) % 3) {
            const int count = lesser<i64>(CHUNK, length - start);
            const auto& steps = shared.steps[slot];
            auto& incoming = shared.steps[(slot + 1) % 3];
            if (start >= 2 * CHUNK) fetcher.start(incoming, start - 2 * CHUNK);

            state.round();
            using Now = Step<T, WIDE>;
            if (start % CHECKPOINT_INTERVAL != 0) {
                const auto fetch = [&](int t) { return Now::at(shared.steps[(slot + 2) % 3], t); };
                each_step<RECOMPUTED_AT_ONCE>(CHUNK, fetch, [&](int, const Now& now) { state.advance(weight, now); });
            }
            each_step<RECOMPUTED_AT_ONCE>(count, [&](int t) { return Now::at(steps, t); }, [&](int t, const Now& now) {
                UNROLL for (int j = 0; j < WIDE; j++) shared.history[t][j][thread()] = state.rounded[j];
                state.advance(weight, now);
            });
            // The next chunk's checkpoint arrives during the walk, where there are registers to spare.
            const auto load_next = [&] { if (start > 0) load_state(state.h, band.checkpoint_at(in, start - CHUNK), 0, in, band); };
            if constexpr (WIDE <= 2) load_next();

            Operand<T>(&h)[WIDE] = state.rounded;
            struct Fetched {
                Now step;
                Factor<T> q, dy[WIDE];
                Vector<T> k_vector, v_vector[WIDE], dy_vector[WIDE];
                Operand<T> before[WIDE];
            };
            const auto fetch = [&](int back) {
                const int t = count - 1 - back;
                Fetched now;
                now.step = Now::at(steps, t);
                now.q = load_factor<LEFT>(steps.q[t] + wave() * TILE), now.k_vector = load_vector(steps.k[t] + wave() * TILE);
                UNROLL for (int j = 0; j < WIDE; j++) {
                    now.dy[j] = load_factor<RIGHT>(steps.dy[t] + j * TILE), now.dy_vector[j] = load_vector(steps.dy[t] + j * TILE);
                    now.v_vector[j] = load_vector(steps.v[t] + j * TILE), now.before[j] = shared.history[t][j][thread()];
                }
                return now;
            };
            each_step<WALKED_AT_ONCE>(count, fetch, [&](int back, const Fetched& now) {
                const int t = count - 1 - back;
                Column dq = {}, dk = {};
                UNROLL for (int j = 0; j < WIDE; j++) {
                    multiply_add(dq, h[j], now.dy_vector[j]);
                    h[j] = now.before[j];
                }

                Operand<T> p[WIDE];
                float dforget = 0;
                UNROLL for (int j = 0; j < WIDE; j++) {
                    const Sums z = now.step.candidate(h, weight, j), before = to_sums(h[j]);
                    Sums through;
                    add_outer_product(g[j], now.q, now.dy[j]);
                    UNROLL for (int e = 0; e < PER_LANE; e++) {
                        const float whole = clamp_magnitude(g[j].v[e], a.limit), rest = whole * (1 - now.step.f);
                        dforget = fmaf(whole, before.v[e] - z.v[e], dforget);
                        through.v[e] = fmaf(-z.v[e], z.v[e], 1) * rest;
                        g[j].v[e] = whole * now.step.f;
                    }
                    p[j] = to_operand<T>(through);
                    multiply_add(dk, p[j], now.v_vector[j]);
                }
                UNROLL for (int j = 0; j < WIDE; j++) weight_back.apply(g[j], p, j);

                UNROLL for (int j = 0; j < WIDE; j++) {
                    p[j] = transposed(p[j]);
                    Column dv = {};
                    multiply_add(dv, p[j], now.k_vector);
                    shared.dv.put(t, j, dv);
                }
                UNROLL for (int i = 0; i < WIDE; i++) {
                    const Operand<T> columns = transposed(h[i]);
                    UNROLL for (int j = 0; j < WIDE; j++) multiply_add(dweight[i][j], columns, p[j]);
                }
                dforget = sum_over<2>(dforget);
                if (thread() % 2 == 0) shared.dforget[t][thread() / 2] = dforget;
                if (holds_column()) shared.dq[t][wave() * TILE + column_row()] = column_value(dq);
                if (holds_column()) shared.dk[t][wave() * TILE + column_row()] = column_value(dk);
            });
            if constexpr (WIDE > 2) load_next();
            if (start % FLUSH_INTERVAL == 0 && start > 0) flush();

            fetcher.finish(incoming);
            shared.dv.write(a.dv, dv_index + start * a.dv.token_stride, count, in.value);
            for (int piece = thread(); piece < count * (BAND_ROWS / 4); piece += THREADS) {
                const int t = piece / (BAND_ROWS / 4), row = piece % (BAND_ROWS / 4) * 4;
                a.dq.data.store(dq_index + (start + t) * a.dq.token_stride + row, load_floats<4, true>(&shared.dq[t][row], 4), band.rows - row);
                a.dk.data.store(dk_index + (start + t) * a.dk.token_stride + row, load_floats<4, true>(&shared.dk[t][row], 4), band.rows - row);
            }
            constexpr int SHARERS = THREADS / CHUNK;
            const int t = thread() / SHARERS;
            float total = 0;
            UNROLL for (int i = 0; i < CHUNK / 2; i++) total += shared.dforget[t][thread() % SHARERS * (CHUNK / 2) + i];
            total = sum_over<SHARERS>(total);
            if (thread() % SHARERS == 0 && t < count) a.dforget.data.set(dforget_index + (start + t) * a.dforget.token_stride, total);
            sync_block();
        }
        flush();
        store_state(g, a.dstate, band.state, in, band);
        sync_block();
    }
}

}  // namespace xma

#include "entry.cuh"
