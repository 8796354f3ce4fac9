// The shared memory of Hopper's GEMM. gemm.cuh shows how its mbarriers are used.
#pragma once
#include "gemm/gemm_tiles.cuh"
#include "pipeline/wgmma.cuh"

namespace xma {

constexpr int PANEL_BYTES = 64 * LINE_BYTES;
constexpr int CONSUMER_WARPS = 8;

// A warp's room for results on their way out: two panels of 16 lines.
struct Staging {
    u8 bytes[2][16 * LINE_BYTES];
};

template <int WIDTH> struct GemmShared {
    static constexpr int A_BYTES = TILE_ROWS * LINE_BYTES;
    static constexpr int B_BYTES = WIDTH * LINE_BYTES;
    static constexpr int STAGES = (192 << 10) / (A_BYTES + B_BYTES);

    struct {
        u8 a[A_BYTES], b[B_BYTES];
    } stages[STAGES];
    Staging staging[CONSUMER_WARPS];
    float bias[2][WIDTH];
    Mbarrier full[STAGES], empty[STAGES];
    // Beside the first stage of each tile.
    Tile tiles[STAGES];
};

}  // namespace xma
