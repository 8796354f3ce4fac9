// The warpgroup that finds a block's tiles and loads their operands. gemm.cuh has the protocol.
#pragma once
#include "gemm/gemm_layout.cuh"

namespace xma {

template <int WIDTH, bool A_K_MAJOR, bool B_K_MAJOR, int GROUPING, bool GATHERS, bool GATED> struct GemmProducer {
    using Shared = GemmShared<WIDTH>;
    static constexpr int A_BYTES = Shared::A_BYTES;
    static constexpr int B_BYTES = Shared::B_BYTES;
    static constexpr int STAGES = Shared::STAGES;
    static constexpr int COLUMNS = GATED ? WIDTH / 2 : WIDTH;

    static DEVICE Shared& shared() { return shared_memory<Shared>(); }

    // One panel of an operand whose lines run across the sum. The next group's values need not be finite, so a group's
    // last step has zeros first, from before the start of a ragged map, and then the lines that are left.
    static DEVICE int zero_lines(int left) { return greater(DEPTH - left, 0); }
    template <class Load> static DEVICE void load_panel(Load load, int across, int along, int left, int group) {
        if (GROUPING == GROUPED_SUM) {
            load(across, -zero_lines(left), along);
        } else {
            load(across, along, group);
        }
    }

    static DEVICE void load_boxes(const Operands& p, const Tile& tile, u32 stage, int along, int left, bool shares_b) {
        Mbarrier& full = shared().full[stage];
        const u32 a = ptx::shared_address(shared().stages[stage].a);
        const u32 b = a + A_BYTES;
        full.arrive_expecting(GATHERS ? B_BYTES : A_BYTES + B_BYTES);
        if (!GATHERS && A_K_MAJOR) tma_load(a, p.a, full, along, tile.row, 0);
        if (!GATHERS && !A_K_MAJOR) {
            UNROLL
            for (int panel = 0; panel < 2; panel++) {
                load_panel([&](int x, int y, int z) { tma_load(a + panel * PANEL_BYTES, p.a, full, x, y, z); },
                           tile.row + 64 * panel, along, left, 0);
            }
        }
        NO_UNROLL
        for (int half = shares_b ? blockIdx.x % 2 : 0; half < 2; half += 1 + shares_b) {
            const int column = GATED ? tile.column : tile.column + half * (WIDTH / 2);
            UNROLL
            for (int panel = 0; panel < (B_K_MAJOR ? 1 : WIDTH / 128); panel++) {
                const auto load = [&](int x, int y, int z) {
                    const u32 to = b + half * (B_BYTES / 2) + panel * PANEL_BYTES;
                    shares_b ? tma_load_multicast(to, p.b[half], full, x, y, z)
                             : tma_load(to, p.b[half], full, x, y, z);
                };
                if (B_K_MAJOR) {
                    load(along, column, tile.group);
                } else {
                    load_panel(load, column + 64 * panel, along, left, tile.group);
                }
            }
        }
    }

    // A warp gathers a quarter of a stage's lines. Its lanes look up their tokens: once for a tile, or if the lines run
    // across the sum, for two steps at a time.
    static constexpr int LINES_OF_WARP = (A_K_MAJOR ? TILE_ROWS : DEPTH) / 4;
    static constexpr int LANES_OF_LINE = A_K_MAJOR ? 8 : 16;

    // Among the `left` lines from here on. Here and in tokens, a negative number stands for zeros.
    static DEVICE int line_of_lane(int left) {
        const int line = thread() / WARP * LINES_OF_WARP + lane() % LINES_OF_WARP;
        const int ahead = lane() / LINES_OF_WARP * DEPTH;
        if (A_K_MAJOR) return line < left ? line : -1;
        return line < zero_lines(left - ahead) ? -1 : ahead + line - zero_lines(left - ahead);
    }

    static DEVICE u32 choice_of_lane(const Operands& p, int first, int left) {
        return line_of_lane(left) < 0 ? 0 : p.order[first + line_of_lane(left)];
    }

    static DEVICE int token_of(const Operands& p, u32 choice, int left) {
        if (choice >= p.choices) p.bad_order.raise();
        return line_of_lane(left) < 0 ? -1 : lesser(choice, p.choices - 1) / p.top_k;
    }

    // Where a lane's pieces of a stage come from.
    struct Pieces {
        int tokens[8];

        DEVICE void look_up(int lanes_token, int first_lane) {
            UNROLL
            for (int i = 0; i < 8; i++) {
                tokens[i] = __shfl_sync(~0u, lanes_token, first_lane + line(i));
            }
        }

        static DEVICE int line(int i) { return i * (WARP / LANES_OF_LINE) + lane() / LANES_OF_LINE; }

        DEVICE void copy(const Operands& p, u32 stage, int first_column, int columns) const {
            const int piece = lane() % LANES_OF_LINE;
            const int column = first_column + 8 * piece;
            const u16* from = p.tokens + (column < columns ? column : 0);
            UNROLL
            for (int i = 0; i < 8; i++) {
                const Place<u8> to(shared().stages[stage].a,
                                   piece / 8 * PANEL_BYTES +
                                       swizzled(thread() / WARP * LINES_OF_WARP + line(i), piece));
                start_copy(to, from + (u64)(u32)greater(tokens[i], 0) * p.token_stride,
                           tokens[i] >= 0 && column < columns ? 16 : 0);
            }
            shared().full[stage].arrive_after_copies();
        }
    };

    static DEVICE void run(const Operands& p) {
        TileWalk<GROUPING, COLUMNS> walk;
        PipelineStage<STAGES> pipe;
        for (u32 pair = blockIdx.x & ~1;; pair += gridDim.x) {
            Tile tile, other;
            if (!walk.find(p, pair, tile)) break;
            // An odd tile out is made twice, and kept once.
            other = tile;
            other.rows = 0;
            walk.find(p, pair + 1, other);
            const bool shares_b = tile.group == other.group && tile.column == other.column;
            if (blockIdx.x % 2) tile = other;

            int along = GROUPING == GROUPED_SUM ? walk.start : 0;
            int left = GROUPING == GROUPED_SUM ? walk.length : p.k;
            int token = 0;
            int choice = 0;
            Pieces pieces;
            if (GATHERS && A_K_MAJOR) {
                pieces.look_up(token_of(p, choice_of_lane(p, tile.row, tile.rows), tile.rows), 0);
            }
            if (GATHERS && !A_K_MAJOR) choice = choice_of_lane(p, along, left);
            NO_UNROLL
            for (int step = 0; step < tile.steps; step++, along += DEPTH, left -= DEPTH, pipe.advance()) {
                if (GATHERS && !A_K_MAJOR) {
                    if (step % 2 == 0) {
                        token = token_of(p, choice, left);
                        choice = choice_of_lane(p, along + 2 * DEPTH, left - 2 * DEPTH);
                    }
                    pieces.look_up(token, step % 2 * LINES_OF_WARP);
                }
                shared().empty[pipe.stage].await(!pipe.phase);
                if (thread() == 0) {
                    if (step == 0) shared().tiles[pipe.stage] = tile;
                    load_boxes(p, tile, pipe.stage, along, left, shares_b);
                }
                if (GATHERS) pieces.copy(p, pipe.stage, A_K_MAJOR ? along : tile.row, A_K_MAJOR ? p.k : p.m);
            }
        }
        shared().empty[pipe.stage].await(!pipe.phase);
        if (thread() == 0) {
            shared().tiles[pipe.stage].steps = 0;
            shared().full[pipe.stage].arrive();
        }
        if (GATHERS) shared().full[pipe.stage].arrive_after_copies();
    }
};

}  // namespace xma
