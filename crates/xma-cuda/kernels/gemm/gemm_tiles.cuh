// A product's operands, and the order in which its tiles are made.
#pragma once
#include "pipeline/pipeline.cuh"

namespace xma {

// A tile has this many rows, and is summed in steps of this depth.
constexpr int TILE_ROWS = 128;
constexpr int DEPTH = 64;

// What each group has a run of: the rows of a and the result, or the summed axis.
enum { UNGROUPED, GROUPED_ROWS, GROUPED_SUM };

struct Operands {
    // b has a map for each half of a tile, so that the halves can be two matrices.
    TensorMap a, b[2];
    // If a is gathered, its line i is row order[i] / top_k of `tokens`.
    const u16* tokens;
    const i32* order;
    // Checked already.
    const i64* offsets;
    FaultFlag bad_order;
    u32 token_stride, choices, top_k;
    int groups, m, n, k;
    // Whether a group with nothing to sum has no tiles, as suits a result that is added to.
    int skips_empty_sums;
};

// `rows` of them exist. With no steps, it ends a block's work.
struct Tile {
    int group, row, rows, column, steps;
    // Whether the first half of the last step is zeros.
    int ends_in_half_step;
};

// Numbers the tiles: by group, by band of rows, by column, and then by row. A band of a stays in the L2 cache while b
// goes by, and two successive tiles mostly have their columns of b in common.
template <int GROUPING, int COLUMNS> struct TileWalk {
    int group = -1;
    int start = 0;
    int length = 0;
    u32 first = 0;
    u32 end = 0;

    DEVICE u32 tiles_down(const Operands& p) const {
        return ceil_div<u32>(GROUPING == GROUPED_ROWS ? length : p.m, TILE_ROWS);
    }

    // Of a product with one group.
    DEVICE u32 count(const Operands& p) {
        if (GROUPING == GROUPED_ROWS && group < 0) length = p.offsets[1];
        return tiles_down(p) * ceil_div<u32>(p.n, COLUMNS);
    }

    // Leaves `tile` alone past the last one. Numbers never fall from one call to the next.
    DEVICE bool find(const Operands& p, u32 number, Tile& tile) {
        const bool has_one_group = GROUPING == UNGROUPED || (GROUPING == GROUPED_ROWS && p.groups == 1);
        if (!has_one_group) return locate(p, number, tile);
        const u32 spare = count(p) % gridDim.x;
        const u32 whole = count(p) - spare;
        if (number < whole) return locate(p, number, tile);
        // A last round that would leave half the blocks idle is made of half tiles, which take half the time.
        if (2 * spare > gridDim.x) return locate(p, number, tile);
        if (!locate(p, whole + (number - whole) / 2, tile)) return false;
        tile.row += number % 2 * 64;
        tile.rows = lesser<int>(tile.rows - number % 2 * 64, 64);
        return true;
    }

    // The whole tile of this number.
    DEVICE bool locate(const Operands& p, u32 number, Tile& tile) {
        const u32 across = ceil_div<u32>(p.n, COLUMNS);
        while (number >= end) {
            if (group + 1 == p.groups) return false;
            group++;
            if (GROUPING != UNGROUPED) {
                start = p.offsets[group];
                length = p.offsets[group + 1] - start;
            }
            first = end;
            if (GROUPING == GROUPED_SUM && length == 0 && p.skips_empty_sums) continue;
            end += tiles_down(p) * across;
            // The blocks of a pair must take the same number of steps.
            if (GROUPING == GROUPED_SUM) end += end % 2;
        }
        const u32 down = tiles_down(p);
        const u32 place = lesser(number - first, down * across - 1);
        const u32 band_height = 2 * ceil_div<u32>(down, 2 * greater<u32>((down + 8) / 16, 1));
        const u32 top = place / (band_height * across) * band_height;
        const u32 within = place - top * across;
        const u32 height = lesser(band_height, down - top);
        const u32 column = within / height;
        const u32 row = (top + within - column * height) * TILE_ROWS;
        tile.group = group;
        tile.column = column * COLUMNS;
        tile.row = GROUPING == GROUPED_ROWS ? start + row : row;
        tile.rows =
            place < number - first ? 0 : lesser<int>((GROUPING == GROUPED_ROWS ? length : p.m) - row, TILE_ROWS);
        tile.ends_in_half_step = GROUPING == GROUPED_SUM && (length - 1) % DEPTH < DEPTH / 2;
        // An empty sum takes one step over zeros.
        tile.steps = greater<u32>(ceil_div<u32>(GROUPING == GROUPED_SUM ? length : p.k, DEPTH), 1);
        return true;
    }
};

}  // namespace xma
