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
// is a plain sum of outer products, and a third kernel makes dq, dk and dg from it. Heads that share
// their keys and lack the delta rule go another way: see group.cuh.
#pragma once
#include "gated/gate_rule.cuh"
#include "recurrent/sequences.cuh"
#include "recurrent/step.cuh"
#include "tile/reduce.cuh"
#include "tile/prefix.cuh"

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

// What the kernels for a decay per channel leave for each other; see channels.cuh.
struct ChannelScratch {
    // [chunk, head], each a ChunkRecord. They may be the same.
    void *prepared, *reads;
    // [span, head, channel]
    float *bias_terms, *rate_terms;
};

// What the kernels of group.cuh leave for each other.
struct GroupScratch {
    // [span, strip], each a SpanGates.
    void* gates;
    // The checkpoints of the first spans lie in dv, which is written last. `checkpoints` has the others.
    void* borrowed;
    i64 borrowed_spans;
};

// A span's own tokens, which start at token `offset` of sequence number `sequence`.
struct SpanPlace {
    Sequence s;
    i64 sequence, offset;
};

struct GatedArguments {
    // A step's slots in `state`, which is then also `final_state`.
    Slots slots;
    Sequences sequences;
    i64 heads, key, value, skip_width, value_major, is_delta, normalize_qk;
    float scale, eps;
    // For the plain kernels' jobs.
    Divisor by_heads, by_strips;
    AnyFloats skip, state, final_state;
    // `gates` makes the decay and the strength from the last two.
    Tokens q, k, v, log_decay, strength;
    GateRule gates;
    // `y` is dy in backward.
    Tokens y, dw;
    ChannelScratch channels;
    GroupScratch group;
    // The residuals of the even heads and of the odd ones. They are v unless this is the delta rule.
    Tokens z[2];
    // All but dv may be parts, with an entry for each block or warp that shares a token.
    Tokens dq, dk, dv, dlog_decay, dstrength;
    AnyFloats dfinal_state, dstate;
    // [sequence, segment, head, value], or [span, head, value] for group.cuh.
    float* skip_terms;
    // [head, token]
    TokenFactors* factors;
    // [span, head, a state]: the state before each span, and the gradient of the one after it.
    void *checkpoints, *dcheckpoints;
    // For each sequence, segment and head; see join_segments.cu. The transitions are made if there is room for them.
    float *segment_states, *transitions;
    i64 segments, summarizes;
    // Of the kernels that take spans: all their jobs, and those that share the heads of one key.
    i64 span_jobs, splits;
    // Whether dq and dk are f32 parts, which a later kernel takes through the norms.
    i64 has_key_parts;

    DEVICE float skip_at(i64 head, int column) const {
        return skip.get(head * skip_width + lesser<u32>(column, value - 1) / ((u32)value / (u32)skip_width));
    }

    DEVICE const Tokens& residuals_of(int head) const { return z[head & 1]; }

    DEVICE TokenFactors* factors_of(i64 head) const {
        return factors + head * sequences.length * (sequences.offsets ? 1 : sequences.count);
    }

    // Spans start afresh in each sequence. Packed ones are numbered with gaps, which needs no pass over the offsets.
    template <int SPAN> DEVICE i64 first_span(i64 sequence) const {
        if (sequences.offsets) return sequences.offsets[sequence] / SPAN + sequence;
        return sequence * ceil_div<i64>(sequences.length, SPAN);
    }

    // The length is not positive if the span is a gap.
    template <int SPAN> DEVICE SpanPlace find_span(i64 span) const {
        const i64 sequence = sequences.offsets
                                 ? entry_at(span, sequences.count, [&](i64 i) { return first_span<SPAN>(i); })
                                 : divide(span, first_span<SPAN>(1));
        const Sequence whole = sequences[sequence];
        const i64 offset = (span - first_span<SPAN>(sequence)) * SPAN;
        const i64 length = lesser<i64>(SPAN, whole.length - offset);
        return {{whole.batch, whole.start + offset, length, whole.token + offset}, sequence, offset};
    }
};

}  // namespace xma
