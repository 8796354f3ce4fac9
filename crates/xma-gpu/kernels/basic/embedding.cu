// y[token] = table[ids[token]]. Backward sets, or adds to, dtable[entry] = Σ dy[token] over that entry's tokens.
#include "tile/memory.cuh"

namespace xma {

// An entry's tokens: the first and the last, both counted so that 0 means none and the largest wins; their number; and
// the start of a list of them in any order, counted from 1.
struct Span {
    u64 first_from_end, last_from_one, count, list;
};

// Up to this many tokens are taken from the list, and sorted. More are searched for.
constexpr int FEW = 64;

struct EmbeddingArguments {
    // Tokens, and the width of the table.
    Extent extent;
    Rows table, y;
    Indices ids;
    FaultFlag fault;
    Span* spans;
    // For each token, the rest of its list.
    u64* links;
    i64 entries, add;
};

template <int N, class TABLE, class Y> KERNEL void embedding_forward(const EmbeddingArguments& a) {
    let_later_kernels_start();
    await_earlier_kernels();
    for_each_pack<N>(a.extent, [&](i64 token, i64 column, i64 left) {
        const i64 id = a.ids[token];
        Floats<N> y;
        if (id >= 0 && id < a.entries) {
            y = load_floats<N>(a.table.row<TABLE>(id) + column, left);
        } else {
            a.fault.raise();
            UNROLL
            for (int i = 0; i < N; i++) {
                y.v[i] = not_a_number();
            }
        }
        store_floats(a.y.row<Y>(token) + column, y, left);
    });
}

// Integer maxima do not depend on the order of arrival.
template <class = void> KERNEL void embedding_spans(const EmbeddingArguments& a) {
    FOR_EACH_THREAD(token, a.extent.rows) {
        const i64 id = a.ids[token];
        if (id >= 0 && id < a.entries) {
            atomicMax(&a.spans[id].first_from_end, (u64)(a.extent.rows - token));
            atomicMax(&a.spans[id].last_from_one, (u64)(token + 1));
            atomicAdd(&a.spans[id].count, (u64)1);
            a.links[token] = atomicExch(&a.spans[id].list, (u64)(token + 1));
        } else {
            a.fault.raise();
        }
    }
}

// Sets `sorted` to an entry's few tokens, in order.
DEVICE void sort_tokens(const EmbeddingArguments& a, const Span& span, i64* sorted) {
    const int count = span.count;
    i64* listed = sorted + FEW;
    if (thread() == 0) {
        for (u64 place = 0, next = span.list; place < count; next = a.links[next - 1]) {
            listed[place++] = next - 1;
        }
    }
    sync_block();
    if (thread() < count) {
        int rank = 0;
        for (int other = 0; other < count; other++) {
            rank += listed[other] < listed[thread()];
        }
        sorted[rank] = listed[thread()];
    }
    sync_block();
}

template <int N> union EmbeddingShared {
    // For an entry with few tokens: those in order, and then as they were listed.
    i64 tokens[2 * FEW];
    // For one with many: each thread's sum.
    Floats<N> partial[THREADS];
};

// A block takes one entry. If that has many tokens, the warps share out the search of its span, and their sums are
// added in order. `table` holds dtable and `y` holds dy.
template <int N, class DTABLE, class DY>
KERNEL void embedding_backward(const EmbeddingArguments& a, EmbeddingShared<N>& shared) {
    const i64 width = a.extent.width;
    Floats<N>* partial = shared.partial;
    FOR_EACH_BLOCK(entry, a.entries) {
        const i64 first = a.extent.rows - a.spans[entry].first_from_end;
        const i64 end = a.spans[entry].last_from_one;
        DTABLE* dtable = a.table.row<DTABLE>(entry);
        if (const u64 count = a.spans[entry].count; count <= FEW) {
            i64* tokens = shared.tokens;
            if (count > 2) sort_tokens(a, a.spans[entry], tokens);
            for (i64 column = thread() * N; column < width && (count > 0 || !a.add); column += THREADS * N) {
                Floats<N> sum = {};
                for (int place = 0; place < count; place++) {
                    const Floats<N> dy = load_floats<N>(a.y.row<DY>(count > 2 ? tokens[place]
                                                                    : place   ? end - 1
                                                                              : first) +
                                                            column,
                                                        width - column);
                    UNROLL
                    for (int i = 0; i < N; i++) {
                        sum.v[i] += dy.v[i];
                    }
                }
                store_floats(dtable + column, sum, width - column, a.add);
            }
            if (count > 2) sync_block();
            continue;
        }
        for (i64 strip = 0; strip < width; strip += WARP * N) {
            const i64 column = strip + lane() * N;
            Floats<N> total = {};
            Floats<N> lost = {};
            for (i64 window = first + warp() * WARP; window < end; window += THREADS) {
                u64 matches = ballot(window + lane() < end && a.ids[window + lane()] == entry);
                if (!matches) continue;
                // What rounding lost so far starts the next window's sum, so a long sum does not drift.
                Floats<N> sum = lost;
                for (; matches; matches &= matches - 1) {
                    const Floats<N> dy =
                        load_floats<N>(a.y.row<DY>(window + __ffsll(matches) - 1) + column, width - column);
                    UNROLL
                    for (int i = 0; i < N; i++) {
                        sum.v[i] += dy.v[i];
                    }
                }
                UNROLL
                for (int i = 0; i < N; i++) {
                    const float next = total.v[i] + sum.v[i];
                    lost.v[i] = fabsf(next) <= LARGEST ? sum.v[i] - (next - total.v[i]) : 0;
                    total.v[i] = next;
                }
            }
            partial[thread()] = total;
            sync_block();
            if (warp() == 0) {
                for (int other = 1; other < WARPS; other++) {
                    UNROLL
                    for (int i = 0; i < N; i++) {
                        total.v[i] += partial[other * WARP + lane()].v[i];
                    }
                }
                store_floats(dtable + column, total, width - column, a.add);
            }
            sync_block();
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
