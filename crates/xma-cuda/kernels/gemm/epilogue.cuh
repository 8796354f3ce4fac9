// What gemm.cuh's epilogues share: biases, and the parking of a tile.
#pragma once
#include "gemm/gemm.cuh"

namespace xma {

// A vector for each group. It may be absent.
struct Bias {
    AnyFloats values;
    i64 group_stride, stride;

    DEVICE u32 bits(int group, int column, int columns) const {
        return values.address && column < columns ? values.bits(group * group_stride + column * stride) : 0;
    }
};

// The biases of a tile's two halves, on their way to the threads that need them.
template <class G, int WIDTH> struct TileBias {
    u32 bits[2];

    static DEVICE float* shared() { return G::shared().bias[G::warp() / 4]; }

    DEVICE void fetch(int half, const Bias& bias, int group, int first, int columns) {
        bits[half] = bias.bits(group, first + thread() % (WIDTH / 2), columns);
    }

    DEVICE void share(const Bias& low, const Bias& high) const {
        sync_named(1 + G::warp() / 4, WARPGROUP);
        if (thread() % WARPGROUP < WIDTH / 2) {
            shared()[thread() % WARPGROUP] = low.values.value(bits[0]);
            shared()[thread() % WARPGROUP + WIDTH / 2] = high.values.value(bits[1]);
        }
        sync_named(1 + G::warp() / 4, WARPGROUP);
    }

    static DEVICE void add(float (&sums)[WIDTH / 2], float scale) {
        UNROLL
        for (int i = 0; i < WIDTH / 2; i += 4) {
            const Pack<float, 2> bias = *(const Pack<float, 2>*)(shared() + 2 * i + lane() % 4 * 2);
            UNROLL
            for (int j = 0; j < 4; j++) {
                sums[i + j] = fmaf(sums[i + j], scale, bias.v[j % 2]);
            }
        }
    }
};

// A warp's 16 rows of a tile, rounded. They pass through its staging area in rounds of two panels of 64 columns, which
// with GATED are the same columns of both halves. The second round waits in registers.
template <class G, int WIDTH, bool GATED, bool TRANSPOSED, class T> struct Parked {
    static constexpr int ROUNDS = WIDTH / 128;
    u32 waiting[32];

    static DEVICE void write(const u32 (&words)[32]) {
        sync_warp();
        UNROLL
        for (int i = 0; i < 8; i++) {
            const u32 tile[4] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
            const u8* panel = G::staging().bytes[i / 4];
            if (TRANSPOSED) {
                const u32 row = ptx::shared_address(panel) +
                                transposed_place(i % 4 * 16 + lane() / 16 * 8 + lane() % 8, lane() / 8);
                asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),
                             "r"(tile[0]), "r"(tile[1]), "r"(tile[2]), "r"(tile[3])
                             : "memory");
            } else {
                ptx::stmatrix_x4(Place<u8>(panel, swizzled(lane() % 16, i % 4 * 2 + lane() / 16)), tile);
            }
        }
        sync_warp();
    }

    static DEVICE u32 transposed_place(int column, int half) { return column * 32 + ((half ^ column / 4) & 1) * 16; }

    static DEVICE void round(u32 (&words)[32], const float (&sums)[WIDTH / 2], int which) {
        UNROLL
        for (int i = 0; i < 32; i++) {
            const int at = 32 * (GATED ? which + i / 16 * ROUNDS : 2 * which + i / 16) + i % 16 * 2;
            words[i] = round_pair<T>(sums[at], sums[at + 1]);
        }
    }

    DEVICE void park(const float (&sums)[WIDTH / 2]) {
        round(waiting, sums, 0);
        write(waiting);
        if constexpr (ROUNDS == 2) round(waiting, sums, 1);
    }

    DEVICE void start_second_round() const { write(waiting); }

    // A lane's 8 values in a quarter of a panel: neighbours in a row, or with TRANSPOSED in a column.
    static DEVICE Pack<T, 8> read(int panel, int quarter) {
        const u32 place = TRANSPOSED ? transposed_place(column(quarter), lane()) : swizzled(row(quarter) % 16, lane());
        return *(const Pack<T, 8>*)(G::staging().bytes[panel] + place);
    }

    // Where the first of them is, in the tile and in the panel.
    static DEVICE int row(int quarter) {
        return 16 * G::warp() + (TRANSPOSED ? lane() % 2 * 8 : 4 * quarter + lane() / 8);
    }
    static DEVICE int column(int quarter) { return TRANSPOSED ? 16 * quarter + lane() / 2 : lane() % 8 * 8; }
};

// A matrix, or one for each group.
struct Matrix {
    u64 address;
    i64 stride, group_stride;

    template <class T> DEVICE T* at(int line, int along, int group = 0) const {
        return (T*)address + group * group_stride + line * stride + along;
    }
};

// Writes a parked tile as it is.
template <class P, bool TRANSPOSED, class T>
DEVICE void store_parked(const P& parked, int chore, const Tile& tile, const Matrix& y, int columns) {
    if (P::ROUNDS == 2 && chore == 4) parked.start_second_round();
    const int row = P::row(chore % 4);
    UNROLL
    for (int panel = 0; panel < 2; panel++) {
        const int column = tile.column + chore / 4 * 128 + panel * 64 + P::column(chore % 4);
        T* to = TRANSPOSED ? y.at<T>(column, tile.row + row, tile.group) : y.at<T>(tile.row + row, column, tile.group);
        const Pack<T, 8> pack = P::read(panel, chore % 4);
        if (row < tile.rows && column < columns) store<true>(to, pack, 8);
    }
}

}  // namespace xma
