// The passes around a loss that makes its own logits: sorting its rows, and the entropy of stored logits.
#include "loss/entropy.cuh"
#include "tile/prefix.cuh"

namespace xma {

struct LossOrderArguments {
    Indices labels;
    signed64 ignore_index;
    i64 rows, chunk;
    i32 *order, *places, *offsets;
    i64* sorted_labels;
    // May be absent: the chunk that has all the rows that count, if they are at most this many.
    i32* few_offsets;
    float* is_few;
    i64 most_few;
};

// One block. Rows whose labels count go first.
template <class = void> KERNEL void loss_order(const LossOrderArguments& a, ReductionScratch& scratch) {
    // A thread takes this many neighbours at a time, so that their loads are in flight together.
    constexpr int RUN = 4;
    u32 own = 0;
    UNROLL_BY(8)
    for (i64 row = thread(); row < a.rows; row += THREADS) {
        own += a.labels[row] != a.ignore_index;
    }
    const u32 live = sum_over<THREADS>(own, &scratch);
    u32 earlier_live = 0;
    for (i64 start = 0; start < a.rows; start += RUN * THREADS) {
        const i64 first = start + RUN * thread();
        i64 labels[RUN];
        own = 0;
        UNROLL
        for (int i = 0; i < RUN; i++) {
            labels[i] = first + i < a.rows ? a.labels[first + i] : a.ignore_index;
            own += labels[i] != a.ignore_index;
        }
        const Prefix prefix = block_prefix_sum(own, scratch);
        u32 next_live = earlier_live + prefix.before;
        u32 next_ignored = live + first - next_live;
        earlier_live += prefix.total;
        UNROLL
        for (int i = 0; i < RUN; i++) {
            if (first + i >= a.rows) break;
            const u32 place = labels[i] != a.ignore_index ? next_live++ : next_ignored++;
            a.order[place] = first + i;
            a.places[first + i] = place;
            a.sorted_labels[place] = labels[i];
        }
    }
    const bool is_few = a.few_offsets && live <= a.most_few;
    if (a.few_offsets && thread() == 0) {
        a.few_offsets[0] = 0;
        a.few_offsets[1] = is_few ? live : 0;
        *a.is_few = is_few;
    }
    for (i64 chunk = thread(); chunk * a.chunk < a.rows; chunk += THREADS) {
        a.offsets[2 * chunk] = 0;
        a.offsets[2 * chunk + 1] = is_few ? 0 : greater<i64>(0, lesser(live - chunk * a.chunk, a.chunk));
    }
}

struct EntropyArguments {
    // `dloss` is the entropies' gradient.
    LossArguments loss;
    Summaries summaries;
};

// A block for each row of f32 logits. Sets its summary, or adds the entropy's gradient to dx.
template <int KIND, class DX> KERNEL void loss_entropy(const EntropyArguments& a, ReductionScratch& scratch) {
    const Logits& logits = a.loss.logits;
    const i64 classes = a.loss.extent.width;
    FOR_EACH_BLOCK(row, a.loss.extent.rows) {
        if (a.loss.labels[row] == a.loss.ignore_index) {
            if (!present<DX>) a.summaries.set_ignored(row);
            continue;
        }
        const float* x = a.loss.x.row<float>(row);
        Top top;
        UNROLL_BY(4)
        for (i64 column = thread(); column < classes; column += THREADS) {
            top = Top::merged(top, {logits.u<KIND>(x[column]), (i32)column});
        }
        top = reduce<THREADS>(top, [](Top x, Top y) { return Top::merged(x, y); }, &scratch);
        Gaps gaps = {};
        UNROLL_BY(4)
        for (i64 column = thread(); column < classes; column += THREADS) {
            gaps.add(logits, logits.u<KIND>(x[column]), top.u);
        }
        gaps = gaps.over_block(scratch);
        if constexpr (present<DX>) {
            DX* dx = a.loss.dx.row<DX>(row);
            const float factor = a.loss.dloss[a.summaries.order[row]] * logits.multiplier * logits.scale / gaps.total;
            for (i64 column = thread(); column < classes; column += THREADS) {
                const float u = logits.u<KIND>(x[column]);
                const float slope = KIND == CAPPED ? logits.slope_of_cap(x[column]) : 1;
                const float dz = logits.term(u, top.u) * (gaps.mean() - Gaps::gap(u, top.u));
                dx[column] = narrow<DX>(fmaf(dz * slope, factor, widen(dx[column])));
            }
        } else {
            a.summaries.set(row, logits, top, gaps, classes);
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
