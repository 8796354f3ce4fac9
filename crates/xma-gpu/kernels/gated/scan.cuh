// What the gated scans share. For each head and token, with a = exp(g):
//
//   forward                                   reverse
//   state = a · state                         dstate += scale · q dyᵀ
//   z     = v − kᵀ state, or just v           dw      = kᵀ dstate
//   state = state + beta · k zᵀ               dv      = beta · dw + skip · dy
//   y     = scale · qᵀ state + skip · v       dstate  = a · (dstate − beta · k dwᵀ), or just a · dstate
//
// Both go along the values' axis with no sums across it, so warps that hold different columns of a state never wait for
// each other. Backward scans forward again for the residuals z, and then in reverse for dv. With those known, the state
// is a plain sum of outer products, and a third kernel makes dq, dk and dg from it.
#pragma once
#include "recurrent/sequences.cuh"
#include "tile/reduce.cuh"

namespace xma {

// The three scans. RESIDUALS makes no outputs, and leaves what the later kernels need.
enum { OUTPUTS, RESIDUALS, REVERSE };

// Steps between the plain kernels' checkpoints.
constexpr int PLAIN_SPAN = 32;

// Segments start at multiples of this, and so at the start of a span.
constexpr int SEGMENT_GRAIN = 128;

// What the reverse scan leaves of each token and head, so that the last kernel need not read whole queries and keys.
struct alignas(16) TokenFactors {
    // `query` includes the scale, and both include the normalisation.
    float log2_decay, strength, query, key;
};

struct GatedArguments {
    Sequences sequences;
    Tokens q, k, v, log_decay, strength;
    // `y` is dy in backward. `z` is v unless this is the delta rule.
    Tokens y, z, dw;
    // All but dv may be parts, with an entry for each block or warp that shares a token.
    Tokens dq, dk, dv, dlog_decay, dstrength;
    AnyFloats skip, state, final_state, dfinal_state, dstate;
    // [sequence, segment, head, value]
    float* skip_terms;
    // [token, head]
    TokenFactors* factors;
    // [span, head, a state]: the state before each span, and the gradient of the one after it.
    void *checkpoints, *dcheckpoints;
    // For each sequence, segment and head; see join_segments.cu. The transitions are made if there is room for them.
    float *segment_states, *transitions;
    i64 segments, summarizes;
    // A step's slots in `state`, which is then also `final_state`.
    Indices slots, is_new;
    FaultFlag bad_slot;
    i64 pool, heads, key, value, skip_width, value_major, is_delta, normalize_qk;
    // Of the last kernel: all its jobs, and those that share the heads of one key.
    i64 span_jobs, splits;
    float scale, eps;

    DEVICE float skip_at(i64 head, int column) const {
        return column < value ? skip.get(head * skip_width + column / (int)divide(value, skip_width)) : 0;
    }

    // Spans start afresh in each sequence. Packed ones are numbered with gaps, which needs no pass over the offsets.
    template <int SPAN> DEVICE i64 first_span(i64 sequence) const {
        if (sequences.offsets) return sequences.offsets[sequence] / SPAN + sequence;
        return sequence * ceil_div<i64>(sequences.length, SPAN);
    }
};

// The sum over the lanes up to this one, and over all, in groups of LANES. No later lane touches an earlier one's bits.
struct PrefixSum {
    float inclusive, total;
};

template <int LANES> DEVICE PrefixSum prefix_sum(float x) {
    PrefixSum sum = {x, x};
    UNROLL
    for (int mask = 1; mask < LANES; mask *= 2) {
        const float other = shuffle_xor(sum.total, mask);
        if (lane() & mask) sum.inclusive += other;
        sum.total += other;
    }
    return sum;
}

}  // namespace xma
