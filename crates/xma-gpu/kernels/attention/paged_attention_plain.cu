// y = softmax(q kᵀ) v over a paged cache in plain multiply-adds, for f32 and mixed dtypes; and the joining of splits.
#include "attention/paged_attention.cuh"
#include "tile/reduce.cuh"

namespace xma {

// A warp takes 8 rows and 4 keys at a time, and each lane every WARP-th column.
template <int DIM, class T, class C> KERNEL void paged_attention_plain(const PagedArguments& a) {
    constexpr int ROWS = 8;
    constexpr int KEYS = 4;
    constexpr int EACH = ceil_div(DIM, WARP);
    using Work = Share<ROWS, KEYS>;
    const auto read = [&](const auto* row, int i) {
        return row && i * WARP + lane() < a.dim ? widen(row[i * WARP + lane()]) : 0;
    };
    let_later_kernels_start();
    FOR_EACH_WARP(item, Work::count(a)) {
        const Work share(a, item);
        typename Work::RowMask masks[ROWS];
        Running softmaxes[ROWS];
        float q[ROWS][EACH];
        float sums[ROWS][EACH] = {};
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            masks[r] = share.mask_of(r);
            softmaxes[r] = {-LARGEST, 0};
            const T* query = r < share.rows ? a.q.row<T>(share.token_of(r), share.head_of(r)) : nullptr;
            UNROLL
            for (int i = 0; i < EACH; i++) {
                q[r][i] = read(query, i);
            }
        }
        NO_UNROLL
        for (u32 first = share.begin; first < share.end; first += KEYS) {
            float k[KEYS][EACH], v[KEYS][EACH];
            UNROLL
            for (int j = 0; j < KEYS; j++) {
                const auto source = share.template source<C>(first + j, share.block_of(first + j));
                UNROLL
                for (int i = 0; i < EACH; i++) {
                    k[j][i] = source.is_bad() ? not_a_number() : read(source.k, i);
                    v[j][i] = read(source.k ? source.v : nullptr, i);
                }
            }
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                if (r >= share.rows) break;
                float scores[KEYS];
                float largest = softmaxes[r].largest;
                UNROLL
                for (int j = 0; j < KEYS; j++) {
                    float product = 0;
                    UNROLL
                    for (int i = 0; i < EACH; i++) {
                        product += q[r][i] * k[j][i];
                    }
                    scores[j] = share.template score<float>(masks[r], first + j, sum_over<WARP>(product));
                    largest = fmaxf(largest, scores[j]);
                }
                const float kept = fast_exp2(softmaxes[r].largest - largest);
                softmaxes[r] = {largest, softmaxes[r].total * kept};
                UNROLL
                for (int j = 0; j < KEYS; j++) {
                    softmaxes[r].total += scores[j] = fast_exp2(scores[j] - largest);
                }
                UNROLL
                for (int i = 0; i < EACH; i++) {
                    float sum = 0;
                    UNROLL
                    for (int j = 0; j < KEYS; j++) {
                        sum += scores[j] * v[j][i];
                    }
                    sums[r][i] = sums[r][i] * kept + sum;
                }
            }
        }
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            UNROLL
            for (int i = 0; i < EACH; i++) {
                if (r < share.rows && i * WARP + lane() < a.dim) {
                    share.template publish<T>(r, i * WARP + lane(), softmaxes[r], sums[r][i]);
                }
            }
        }
    }
}

// A thread takes one element of y. It loads several shares before it joins any, so that their latencies overlap.
template <class T> KERNEL void paged_attention_merge(const PagedArguments& a) {
    constexpr int TOGETHER = 16;
    const i64 heads = a.kv_heads * a.group;
    let_later_kernels_start();
    await_earlier_kernels();
    FOR_EACH_THREAD(index, a.tokens * heads * a.dim) {
        const i64 row = divide(index, a.dim);
        const i64 column = index - row * a.dim;
        const i64 token = divide(row, heads);
        if (a.most_queries < a.queries.length) {
            // Prompts' rows are another kernel's.
            const i64 sequence = a.queries.sequence_of(token);
            if (sequence < 0 || a.queries[sequence].length > a.most_queries) continue;
        }
        Running softmax = {-LARGEST, 0};
        float sum = 0;
        for (int first = 0; first < a.splits; first += TOGETHER) {
            Running shares[TOGETHER];
            float sums[TOGETHER];
            UNROLL
            for (int i = 0; i < TOGETHER; i++) {
                const i64 part = row * a.splits + lesser<int>(first + i, a.splits - 1);
                shares[i] = a.softmaxes[part];
                sums[i] = a.parts[part * a.dim + column];
            }
            UNROLL
            for (int i = 0; i < TOGETHER; i++) {
                if (first + i < a.splits) join(softmax, sum, shares[i], sums[i]);
            }
        }
        a.y.row<T>(token, row - token * heads)[column] = narrow<T>(softmax.total == 0 ? 0 : sum / softmax.total);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
