// dq = scale · ds k, from the ds that the keys' pass has stored. It sets dq, and runs at about the speed of memory.
#include "attention/attention.cuh"
#include "attention/stored_scores.cuh"

namespace xma {

struct AttentionDqArguments {
    AttentionInputs op;
    Tokens dq;
    StoredScores ds;
};

template <class T, int DOWN, int CHUNK, int STAGES, int COLUMNS> union DqShared {
    struct {
        Block<T, CHUNK, COLUMNS> k;
        Stash<T, DOWN * CHUNK / TILE> ds[WARPS];
    } stages[STAGES];
    Resident<T, DOWN, CHUNK, COLUMNS> results;
};

template <int KEY, int DOWN, int CHUNK, int STAGES, class T>
KERNEL void attention_dq(const AttentionDqArguments& a, DqShared<T, DOWN, CHUNK, STAGES, columns_for(KEY, 0)>& shared) {
    constexpr int ACROSS = CHUNK / TILE;
    const AttentionInputs& op = a.op;

    using Queries = Work<DOWN, CHUNK, false, 0>;
    FOR_EACH_BLOCK(item, Queries::count(op)) {
        const Queries work(op, item);
        const int head = work.sequence * op.heads + work.head - op.grid.first_slot;
        const int first_tile = work.top / TILE + warp() * DOWN;
        const int rows = work.rows - warp() * DOWN * TILE;
        const auto fetch_keys = work.template fetcher<T, columns_for(KEY, 0)>(op.k, op.key);
        const auto fetch = [&](int stage, const StreamedChunk& chunk) {
            fetch_keys(shared.stages[stage].k, chunk);
            const WarpScores<T, DOWN, CHUNK> scores(work, chunk);
            if (scores.is_hidden || lane() >= 2 * TILE) return;
            // A lane brings one key's gradients for eight queries. If none of them sees it, they may not be stored.
            EACH_TILE(c, m, ACROSS, DOWN) {
                const int key = c * TILE + lane() % TILE;
                const int first = m * TILE + lane() / TILE * 8;
                const int last = lesser(first + 8, rows) - 1;
                const bool is_seen =
                    key < scores.columns && first <= last && key - first >= scores.least && key - last <= scores.most;
                const StoredTile<T> from = a.ds.tile<T>(head, chunk.start / TILE + c, first_tile) + m;
                const Place<T> to = shared.stages[stage].ds[warp()][m * ACROSS + c].corner + 8 * lane();
                start_copy(to, from.first + 8 * lane(), is_seen ? 16 : 0);
            }
        };
        Accumulator dq[DOWN][KEY / TILE] = {};
        work.start([] {}, fetch);
        work.template for_each_chunk<STAGES>(op, fetch, [&](int stage, const StreamedChunk& chunk) {
            if (WarpScores<T, DOWN, CHUNK>(work, chunk).is_hidden) return;
            const auto& now = shared.stages[stage];
            const auto ds = [&](int m, int c) { return load_fragment<LEFT, true>(now.ds[warp()][m * ACROSS + c]); };
            shared.results.gather_tiles(dq, ds, now.k);
        });
        EACH_ENTRY(m, i, e, DOWN, KEY / TILE) {
            dq[m][i].v[e] *= op.scale;
        }
        shared.results.write(work.template resident_rows<T>(a.dq, op.key), dq);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
