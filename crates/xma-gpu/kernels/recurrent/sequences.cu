// The small passes around a recurrence: checking offsets, adding up partial results, and filling unused tokens.
#include "tile/reduce.cuh"
#include "recurrent/sequences.cuh"

namespace xma {

struct OffsetsArguments {
    GivenOffsets offsets;
    // The offsets, all 0 if any is bad, and then whether any was.
    i64* checked;
};

DEVICE u32 count_bad(const GivenOffsets& offsets, ReductionScratch& scratch) {
    u32 bad = 0;
    for (i64 i = thread(); i < offsets.count; i += THREADS) {
        bad |= offsets.is_bad(i);
    }
    bad = sum_over<THREADS>(bad, &scratch);
    if (thread() == 0 && bad) offsets.fault.raise();
    return bad;
}

DEVICE void publish(const OffsetsArguments& run, u32 bad) {
    for (i64 i = thread(); i < run.offsets.count; i += THREADS) {
        run.checked[i] = bad ? 0 : run.offsets.given[i];
    }
    if (thread() == 0) run.checked[run.offsets.count] = bad;
}

// One block.
template <class = void> KERNEL void check_offsets(const OffsetsArguments& a, ReductionScratch& scratch) {
    let_later_kernels_start();
    publish(a, count_bad(a.offsets, scratch));
}

struct PairArguments {
    OffsetsArguments runs[2];
};

// One block. A bad offset in either list makes both bad.
template <class = void> KERNEL void check_offset_pair(const PairArguments& a, ReductionScratch& scratch) {
    let_later_kernels_start();
    u32 bad = count_bad(a.runs[0].offsets, scratch);
    bad |= count_bad(a.runs[1].offsets, scratch);
    publish(a.runs[0], bad);
    publish(a.runs[1], bad);
}

struct TokenRows {
    Tokens out;
    // Tokens in one entry of the batch and in all, entries for each token, and the width of each.
    i64 length, tokens, heads, width;

    DEVICE i64 index(i64 row) const {
        const i64 token = divide(row, heads);
        const i64 batch = divide(token, length);
        return batch * out.batch_stride + (token - batch * length) * out.token_stride +
               (row - token * heads) * out.head_stride;
    }
};

struct SumPartsArguments {
    TokenRows rows;
    // [token, head, part, width]
    const float* parts;
    i64 count, add;
    // With more than one segment, the parts are this one's buffer, and only its rows are written.
    Sequences sequences;
    Segment segment;
};

// Sets each row, or adds to it, the sum of its parts in order. A thread has BATCH loads in flight.
template <int N, int BATCH> KERNEL void sum_parts(const SumPartsArguments& a) {
    constexpr int RUN = 256;
    const i64 width = a.rows.width;
    const i64 tokens = a.segment.count > 1 ? a.segment.odd_start : a.rows.tokens;
    for_each_pack<N>(Extent{tokens * a.rows.heads, width}, [&](i64 part_row, i64 column, i64 left) {
        i64 row = part_row;
        if (a.segment.count > 1) {
            const i64 place = divide(part_row, a.rows.heads);
            const auto start_of = [&](i64 index) { return a.segment.start_in_buffer(a.sequences[index], index); };
            const i64 sequence = entry_at(place, a.sequences.count, start_of);
            const Sequence s = a.sequences[sequence];
            const i64 step = a.segment.first(s) + place - start_of(sequence);
            if (step >= a.segment.end(s)) return;
            row += (s.token + step - place) * a.rows.heads;
            part_row += a.segment.buffer_start() * a.rows.heads;
        }
        const float* parts = a.parts + part_row * a.count * width + column;
        Floats<N> total = {};
        for (i64 start = 0; start < a.count; start += RUN) {
            const int run = lesser<i64>(RUN, a.count - start);
            Floats<N> sum = {};
            // The last batch is loaded all at once too.
            NO_UNROLL
            for (int first = 0; first < run; first += BATCH) {
                Floats<N> x[BATCH];
                UNROLL
                for (int part = 0; part < BATCH; part++) {
                    x[part] = first + part < run ? load_floats<N, true>(parts + (start + first + part) * width, N)
                                                 : Floats<N>{};
                }
                UNROLL
                for (int part = 0; part < BATCH; part++) {
                    UNROLL
                    for (int i = 0; i < N; i++) {
                        sum.v[i] += x[part].v[i];
                    }
                }
            }
            UNROLL
            for (int i = 0; i < N; i++) {
                total.v[i] += sum.v[i];
            }
        }
        const AnyFloats& out = a.rows.out.data;
        const i64 index = a.rows.index(row) + column;
        if constexpr (N == 1) {
            out.write(index, total.v[0], a.add);
        } else {
            out.store(index, total, left, a.add);
        }
    });
}

struct TailArguments {
    TokenRows rows;
    // The last checked offset, and after it whether any was bad.
    const i64* end;
    float filler;
};

// Sets the tokens past the last offset to the filler, or to NaN after bad offsets.
template <class = void> KERNEL void fill_tail(const TailArguments& a) {
    let_later_kernels_start();
    const i64 first = a.end[0] * a.rows.heads;
    const float filler = a.end[1] ? not_a_number() : a.filler;
    FOR_EACH_WARP(row, a.rows.tokens * a.rows.heads - first) {
        const i64 start = a.rows.index(first + row);
        for (i64 column = lane(); column < a.rows.width; column += WARP) {
            a.rows.out.data.set(start + column, filler);
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
