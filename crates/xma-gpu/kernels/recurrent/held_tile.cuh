// A tile in global memory that only passes from one warp's registers to another's.
#pragma once
#include "tile/memory.cuh"

namespace xma {

// The lanes' pieces of 16 bytes lie side by side, so that each load or store takes whole sectors.
struct HeldTile {
    static constexpr int PIECES = PER_LANE / 4;

    Pack<float, 4> pieces[PIECES][WARP];

    DEVICE Accumulator load() const {
        Pack<float, 4> own[PIECES];
        UNROLL
        for (int i = 0; i < PIECES; i++) {
            own[i] = pieces[i][lane()];
        }
        return tile_of([&](int e) { return own[e / 4].v[e % 4]; });
    }

    DEVICE void store(const Accumulator& tile) {
        UNROLL
        for (int i = 0; i < PIECES; i++) {
            pieces[i][lane()] = {{tile.v[4 * i], tile.v[4 * i + 1], tile.v[4 * i + 2], tile.v[4 * i + 3]}};
        }
    }
};

}  // namespace xma
