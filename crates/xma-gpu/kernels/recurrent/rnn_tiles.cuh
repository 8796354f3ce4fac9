// What RNN's and GRU's kernels on the matrix cores share, for 16-bit inputs; rnn.cuh has the formulas.
//
// A block takes one head of eight sequences, and each warp 16 of its columns. Eight sequences are half a tile, so the
// chain of steps works on half tiles, which halves its load on the tanh unit.
//
// A product with W needs all the columns of a row, so the warps exchange them in every step. A result replaces that
// step's input in shared memory. No other step uses those rows, so one barrier is enough:
//
//   warp 0   store columns 0-15    ─┐               ┌─  load all columns, multiply by columns 0-15 of W
//   warp 1   store columns 16-31   ─┴─ sync_block ──┴─  load all columns, multiply by columns 16-31 of W
//
// Every warp must therefore take every step, also past the end of its sequences. A block of one warp needs no barrier.
#pragma once
#include "recurrent/chunk_loader.cuh"
#include "recurrent/rnn.cuh"
#include "recurrent/square_weight.cuh"

namespace xma {

constexpr int SEQUENCES = 8;
// Tiles across a head.
constexpr int WIDE = WARPS;
constexpr int COLUMNS = WIDE * TILE;

// A place in a sequence. Here REGULAR also promises that 32 bits hold it, which saves registers and shortens the chain.
using Step = Choice<REGULAR, int, i64>::Type;

// A chunk of one per-token tensor. Row `8 t + s` holds step t of sequence s.
template <class T, int STEPS> struct StepTiles {
    Swizzled<T, STEPS * SEQUENCES, COLUMNS> rows;

    DEVICE auto tile(int t, int j = warp()) const { return rows.tile(t * SEQUENCES, j * TILE); }

    // Stores this warp's columns of step t, and returns all the columns. A lone warp stores only what it is to KEEP.
    template <bool KEEP = true> DEVICE void exchange(int t, const Accumulator& columns, Fragment<T> (&row)[WIDE]) {
        row[0] = to_fragment<T>(twinned(columns));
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

// A block's work. Each thread loads pieces of one sequence, and its lane's accumulators hold a row of another.
template <class T, int STEPS> struct BlockWork {
    const RnnArguments& a;
    i64 head;
    // The block's entry in `dweight_parts`.
    i64 part;
    Step longest = 0;
    // Of the sequence in this lane's accumulators.
    i64 state_index;
    Step length;
    bool exists;
    // The sequence that this thread loads and writes.
    Sequence loaded;
    ChunkLoader<T, STEPS, COLUMNS, SEQUENCES> loader;

    DEVICE BlockWork(const RnnArguments& a, i64 item) : a(a), loader(thread()) {
        const i64 group = divide(item, a.heads);
        const i64 first = group * SEQUENCES;
        const i64 index = first + tile_row(0) % SEQUENCES;
        const auto sequence = [&](i64 at) { return at < a.sequences.count ? a.sequences[at] : Sequence{}; };
        head = item - group * a.heads;
        part = head * ceil_div<i64>(a.sequences.count, SEQUENCES) + group;
        for (int row = 0; row < SEQUENCES; row++) {
            longest = greater<Step>(longest, sequence(first + row).length);
        }
        exists = index < a.sequences.count;
        length = sequence(index).length;
        state_index = (index * a.heads + head) * a.size;
        loaded = sequence(first + loader.sequence());
    }

    DEVICE const SharedWeight<T, WIDE>& fetch_weight(SharedWeight<T, WIDE>& to, int gate) const {
        to.fetch(a.gates[gate].weight, a.gates[gate].weight_readers.quotient(head), a.size);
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

    // Sets the final state, or dstate.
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
    static DEVICE int steps_within(Step length, Step start) {
        return lesser<Step>(greater<Step>(length - start, 0), STEPS);
    }

    // The index of this thread's first piece of a tensor, in the first chunk.
    DEVICE i64 piece_of(const Tokens& tokens) const {
        return tokens.index(loaded, head) + loader.offset(tokens.step());
    }

    // Starts fetching the chunk from step `start` on. With a `lag` of 1, each step gets the row of the one before it.
    DEVICE void fetch(StepTiles<T, STEPS>& to, const Tokens& from, i64 piece, Step start, int lag = 0) const {
        const T* source = (const T*)from.data.address + piece + (i64)(start - lag) * from.step();
        loader.fetch(to.rows, source, from.step(), steps_within(loaded.length, start), a.size, lag > 0 && start == 0);
    }

    DEVICE void write(const StepTiles<T, STEPS>& from, const Tokens& to, i64 piece, Step start) const {
        loader.write(from.rows, to.data, piece + (i64)start * to.step(), to.step(), steps_within(loaded.length, start),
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

    // sums + row · W. Two accumulators side by side shorten the chain.
    DEVICE Accumulator multiply_add(const Fragment<T> (&row)[WIDE], Accumulator sums) const {
        Accumulator other = {};
        UNROLL
        for (int from = 0; from < WIDE; from++) {
            xma::multiply_add(WIDE > 2 && from % 2 ? other : sums, row[from],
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

}  // namespace xma
