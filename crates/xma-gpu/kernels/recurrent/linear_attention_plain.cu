// Linear attention's scan in f32, by plain multiply-adds; linear_attention.cuh has the formulas.
#include "recurrent/linear_attention.cuh"

namespace xma {

// A tile whose element (row, column) is the sum of left(row, step) · right(column, step).
template <class Left, class Right> DEVICE Accumulator product(int steps, Left left, Right right) {
    Accumulator sums = {};
    UNROLL_BY(4)
    for (int step = 0; step < steps; step++) {
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            sums.v[e] = fmaf(left(tile_row(e), step), right(tile_column(e), step), sums.v[e]);
        }
    }
    return sums;
}

// Shares the tiles of a ROWS x COLUMNS matrix out among the warps, and calls body(slot, row, column).
template <int ROWS, int COLUMNS, class Body> DEVICE void each_tile(Body body) {
    constexpr int ACROSS = COLUMNS / TILE;
    constexpr int COUNT = ROWS / TILE * ACROSS;
    UNROLL
    for (int slot = 0; slot < ceil_div(COUNT, WARPS); slot++) {
        const int tile = slot * WARPS + warp();
        if (tile < COUNT) body(slot, tile / ACROSS * TILE, tile % ACROSS * TILE);
    }
}

template <class B> DEVICE void put(B& block, int top, int left, const Accumulator& sums) {
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        *block.at(top + tile_row(e), left + tile_column(e)).get() = sums.v[e];
    }
}

template <int CHUNK, int COLUMNS>
DEVICE void fetch_chunk(Padded<float, CHUNK, COLUMNS>& to, const Tokens& tokens, const float* first, i64 start,
                        int steps, int columns) {
    const ChunkLoader<float, CHUNK, COLUMNS> loader(fresh_thread());
    loader.fetch(to, first + start * tokens.token_stride + loader.offset(tokens.step()), tokens.step(), steps, columns);
}

template <int CHUNK, int DEPTH, int STRIP> struct PlainShared {
    SharedMatrix<float, CHUNK, DEPTH> a, b;
    SharedMatrix<float, CHUNK, STRIP> c;
    SharedMatrix<float, CHUNK, CHUNK> scores;
    SharedMatrix<float, DEPTH, STRIP> state;
};

template <int CHUNK, int DEPTH, int STRIP>
KERNEL void linear_scan_plain(const Scans& scans, PlainShared<CHUNK, DEPTH, STRIP>& shared) {
    // A block's lines from `first` on, for a product that runs along its rows or down its columns.
    const auto along = [](auto& block, int first) {
        return [&block, first](int line, int step) { return *block.at(first + line, step).get(); };
    };
    const auto down = [](auto& block, int first) {
        return [&block, first](int line, int step) { return *block.at(step, first + line).get(); };
    };

    using Work = ColumnStrip<float, STRIP>;
    FOR_EACH_BLOCK(job, scans.count * Work::count(scans.each[0])) {
        const ScanArguments& a = scans.of(job);
        const Work strip(a, scans.item(job));
        const i64 chunks = ceil_div<i64>(strip.s.length, CHUNK);
        Accumulator state[ceil_div(DEPTH / TILE * (STRIP / TILE), WARPS)] = {};
        const auto each_element = [&](auto body) {
            each_tile<DEPTH, STRIP>([&](int slot, int top, int left) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const int row = top + tile_row(e);
                    const int column = left + tile_column(e);
                    if (row < a.depth && column < strip.columns) {
                        body(state[slot].v[e], strip.state_index + row * a.row_stride + column * a.column_stride);
                    }
                }
            });
        };
        if (a.state.address) each_element([&](float& element, i64 place) { element = a.state.get(place); });

        for (i64 chunk = 0; chunk < chunks; chunk++) {
            const i64 start = (a.reverse ? chunks - 1 - chunk : chunk) * CHUNK;
            const int count = lesser<i64>(CHUNK, strip.s.length - start);
            sync_block();
            fetch_chunk(shared.a, a.a, strip.a, start, count, a.depth);
            fetch_chunk(shared.b, a.b, strip.b, start, count, a.depth);
            fetch_chunk(shared.c, a.c, strip.c, start, count, strip.columns);
            commit_copies();
            each_tile<DEPTH, STRIP>([&](int slot, int top, int left) { put(shared.state, top, left, state[slot]); });
            await_copies<0>();
            sync_block();

            each_tile<CHUNK, CHUNK>([&](int, int top, int left) {
                const bool is_needed = a.reverse ? left >= top : left <= top;
                const Accumulator scores = product(is_needed ? DEPTH : 0, along(shared.a, top), along(shared.b, left));
                put(shared.scores, top, left, masked(scores, a.in_scale * a.out_scale, a.reverse, top, left));
            });
            each_tile<DEPTH, STRIP>([&](int slot, int top, int left) {
                const Accumulator added = product(CHUNK, down(shared.b, top), down(shared.c, left));
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    state[slot].v[e] = fmaf(a.in_scale, added.v[e], state[slot].v[e]);
                }
            });
            sync_block();

            each_tile<CHUNK, STRIP>([&](int, int top, int left) {
                const Accumulator earlier = product(DEPTH, along(shared.a, top), down(shared.state, left));
                const Accumulator within = product(CHUNK, along(shared.scores, top), down(shared.c, left));
                float* y = (float*)a.y.data.address + strip.y_index;
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const int row = top + tile_row(e);
                    const int column = left + tile_column(e);
                    if (row < count && column < strip.columns) {
                        y[(start + row) * a.y.token_stride + column] = fmaf(a.out_scale, earlier.v[e], within.v[e]);
                    }
                }
            });
        }
        if (a.final_state.address) {
            each_element([&](float& element, i64 place) { a.final_state.set(place, element); });
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
