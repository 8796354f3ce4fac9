// h = x weightᵀ + bias on the matrix cores, for a quantised weight and a few rows of x, and then a residual, a gate, or
// RoPE and the cache.
//
// A block takes the two tiles that hold 16 pairs of rows, and its warps share out the columns, DEPTH blocks at a time.
// The first weights are fetched before earlier kernels have ended.
#include "quantized/products.cuh"

namespace xma {

struct QuantizedTilesArguments {
    ProjectArguments project;
    QuantizedWeight weight;
    TokenSlots slots;
};

// TOKENS is 8, 16 or 32. DEPTH divides a row's blocks, and each SPAN of them lie in one group.
template <int F, int TOKENS, int DEPTH, int SPAN, int OUTPUT, int ACTIVATION, class T, class C>
KERNEL void quantized_tiles(const QuantizedTilesArguments& arguments, PairSums<TOKENS, WARPS>& shared) {
    constexpr int TOKEN_TILES = ceil_div(TOKENS, TILE);
    const ProjectArguments& a = arguments.project;
    const QuantizedWeight& w = arguments.weight;
    const u32 pairs = ceil_div<u32>(a.outputs, 2);
    const u32 blocks = w.blocks;

    let_later_kernels_start();
    if (!a.is_fixed) await_earlier_kernels();
    FOR_EACH_BLOCK(item, arguments.slots.count * ceil_div<u32>(pairs, TILE)) {
        const u32 first_pair = divide(item, arguments.slots.count) * TILE;
        const Tokens tokens =
            tokens_at<TOKENS>(arguments.slots, item - first_pair / TILE * arguments.slots.count, a.tokens);
        if (tokens.count <= 0) continue;
        const u32 first_tile = tile_of_pairs<OUTPUT>(a, first_pair, 0);
        const u8* tiles[2] = {w.tile(tokens.matrix, first_tile),
                              w.tile(tokens.matrix, tile_of_pairs<OUTPUT>(a, first_pair, 1))};

        u32 start = warp() * DEPTH;
        StoredBlock<F, LANE_ROWS, Lane<T>::QUADS> stored[DEPTH][2];
        StoredGroup<F, LANE_ROWS> groups[DEPTH / SPAN][2];
        const auto fetch = [&] {
            UNROLL
            for (int i = 0; i < 2 * DEPTH; i++) {
                const int d = i / 2;
                if (d % SPAN == 0)
                    groups[d / SPAN][i % 2].load(w, tiles[i % 2], w.group_of(start + d), Lane<T>::first_row());
                stored[d][i % 2].load(w, tiles[i % 2], start, d, Lane<T>::first_row(), Lane<T>::first_quad());
            }
        };
        if (start < blocks) fetch();
        await_earlier_kernels();

        const T* x_rows[TOKEN_TILES][LANE_ROWS];
        UNROLL
        for (int i = 0; i < TOKEN_TILES * LANE_ROWS; i++) {
            const int token = lesser(i / LANE_ROWS * TILE + lane_row(i % LANE_ROWS), tokens.count - 1);
            x_rows[i / LANE_ROWS][i % LANE_ROWS] =
                (const T*)a.x + (tokens.first + token) * a.x_stride + 4 * Lane<T>::first_quad();
        }
        TilePairSums<TOKENS, T> sums;
        NO_UNROLL
        while (start < blocks) {
            UNROLL
            for (int first = 0; first < DEPTH; first += SPAN) {
                const auto block = [&](int d, int t) { return stored[first + d][t]; };
                const auto x = [&](int d, int half, int u) {
                    return Lane<T>::fragment([&](int r, int q) {
                        const int column = (first + d) * BLOCK_COLUMNS + 16 * half + 4 * q;
                        return *(const Words<2>*)(x_rows[u][r] + start * BLOCK_COLUMNS + column);
                    });
                };
                sums.template add<SPAN>(groups[first / SPAN], block, x);
            }
            start += WARPS * DEPTH;
            if (start < blocks) fetch();
        }

        sums.store(shared.sums[warp()]);
        sync_block();
        for (int job = thread(); job < TILE * tokens.count && first_pair + job % TILE < pairs; job += THREADS) {
            Epilogue<OUTPUT, ACTIVATION, C> epilogue = {pair_at<OUTPUT>(a, first_pair + job % TILE),
                                                        tokens.first + job / TILE};
            epilogue.prepare(a);
            float h[2];
            shared.add_up(h, epilogue.pair, first_tile, job / TILE, 0, WARPS);
            epilogue.finish(a, h);
        }
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
