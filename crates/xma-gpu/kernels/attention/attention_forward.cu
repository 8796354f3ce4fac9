// y = softmax(scores) v, and lse = ln Σ exp(scores), with a running maximum and sum for each query. It sets both.
#include "attention/attention.cuh"

namespace xma {

struct AttentionForwardArguments {
    AttentionInputs op;
    Tokens y, lse;
};

template <class T, int DOWN, int CHUNK, int STAGES, int COLUMNS> struct ForwardShared {
    Resident<T, DOWN, CHUNK, COLUMNS> q;
    struct {
        typename Resident<T, DOWN, CHUNK, COLUMNS>::Streamed k, v;
    } stages[STAGES];
};

template <int KEY, int VALUE, int DOWN, int CHUNK, int STAGES, class T, bool PADDED, bool DROPS>
KERNEL void attention_forward(const AttentionForwardArguments& a,
                              ForwardShared<T, DOWN, CHUNK, STAGES, columns_for(KEY, VALUE)>& shared) {
    constexpr int ACROSS = CHUNK / TILE;
    const AttentionInputs& op = a.op;

    using Queries = Work<DOWN, CHUNK, false, PADDED>;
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

        const auto k = work.template streamed_rows<T>(op.k, op.key);
        const auto v = work.template streamed_rows<T>(op.v, op.value);
        const auto fetch = [&](int stage, const StreamedChunk& chunk) {
            shared.stages[stage].k.fetch(k(chunk));
            shared.stages[stage].v.fetch(v(chunk));
        };
        work.template for_each_chunk<STAGES>(
            op, [&] { shared.q.fetch(q()); }, fetch,
            [&](int stage, const StreamedChunk& chunk) {
                const WarpScores<T, DOWN, CHUNK> scores(work, chunk);
                if (scores.is_hidden) return;
                Accumulator s[DOWN][ACROSS] = {};
                shared.q.template compare<KEY>(s, q(), shared.stages[stage].k);
                scores.score(s, op, work.head, [](int, int, int, float) {});

                float fade[DOWN][LANE_ROWS];
                EACH_TILE(m, r, DOWN, LANE_ROWS) {
                    fade[m][r] = largest[m][r];
                }
                EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                    largest[m][which_row(e)] = fmaxf(largest[m][which_row(e)], s[m][c].v[e]);
                }
                EACH_TILE(m, r, DOWN, LANE_ROWS) {
                    largest[m][r] = over_row(largest[m][r], [](float x, float y) { return fmaxf(x, y); });
                    fade[m][r] = fast_exp2(fade[m][r] - largest[m][r]);
                }
                // After the first few chunks the maxima seldom move.
                bool has_moved = false;
                EACH_TILE(m, r, DOWN, LANE_ROWS) {
                    has_moved |= fade[m][r] != 1;
                }
                if (ballot(has_moved)) {
                    EACH_ENTRY(m, i, e, DOWN, VALUE / TILE) {
                        y[m][i].v[e] *= fade[m][which_row(e)];
                    }
                }
                float added[DOWN][LANE_ROWS] = {};
                EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                    added[m][which_row(e)] += s[m][c].v[e] = fast_exp2(s[m][c].v[e] - largest[m][which_row(e)]);
                }
                EACH_TILE(m, r, DOWN, LANE_ROWS) {
                    sum[m][r] = fmaf(sum[m][r], fade[m][r], added[m][r]);
                }
                if constexpr (DROPS) {
                    const auto is_kept = work.kept_entries(op, chunk);
                    EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                        if (!is_kept(m, c, e)) s[m][c].v[e] = 0;
                    }
                }
                shared.q.gather(y, s, shared.stages[stage].v);
            });

        EACH_TILE(m, r, DOWN, LANE_ROWS) {
            float total = over_row(sum[m][r], [](float x, float y) { return x + y; });
            float offset = largest[m][r] * (1 / LOG2_E);
            float factor = DROPS ? op.dropout.boost : 1;
            if (op.sinks.address) factor *= add_sink(offset, total, op.sinks.get(work.head));
            const int row = (warp() * DOWN + m) * TILE + lane_row(r);
            if (a.lse.data.address && row < work.rows && !(lane() & ROW_MATES)) {
                a.lse.first<float>(work.resident, work.head)[((i64)work.top + row) * a.lse.token_stride] =
                    offset + logf(total);
            }
            sum[m][r] = total == 0 ? 0 : factor / total;
        }
        EACH_ENTRY(m, i, e, DOWN, VALUE / TILE) {
            y[m][i].v[e] *= sum[m][which_row(e)];
        }
        shared.q.write(work.template resident_rows<T>(a.y, op.value), y);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
