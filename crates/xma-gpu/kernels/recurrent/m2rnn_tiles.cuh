// What M2RNN's kernels on the matrix cores share; m2rnn.cuh has the formulas. f32 takes split operands.
//
// Each warp keeps 16 rows of the state in registers, as WIDE tiles. One step's accumulator is the next one's fragment,
// so the chain of steps passes through no memory and no barrier. Steps are taken in groups of eight, whose inputs are
// loaded and whose outputs are stored as one matrix. A chunk is two groups.
#pragma once
#include "recurrent/m2rnn.cuh"
#include "recurrent/split_vectors.cuh"
#include "recurrent/square_weight.cuh"
#include "tile/reduce.cuh"

namespace xma {

constexpr int GROUP = 8;
constexpr int CHUNK = 2 * GROUP;
// The warps that have rows. Any others are helpers, each for the rows of one of those.
constexpr int ROW_WARPS = WARPS < 4 ? WARPS : 4;
constexpr int ROW_THREADS = ROW_WARPS * WARP;
constexpr int BAND_ROWS = ROW_WARPS * TILE;
DEVICE int row_warp() { return WARPS == ROW_WARPS ? warp() : warp() & (ROW_WARPS - 1); }

// Narrow states need the next step's work to fill their stalls. Wide ones are unrolled only by `wide`, since they would
// outgrow the instruction cache.
#define FOR_EACH_STEP(t, wide)                                                               \
    UNROLL_BY(!in_pairs<T> ? (WIDE == 1 ? 2 : 1) : WIDE == 1 ? GROUP : WIDE == 2 ? 2 : wide) \
    for (int t = 0; t < GROUP; t++)

// Calls body(tile, element, place in the band) for this lane's elements of the state.
template <int WIDE, class Body> DEVICE void each_element(const M2RnnInputs& in, const Band& band, Body body) {
    const int rows = band.rows;
    const int columns = REGULAR ? WIDE * TILE : in.value;
    UNROLL
    for (int j = 0; j < WIDE; j++) {
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const int row = row_warp() * TILE + tile_row(e);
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

// The state before a chunk, in the inputs' dtype. Two of 16 bits fill the room of one checkpoint, and in f32 only every
// other chunk has one. A state of whole tiles is stored as the lanes hold it.
template <class T, int WIDE> struct Checkpoint {
    static_assert(CHECKPOINT_INTERVAL == 2 * CHUNK, "two checkpoints share a slot");
    Pack<T, PER_LANE> tiles[WIDE];

    static DEVICE bool exists_before(i64 step) { return in_pairs<T> || !(step & CHUNK); }
    // Where there is none, the one before that.
    static DEVICE T* before(i64 step, const M2RnnInputs& in, const Band& band) {
        return (T*)band.checkpoint_at(in, step).address + (in_pairs<T> && step & CHUNK ? band.rows * (int)in.value : 0);
    }
    static DEVICE bool is_whole_tiles(const M2RnnInputs& in) {
        return REGULAR || (in.key % TILE == 0 && in.value == WIDE * TILE);
    }
    static DEVICE int lane_place(int j) {
        const u32 mine = (u32)fresh_thread() % ROW_THREADS;
        return ((mine / WARP * WIDE + j) * WARP + mine % WARP) * PER_LANE;
    }

    static DEVICE void save(const Accumulator (&h)[WIDE], T* to, const M2RnnInputs& in, const Band& band) {
        if (!is_whole_tiles(in)) {
            each_element<WIDE>(in, band, [&](int j, int e, int place) { to[place] = narrow<T>(h[j].v[e]); });
        } else if (row_warp() * TILE < band.rows) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                store_floats(to + lane_place(j), bit_cast<Floats<PER_LANE>>(h[j]), PER_LANE);
            }
        }
    }

    DEVICE void fetch(const T* from, const M2RnnInputs& in, const Band& band) {
        *this = {};
        if (!is_whole_tiles(in)) {
            each_element<WIDE>(in, band, [&](int j, int e, int place) {
                if constexpr (in_pairs<T>) {
                    tiles[j].v[e / 2] |= (u32)from[place].bits << e % 2 * 16;
                } else {
                    tiles[j].v[e] = from[place];
                }
            });
        } else if (row_warp() * TILE < band.rows) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                tiles[j] = load<PER_LANE>(from + lane_place(j), PER_LANE);
            }
        }
    }
};

// The right buffer of x W, or with BACK of x Wᵀ. Its tiles are held in registers if they fit.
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

    // Adds what tile `from` of x gives to COUNT tiles of the product, from tile `first` on.
    template <int COUNT>
    DEVICE void apply(Accumulator (&sums)[COUNT], const Fragment<T>& x, int from, int first = 0) const {
        UNROLL
        for (int j = 0; j < COUNT; j++) {
            if constexpr (HELD) {
                multiply_add(sums[j], x, held[from][first + j]);
            } else {
                multiply_add(sums[j], x, shared.tile(from, first + j, BACK));
            }
        }
    }

    // The same for all of x. The tiles' products alternate, since each waits for its last.
    template <int COUNT>
    DEVICE void apply(Accumulator (&sums)[COUNT], const Fragment<T> (&x)[WIDE], int first = 0) const {
        UNROLL
        for (int from = 0; from < WIDE; from++) {
            apply(sums, x[from], from, first);
        }
    }
};

// A group's outer products of a key-sized input with a value-sized one, and its forget gates.
template <class T, int WIDE> struct Group {
    Factors<T> left, right[WIDE];
    const float* forget;

    template <class Buffer>
    DEVICE Group(const Buffer& steps, const T* keys, const T* values, int first) : forget(steps.forget + first) {
        left = load_factors(Strided<T>{{keys, row_warp() * TILE}, Buffer::KEY_STRIDE});
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            right[j] = load_factors(Strided<T>{{values, j * TILE}, Buffer::VALUE_STRIDE});
        }
    }
};

struct Nothing {
    template <class... Any> DEVICE void operator()(const Any&...) const {}
};

// The state, and its copy as an operand.
template <class T, int WIDE> struct State {
    using Operand = OperandOf<T>;
    using Weight = xma::Weight<Operand, WIDE, false>;
    // Where the registers allow it, each new tile goes straight into the next step's product, which the matrix cores
    // then make beside the other tiles' tanh.
    static constexpr bool LOOKS_AHEAD = in_pairs<T> && WIDE > 1 && WIDE <= 4;

    Accumulator h[WIDE];
    Fragment<Operand> rounded[WIDE];
    // h W
    Accumulator ahead[LOOKS_AHEAD ? WIDE : 1] = {};

    State() = default;
    DEVICE State(const Checkpoint<T, WIDE>& checkpoint, const Weight& weight) {
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            h[j] = bit_cast<Accumulator>(widen(checkpoint.tiles[j]));
        }
        start(weight);
    }

    DEVICE Checkpoint<T, WIDE> checkpoint() const {
        Checkpoint<T, WIDE> checkpoint;
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            checkpoint.tiles[j] = narrow<T>(bit_cast<Floats<PER_LANE>>(h[j]));
        }
        return checkpoint;
    }

    // Comes once h has been set.
    DEVICE void start(const Weight& weight) {
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            rounded[j] = to_fragment<Operand>(h[j]);
        }
        if constexpr (LOOKS_AHEAD) weight.apply(ahead, rounded);
    }

    // Returns z.
    DEVICE Accumulator update(int j, const Accumulator& sums, float f) {
        const Accumulator z = tile_of([&](int e) { return tanh_for<T>(sums.v[e]); });
        h[j] = tile_of([&](int e) { return fmaf(1 - f, z.v[e], f * h[j].v[e]); });
        return z;
    }

    template <int COUNT>
    static DEVICE void add_inputs(Accumulator (&sums)[COUNT], const Group<T, WIDE>& group, int t, int first = 0) {
        UNROLL
        for (int j = 0; j < COUNT; j++) {
            add_outer_product(sums[j], group.left, group.right[first + j], t);
        }
    }

    // Takes a group's steps, each after before_step(t). seen(t, j, z, before, after) is shown each tile of z, and of
    // the rounded state.
    template <int UNROLLED = (WARPS > ROW_WARPS ? 2 : 1), class BeforeStep, class Seen>
    DEVICE void advance(const Weight& weight, const Group<T, WIDE>& group, BeforeStep before_step, Seen seen) {
        if constexpr (LOOKS_AHEAD) add_inputs(ahead, group, 0);
        FOR_EACH_STEP(t, UNROLLED) {
            before_step(t);
            const float f = group.forget[t];
            Fragment<Operand> after[WIDE];
            const auto finish = [&](int j, const Accumulator& sums) {
                const Accumulator z = update(j, sums, f);
                after[j] = to_fragment<Operand>(h[j]);
                seen(t, j, z, rounded[j], after[j]);
            };
            if constexpr (LOOKS_AHEAD) {
                Accumulator next[WIDE] = {};
                add_inputs(next, group, t + 1);
                UNROLL
                for (int j = 0; j < WIDE; j++) {
                    finish(j, ahead[j]);
                    weight.apply(next, after[j], j);
                }
                UNROLL
                for (int j = 0; j < WIDE; j++) {
                    ahead[j] = next[j];
                }
            } else {
                constexpr int AT_ONCE = lesser(WIDE, 4);
                UNROLL
                for (int first = 0; first < WIDE; first += AT_ONCE) {
                    Accumulator sums[AT_ONCE] = {};
                    add_inputs(sums, group, t, first);
                    weight.apply(sums, rounded, first);
                    UNROLL
                    for (int j = 0; j < AT_ONCE; j++) {
                        finish(first + j, sums[j]);
                    }
                }
            }
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                rounded[j] = after[j];
            }
        }
    }

    template <class Buffer, class BeforeStep = Nothing>
    DEVICE void skip(const Weight& weight, const Buffer& steps, int first, BeforeStep before_step = {}) {
        advance(weight, Group<T, WIDE>(steps, steps.k[first], steps.v[first], first), before_step, Nothing{});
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

}  // namespace xma
