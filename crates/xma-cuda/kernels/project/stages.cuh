// A stage of project_streamed's pipeline, for a dense weight and for a quantised one.
//
// Each of the 16 consumer warps takes DEPTH blocks of 32 columns from two tiles of 16 rows. The warps of an item share
// its two tiles and take neighbouring columns, so a stage has a slot for each tile, with its columns together.
#pragma once
#include "pipeline/pipeline.cuh"
#include "pipeline/wgmma.cuh"
#include "project/staged_x.cuh"

namespace xma {

// Follows the quantised formats.
constexpr int DENSE = 16;

struct StreamedWeight {
    TensorMap dense;
    QuantizedWeight quantized;
};

// What one stage holds of each tile.
struct BlockRange {
    // The first block, the blocks that exist, and the room for them.
    u32 first, count, room;
};

// A producer thread's part in filling a stage: it is one of `lanes` that share a slot, which gets `tile` of the weight.
struct Loader {
    u32 slot, tile, lane, lanes;
};

// The stage of a quantised weight keeps each part of its tiles together, as a tile does.
template <int F, int DEPTH, int SPAN, class T> struct WeightStage {
    static constexpr int BLOCKS = 2 * STREAM_WARPS * DEPTH;
    static constexpr int CODE_BYTES = 4 * TILE * Format<F>::BITS;
    static constexpr int SCALE_BYTES = TILE * Format<F>::SCALE_BYTES;
    static constexpr int GROUP_BYTES = Format<F>::HAS_GROUPS ? 4 * TILE : 0;
    static constexpr int ZERO_BYTES = Format<F>::HAS_ZEROS ? TILE : 0;
    static constexpr int BLOCK_SCALES = BLOCKS * CODE_BYTES;
    static constexpr int GROUP_SCALES = BLOCK_SCALES + BLOCKS * SCALE_BYTES;
    static constexpr int ZEROS = GROUP_SCALES + BLOCKS / SPAN * GROUP_BYTES;

    alignas(128) u8 bytes[ZEROS + BLOCKS / SPAN * ZERO_BYTES];

    static DEVICE u32 bytes_by_tma(const BlockRange& blocks) { return blocks.count * CODE_BYTES; }

    // The scales are too many small runs for the TMA.
    DEVICE void load(const StreamedWeight& weight, const Loader& own, const BlockRange& blocks, const Mbarrier& full) {
        const QuantizedWeight& w = weight.quantized;
        const u8* from = w.tile(0, own.tile);
        const u32 place = own.slot * blocks.room;
        if (own.lane == 0) {
            const u32 to = ptx::shared_address(bytes) + place * CODE_BYTES;
            bulk_load_once(to, from + blocks.first * CODE_BYTES, bytes_by_tma(blocks), full);
        }
        const auto copy = [&](u32 to, u32 part, u32 size, u32 place, u32 first, u32 count) {
            NO_UNROLL
            for (u32 at = 16 * own.lane; at < count * size; at += 16 * own.lanes) {
                start_copy(Place<u8>(bytes, to + place * size + at), from + (part + first * size + at));
            }
        };
        const u32 group = w.group_of(blocks.first);
        const u32 groups = w.group_of(blocks.first + blocks.count - 1) - group + 1;
        copy(BLOCK_SCALES, w.block_scales, SCALE_BYTES, place, blocks.first, blocks.count);
        copy(GROUP_SCALES, w.group_scales, GROUP_BYTES, place / SPAN, group, groups);
        copy(ZEROS, w.zeros, ZERO_BYTES, place / SPAN, group, groups);
    }

    // Adds the DEPTH blocks from `own` on, of slots `slot` and the next.
    template <int TOKENS>
    DEVICE void multiply(TilePairSums<TOKENS, T>& sums, const StreamedWeight& weight, u32 slot, u32 own,
                         const BlockRange& blocks, const XColumns<T>& x) const {
        constexpr QuantizedWeight PARTS = {0, 0, 0, 0, 0, BLOCK_SCALES, GROUP_SCALES, ZEROS};
        const QuantizedWeight& w = weight.quantized;
        const int row = Lane<T>::first_row();
        const auto group = [&](int d, int t) {
            const u32 index = w.group_of(blocks.first + own + d) - w.group_of(blocks.first);
            StoredGroup<F, LANE_ROWS> stored;
            stored.load(PARTS, bytes, (slot + t) * (blocks.room / SPAN) + index, row);
            return stored;
        };
        const auto block = [&](int d, int t) {
            StoredBlock<F, LANE_ROWS, Lane<T>::QUADS> stored;
            stored.load(PARTS, bytes, (slot + t) * blocks.room + own, d, row, Lane<T>::first_quad());
            return stored;
        };
        UNROLL
        for (int first = 0; first < DEPTH; first += SPAN) {
            const StoredGroup<F, LANE_ROWS> groups[2] = {group(first, 0), group(first, 1)};
            sums.template add<SPAN>(
                groups, [&](int d, int t) { return block(first + d, t); },
                [&](int d, int half, int u) { return x.fragment(first + d, half, u); });
        }
    }
};

// A slot of a dense weight is panels of 16 swizzled lines, each two blocks long.
template <class T> struct WeightStage<DENSE, 1, 1, T> {
    static constexpr int PANEL_BYTES = TILE * LINE_BYTES;

    alignas(128) u8 bytes[STREAM_WARPS * PANEL_BYTES];

    static DEVICE u32 bytes_by_tma(const BlockRange& blocks) { return ceil_div<u32>(blocks.count, 2) * PANEL_BYTES; }

    DEVICE void load(const StreamedWeight& weight, const Loader& own, const BlockRange& blocks, const Mbarrier& full) {
        // Every eighth lane takes a panel.
        const u32 block = own.lane / 4;
        if (own.lane % 8 > 0 || block >= blocks.count) return;
        const u32 to = ptx::shared_address(bytes) + (own.slot * blocks.room + block) / 2 * PANEL_BYTES;
        tma_load_once(to, weight.dense, full, (blocks.first + block) * BLOCK_COLUMNS, own.tile * TILE);
    }

    template <int TOKENS>
    DEVICE void multiply(TilePairSums<TOKENS, T>& sums, const StreamedWeight&, u32 slot, u32 own,
                         const BlockRange& blocks, const XColumns<T>& x) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            Fragment<T> weights[2];
            UNROLL
            for (int t = 0; t < 2; t++) {
                const u8* panel = bytes + ((slot + t) * blocks.room + own) / 2 * PANEL_BYTES;
                const int quad = 8 * (own % 2) + 4 * half + Lane<T>::first_quad();
                weights[t] = Lane<T>::fragment([&](int r, int) {
                    const u32 at = swizzled(Lane<T>::first_row() + r, quad / 2) + quad % 2 * 8;
                    return *(const Words<2>*)(panel + at);
                });
            }
            UNROLL
            for (int u = 0; u < sums.TOKEN_TILES; u++) {
                const Fragment<T> tokens = x.fragment(0, half, u);
                multiply_add(sums.sums[0][u], weights[0], tokens);
                multiply_add(sums.sums[1][u], weights[1], tokens);
            }
        }
    }
};

}  // namespace xma
