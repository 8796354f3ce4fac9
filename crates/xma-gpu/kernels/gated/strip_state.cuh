// Where a scanning warp's 16 columns of a state come from, and where they go.
//
// With too few heads to fill the device, sequences are cut into segments. A first launch `summarizes` each as
// state ↦ transition · state + addition, gated_join_segments chains those, and a second launch starts from its results.
#pragma once
#include "gated/scan_plan.cuh"

namespace xma {

template <class Plan> struct StripState {
    static constexpr int SCAN = Plan::SCAN;
    static constexpr int DEEP = Plan::DEPTH / TILE;
    static constexpr bool DELTA = Plan::DELTA;
    static constexpr int DECAYS = Plan::PER_CHANNEL ? ceil_div(Plan::DEPTH, WARP) : 1;

    // A stored matrix, and the distances between its keys and between its values.
    struct Stored {
        AnyFloats first;
        int key_stride, value_stride;
    };

    const GatedArguments& a;
    const ScanJob<Plan>& job;
    // Within the strip.
    int left;
    Accumulator state[DEEP] = {};
    float skip[LANE_ROWS] = {};
    float dskip[LANE_ROWS] = {};
    // Over the segment: the head's, or that of every WARP-th channel. Without the delta rule that is the transition.
    float total_decay[DECAYS];

    DEVICE bool has_skip() const { return !DELTA && SCAN != RESIDUALS && a.skip.address; }

    template <class Decay> DEVICE void note_decays(Decay decay) {
        UNROLL
        for (int i = 0; i < DECAYS; i++) {
            total_decay[i] *= decay(lesser(i * WARP + lane(), Plan::DEPTH - 1));
        }
    }

    // Calls body(element, whether it exists, its place). The tiles take turns in the first registers, since unrolling
    // all of this would be most of the kernel's code and of its time to compile.
    template <class Body> DEVICE void each_element(const Stored& matrix, Body body) {
        constexpr int AT_ONCE = DEEP % 2 ? 1 : 2;
        NO_UNROLL
        for (int first = 0; first < DEEP; first += AT_ONCE) {
            Accumulator tiles[AT_ONCE];
            UNROLL
            for (int d = 0; d < AT_ONCE; d++) {
                tiles[d] = state[d];
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const int row = (first + d) * TILE + tile_column(e);
                    const int column = job.left() + left + tile_row(e);
                    const bool exists = row < (int)a.key && column < (int)a.value;
                    body(tiles[d].v[e], exists, exists ? row * matrix.key_stride + column * matrix.value_stride : 0);
                }
            }
            UNROLL
            for (int d = 0; d < DEEP; d++) {
                state[d] = d + AT_ONCE < DEEP ? state[(d + AT_ONCE) % DEEP] : tiles[(d + AT_ONCE) % DEEP % AT_ONCE];
            }
        }
    }

    // Calls body(tile, its place) for the segment's state or its transition. Each warp has a band of its own there.
    template <class Body> DEVICE void each_segment_tile(Body body) {
        if (job.left() + left >= job.width(a)) return;
        const float* all = job.is_transition ? a.transitions : a.segment_states;
        const i64 band = job.state * ceil_div(job.width(a), TILE) + (job.left() + left) / TILE;
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            body(state[d], held_tile<Plan::DEPTH>(all, band, d));
        }
    }

    DEVICE Stored own(const AnyFloats& states) const {
        const AnyFloats first =
            states.address ? states + (job.sequence * a.heads + job.head) * a.key * a.value : states;
        return {first, a.value_major ? 1 : (int)a.value, a.value_major ? (int)a.key : 1};
    }

    // The warp's rows of the checkpoint of the span that the chunk from `first` on is in.
    DEVICE T* checkpoint(u32 first) const {
        const i64 span = a.first_span<Plan::SPAN>(job.sequence) + (job.offset + first) / Plan::SPAN;
        void* const all = SCAN == REVERSE ? a.dcheckpoints : a.checkpoints;
        return checkpoint_at<Plan::DEPTH>(a, all, span, job.head) + (job.left() + left) * Plan::DEPTH;
    }

    DEVICE void begin() {
        for (float& decay : total_decay) {
            decay = 1;
        }
        const Stored from = own(SCAN == REVERSE ? a.dfinal_state : a.state);
        if (DELTA && job.is_transition) {
            UNROLL
            for (int d = 0; d < DEEP; d++) {
                state[d] = tile_of([&](int e) { return d * TILE + tile_column(e) == job.left() + left + tile_row(e); });
            }
        } else if (a.segments > 1) {
            if (!job.summarizes(a))
                each_segment_tile([](Accumulator& tile, const HeldTile& stored) { tile = stored.load(); });
        } else if (from.first.address) {
            each_element(from, [&](float& element, bool exists, int place) {
                const float stored = from.first.get(place);
                element = exists ? stored : 0;
            });
        }
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            if (has_skip()) skip[r] = a.skip_at(job.head, job.left() + left + lane_row(r));
        }
    }

    DEVICE void end() {
        const Stored last = own(SCAN == REVERSE ? a.dstate : a.final_state);
        const bool is_last = SCAN != RESIDUALS && job.segment == (SCAN == REVERSE ? 0 : a.segments - 1);
        if (job.summarizes(a)) {
            each_segment_tile([](const Accumulator& tile, HeldTile& stored) { stored.store(tile); });
        } else if (last.first.address && is_last) {
            each_element(last, [&](float element, bool exists, int place) {
                if (exists) last.first.set(place, element);
            });
        }
        if (!DELTA && SCAN == RESIDUALS && a.transitions && job.strip == 0 && left == 0) {
            UNROLL
            for (int first = 0; first < Plan::DEPTH; first += WARP) {
                const float decay = total_decay[Plan::PER_CHANNEL ? first / WARP : 0];
                if (first + lane() < Plan::DEPTH) a.transitions[job.state * Plan::DEPTH + first + lane()] = decay;
            }
        }
        if (DELTA || SCAN != REVERSE || !a.skip_terms || job.summarizes(a)) return;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            const float sum = sum_along_row(dskip[r]);
            const int column = job.left() + left + lane_row(r);
            if (column < a.value && !(lane() & ROW_MATES)) a.skip_terms[job.state * a.value + column] = sum;
        }
    }
};

}  // namespace xma
