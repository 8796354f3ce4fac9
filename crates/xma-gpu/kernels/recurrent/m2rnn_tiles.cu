// M2RNN on the matrix cores, for 16-bit inputs; m2rnn.cuh has the formulas.
//
// Each warp keeps 16 rows of the state in registers, as WIDE tiles. One step's result is the next one's operand, so the
// chain of steps passes through no memory and no barrier. Steps are taken in groups of eight, whose inputs are loaded
// and whose outputs are stored as one matrix. The warps meet once in CHUNK steps, to fetch inputs and add up outputs.
#include "recurrent/m2rnn.cuh"
#include "tile/reduce.cuh"
#include "recurrent/square_weight.cuh"

namespace xma {

constexpr int GROUP = 8;
constexpr int CHUNK = 2 * GROUP;
constexpr int BAND_ROWS = WARPS * TILE;

// Narrow states need the next step's work to fill their stalls. Wide ones would only outgrow the instruction cache.
#define FOR_EACH_STEP(t)                             \
    UNROLL_BY(WIDE == 1 ? GROUP : WIDE == 2 ? 2 : 1) \
    for (int t = 0; t < GROUP; t++)

// Calls body(tile, element, place in the band) for this lane's elements of the state.
template <int WIDE, class Body> DEVICE void each_element(const M2RnnInputs& in, const Band& band, Body body) {
    const int rows = band.rows;
    const int columns = REGULAR ? WIDE * TILE : in.value;
    UNROLL
    for (int j = 0; j < WIDE; j++) {
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const int row = warp() * TILE + tile_row(e);
            const int column = j * TILE + tile_column(e);
            if (row < rows && column < columns) body(j, e, row * columns + column);
        }
    }
}

template <int WIDE>
DEVICE void load_state(Accumulator (&h)[WIDE], const AnyFloats& from, const M2RnnInputs& in, const Band& band) {
    UNROLL
    for (int j = 0; j < WIDE; j++) {
        h[j] = {};
    }
    if (!from.address) return;
    const AnyFloats mine = from + band.state;
    each_element<WIDE>(in, band, [&](int j, int e, int place) { h[j].v[e] = mine.get(place); });
}

template <int WIDE>
DEVICE void store_state(const Accumulator (&h)[WIDE], const AnyFloats& to, const M2RnnInputs& in, const Band& band) {
    if (!to.address) return;
    const AnyFloats mine = to + band.state;
    each_element<WIDE>(in, band, [&](int j, int e, int place) { mine.set(place, h[j].v[e]); });
}

// The state before a chunk, in 16 bits as the products take it. Two fill the room of one f32 checkpoint. A state of
// whole tiles is stored as the lanes hold it.
template <class T, int WIDE> struct Checkpoint {
    static_assert(CHECKPOINT_INTERVAL == 2 * CHUNK, "two checkpoints share a slot");
    Pack<T, PER_LANE> tiles[WIDE];

    static DEVICE T* before(i64 step, const M2RnnInputs& in, const Band& band) {
        return (T*)band.checkpoint_at(in, step).address + (step & CHUNK ? band.rows * (int)in.value : 0);
    }
    static DEVICE bool is_whole_tiles(const M2RnnInputs& in) {
        return REGULAR || (in.key % TILE == 0 && in.value == WIDE * TILE);
    }
    static DEVICE int lane_place(int j) {
        const u32 mine = fresh_thread();
        return ((mine / WARP * WIDE + j) * WARP + mine % WARP) * PER_LANE;
    }

    static DEVICE void save(const Accumulator (&h)[WIDE], T* to, const M2RnnInputs& in, const Band& band) {
        if (!is_whole_tiles(in)) {
            each_element<WIDE>(in, band, [&](int j, int e, int place) { to[place] = narrow<T>(h[j].v[e]); });
        } else if (warp() * TILE < band.rows) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                store_floats(to + lane_place(j), bit_cast<Floats<PER_LANE>>(h[j]), PER_LANE);
            }
        }
    }

    DEVICE void fetch(const T* from, const M2RnnInputs& in, const Band& band) {
        *this = {};
        if (!is_whole_tiles(in)) {
            each_element<WIDE>(
                in, band, [&](int j, int e, int place) { tiles[j].v[e / 2] |= (u32)from[place].bits << e % 2 * 16; });
        } else if (warp() * TILE < band.rows) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                tiles[j] = load<PER_LANE>(from + lane_place(j), PER_LANE);
            }
        }
    }
};

// The right side of x W, or with BACK of x Wᵀ. Its tiles are held in registers if they fit.
template <class T, int WIDE, bool BACK> struct Weight {
    static constexpr bool HELD = WIDE * WIDE * sizeof(Fragment<T>) <= 256;
    const SharedWeight<T, WIDE>& shared;
    Fragment<T> held[HELD ? WIDE : 1][HELD ? WIDE : 1];

    DEVICE Weight(const SharedWeight<T, WIDE>& shared) : shared(shared) {
        if constexpr (HELD) {
            UNROLL
            for (int i = 0; i < WIDE; i++) {
                UNROLL
                for (int j = 0; j < WIDE; j++) {
                    held[i][j] = shared.tile(i, j, BACK);
                }
            }
        }
    }

    // Adds COUNT tiles of the product, from tile `first` on. They take turns, since each sum is a chain.
    template <int COUNT>
    DEVICE void apply(Accumulator (&sums)[COUNT], const Fragment<T> (&x)[WIDE], int first = 0) const {
        UNROLL
        for (int from = 0; from < WIDE; from++) {
            UNROLL
            for (int j = 0; j < COUNT; j++) {
                if constexpr (HELD) {
                    multiply_add(sums[j], x[from], held[from][first + j]);
                } else {
                    multiply_add(sums[j], x[from], shared.tile(from, first + j, BACK));
                }
            }
        }
    }
};

// A group's outer products of a key-sized input with a value-sized one, and its forget gates.
template <class T, int WIDE> struct Group {
    Factors<T> left, right[WIDE];
    const float* forget;

    template <class Buffer>
    DEVICE Group(const Buffer& steps, const T* keys, const T* values, int first) : forget(steps.forget + first) {
        left = load_factors(Strided<T>{{keys, warp() * TILE}, Buffer::KEY_STRIDE});
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            right[j] = load_factors(Strided<T>{{values, j * TILE}, Buffer::VALUE_STRIDE});
        }
    }
};

// The state, and its copy in 16 bits.
template <class T, int WIDE> struct State {
    Accumulator h[WIDE];
    Fragment<T> rounded[WIDE];

    DEVICE void round() {
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            rounded[j] = to_fragment<T>(h[j]);
        }
    }

    // Takes step t of the group. seen(j, sums) is shown each tile of h W + k vᵀ.
    template <class Seen>
    DEVICE void advance(const Weight<T, WIDE, false>& weight, const Group<T, WIDE>& group, int t, Seen seen) {
        const float f = group.forget[t];
        constexpr int AT_ONCE = lesser(WIDE, 4);
        UNROLL
        for (int first = 0; first < WIDE; first += AT_ONCE) {
            Accumulator sums[AT_ONCE] = {};
            UNROLL
            for (int j = 0; j < AT_ONCE; j++) {
                add_outer_product(sums[j], group.left, group.right[first + j], t);
            }
            weight.apply(sums, rounded, first);
            UNROLL
            for (int j = first; j < first + AT_ONCE; j++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    h[j].v[e] = fmaf(1 - f, rough_tanh(sums[j - first].v[e]), f * h[j].v[e]);
                }
                seen(j, sums[j - first]);
            }
        }
        round();
    }
};

// PARTS shares of a sum over rows, for each step of a chunk.
template <int PARTS, int COLUMNS> struct RowSums {
    alignas(16) float v[PARTS][CHUNK][COLUMNS + 4];

    DEVICE void put(int part, int first, int j, const Columns& sums) {
        each_entry(sums, [&](int column, int t, float sum) { v[part][first + t][j * TILE + column] = sum; });
    }

    template <class T> DEVICE void write(const Tokens& out, i64 index, int count, int columns) const {
        each_piece<CHUNK, COLUMNS, 4>([&](int t, int column) {
            if (t >= count || column >= columns) return;
            Floats<4> total = load_floats<4, true>(&v[0][t][column], 4);
            UNROLL
            for (int part = 1; part < PARTS; part++) {
                const Floats<4> share = load_floats<4, true>(&v[part][t][column], 4);
                UNROLL
                for (int i = 0; i < 4; i++) {
                    total.v[i] += share.v[i];
                }
            }
            out.data.with_either<T>(
                [&](auto* data) { store_floats(data + index + (t * out.step() + column), total, columns - column); });
        });
    }
};

// What a block needs once in a chunk waits in shared memory, which leaves the registers to the steps.
template <class T> struct alignas(16) Job {
    Band band;
    StepSource<T> source;
    // The segment's steps, and the band's index in each result.
    i64 begin, end, results[4];
};

template <int WIDE, class T> struct ForwardShared {
    Job<T> job;
    SharedWeight<T, WIDE> weight;
    Steps<T, CHUNK, BAND_ROWS, WIDE * TILE, false> steps[2];
    RowSums<WARPS, WIDE * TILE> y[2];
};

template <int WIDE, class T>
KERNEL void m2rnn_tiles_forward(const M2RnnForwardArguments& a, ForwardShared<WIDE, T>& shared) {
    const M2RnnInputs& in = a.inputs;

    FOR_EACH_BAND(item, in) {
        if (thread() == 0) {
            const Band band(in, item, BAND_ROWS);
            const Segment segment = {band.turn, in.segments};
            const Sequence& s = band.sequence;
            shared.job = {band,
                          StepSource<T>::of(in, in.v, band),
                          segment.first(s),
                          segment.end(s),
                          {a.y.index(s, band.head_band)}};
        }
        sync_block();
        const Band& band = shared.job.band;
        const i64 begin = shared.job.begin;
        const i64& end = shared.job.end;
        const i64& y_index = shared.job.results[0];
        PendingForget pending;
        if (begin < end) pending = shared.steps[(begin & CHUNK) != 0].start_fetch(in, in.v, shared.job.source, begin);
        State<T, WIDE> state;
        load_state(state.h, band.starts_from(in, a.state), in, band);
        state.round();
        shared.weight.fetch(in.weight, divide(band.head, in.weight_readers), REGULAR ? WIDE * TILE : in.value);
        const Weight<T, WIDE, false> weight(shared.weight);
        shared.steps[(begin & CHUNK) != 0].finish_fetch(in, pending);

        for (i64 start = begin; start < end; start += CHUNK) {
            const int side = (start & CHUNK) != 0;
            const int count = lesser<i64>(CHUNK, end - start);
            const auto& steps = shared.steps[side];
            if (start + CHUNK < end)
                pending = shared.steps[1 - side].start_fetch(in, in.v, shared.job.source, start + CHUNK);
            if (in.checkpoints) {
                Checkpoint<T, WIDE>::save(state.h, Checkpoint<T, WIDE>::before(start, in, band), in, band);
            }
            NO_UNROLL
            for (int first = 0; first < count; first += GROUP) {
                const Group<T, WIDE> group(steps, steps.k[first], steps.v[first], first);
                const Vectors<T> q = load_vectors(Strided<T>{{steps.q[first], warp() * TILE}, steps.KEY_STRIDE});
                Columns y[WIDE] = {};
                FOR_EACH_STEP(t) {
                    state.advance(weight, group, t, [](int, const Accumulator&) {});
                    UNROLL
                    for (int j = 0; j < WIDE; j++) {
                        Columns all = {};
                        multiply_add(all, transposed(state.rounded[j]), q);
                        keep_column(y[j], all, t);
                    }
                }
                UNROLL
                for (int j = 0; j < WIDE; j++) {
                    shared.y[side].put(warp(), first, j, y[j]);
                }
            }
            shared.steps[1 - side].finish_fetch(in, pending);
            shared.y[side].template write<T>(a.y, y_index + start * a.y.token_stride, count, in.value);
        }
        store_state(state.h, band.ends_in(in, a.final_state), in, band);
        sync_block();
    }
}

// Takes each group of steps, last first, in three phases: it recomputes the states into shared memory, walks them in
// reverse, and then makes the sums over rows, dv and dW, off the chain.
template <int WIDE, class T, class DQ, class DK> struct Backward {
    // For the last phase, a pool of POOL warps joins its rows and shares out the columns.
    static constexpr int POOL = lesser(WARPS, WIDE);
    static constexpr int POOLS = WARPS / POOL;
    static constexpr int OWNED = WIDE / POOL;
    // A wide state's g and dW wait in shared memory for their phases, which leaves the others room to overlap their
    // work. A dW that is too large for that waits in `history`.
    static constexpr bool PARKS = WIDE >= 4;
    static constexpr bool DWEIGHT_IS_NEAR = OWNED * WIDE <= 4;
    using Buffer = Steps<T, CHUNK, BAND_ROWS, WIDE * TILE, true>;

    struct Shared {
        Job<T> job;
        SharedWeight<T, WIDE> weight;
        Buffer steps[2];
        RowSums<POOLS, WIDE * TILE> dv;
        alignas(16) float dforget[CHUNK][THREADS / 2];
        // The state before each step; and h W + k vᵀ, which the walk replaces by its gradient p.
        Stash<T, GROUP * WARPS * WIDE> h, p;
        Accumulator g[PARKS ? WIDE : 1][PARKS ? THREADS : 1], dweight[PARKS && DWEIGHT_IS_NEAR ? WIDE * THREADS : 1];
    };

    const M2RnnBackwardArguments& a;
    Shared& shared;
    const Band& band = shared.job.band;
    Accumulator g[WIDE];
    WeightGradient<WIDE> dweight[PARKS ? 1 : OWNED];
    bool flushed;

    DEVICE Job<T> job(i64 item) const {
        const Band band(a.inputs, item, BAND_ROWS);
        const Segment segment = {a.inputs.segments - 1 - band.turn, a.inputs.segments, a.odd_start};
        const Sequence& s = band.sequence;
        const Sequence in_parts = segment.in_buffer(s, band.sequence_index);
        // A result of the inputs' type is the caller's own tensor, and one of f32 holds parts.
        const auto index = [&](const Tokens& result, i64 entry) {
            return result.index(result.data.dtype == AnyFloats::F32 ? in_parts : s, entry);
        };
        const i64 dq = index(a.dq, band.head) + band.first_row;
        const i64 dk = index(a.dk, band.head) + band.first_row;
        const i64 dv = index(a.dv, band.head_band);
        const i64 dforget = a.dforget.index(s, band.head_band);
        return {band, StepSource<T>::of(a.inputs, a.dy, band), segment.first(s), segment.end(s), {dq, dk, dv, dforget}};
    }

    DEVICE void park_g() {
        if (PARKS) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                shared.g[PARKS ? j : 0][thread()] = g[j];
            }
        }
    }

    static DEVICE int slot(int t, int warp, int j) { return (t * WARPS + warp) * WIDE + j; }
    static DEVICE void sync_pool() { POOL > 1 ? sync_block() : sync_warp(); }

    // Sets `last` to the state after the group.
    DEVICE void recompute(const Checkpoint<T, WIDE>& checkpoint, const Buffer& steps, int first,
                          Fragment<T> (&last)[WIDE]) {
        const Weight<T, WIDE, false> weight(shared.weight);
        State<T, WIDE> state;
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            state.h[j] = bit_cast<Accumulator>(widen(checkpoint.tiles[j]));
        }
        state.round();
        if (first > 0) {
            const Group<T, WIDE> earlier(steps, steps.k[0], steps.v[0], 0);
            FOR_EACH_STEP(t) {
                state.advance(weight, earlier, t, [](int, const Accumulator&) {});
            }
        }

        const Group<T, WIDE> group(steps, steps.k[first], steps.v[first], first);
        sync_pool();
        FOR_EACH_STEP(t) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                store_fragment(shared.h[slot(t, warp(), j)], state.rounded[j]);
            }
            state.advance(weight, group, t, [&](int j, const Accumulator& sums) {
                store_fragment(shared.p[slot(t, warp(), j)], to_fragment<T>(sums));
            });
        }
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            last[j] = state.rounded[j];
        }
        sync_warp();
    }

    // Sets dq and dk. Only the chunk's first `count` steps exist. `after` is the state after the step at hand.
    DEVICE void walk(const Buffer& steps, int first, int count, Fragment<T> (&after)[WIDE], Columns& dq, Columns& dk) {
        const Weight<T, WIDE, true> weight(shared.weight);
        const Group<T, WIDE> group(steps, steps.q[first], steps.dy[first], first);
        Vectors<T> v[WIDE], dy[WIDE];
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            v[j] = load_vectors(Strided<T>{{steps.v[first], j * TILE}, steps.VALUE_STRIDE});
            dy[j] = load_vectors(Strided<T>{{steps.dy[first], j * TILE}, steps.VALUE_STRIDE});
            if (PARKS) g[j] = shared.g[PARKS ? j : 0][thread()];
        }

        // The compiler will not move a load from shared memory above a store, so each tile is loaded a turn ahead.
        struct Recorded {
            Fragment<T> before, sums;
        };
        const auto recorded = [&](int t, int j) {
            return Recorded{load_fragment<LEFT, false>(shared.h[slot(t, warp(), j)]),
                            load_fragment<LEFT, false>(shared.p[slot(t, warp(), j)])};
        };
        Recorded next = recorded(GROUP - 1, 0);
        float next_f = group.forget[GROUP - 1];
        FOR_EACH_STEP(back) {
            const int t = GROUP - 1 - back;
            const float f = next_f;
            const float limit = first + t < count ? a.limit : infinity();
            if (t > 0) next_f = group.forget[t - 1];
            Fragment<T> p[WIDE];
            Columns all_dq = {};
            Columns all_dk = {};
            float dforget[2] = {};
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                multiply_add(all_dq, after[j], dy[j]);
                after[j] = next.before;
                const Accumulator before = to_accumulator(next.before);
                Accumulator sums = to_accumulator(next.sums);
                if (j + 1 < WIDE) {
                    next = recorded(t, j + 1);
                } else if (t > 0) {
                    next = recorded(t - 1, 0);
                }
                add_outer_product(g[j], group.left, group.right[j], t);
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const float z = rough_tanh(sums.v[e]);
                    const float whole = clamp_magnitude(g[j].v[e], limit);
                    dforget[e % 2] = fmaf(whole, before.v[e] - z, dforget[e % 2]);
                    sums.v[e] = whole * fmaf(z * z, f - 1, 1 - f);
                    g[j].v[e] = whole * f;
                }
                p[j] = to_fragment<T>(sums);
                store_fragment(shared.p[slot(t, warp(), j)], p[j]);
                multiply_add(all_dk, p[j], v[j]);
            }
            weight.apply(g, p);
            keep_column(dq, all_dq, t);
            keep_column(dk, all_dk, t);
            const float of_pair = sum_over<2>(dforget[0] + dforget[1]);
            if (thread() % 2 == 0) shared.dforget[first + t][thread() / 2] = of_pair;
        }
        park_g();
        sync_pool();
    }

    // Calls body(j, sums) for each of this warp's tile columns of dW.
    template <bool READS = true, class Body> DEVICE void each_owned(Body body) {
        UNROLL_BY(PARKS ? 1 : OWNED)
        for (int own = 0; own < OWNED; own++) {
            WeightGradient<WIDE>& column = dweight[PARKS ? 0 : own];
            Accumulator* parked =
                (DWEIGHT_IS_NEAR ? shared.dweight
                                 : (Accumulator*)a.history + ((i64)blockIdx.x * OWNED + own) * WIDE * THREADS) +
                thread();
            if (PARKS && READS) {
                UNROLL
                for (int i = 0; i < WIDE; i++) {
                    column.tiles[i] = parked[i * THREADS];
                }
            }
            body(warp() % POOL * OWNED + own, column);
            if (PARKS) {
                UNROLL
                for (int i = 0; i < WIDE; i++) {
                    parked[i * THREADS] = column.tiles[i];
                }
            }
        }
    }

    DEVICE void flush() {
        float* part =
            a.dweight_parts + (band.head_sequence_band * POOLS + warp() / POOL) * a.inputs.value * a.inputs.value;
        each_owned([&](int j, WeightGradient<WIDE>& column) {
            column.flush(part, REGULAR ? WIDE * TILE : a.inputs.value, j, flushed);
        });
        flushed = true;
    }

    DEVICE void sum_over_rows(const Buffer& steps, int first) {
        const int leader = warp() / POOL * POOL;
        Vectors<T> k[POOL];
        UNROLL
        for (int member = 0; member < POOL; member++) {
            k[member] = load_vectors(Strided<T>{{steps.k[first], (leader + member) * TILE}, steps.KEY_STRIDE});
        }
        each_owned([&](int j, WeightGradient<WIDE>& column) {
            Columns dv = {};
            UNROLL_BY(WIDE <= 2 ? GROUP : 2)
            for (int t = 0; t < GROUP; t++) {
                Columns all = {};
                UNROLL
                for (int member = 0; member < POOL; member++) {
                    const Fragment<T> p = load_fragment<LEFT, true>(shared.p[slot(t, leader + member, j)]);
                    multiply_add(all, p, k[member]);
                    UNROLL
                    for (int i = 0; i < WIDE; i++) {
                        multiply_add(column.tiles[i], p,
                                     load_fragment<RIGHT, true>(shared.h[slot(t, leader + member, i)]));
                    }
                }
                keep_column(dv, all, t);
            }
            shared.dv.put(warp() / POOL, first, j, dv);
        });
    }

    template <class OUT> DEVICE void write_keys(const Tokens& out, i64 index, const Columns& sums, int count) const {
        const int rows = band.rows - warp() * TILE;
        each_entry(sums, [&](int row, int t, float sum) {
            if (t < count && (REGULAR ? 0 : row) < rows) {
                ((OUT*)out.data.address + index + t * out.step())[warp() * TILE + row] = narrow<OUT>(sum);
            }
        });
    }

    DEVICE void write_dforget(i64 index, int count) const {
        constexpr int SHARERS = THREADS / CHUNK;
        constexpr int EACH = CHUNK / 2;
        const int mine = fresh_thread();
        const int t = mine / SHARERS;
        const Floats<EACH> shares = load_floats<EACH, true>(&shared.dforget[t][mine % SHARERS * EACH], EACH);
        float total = 0;
        UNROLL
        for (int i = 0; i < EACH; i++) {
            total += shares.v[i];
        }
        total = sum_over<SHARERS>(total);
        if (mine % SHARERS == 0 && t < count) a.dforget.data.set(index + t * a.dforget.token_stride, total);
    }

    DEVICE void run(i64 item) {
        const M2RnnInputs& in = a.inputs;
        if (thread() == 0) shared.job = job(item);
        sync_block();
        const i64& begin = shared.job.begin;
        const i64& end = shared.job.end;
        const i64 last = begin + (ceil_div<i64>(end - begin, CHUNK) - 1) * CHUNK;
        const auto& [dq_index, dk_index, dv_index, dforget_index] = shared.job.results;
        PendingForget pending;
        flushed = band.turn > 0;
        Checkpoint<T, WIDE> checkpoint;
        const auto fetch_checkpoint = [&](i64 step) {
            if (step >= begin) checkpoint.fetch(checkpoint.before(step, in, band), in, band);
        };
        const auto buffer = [&](i64 step) -> Buffer& { return shared.steps[(step & CHUNK) != 0]; };

        if (last >= begin) pending = buffer(last).start_fetch(in, a.dy, shared.job.source, last);
        fetch_checkpoint(last);
        load_state(g, band.starts_from(in, a.dfinal_state), in, band);
        park_g();
        each_owned<false>([](int, WeightGradient<WIDE>& column) { column = {}; });
        shared.weight.fetch(in.weight, divide(band.head, in.weight_readers), REGULAR ? WIDE * TILE : in.value);
        buffer(last).finish_fetch(in, pending);
        for (i64 start = last; start >= begin; start -= CHUNK) {
            const int count = lesser<i64>(CHUNK, end - start);
            const Buffer& steps = buffer(start);
            if (start > begin) pending = buffer(start - CHUNK).start_fetch(in, a.dy, shared.job.source, start - CHUNK);
            NO_UNROLL
            for (int first = count > GROUP ? GROUP : 0; first >= 0; first -= GROUP) {
                Fragment<T> after[WIDE];
                recompute(checkpoint, steps, first, after);
                // A wide state has no registers to spare during the walk, so it fetches each checkpoint twice.
                if (WIDE <= 2 && first == 0) fetch_checkpoint(start - CHUNK);
                Columns dq = {};
                Columns dk = {};
                walk(steps, first, count, after, dq, dk);
                if (WIDE > 2) {
                    checkpoint = {};
                    fetch_checkpoint(first == 0 ? start - CHUNK : start);
                }
                write_keys<DQ>(a.dq, dq_index + (start + first) * a.dq.token_stride, dq, count - first);
                write_keys<DK>(a.dk, dk_index + (start + first) * a.dk.token_stride, dk, count - first);
                sum_over_rows(steps, first);
            }
            if (start % FLUSH_INTERVAL == 0 && start > begin) flush();
            buffer(start - CHUNK).finish_fetch(in, pending);
            shared.dv.template write<T>(a.dv, dv_index + start * a.dv.token_stride, count, in.value);
            write_dforget(dforget_index + start * a.dforget.token_stride, count);
            sync_block();
        }
        flush();
        if (PARKS) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                g[j] = shared.g[PARKS ? j : 0][thread()];
            }
        }
        store_state(g, band.ends_in(in, a.dstate), in, band);
        sync_block();
    }
};

template <int WIDE, class T, class DQ, class DK>
KERNEL void m2rnn_tiles_backward(const M2RnnBackwardArguments& a, typename Backward<WIDE, T, DQ, DK>::Shared& shared) {
    FOR_EACH_BAND(item, a.inputs) {
        Backward<WIDE, T, DQ, DK>{a, shared}.run(item);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
