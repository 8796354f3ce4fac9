// y = softmax(scores) v, and lse = ln Σ exp(scores), with a running maximum and sum for each query. It sets both.
//
// The keys and the values have one buffer each, which is filled while the other is read:
//
//   fetch values n       scores n             await_copies, sync_block
//   fetch keys n + 1     softmax and sums n   await_copies, sync_block
#include "attention/attention.cuh"

namespace xma {

struct AttentionForwardArguments {
    AttentionInputs op;
    Tokens y, lse;
};

template <class T, int DOWN, int CHUNK, int COLUMNS> struct ForwardShared {
    Resident<T, DOWN, CHUNK, COLUMNS> q;
    typename Resident<T, DOWN, CHUNK, COLUMNS>::Streamed k, v;
};

// Past this offset, a score must be rounded as the offset was, or their difference could be far from 0.
constexpr float FARTHEST_OFFSET = 4096;

template <int KEY, int VALUE, int DOWN, int CHUNK, class T, int OPTIONS>
KERNEL void attention_forward(const AttentionForwardArguments& a,
                              ForwardShared<T, DOWN, CHUNK, columns_for(KEY, VALUE)>& shared) {
    constexpr int ACROSS = CHUNK / TILE;
    const AttentionInputs& op = a.op;

    using Queries = Work<DOWN, CHUNK, false, OPTIONS>;
    FOR_EACH_BLOCK(item, Queries::count(op)) {
        const Queries work(op, item);
        if (work.rows == 0) continue;
        const auto q = [&] { return work.template resident_rows<T>(op.q, op.key); };
        Accumulator y[DOWN][VALUE / TILE] = {};
        // The maximum starts finite, so that a row of −∞ makes no NaN. Each lane sums its own columns.
        float largest[DOWN][LANE_ROWS];
        float sum[DOWN][LANE_ROWS] = {};
        EACH_TILE(m, r, DOWN, LANE_ROWS) {
            largest[m][r] = -LARGEST;
        }

        const auto fetch_keys = work.template fetcher<T, columns_for(KEY, VALUE)>(op.k, op.key);
        const auto fetch_values = work.template fetcher<T, columns_for(KEY, VALUE)>(op.v, op.value);
        const auto add_chunk = [&](Accumulator(&s)[DOWN][ACROSS], const WarpScores<T, DOWN, CHUNK>& scores,
                                   const StreamedChunk& chunk) {
            float scale = scores.template score<OPTIONS>(s, op, work.head, [](int, int, int, float) {});

            float top[DOWN][LANE_ROWS];
            EACH_TILE(m, r, DOWN, LANE_ROWS) {
                top[m][r] = -infinity();
            }
            EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                top[m][which_row(e)] = fmaxf(top[m][which_row(e)], s[m][c].v[e]);
            }
            bool must_move = false;
            EACH_TILE(m, r, DOWN, LANE_ROWS) {
                must_move |= fmaf(top[m][r], scale, -largest[m][r]) > HEADROOM;
                must_move |= fabsf(largest[m][r]) > FARTHEST_OFFSET;
            }
            if (ballot(must_move)) {
                float fade[DOWN][LANE_ROWS];
                EACH_TILE(m, r, DOWN, LANE_ROWS) {
                    const float before = largest[m][r];
                    const auto larger = [](float x, float y) { return fmaxf(x, y); };
                    largest[m][r] = fmaxf(before, over_row(top[m][r], larger) * scale);
                    fade[m][r] = fast_exp2(before - largest[m][r]);
                    sum[m][r] *= fade[m][r];
                }
                EACH_ENTRY(m, i, e, DOWN, VALUE / TILE) {
                    y[m][i].v[e] *= fade[m][which_row(e)];
                }
                EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                    s[m][c].v[e] *= scale;
                }
                scale = 1;
            }
            float added[DOWN][LANE_ROWS] = {};
            EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                s[m][c].v[e] = fast_exp2(fmaf(s[m][c].v[e], scale, -largest[m][which_row(e)]));
                added[m][which_row(e)] += s[m][c].v[e];
            }
            EACH_TILE(m, r, DOWN, LANE_ROWS) {
                sum[m][r] += added[m][r];
            }
            if constexpr (OPTIONS & DROPS) {
                const auto is_kept = work.kept_entries(op, chunk);
                EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                    if (!is_kept(m, c, e)) s[m][c].v[e] = 0;
                }
            }
            shared.q.gather(y, s, shared.v);
        };
        work.start([&] { shared.q.fetch(q()); }, [&](int, const StreamedChunk& first) { fetch_keys(shared.k, first); });
        NO_UNROLL
        for (StreamedChunk chunk = {work.begin, 0}; chunk.start < work.end; chunk.start += CHUNK) {
            fetch_values(shared.v, chunk);
            commit_copies();
            const WarpScores<T, DOWN, CHUNK> scores(work, chunk);
            // In 16 bits, a branch round the few hidden chunks costs more than their products.
            const bool skips = !(ON_NVIDIA && in_pairs<T>) && scores.is_hidden;
            Accumulator s[DOWN][ACROSS];
            if (!skips) {
                EACH_TILE(m, c, DOWN, ACROSS) {
                    s[m][c] = {};
                }
                shared.q.template compare<KEY>(s, q(), shared.k);
            }
            await_copies<0>();
            sync_block();
            fetch_keys(shared.k, StreamedChunk{chunk.start + CHUNK, 0});
            commit_copies();
            if (!skips) add_chunk(s, scores, chunk);
            await_copies<0>();
            sync_block();
        }

        float* lse = work.template first_row<float>(a.lse, work.resident, false) + work.top * a.lse.token_stride;
        EACH_TILE(m, r, DOWN, LANE_ROWS) {
            float total = over_row(sum[m][r], [](float x, float y) { return x + y; });
            float offset = largest[m][r] * (1 / LOG2_E);
            float factor = OPTIONS & DROPS ? op.dropout.boost : 1;
            if (op.sinks.address) factor *= add_sink(offset, total, op.sinks.get(work.head));
            const int row = (warp() * DOWN + m) * TILE + lane_row(r);
            const float logarithm = offset + logf(total);
            if (a.lse.data.address && row < work.rows && !(lane() & ROW_MATES))
                lse[row * a.lse.token_stride] = logarithm;
            sum[m][r] = total == 0 ? 0 : factor * fast_reciprocal(total);
        }
        EACH_ENTRY(m, i, e, DOWN, VALUE / TILE) {
            y[m][i].v[e] *= sum[m][which_row(e)];
        }
        shared.q.write(work.template resident_rows<T>(a.y, op.value), y);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
