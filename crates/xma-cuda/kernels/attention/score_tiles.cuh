// The gradients of attention's scores in 16 bits, on their way from the keys' pass to flash_dq.cu.
//
// A tile is 128 keys by 128 queries of one head, as four panels: [half of the keys][half of the queries]. A panel has a
// line for each key, as a wgmma reads it. Only the tiles that the mask leaves are stored. A row of them is those of the
// same queries. Rows are folded in pairs, the first with the last, so that a causal mask's triangle fills a rectangle.
#pragma once
#include "pipeline/pipeline.cuh"
#include "pipeline/wgmma.cuh"

namespace xma {

constexpr int SCORE_TILE = 128;
constexpr int SCORE_PANEL_BYTES = 64 * LINE_BYTES;

struct ScoreTiles {
    u8* address;
    // The heads are `batch · heads + head`, from `first_head` on.
    int heads, first_head;
    // The rows of each head, and the tiles in a folded pair of them.
    int first_row, rows, width;
    // From a query's place to that of the first key that it could see.
    int reach;

    // The panel with this query and this key.
    DEVICE u8* panel(int batch, int head, u32 query, u32 key) const {
        const int row = query / SCORE_TILE - first_row;
        const int column = key / SCORE_TILE - (u32)greater<int>((query & -SCORE_TILE) + reach, 0) / SCORE_TILE;
        const int folded = 2 * row < rows ? row * width + column : (rows - row) * width - 1 - column;
        const int tile = (batch * heads + head - first_head) * ((rows + 1) / 2 * width) + folded;
        return address + (i64)(4 * tile + key / 64 % 2 * 2 + query / 64 % 2) * SCORE_PANEL_BYTES;
    }
};

// The two ways to store a warp's rounded accumulator as 16 lines of a panel. Only `keys` of the lines exist, and the
// others get zeros.

// In two steps, since each use of shared memory takes long beside the products: the second can wait for an idle time.
DEVICE void stage_lines(const u8* staging, const u32 (&pairs)[16]) {
    if (is_elected()) await_stores_read<0>();
    sync_warp();
    UNROLL
    for (int tile = 0; tile < 4; tile++) {
        const u32 words[4] = {pairs[4 * tile], pairs[4 * tile + 1], pairs[4 * tile + 2], pairs[4 * tile + 3]};
        ptx::stmatrix_x4(Place<u8>(staging, swizzled(lane() % 16, 2 * tile + lane() / 16)), words);
    }
}

DEVICE void store_staged(u8* lines, const u8* staging, int keys) {
    if (keys < 16) {
        sync_warp();
        NO_UNROLL
        for (int piece = 8 * greater(keys, 0) + lane(); piece < 8 * 16; piece += WARP) {
            ((Words<4>*)staging)[piece] = {};
        }
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    sync_warp();
    if (is_elected()) {
        bulk_store(lines, ptx::shared_address(staging), 16 * LINE_BYTES);
        commit_stores();
    }
}

// For a pass with no room to stage them. A lane has pairs of queries that are 8 apart, and stores four pairs as one
// piece. So a line's places are its queries with bits 1 and 2 swapped for bits 3 and 4.
DEVICE int shuffled_query(int place) { return (place & ~30) | (place & 6) << 2 | (place & 24) >> 2; }

DEVICE void store_shuffled(u8* lines, const u32 (&pairs)[16], int keys) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        const int key = lane() / 4 + i % 2 * 8;
        const auto pair = [&](int n) { return key < keys ? pairs[i / 2 * 8 + i % 2 + 2 * n] : 0; };
        ptx::st_global(lines + swizzled(key, i / 2 * 4 + lane() % 4), pair(0), pair(1), pair(2), pair(3));
    }
}

}  // namespace xma
