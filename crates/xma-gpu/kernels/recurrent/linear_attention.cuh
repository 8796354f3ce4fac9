// One scan serves linear attention and its three gradients:
//   state += in_scale · b cᵀ;  y = out_scale · aᵀ state
// over the steps in order or in reverse. It sets y and the final state.
//
// A block takes a strip of the columns of one head's state, and keeps them in registers. Within a run of steps,
//   y = out_scale · (a · state + in_scale · mask(a bᵀ) · c);  state += in_scale · bᵀ c
#pragma once
#include "recurrent/chunk_loader.cuh"
#include "recurrent/held_tile.cuh"
#include "recurrent/sequences.cuh"

namespace xma {

struct ScanArguments {
    Sequences sequences;
    Tokens a, b, c, y;
    AnyFloats state, final_state;
    // The state is depth x width, and its elements are these strides apart.
    i64 heads, depth, width, row_stride, column_stride, reverse;
    // What each segment of a sequence adds to the state, as a block's registers hold it.
    HeldTile* additions;
    i64 segments;
    float in_scale, out_scale;
};

// Scans of one shape. Their blocks alternate, so that one finds in the cache what another has just read.
struct Scans {
    ScanArguments each[3];
    i64 count;

    DEVICE i64 item(i64 job) const { return divide(job, count); }
    DEVICE const ScanArguments& of(i64 job) const { return each[(int)(job - item(job) * count)]; }
};

// One block's strip of one head of one sequence.
template <class T, int STRIP> struct ColumnStrip {
    Sequence s;
    int columns;
    i64 state_index, y_index;
    T *a, *b, *c;

    static DEVICE i64 count(const ScanArguments& scan) {
        return scan.sequences.count * scan.heads * ceil_div<i64>(scan.width, STRIP);
    }

    DEVICE ColumnStrip(const ScanArguments& scan, i64 item) {
        const i64 strips = ceil_div<i64>(scan.width, STRIP);
        const i64 pair = divide(item, strips);
        const i64 index = divide(pair, scan.heads);
        const i64 head = pair - index * scan.heads;
        const i64 first_column = (item - pair * strips) * STRIP;
        s = scan.sequences[index];
        columns = lesser<i64>(STRIP, scan.width - first_column);
        state_index = pair * scan.depth * scan.width + first_column * scan.column_stride;
        y_index = scan.y.data.address ? scan.y.index(s, head) + first_column : 0;
        a = scan.a.first<T>(s, head);
        b = scan.b.first<T>(s, head);
        c = scan.c.first<T>(s, head) + first_column;
    }
};

// Scales the scores of the tile at (top, left), and drops those of steps that the scan has not reached.
DEVICE Accumulator masked(Accumulator scores, float scale, bool reverse, int top, int left) {
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        const int ahead = left + tile_column(e) - top - tile_row(e);
        scores.v[e] = (reverse ? ahead >= 0 : ahead <= 0) ? scores.v[e] * scale : 0;
    }
    return scores;
}

}  // namespace xma
