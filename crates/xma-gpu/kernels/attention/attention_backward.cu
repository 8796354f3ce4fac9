// Attention's gradients, which it sets. With p = exp(scores − lse) and ds = p · (dy vᵀ − mean):
//   dq = scale · ds k;  dk = scale · dsᵀ q;  dv = pᵀ dy
// Dropout's factors multiply dy vᵀ, and the p of dv.
// The keys are resident in one pass and the queries in another, so each gradient is summed by one warp in a fixed
// order, with no atomics. The queries' pass makes ds again, unless the keys' has stored it for attention_dq.cu.
#include "attention/attention.cuh"
#include "attention/stored_scores.cuh"

namespace xma {

// What backward needs of each query. `lse` is times log₂ e, and +∞ for a query that sees nothing, so that its p is 0.
struct alignas(8) Normaliser {
    float lse, mean;
};

struct NormalisersArguments {
    Tokens y, dy, lse, dlse;
    i64 length, tokens, heads, value;
    // [heads, tokens]
    Normaliser* normalisers;
    // With SINKS, [tokens, heads]: each query's term of its sink's gradient.
    float* sink_terms;
    AnyFloats sinks;
};

// mean = dy · y − dlse
template <int LANES, class T, bool SINKS> KERNEL void attention_normalisers(const NormalisersArguments& a) {
    constexpr int N = 16 / sizeof(T);
    const i64 rows = a.heads * a.tokens;
    FOR_EACH_WARP(item, ceil_div<i64>(rows, WARP / LANES)) {
        const i64 mine = item * (WARP / LANES) + lane() / LANES;
        const i64 row = lesser(mine, rows - 1);
        const i64 head = divide(row, a.tokens);
        const i64 token = row - head * a.tokens;
        const i64 batch = divide(token, a.length);
        const Sequence s = {batch, token - batch * a.length};
        const T* y = a.y.first<T>(s, head);
        const T* dy = a.dy.first<T>(s, head);
        float mean = 0;
        for (int column = lane() % LANES * N; column < a.value; column += LANES * N) {
            const Floats<N> left = load_floats<N>(y + column, a.value - column);
            const Floats<N> right = load_floats<N>(dy + column, a.value - column);
            UNROLL
            for (int i = 0; i < N; i++) {
                mean = fmaf(left.v[i], right.v[i], mean);
            }
        }
        mean = sum_over<LANES>(mean);
        if (lane() % LANES != 0 || mine != row) continue;
        const float lse = *a.lse.first<float>(s, head);
        const float dlse = a.dlse.data.address ? *a.dlse.first<float>(s, head) : 0;
        a.normalisers[row] = lse == -infinity() ? Normaliser{infinity(), 0} : Normaliser{lse * LOG2_E, mean - dlse};
        if constexpr (SINKS) {
            const float weight = fast_exp2((a.sinks.get(head) - lse) * LOG2_E);
            a.sink_terms[token * a.heads + head] = lse == -infinity() ? 0 : weight * (dlse - mean);
        }
    }
}

template <int CHUNK> struct alignas(16) Normalisers {
    Normaliser v[CHUNK];

    // A packed sequence may start between two pieces of 16 bytes.
    DEVICE void fetch(const Normaliser* from, int count) {
        const int first = 2 * thread();
        if (first >= CHUNK) return;
        if ((u64)from % 16 == 0) {
            start_copy(Place<Normaliser>(v, first), from + first, 8 * greater(0, lesser(count - first, 2)));
        } else {
            UNROLL
            for (int i = first; i < first + 2; i++) {
                v[i] = i < count ? from[i] : Normaliser{};
            }
        }
    }
};

struct AttentionBackwardArguments {
    AttentionInputs op;
    // `dscored` is dq, or BY_KEYS dk.
    Tokens dy, dscored, dv;
    const Normaliser* normalisers;
    i64 tokens;
    // Null if they are not to be stored.
    StoredScores ds;
};

template <class T, int DOWN, int CHUNK, int STAGES, int COLUMNS, bool SCORED> struct BackwardShared {
    // `scored` is q or k, and `valued` is dy or v.
    struct Stage {
        typename Resident<T, DOWN, CHUNK, COLUMNS>::Streamed scored, valued;
        Normalisers<CHUNK> normalisers;
    };

    Resident<T, DOWN, CHUNK, COLUMNS> resident[1 + SCORED];
    Stage stages[STAGES];
};

// SCORED asks for dq or dk, and VALUES for dv. The widest heads leave registers for only one at a time.
template <int KEY, int VALUE, int DOWN, int CHUNK, int STAGES, class T, int OPTIONS, bool BY_KEYS, bool SCORED,
          bool VALUES>
KERNEL void attention_backward(const AttentionBackwardArguments& a,
                               BackwardShared<T, DOWN, CHUNK, STAGES, columns_for(KEY, VALUE), SCORED>& shared) {
    constexpr int ACROSS = CHUNK / TILE;
    constexpr int COLUMNS = columns_for(KEY, VALUE);
    const AttentionInputs& op = a.op;

    using BlockRows = Work<DOWN, CHUNK, BY_KEYS, OPTIONS>;
    FOR_EACH_BLOCK(item, BlockRows::count(op)) {
        const BlockRows work(op, item);
        if (work.rows == 0) continue;
        const auto scored = [&] { return work.template resident_rows<T>(BY_KEYS ? op.k : op.q, op.key); };
        const auto valued = [&] { return work.template resident_rows<T>(BY_KEYS ? op.v : a.dy, op.value); };
        Accumulator dscored[DOWN][SCORED ? KEY / TILE : 1] = {};
        Accumulator dv[DOWN][VALUES ? VALUE / TILE : 1] = {};
        Normaliser of_rows[DOWN][LANE_ROWS] = {};
        if constexpr (!BY_KEYS) {
            EACH_TILE(m, r, DOWN, LANE_ROWS) {
                of_rows[m][r] = a.normalisers[work.head * a.tokens + work.resident.token + work.top +
                                              lesser((warp() * DOWN + m) * TILE + lane_row(r), work.rows - 1)];
            }
        }

        const auto fetch_resident = [&] {
            shared.resident[0].fetch(scored());
            if constexpr (SCORED) shared.resident[1].fetch(valued());
        };
        const auto fetch_scored = work.template fetcher<T, COLUMNS>(BY_KEYS ? op.q : op.k, op.key);
        const auto fetch_valued = work.template fetcher<T, COLUMNS>(BY_KEYS ? a.dy : op.v, op.value);
        const auto fetch = [&](int stage, const StreamedChunk& chunk) {
            auto& to = shared.stages[stage];
            fetch_scored(to.scored, chunk);
            fetch_valued(to.valued, chunk);
            if constexpr (BY_KEYS) {
                to.normalisers.fetch(a.normalisers + (work.head + chunk.head) * a.tokens + work.streamed.token +
                                         chunk.start,
                                     work.rows_in(chunk));
            }
        };
        StoredTile<T> stored[DOWN];
        UNROLL
        for (int m = 0; m < DOWN; m++) {
            const int head = work.sequence * op.heads + work.head - op.grid.first_slot * op.group;
            stored[m] = a.ds.tile<T>(head, work.top / TILE + warp() * DOWN + m, 0);
        }
        work.start(fetch_resident, fetch);
        work.template for_each_chunk<STAGES>(op, fetch, [&](int stage, const StreamedChunk& chunk) {
            const WarpScores<T, DOWN, CHUNK> scores(work, chunk);
            if (scores.is_hidden) return;
            const auto& now = shared.stages[stage];
            const auto normaliser = [&](int m, int c, int e) {
                return BY_KEYS ? now.normalisers.v[c * TILE + tile_column(e)] : of_rows[m][which_row(e)];
            };
            // A bit for each entry that dropout takes, so that it is drawn once and holds few registers.
            static_assert(DOWN * ACROSS * PER_LANE <= 64, "the entries outnumber the bits");
            const auto bit = [&](int m, int c, int e) { return (u64)1 << ((m * ACROSS + c) * PER_LANE + e); };
            u64 dropped = 0;
            if constexpr (OPTIONS & DROPS) {
                const auto is_kept = work.kept_entries(op, chunk);
                EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                    if (!is_kept(m, c, e)) dropped |= bit(m, c, e);
                }
            }
            Accumulator p[DOWN][ACROSS] = {};
            Accumulator ds[DOWN][ACROSS] = {};
            shared.resident[0].template compare<KEY>(p, scored(), now.scored);
            if constexpr (SCORED) {
                shared.resident[1].template compare<VALUE>(ds, valued(), now.valued);
                EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                    if constexpr (OPTIONS & DROPS) ds[m][c].v[e] *= dropped & bit(m, c, e) ? 0 : op.dropout.boost;
                    ds[m][c].v[e] -= normaliser(m, c, e).mean;
                }
            }
            const auto capped = [&](int m, int c, int e, float slope) { ds[m][c].v[e] *= slope; };
            const float scale = scores.template score<OPTIONS>(p, op, work.head + chunk.head, capped);
            EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                p[m][c].v[e] = fast_exp2(fmaf(p[m][c].v[e], scale, -normaliser(m, c, e).lse));
                ds[m][c].v[e] *= p[m][c].v[e];
                if (dropped & bit(m, c, e)) p[m][c].v[e] = 0;
            }
            if constexpr (VALUES) shared.resident[0].gather(dv, p, now.valued);
            if constexpr (SCORED) shared.resident[0].gather(dscored, ds, now.scored);
            if constexpr (SCORED && BY_KEYS && in_pairs<T> && !(OPTIONS & HAS_RANGES)) {
                static_assert(DOWN <= 2 && DOWN + ACROSS - 2 <= SPARE_TILES, "a chunk would overrun its row");
                if (!a.ds.address) return;
                const int first = chunk.head * a.ds.head_tiles + chunk.start / TILE;
                EACH_TILE(m, c, DOWN, ACROSS) {
                    store_fragment_anywhere(stored[m] + first + c, to_fragment<T>(ds[m][c]));
                }
            }
        });

        const auto write = [&](auto& staging, const Tokens& to, int columns, const auto& sums) {
            if constexpr (OPTIONS & SPLITS_GROUPS) {
                work.write_part(op, to, columns, sums);
            } else {
                staging.write(work.template resident_rows<T>(to, columns), sums);
            }
        };
        if constexpr (SCORED) {
            EACH_ENTRY(m, i, e, DOWN, KEY / TILE) {
                dscored[m][i].v[e] *= op.scale;
            }
            write(shared.resident[1], a.dscored, op.key, dscored);
        }
        // The boost comes last, since it could take a weight past f16.
        if constexpr (VALUES && (OPTIONS & DROPS)) {
            EACH_ENTRY(m, i, e, DOWN, VALUE / TILE) {
                dv[m][i].v[e] *= op.dropout.boost;
            }
        }
        if constexpr (VALUES) write(shared.resident[0], a.dv, op.value, dv);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
