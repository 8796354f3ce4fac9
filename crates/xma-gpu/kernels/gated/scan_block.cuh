// The gated scans on the matrix cores, in chunks of 16 tokens; scan.cuh has the formulas.
//
// A block takes STRIP columns of one head's state. Each scanning warp keeps 16 of them, transposed, so that the state
// is a product's fragment without leaving the registers. Each of the CHUNKS preparing warps moves and prepares one
// chunk of every stage. Stages go round three buffers. Each role has a loop of its own, with one barrier in a turn:
//
//   preparers                                  scanners
//   write stage n − 1, and fetch n + 2 there   scan stage n, leaving the results in place of v or dy
//   prepare stage n + 1
//   sync_block                                 sync_block
//
// With too few heads to fill the device, sequences are cut into segments. A first launch `summarizes` each as
// state ↦ transition · state + addition, gated_join_segments chains those, and a second launch starts from its results.
#pragma once
#include "gated/preparer.cuh"

namespace xma {

// Scales each column, which is a token.
DEVICE Accumulator by_tokens(Accumulator tile, const float (&factors)[TILE], float sign = 1) {
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        tile.v[e] *= sign * factors[tile_column(e)];
    }
    return tile;
}

// A scanning warp. Its tiles have a row for each of its values.
template <class Plan, class Products> struct Scanner {
    using Rows = typename Plan::Rows;
    using Notes = typename Plan::Notes;
    static constexpr int SCAN = Plan::SCAN;
    static constexpr int DEEP = Plan::DEPTH / TILE;
    static constexpr bool DELTA = Plan::DELTA;

    const GatedArguments& a;
    const ScanJob<Plan>& job;
    // Within the strip.
    int left;
    Accumulator state[DEEP] = {};
    float skip[LANE_ROWS] = {};
    float dskip[LANE_ROWS] = {};
    float total_decay = 1;

    DEVICE bool has_skip() const { return !DELTA && SCAN != RESIDUALS && a.skip.address; }

    // Calls body(element, place in a stored state or transition).
    template <class Body> DEVICE void each_element(bool is_value_major, Body body) {
        const int key_stride = is_value_major ? 1 : job.width(a);
        const int value_stride = is_value_major ? a.key : 1;
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                const int row = d * TILE + tile_column(e);
                const int column = job.left() + left + tile_row(e);
                if (row < (int)a.key && column < job.width(a)) {
                    body(state[d].v[e], row * key_stride + column * value_stride);
                }
            }
        }
    }

    DEVICE AnyFloats segment_state() const {
        const float* own = job.is_transition ? a.transitions + 2 * job.state * a.key * a.key
                                             : a.segment_states + job.state * a.key * a.value;
        return {(u64)own, AnyFloats::F32};
    }

    DEVICE AnyFloats own(const AnyFloats& states) const {
        return states.address ? states + (job.sequence * a.heads + job.head) * a.key * a.value : states;
    }

    DEVICE void begin() {
        const AnyFloats from = a.segments > 1 ? segment_state() : own(SCAN == REVERSE ? a.dfinal_state : a.state);
        if (DELTA && job.is_transition) {
            UNROLL
            for (int d = 0; d < DEEP; d++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    state[d].v[e] = d * TILE + tile_column(e) == job.left() + left + tile_row(e);
                }
            }
        } else if (from.address && !a.summarizes) {
            each_element(a.value_major, [&](float& element, int place) { element = from.get(place); });
        }
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            if (has_skip()) skip[r] = a.skip_at(job.head, job.left() + left + lane_row(r));
        }
    }

    DEVICE void end() {
        const AnyFloats to = a.summarizes ? segment_state() : own(SCAN == REVERSE ? a.dstate : a.final_state);
        const bool is_last = SCAN != RESIDUALS && job.segment == (SCAN == REVERSE ? 0 : a.segments - 1);
        // A transition is stored both ways round.
        const int copies = job.is_transition ? 2 : to.address && (a.summarizes || is_last);
        NO_UNROLL
        for (int copy = 0; copy < copies; copy++) {
            each_element(job.is_transition ? copy == 0 : a.value_major,
                         [to = to + copy * a.key * a.key](float element, int place) { to.set(place, element); });
        }
        if (!DELTA && a.transitions && job.strip == 0 && thread() == 0) a.transitions[job.state] = total_decay;
        if (DELTA || SCAN != REVERSE || !a.skip_terms || a.summarizes) return;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            const float sum = sum_along_row(dskip[r]);
            const int column = job.left() + left + lane_row(r);
            if (column < a.value && !(lane() & ROW_MATES)) a.skip_terms[job.state * a.value + column] = sum;
        }
    }

    // At the span that the chunk from `first` on is in.
    DEVICE void save(void* checkpoints, int first) const {
        if (job.left() + left >= a.value) return;
        const i64 span = a.first_span<Plan::SPAN>(job.sequence) + (job.offset + first) / Plan::SPAN;
        const T* rows = checkpoint_at<Plan::DEPTH>(a, checkpoints, span, job.head) + (job.left() + left) * Plan::DEPTH;
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            store_fragment_anywhere(CheckpointTile{rows + d * TILE * TILE}, to_fragment<T>(state[d]));
        }
    }

    // Starts reading the state with the keys and perhaps the queries, and lets it decay over the chunk meanwhile.
    template <int N, class Keys>
    DEVICE void read_state(Accumulator (&reads)[N], Fragment<T> (&rounded)[DEEP], const Keys& keys, float decay) {
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            rounded[d] = to_fragment<T>(state[d]);
        }
        Products::begin(reads, rounded);
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            Products::times_rows(reads, rounded[d], keys, d * TILE);
        }
        Products::commit();
        let_decay(decay);
    }

    DEVICE void let_decay(float decay) {
        total_decay *= decay;
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                state[d].v[e] *= decay;
            }
        }
    }

    DEVICE void add_skip(Accumulator& sum, const Accumulator& x) const {
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            sum.v[e] = fmaf(skip[which_row(e)], x.v[e], sum.v[e]);
        }
    }

    // KIND is SCAN, or RESIDUALS for a summary.
    template <int KIND> DEVICE void forward(Rows& rows, const Notes& notes) {
        const PreparedChunk& p = notes.prepared;
        Fragment<T> rounded = load_fragment<LEFT, true>(rows.values.tile(0, left));
        // By the keys, if this is the delta rule, and then by any queries.
        constexpr int READS = DELTA + (KIND == OUTPUTS);
        Accumulator reads[greater(READS, 1)] = {};
        Fragment<T> rounded_state[DEEP];
        if constexpr (READS == 0) {
            let_decay(p.decay);
        } else {
            read_state(reads, rounded_state, rows.keys.from_row(DELTA ? 0 : TILE), p.decay);
        }
        Accumulator z = to_accumulator(rounded);
        if (DELTA) {
            Products::await(reads, rounded_state);
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                z.v[e] = fmaf(-p.read[tile_column(e)], reads[0].v[e], z.v[e]);
            }
            rounded = to_fragment<T>(z);
            z = {};
            multiply_add(z, rounded, load_fragment<RIGHT, true>(p.tiles[1]));
            rounded = to_fragment<T>(z);
        }
        Fragment<T> written = to_fragment<T>(by_tokens(z, p.write));
        Accumulator y = {};
        if (KIND == OUTPUTS) multiply_add(y, rounded, load_fragment<RIGHT, false>(p.tiles[0]));
        if (KIND == OUTPUTS && !DELTA) Products::await(reads, rounded_state);
        Products::begin(state, written);
        Products::times_columns(state, written, rows.keys, 0);
        Products::commit();
        if constexpr (KIND == OUTPUTS) {
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                y.v[e] = fmaf(p.query[tile_column(e)], reads[READS - 1].v[e], y.v[e]);
            }
            if (has_skip()) add_skip(y, z);
            rounded = to_fragment<T>(y);
        }
        if (KIND == OUTPUTS || (DELTA && SCAN == RESIDUALS))
            store_fragment(rows.values.tile(0, left), transposed(rounded));
        Products::await(state, written);
    }

    // A summary needs only the gradient of the state, and without the delta rule that needs no reads.
    template <bool HAS_RESULTS> DEVICE void reverse(Rows& rows, Notes& notes) {
        const PreparedChunk& p = notes.prepared;
        const Fragment<T> rounded_dy = load_fragment<LEFT, true>(rows.values.tile(0, left));
        Accumulator reads[1] = {};
        Fragment<T> rounded_state[DEEP];
        if constexpr (DELTA || HAS_RESULTS) {
            read_state(reads, rounded_state, rows.keys.from_row(0), p.decay);
        } else {
            let_decay(p.decay);
        }
        // What the queries add to the gradient of the state, and what the keys take from it.
        const Accumulator dy = to_accumulator(rounded_dy);
        Fragment<T> terms[1 + DELTA] = {to_fragment<T>(by_tokens(dy, p.query))};
        Accumulator dw = {};
        if constexpr (DELTA || HAS_RESULTS) {
            multiply_add(dw, rounded_dy, load_fragment<RIGHT, true>(p.tiles[0]));
            Products::await(reads, rounded_state);
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                dw.v[e] = fmaf(p.write[tile_column(e)], reads[0].v[e], dw.v[e]);
            }
        }
        if constexpr (DELTA) {
            const Fragment<T> direct = to_fragment<T>(dw);
            dw = {};
            multiply_add(dw, direct, load_fragment<RIGHT, false>(p.tiles[1]));
        }
        Accumulator dv = by_tokens(dw, p.strength);
        if constexpr (DELTA) terms[1] = to_fragment<T>(by_tokens(dv, p.read, -1));
        Products::begin(state, terms);
        Products::times_columns(state, terms[0], rows.keys, TILE);
        if constexpr (DELTA) Products::times_columns(state, terms[1], rows.keys, 0);
        Products::commit();
        if (HAS_RESULTS) leave_gradients(rows, notes, dy, dw, dv);
        Products::await(state, terms);
    }

    // dv takes the place of dy.
    DEVICE void leave_gradients(Rows& rows, Notes& notes, const Accumulator& dy, const Accumulator& dw,
                                Accumulator dv) {
        if (has_skip()) {
            add_skip(dv, dy);
            const Accumulator v = to_accumulator(load_fragment<LEFT, true>(rows.values.tile(TILE, left)));
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                dskip[which_row(e)] = fmaf(dy.v[e], v.v[e], dskip[which_row(e)]);
            }
        }
        const Fragment<T> z = load_fragment<RIGHT, false>(rows.values.tile(TILE, left));
        const Fragment<T> by_token[] = {transposed(to_fragment<T>(dw)), transposed(to_fragment<T>(dv))};
        Accumulator products = {};
        multiply_add(products, by_token[0], z);
        store_fragment(rows.values.tile(0, left), by_token[1]);
        each_on_diagonal(products, [&](int token, float sum) { notes.dstrength[left / TILE][token] = sum; });
    }

    DEVICE void scan_chunk(Rows& rows, Notes& notes, int turn) {
        const u32 first = job.first_token(turn);
        if constexpr (SCAN == REVERSE) {
            if (a.summarizes) return reverse<false>(rows, notes);
            if (first % Plan::SPAN == Plan::SPAN - TILE || turn == 0) save(a.dcheckpoints, first);
            reverse<true>(rows, notes);
        } else {
            if (SCAN == OUTPUTS && a.summarizes) return forward<RESIDUALS>(rows, notes);
            if (SCAN == RESIDUALS && !a.summarizes && first % Plan::SPAN == 0) save(a.checkpoints, first);
            forward<SCAN>(rows, notes);
        }
    }

    DEVICE void run(typename Plan::Shared& shared) {
        constexpr int GROUP_COLUMNS = Products::GROUP * TILE;
        const int chunks = job.left() + left / GROUP_COLUMNS * GROUP_COLUMNS < job.width(a) ? job.chunks() : 0;
        begin();
        sync_block();
        sync_block();
        for (int stage = 0, buffer = 0; stage <= job.stages(); stage++) {
            const int count = lesser(Plan::CHUNKS, chunks - stage * Plan::CHUNKS);
            NO_UNROLL
            for (int chunk = 0; chunk < count; chunk++) {
                scan_chunk(shared.rows[buffer][chunk], shared.notes[buffer][chunk], stage * Plan::CHUNKS + chunk);
            }
            sync_block();
            buffer = buffer == Plan::BUFFERS - 1 ? 0 : buffer + 1;
        }
        end();
    }
};

template <class Plan, class Products> DEVICE void scan_block(const GatedArguments& a, typename Plan::Shared& shared) {
    const int own = Products::uniform(warp());
    FOR_EACH_BLOCK(index, ScanJob<Plan>::count(a)) {
        const ScanJob<Plan> job(a, index);
        if (own < Plan::SCANNERS) {
            Scanner<Plan, Products>{a, job, own * TILE}.run(shared);
        } else {
            feed_scan<Plan, Products>(a, job, shared, own - Plan::SCANNERS);
        }
    }
}

}  // namespace xma
