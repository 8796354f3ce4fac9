// The steps of the RNN and the GRU on the matrix cores, for 16-bit tokens; rnn.cuh has the formulas.
//
// A block takes one head of 16 entries, which are the rows of its tiles. Each warp has one tile of the state, and the
// column of each weight's tiles that makes it. The warps pass their tiles to each other through shared memory.
#include "recurrent/rnn.cuh"
#include "recurrent/step_tiles.cuh"

namespace xma {

constexpr int WIDE = WARPS;

template <class T> struct Exchange {
    // Used in turn, so that one barrier for each exchange is enough.
    Fragment<T> tiles[2][WIDE][WARP];
};

// S is the pool's dtype, and W that of every weight.
template <int GATES, bool INDEXED, class S, class W, class T>
KERNEL void rnn_tiles_step(const RnnStepArguments& step, Exchange<T>& shared) {
    const RnnArguments& a = step.scan;
    const int size = REGULAR ? WIDE * TILE : a.size;
    u32 exchanges = 0;
    for_each_step_item(ceil_div<u32>(a.sequences.count, TILE) * (StepIndex)a.heads, 0, [&](StepIndex item) {
        const u32 group = step.by_heads.quotient(item);
        const u32 head = item - group * (u32)a.heads;

        // Rows past the batch repeat its last entry, and write nothing.
        u32 entries[LANE_ROWS];
        bool is_entry[LANE_ROWS];
        StoredSlot stored_slots[LANE_ROWS];
        UNROLL
        for (int which = 0; which < LANE_ROWS; which++) {
            const u32 row = group * TILE + lane_row(which);
            entries[which] = lesser<u32>(row, a.sequences.count - 1);
            is_entry[which] = entries[which] == row;
            stored_slots[which] = step.slots.fetch<INDEXED>(entries[which]);
        }
        const auto token = [&](const Tokens& tokens, int which, u32 t) {
            return step_token<T>(tokens, entries[which], head, t);
        };
        StoredTile<T> x[GATES];
        const auto fetch = [&](u32 t) {
            UNROLL
            for (int run = 0; run < GATES * LANE_ROWS; run++) {
                const T* row = token(a.gates[run / LANE_ROWS].x, run % LANE_ROWS, t);
                x[run / LANE_ROWS].runs[run % LANE_ROWS] = load_run(row, warp(), size);
            }
        };

        StoredTile<W> stored_weights[GATES][WIDE];
        UNROLL
        for (int tile = 0; tile < GATES * WIDE; tile++) {
            const Gate& gate = a.gates[tile / WIDE];
            const StepIndex start = gate.weight_readers.quotient(head) * (StepIndex)gate.weight_stride;
            const W* square = (const W*)gate.weight.address + start;
            stored_weights[tile / WIDE][tile % WIDE] = load_weight(square, size, tile % WIDE, warp());
        }
        fetch(0);
        Slot slots[LANE_ROWS] = {};
        const auto state_of = [&](int which) {
            return (S*)a.state.address + (slots[which].index * (u32)a.heads + head) * size;
        };
        StoredTile<S> stored;
        UNROLL
        for (int which = 0; which < LANE_ROWS; which++) {
            slots[which] = step.slots.find<INDEXED>(stored_slots[which], entries[which]);
            stored.runs[which] = load_run(state_of(which), warp(), size, slots[which].is_read);
        }
        start_loads_by_now();
        Fragment<T> weights[GATES][WIDE];
        UNROLL
        for (int tile = 0; tile < GATES * WIDE; tile++) {
            weights[tile / WIDE][tile % WIDE] =
                transposed(to_fragment<T>(stored_weights[tile / WIDE][tile % WIDE].widened()));
        }
        Accumulator h = stored.widened();

        // All the columns of what the next product multiplies.
        Fragment<T> row[WIDE];
        const auto exchange = [&](const Accumulator& mine) {
            auto& tiles = shared.tiles[exchanges++ % 2];
            tiles[warp()][lane()] = to_fragment<T>(mine);
            if (WIDE > 1) sync_block();
            UNROLL
            for (int from = 0; from < WIDE; from++) {
                row[from] = tiles[from][lane()];
            }
        };
        const auto gate_sums = [&](int gate) {
            Accumulator sums = x[gate].widened();
            UNROLL
            for (int from = 0; from < WIDE; from++) {
                multiply_add(sums, row[from], weights[gate][from]);
            }
            return sums;
        };
        NO_UNROLL
        for (u32 t = 0;;) {
            exchange(h);
            Accumulator forget = {};
            if constexpr (GATES == 3) {
                Accumulator kept = gate_sums(RESET);
                forget = gate_sums(FORGET);
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    kept.v[e] = sigmoid(kept.v[e]).value * h.v[e];
                    forget.v[e] = sigmoid(forget.v[e]).value;
                }
                exchange(kept);
            }
            const Accumulator candidate = gate_sums(CANDIDATE);
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                const float z = rough_tanh(candidate.v[e]);
                h.v[e] = GATES == 3 ? fmaf(1 - forget.v[e], z, forget.v[e] * h.v[e]) : z;
            }
            UNROLL
            for (int which = 0; which < LANE_ROWS; which++) {
                const Floats<RUN> y = slots[which].is_written ? run_of(h, which) : Floats<RUN>{};
                if (is_entry[which]) store_run(token(a.y, which, t), warp(), size, y);
            }
            if (++t == (u32)a.sequences.length) break;
            fetch(t);
        }
        UNROLL
        for (int which = 0; which < LANE_ROWS; which++) {
            if (is_entry[which] && slots[which].is_written) store_run(state_of(which), warp(), size, run_of(h, which));
            step.slots.report(slots[which]);
        }
    });
}

}  // namespace xma

#include "platform/entry.cuh"
