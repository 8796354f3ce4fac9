// M2RNN's step on the matrix cores, for 16-bit tokens; m2rnn.cuh has the formulas.
//
// A block takes one head of one entry. Each warp loads bands of TALL x WIDE tiles of the state from the pool, takes
// them through a chunk of tokens, and stores them. Only the weight and the warps' shares of y pass through shared
// memory. The plan gives every warp a band.
#include "recurrent/m2rnn.cuh"
#include "recurrent/step_tiles.cuh"
#include "tile/reduce.cuh"

namespace xma {

template <int WIDE, class T> struct StepShared {
    Stash<T, WIDE * WIDE> weight;
    float y[WARPS][STEP_CHUNK][WIDE * TILE];

    // Ends with a barrier.
    template <class W> DEVICE void fetch_weight(const W* square, int size) {
        constexpr int AT_ONCE = lesser(ceil_div(WIDE * WIDE, WARPS), 4);
        NO_UNROLL
        for (int round = 0; round < WIDE * WIDE; round += WARPS * AT_ONCE) {
            const int first = round + warp() * AT_ONCE;
            if (WIDE * WIDE % (WARPS * AT_ONCE) != 0 && first >= WIDE * WIDE) break;
            StoredTile<W> tiles[AT_ONCE];
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                tiles[i] = load_weight(square, size, (first + i) / WIDE, (first + i) % WIDE);
            }
            start_loads_by_now();
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                store_fragment(weight[first + i], to_fragment<T>(tiles[i].widened()));
            }
        }
        sync_block();
    }
};

// Calls body(place, sum) with the sums over a tile's rows of N columns, from each lane's sums over its own rows. While
// a lane has several, each exchange leaves it half of them, so that few shuffles are needed. One lane gets each sum.
template <int MASK = 1, int N, class Body> DEVICE void over_columns(const Floats<N>& x, Body body, int first = 0) {
    const bool is_upper = lane() & MASK;
    if constexpr (MASK == WARP) {
        UNROLL
        for (int i = 0; i < N; i++) {
            if (first >= 0) body(first + i, x.v[i]);
        }
    } else if constexpr (MASK & ROW_MATES) {
        over_columns<2 * MASK>(x, body, first);
    } else if constexpr (N == 1) {
        over_columns<2 * MASK>(Floats<1>{x.v[0] + shuffle_xor(x.v[0], MASK)}, body, is_upper ? -1 : first);
    } else {
        Floats<N / 2> kept;
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            const float lower = x.v[i];
            const float upper = x.v[N / 2 + i];
            kept.v[i] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, MASK);
        }
        over_columns<2 * MASK>(kept, body, is_upper ? first + N / 2 : first);
    }
}

struct Work {
    u32 entry, head;
};

// What a lane needs of one token, for its rows of a band.
template <int TALL, int WIDE, class T> struct Token {
    T q[TALL][LANE_ROWS], k[TALL][LANE_ROWS];
    Pack<T, RUN> v[WIDE];
    StoredFloat forget;

    DEVICE Token(const M2RnnInputs& in, const Work& work, u32 t, int top, int columns) {
        const T* queries = step_token<T>(in.q, work.entry, work.head, t) + top;
        const T* keys = step_token<T>(in.k, work.entry, work.head, t) + top;
        UNROLL
        for (int place = 0; place < TALL * LANE_ROWS; place++) {
            const int row = place / LANE_ROWS * TILE + lane_row(place % LANE_ROWS);
            const bool is_there = REGULAR || top + row < in.key;
            q[place / LANE_ROWS][place % LANE_ROWS] = is_there ? queries[row] : T{};
            k[place / LANE_ROWS][place % LANE_ROWS] = is_there ? keys[row] : T{};
        }
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            v[j] = load_run(step_token<T>(in.v, work.entry, work.head, t), j, columns);
        }
        forget = StoredFloat::of(in.forget.data, step_offset(in.forget, work.entry, work.head, t));
    }
};

// Takes a band through a token, and calls set_y(column, this warp's sum).
template <int TALL, int WIDE, class T, class SetY>
DEVICE void advance(Accumulator (&h)[TALL][WIDE], const Token<TALL, WIDE, T>& token, float forget,
                    const Stash<T, WIDE * WIDE>& weight, SetY set_y) {
    Fragment<T> rounded[TALL][WIDE];
    UNROLL
    for (int tile = 0; tile < TALL * WIDE; tile++) {
        rounded[tile / WIDE][tile % WIDE] = to_fragment<T>(h[tile / WIDE][tile % WIDE]);
    }
    UNROLL
    for (int j = 0; j < WIDE; j++) {
        const Floats<RUN> v = widen(token.v[j]);
        Floats<RUN> y = {};
        UNROLL
        for (int i = 0; i < TALL; i++) {
            Accumulator sums = tile_of([&](int e) { return widen(token.k[i][which_row(e)]) * v.v[place_in_row(e)]; });
            UNROLL
            for (int from = 0; from < WIDE; from++) {
                multiply_add(sums, rounded[i][from], load_fragment<RIGHT, true>(weight[from * WIDE + j]));
            }
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                h[i][j].v[e] = fmaf(1 - forget, rough_tanh(sums.v[e]), forget * h[i][j].v[e]);
                y.v[place_in_row(e)] += widen(token.q[i][which_row(e)]) * h[i][j].v[e];
            }
        }
        over_columns(y, [&](int place, float sum) { set_y(j * TILE + run_start() + place, sum); });
    }
}

// Takes the band from row `top` on through `count` tokens from `start`, and leaves this warp's share of y.
template <int TALL, int WIDE, bool INDEXED, class S, class W, class T>
DEVICE Slot take_band(const M2RnnStepArguments& a, StepShared<WIDE, T>& shared, const Work& work,
                      const StoredSlot& stored_slot, u32 start, int top, bool is_first_band, int count) {
    const M2RnnInputs& in = a.inputs;
    const int columns = REGULAR ? WIDE * TILE : in.value;
    Token<TALL, WIDE, T> token(in, work, start, top, columns);
    const Slot slot = a.slots.find<INDEXED>(stored_slot, work.entry);
    S* band = (S*)a.states.address + ((slot.index * (u32)in.heads + work.head) * (u32)in.key + top) * columns;
    const auto each_run = [&](auto body) {
        UNROLL
        for (int run = 0; run < TALL * WIDE * LANE_ROWS; run++) {
            const int i = run / (WIDE * LANE_ROWS);
            const int row = i * TILE + lane_row(run % LANE_ROWS);
            body(i, run / LANE_ROWS % WIDE, run % LANE_ROWS, band + row * columns, REGULAR || top + row < in.key);
        }
    };
    const bool is_read = start == 0 ? slot.is_read : slot.is_written;
    StoredTile<S> stored[TALL][WIDE];
    each_run([&](int i, int j, int which, const S* row, bool is_there) {
        stored[i][j].runs[which] = load_run(row, j, columns, is_read && is_there);
    });
    if (is_first_band) {
        const StepIndex square = in.weight_readers.quotient(work.head);
        shared.fetch_weight((const W*)in.weight.address + square * columns * columns, columns);
    }
    Accumulator h[TALL][WIDE];
    UNROLL
    for (int tile = 0; tile < TALL * WIDE; tile++) {
        h[tile / WIDE][tile % WIDE] = stored[tile / WIDE][tile % WIDE].widened();
    }

    NO_UNROLL
    for (int t = 0;;) {
        advance(h, token, token.forget.value(in.forget.data, 0), shared.weight, [&](int column, float sum) {
            float& share = shared.y[warp()][t][column];
            share = is_first_band ? sum : share + sum;
        });
        if (++t == count) break;
        token = Token<TALL, WIDE, T>(in, work, start + t, top, columns);
    }

    each_run([&](int i, int j, int which, S* row, bool is_there) {
        if (slot.is_written && is_there) store_run(row, j, columns, run_of(h[i][j], which));
    });
    a.slots.report(slot);
    return slot;
}

// S is the pool's dtype, and W the weight's. REGULAR also promises whole bands. ONE_BAND says that no warp has more.
template <int TALL, int WIDE, bool ONE_BAND, bool INDEXED, class S, class W, class T>
KERNEL void m2rnn_tiles_step(const M2RnnStepArguments& a, StepShared<WIDE, T>& shared) {
    constexpr int ROWS = WARPS * TALL * TILE;
    const M2RnnInputs& in = a.inputs;
    for_each_step_item(in.sequences.count * in.heads, 0, [&](StepIndex item) {
        const u32 entry = a.by_heads.quotient(item);
        const StoredSlot stored_slot = a.slots.fetch<INDEXED>(entry);
        const Work work = {entry, (u32)item - entry * (u32)in.heads};
        u32 start = 0;
        NO_UNROLL
        do {
            const int count = lesser<u32>(STEP_CHUNK, in.sequences.length - start);
            Slot slot;
            int top = warp() * TALL * TILE;
            NO_UNROLL
            do {
                const bool is_first = ONE_BAND || top < ROWS;
                slot = take_band<TALL, WIDE, INDEXED, S, W>(a, shared, work, stored_slot, start, top, is_first, count);
                top += ROWS;
            } while (!ONE_BAND && top < in.key);
            sync_block();
            NO_UNROLL
            for (u32 place = fresh_thread(); place < count * WIDE * TILE; place += THREADS) {
                const u32 t = place / (WIDE * TILE);
                const u32 column = place % (WIDE * TILE);
                float sum = 0;
                UNROLL
                for (int part = 0; part < WARPS; part++) {
                    sum += shared.y[part][t][column];
                }
                T* y = step_token<T>(a.y, work.entry, work.head, start + t);
                if (REGULAR || column < in.value) y[column] = narrow<T>(slot.is_written ? sum : 0);
            }
            sync_block();
            start += STEP_CHUNK;
        } while (start < (u32)in.sequences.length);
    });
}

}  // namespace xma

#include "platform/entry.cuh"
