// Tiles that go straight between global memory and registers, for the steps of decoding.
//
// A lane's elements of one row of a tile are not neighbours. But a product comes out the same in any order of its
// summed axis, so here tile column c stands for column `dense_column(c)` in memory. Each lane then moves one run of
// each of its rows, with no pass through shared memory.
#pragma once
#include "recurrent/step.cuh"

namespace xma {

constexpr int RUN = PER_LANE / LANE_ROWS;

// Where this lane's run starts in a tile's row.
DEVICE int run_start() { return dense_column(tile_column(0)); }

// This lane's run of tile `j` of a row of `columns`. It is zeros past the row's end, and unless `is_there`.
template <class T> DEVICE Pack<T, RUN> load_run(const T* row, int j, int columns, bool is_there = true) {
    const int column = j * TILE + run_start();
    return is_there ? load<RUN>(row + column, columns - column) : Pack<T, RUN>{};
}

template <class T> DEVICE void store_run(T* row, int j, int columns, const Floats<RUN>& run) {
    const int column = j * TILE + run_start();
    store_floats(row + column, run, columns - column);
}

// A lane's share of a tile as it is stored. Widening it waits for its loads, so all of those should be started first.
template <class T> struct StoredTile {
    Pack<T, RUN> runs[LANE_ROWS];

    DEVICE Accumulator widened() const {
        Accumulator tile;
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            tile.v[e] = widen(runs[which_row(e)]).v[place_in_row(e)];
        }
        return tile;
    }
};

DEVICE Floats<RUN> run_of(const Accumulator& tile, int which) {
    Floats<RUN> run;
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        if (which_row(e) == which) run.v[place_in_row(e)] = tile.v[e];
    }
    return run;
}

// The part of a square weight that takes tile `from` of x to tile `to` of x W.
template <class W> DEVICE StoredTile<W> load_weight(const W* square, int size, int from, int to) {
    StoredTile<W> tile;
    UNROLL
    for (int which = 0; which < LANE_ROWS; which++) {
        const int row = from * TILE + dense_column(lane_row(which));
        tile.runs[which] = load_run(square + row * size, to, size, REGULAR || row < size);
    }
    return tile;
}

}  // namespace xma
