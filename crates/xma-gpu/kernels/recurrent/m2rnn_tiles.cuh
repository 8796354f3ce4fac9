// What M2RNN's kernels on the matrix cores share, for 16-bit inputs; m2rnn.cuh has the formulas.
//
// Each warp keeps 16 rows of the state in registers, as WIDE tiles. One step's accumulator is the next one's fragment,
// so the chain of steps passes through no memory and no barrier. Steps are taken in groups of eight, whose inputs are
// loaded and whose outputs are stored as one matrix. A chunk is two groups.
#pragma once
#include "recurrent/m2rnn.cuh"
#include "recurrent/square_weight.cuh"
#include "tile/reduce.cuh"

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

    // Adds COUNT tiles of the product, from tile `first` on. Their products alternate, since each waits for its last.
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

}  // namespace xma
