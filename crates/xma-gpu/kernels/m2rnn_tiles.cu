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

// Tile j of z.
template <class T, int WIDE, class W> DEVICE Sums candidate(const Operand<T> (&h)[WIDE], const W& weight, const Factor<T>& k, const T* v, int j) {
    Sums z = {};
    add_outer_product(z, k, load_factor<RIGHT>(v + j * TILE));
    weight.apply(z, h, j);
    UNROLL for (int e = 0; e < PER_LANE; e++) z.v[e] = rough_tanh(z.v[e]);
    return z;
}

// The state, and its copy in 16 bits.
template <class T, int WIDE> struct State {
    Sums h[WIDE];
    Operand<T> rounded[WIDE];

    DEVICE void round() { UNROLL for (int j = 0; j < WIDE; j++) rounded[j] = to_operand<T>(h[j]); }

    template <class W, class Buffer> DEVICE void advance(const W& weight, const Buffer& steps, int t) {
        const Factor<T> k = load_factor<LEFT>(steps.k[t] + wave() * TILE);
        const float f = steps.forget[t];
        UNROLL for (int j = 0; j < WIDE; j++) {
            const Sums z = candidate(rounded, weight, k, steps.v[t], j);
            UNROLL for (int e = 0; e < PER_LANE; e++) h[j].v[e] = fmaf(1 - f, z.v[e], f * h[j].v[e]);
        }
        round();
    }
};

// Calls body(t) for the steps of a chunk. A whole chunk is unrolled, so that each step's loads rise above the one before.
template <int AT_ONCE, class Body> DEVICE void each_step(int count, Body body) {
    int t = 0;
    if constexpr (AT_ONCE > 1) {
        NO_UNROLL for (; t + AT_ONCE <= count; t += AT_ONCE) UNROLL for (int i = 0; i < AT_ONCE; i++) body(t + i);
    }
    NO_UNROLL for (; t < count; t++) body(t);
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
            each_step<WIDE == 1 ? 8 : 2>(count, [&](int t) {
                const Vector<T> q = load_vector(steps.q[t] + wave() * TILE);
                state.advance(weight, steps, t);
                UNROLL for (int j = 0; j < WIDE; j++) {
                    Column y = {};
                    multiply_add(y, transposed(state.rounded[j]), q);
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
template <int WIDE, class T, class DQ, class DK> DEVICE void m2rnn_tiles_backward(const M2RnnBackwardArguments& a) {
    static_assert(CHECKPOINT_INTERVAL == 2 * CHUNK, "an interval is fetched at once and recomputed in two halves");
    // The matrix cores round their sums toward zero, so a long one is moved out to memory now and then.
    constexpr int COLUMNS = WIDE * TILE, FLUSH_INTERVAL = 1024, AT_ONCE = WIDE == 1 ? 4 : 1;
    using Fetcher = StepFetcher<T, CHUNK, BAND_ROWS, COLUMNS, true>;
    struct Shared {
        SharedWeight<T, WIDE> weight;
        typename Fetcher::Buffer steps[3];
        WaveSums<COLUMNS> dv;
        alignas(16) float dforget[CHUNK][THREADS / 4];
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

        const int row = wave() * TILE + column_row();
        const bool has_row = holds_column() && row < band.rows;
        DQ* dq = a.dq.first<DQ>(band.sequence, band.head) + band.first_row + row;
        DK* dk = a.dk.first<DK>(band.sequence, band.head) + band.first_row + row;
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
            if (start % CHECKPOINT_INTERVAL != 0) {
                each_step<AT_ONCE>(CHUNK, [&](int t) { state.advance(weight, shared.steps[(slot + 2) % 3], t); });
            }
            each_step<AT_ONCE>(count, [&](int t) {
                UNROLL for (int j = 0; j < WIDE; j++) shared.history[t][j][thread()] = state.rounded[j];
                state.advance(weight, steps, t);
            });
            // The next chunk's checkpoint arrives during the walk, where there are registers to spare.
            const auto load_next = [&] { if (start > 0) load_state(state.h, band.checkpoint_at(in, start - CHUNK), 0, in, band); };
            if constexpr (WIDE <= 2) load_next();

            Operand<T>(&h)[WIDE] = state.rounded;
            DQ* dq_at = dq + (start + count) * a.dq.token_stride;
            DK* dk_at = dk + (start + count) * a.dk.token_stride;
            each_step<AT_ONCE>(count, [&](int back) {
                const int t = count - 1 - back;
                const Factor<T> q = load_factor<LEFT>(steps.q[t] + wave() * TILE), k = load_factor<LEFT>(steps.k[t] + wave() * TILE);
                const Vector<T> k_vector = load_vector(steps.k[t] + wave() * TILE);
                const float f = steps.forget[t];
                Column dq_sums = {}, dk_sums = {};
                UNROLL for (int j = 0; j < WIDE; j++) {
                    multiply_add(dq_sums, h[j], load_vector(steps.dy[t] + j * TILE));
                    h[j] = shared.history[t][j][thread()];
                }

                Operand<T> p[WIDE];
                float dforget = 0;
                UNROLL for (int j = 0; j < WIDE; j++) {
                    const Sums z = candidate(h, weight, k, steps.v[t], j), before = to_sums(h[j]);
                    Sums read = {}, through;
                    add_outer_product(read, q, load_factor<RIGHT>(steps.dy[t] + j * TILE));
                    UNROLL for (int e = 0; e < PER_LANE; e++) {
                        const float whole = clamp_magnitude(g[j].v[e] + read.v[e], a.limit), kept = whole * f, rest = whole - kept;
                        dforget = fmaf(whole, before.v[e] - z.v[e], dforget);
                        through.v[e] = fmaf(-z.v[e] * z.v[e], rest, rest);
                        g[j].v[e] = kept;
                    }
                    p[j] = to_operand<T>(through);
                    multiply_add(dk_sums, p[j], load_vector(steps.v[t] + j * TILE));
                }
                UNROLL for (int j = 0; j < WIDE; j++) weight_back.apply(g[j], p, j);

                UNROLL for (int j = 0; j < WIDE; j++) {
                    p[j] = transposed(p[j]);
                    Column dv = {};
                    multiply_add(dv, p[j], k_vector);
                    shared.dv.put(t, j, dv);
                }
                UNROLL for (int i = 0; i < WIDE; i++) {
                    const Operand<T> columns = transposed(h[i]);
                    UNROLL for (int j = 0; j < WIDE; j++) multiply_add(dweight[i][j], columns, p[j]);
                }
                dforget = sum_over<4>(dforget);
                if (thread() % 4 == 0) shared.dforget[t][thread() / 4] = dforget;
                dq_at -= a.dq.token_stride, dk_at -= a.dk.token_stride;
                if (has_row) *dq_at = narrow<DQ>(column_value(dq_sums)), *dk_at = narrow<DK>(column_value(dk_sums));
            });
            if constexpr (WIDE > 2) load_next();
            if (start % FLUSH_INTERVAL == 0 && start > 0) flush();

            fetcher.finish(incoming);
            shared.dv.write(a.dv, dv_index + start * a.dv.token_stride, count, in.value);
            // Counted from the last thread, since the first ones are busy with dv.
            if (const int t = THREADS - 1 - thread(); t < count) {
                float total = 0;
                UNROLL for (int i = 0; i < THREADS / 4; i++) total += shared.dforget[t][(i + t) % (THREADS / 4)];
                a.dforget.data.set(dforget_index + (start + t) * a.dforget.token_stride, total);
            }
            sync_block();
        }
        flush();
        store_state(g, a.dstate, band.state, in, band);
        sync_block();
    }
}

}  // namespace xma

#include "entry.cuh"
