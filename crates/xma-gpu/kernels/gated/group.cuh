// Backward without the delta rule, where a group of heads shares its queries and keys, as in Mamba-2.
//
// No token then reads the state to find what it writes, so the scans need only move it on, a whole span at a time. And
// the heads' scores can be summed before they meet the queries and keys. With G the running sum of g in a span, and
// D[i][j] = exp(G[i] − G[j]) for j ≤ i:
//
//   group_gates.cu      G and beta, for the other three
//   group_states.cuh    the state before each span, and the gradient of the one after it
//   group_keys.cuh      dq[i]  = Σ over the heads of exp(G[i]) · state dy[i]
//                       dk[j]  = Σ over the heads of D[last][j] beta[j] dstate v[j]
//   group_values.cuh    dw[j]  = D[last][j] k[j]ᵀ dstate + Σ D[i][j] q[i]·k[j] dy[i], which gives dv and dbeta
//                       dq[i] += Σ P[i][j] k[j]     P[i][j] = Σ over the heads of D[i][j] beta[j] dy[i]·v[j]
//                       dk[j] += Σ P[i][j] q[i]
//
// All of that is a sum over the values, so each strip of 64 of a head's values counts as a head of its own.
#pragma once
#include "gated/tiles.cuh"

namespace xma {

constexpr int GROUP_SPAN = 128;
constexpr int GROUP_STRIP = 64;

// The kernels after the first.
enum { GROUP_STATES, GROUP_KEYS, GROUP_VALUES };

// Of one span of one strip. Past a sequence's end, g and beta are 0.
struct alignas(16) SpanGates {
    // G is in base 2.
    float sums[GROUP_SPAN], strength[GROUP_SPAN];
    // group_keys.cuh leaves these for dg: what each token reads of the state, and each warp's share of state · dstate.
    float reads[GROUP_SPAN], through[GROUP_SPAN / TILE];

    DEVICE float from_start(int token) const { return fast_exp2(sums[token]); }
    DEVICE float to_end(int token) const { return fast_exp2(sums[GROUP_SPAN - 1] - sums[token]); }
    DEVICE float decay() const { return from_start(GROUP_SPAN - 1); }
};
constexpr int SPAN_GATES_BYTES = 1568;
static_assert(sizeof(SpanGates) == SPAN_GATES_BYTES, "the host makes room for them");

using StripValues = Panels<GROUP_SPAN, GROUP_STRIP>;

// The strips of all the heads are numbered in a row.
struct GroupStrip {
    int number, head, left;

    static DEVICE u32 in_head(const GatedArguments& a) { return ceil_div<u32>(a.value, GROUP_STRIP); }
    static DEVICE u32 count(const GatedArguments& a) { return (u32)a.heads * in_head(a); }

    DEVICE GroupStrip(const GatedArguments& a, u32 number)
        : number(number), head(number / in_head(a)), left(number % in_head(a) * GROUP_STRIP) {}

    DEVICE SpanGates& gates(const GatedArguments& a, i64 span) const {
        return ((SpanGates*)a.group.gates)[span * count(a) + number];
    }

    template <int DEPTH> DEVICE T* checkpoint(const GatedArguments& a, i64 span, bool is_gradient) const {
        const bool is_borrowed = span < a.group.borrowed_spans;
        void* const all = is_gradient ? a.dcheckpoints : is_borrowed ? a.group.borrowed : a.checkpoints;
        const i64 place = is_gradient || is_borrowed ? span : span - a.group.borrowed_spans;
        return (T*)all + (place * count(a) + number) * (GROUP_STRIP * DEPTH);
    }
};

// A span, and some of the strips of one group. It is kept in shared memory, since the sums leave no registers for it.
struct GroupJob {
    Sequence s;
    i64 span;
    // `entry` is the place in dq and dk.
    int entry, key_head, first_strip, strips;
    // Whether there is no state before the span.
    int starts_empty;

    // Calls body() for each of the block's jobs that is not a gap.
    template <class Products, class Body> DEVICE void each(const GatedArguments& a, Body body) {
        FOR_EACH_BLOCK(index, a.span_jobs) {
            if (thread() == 0) {
                const int entries = a.q.by_readers.quotient(a.heads) * a.splits;
                span = divide(index, entries);
                entry = index - span * entries;
                key_head = divide(entry, a.splits);
                strips = GroupStrip::count(a) / entries;
                first_strip = entry * strips;
                const SpanPlace place = a.find_span<GROUP_SPAN>(span);
                s = place.s;
                starts_empty = place.offset == 0 && !a.state.address;
            }
            sync_block();
            if (Products::uniform(s.length) > 0) body();
            Products::publish();
            sync_block();
        }
    }

    // Writes a warp's 16 tokens, from `top` on.
    template <class Rows>
    DEVICE void write(const Rows& from, int top, const Tokens& to, int head, int left, int width) const {
        Input* const first = row_after(to.first<Input>(s, head) + left, top, to.step());
        sync_warp();
        from.from_row(top).template write<TILE, WARP>(lane(), first, to.step(), (int)s.length - top, width - left);
    }
};

}  // namespace xma
