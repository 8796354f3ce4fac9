// What the gated kernels on the matrix cores share.
#pragma once
#include "gated/scan.cuh"
#include "recurrent/held_tile.cuh"
#include "tile/split.cuh"
#include "tile/staging.cuh"

namespace xma {

// The dtype of the caller's tokens, and that of the products' operands and of the scratch. f16 itself lacks the range
// for a rounded copy of a state.
using Input = ELEMENT;
using T = Choice<same<Input, bf16>, bf16, split>::Type;

// The compiler knows its range, but keeps nothing that follows from it in registers.
DEVICE u32 own_thread() { return (u32)fresh_thread() % THREADS; }

// Gives each body to one thread of a warp of its own, as far as there are warps. One thread alone would take
// microseconds over all of a job's addresses.
template <class... Bodies> DEVICE void share_out(Bodies... bodies) {
    int turn = 0;
    ((thread() == turn++ % WARPS * WARP ? bodies() : void()), ...);
}

// With REGULAR this is one instruction.
template <class Element, class Stride> DEVICE Element* row_after(Element* first, u32 rows, Stride stride) {
    if (!REGULAR) return first + (i64)rows * stride;
    return (Element*)((char*)first + (u64)rows * ((u32)stride * (u32)sizeof(Element)));
}

// A matrix in shared memory, as panels of up to 64 columns. That is also how Hopper's wgmma reads it.
template <int ROWS, int COLUMNS> struct Panels {
    static constexpr int WIDTH = COLUMNS <= 16 ? 16 : COLUMNS <= 32 ? 32 : 64;
    static constexpr int COUNT = ceil_div(COLUMNS, WIDTH);
    using Panel = Swizzled<T, ROWS, WIDTH>;

    Panel panels[COUNT];

    DEVICE typename Panel::Tile tile(int top, int left) const { return panels[left / WIDTH].tile(top, left % WIDTH); }

    DEVICE Place<T> at(int row, int column) const {
        return {panels[0].v, column / WIDTH * ROWS * WIDTH + Panel::index(row, column % WIDTH / 8)};
    }

    // The matrix from a row on, which is a multiple of 8.
    DEVICE const Panels& from_row(int top) const { return *(const Panels*)(panels[0].v + top * WIDTH); }

    // Calls body(place, row in global memory, row, column) for one thread's pieces of HEIGHT rows from `top` on.
    template <int HEIGHT, int MOVERS, class Element, class Stride, class Body>
    DEVICE void each_piece(int top, u32 mover, Element* global, Stride stride, Body body) const {
        constexpr int ACROSS = WIDTH / 8;
        constexpr int DOWN = lesser(MOVERS / ACROSS, HEIGHT);
        static_assert(HEIGHT % DOWN == 0 && (DOWN % 8 == 0 || 8 % DOWN == 0), "a thread's rows are evenly spaced");
        const u32 row = mover / ACROSS;
        const u32 column = mover % ACROSS * 8;
        if (MOVERS / ACROSS > DOWN && row >= DOWN) return;
        Element* const first = row_after(global + column, row, stride);
        UNROLL_BY(REGULAR ? HEIGHT / DOWN : 1)
        for (int down = 0; down < HEIGHT; down += DOWN) {
            // The swizzle repeats every eight rows, which makes most places constant offsets.
            const Place<T> place = {panels[0].v, opaque(Panel::index(row + down % 8, column / 8))};
            UNROLL
            for (int panel = 0; panel < COUNT; panel++) {
                body(place + (panel * ROWS + top + down / 8 * 8) * WIDTH,
                     row_after(first, down, stride) + panel * WIDTH, (int)row + down, (int)column + panel * WIDTH);
            }
        }
    }

    // The most pieces that a thread holds at once. It makes all its loads first, since the compiler keeps each behind
    // the store before it.
    template <int HEIGHT, int MOVERS>
    static constexpr int HELD = REGULAR ? ceil_div(HEIGHT * WIDTH / 8, MOVERS) * COUNT : 1;

    // LOADERS threads start copying HEIGHT rows to those from `top` on, with zeros past `rows` and `columns`.
    template <int HEIGHT, int LOADERS, class From, class Stride>
    DEVICE void fetch(int top, u32 loader, const From* from, Stride stride, int rows, int columns) {
        const auto pieces = [&](auto body) { each_piece<HEIGHT, LOADERS>(top, loader, from, stride, body); };
        if constexpr (same<From, T>) {
            pieces([&](Place<T> to, const From* piece, int row, int column) {
                stage_piece(to, piece, row >= rows || column >= columns ? 0 : REGULAR ? 8 : columns - column);
            });
        } else {
            const auto load_piece = [&](const From* piece, int row, int column) {
                return row < rows && column < columns ? load<8>(piece, columns - column) : Pack<From, 8>{};
            };
            Pack<From, 8> held[HELD<HEIGHT, LOADERS>];
            int count = 0;
            pieces([&](Place<T>, const From* piece, int row, int column) {
                if (REGULAR) held[count++] = load_piece(piece, row, column);
            });
            count = 0;
            pieces([&](Place<T> to, const From* piece, int row, int column) {
                store_piece(to.get(), row, widen(REGULAR ? held[count++] : load_piece(piece, row, column)));
            });
        }
    }

    // The reverse of `fetch`, for the first HEIGHT rows.
    template <int HEIGHT, int WRITERS, class Stride>
    DEVICE void write(u32 writer, Input* to, Stride stride, int rows, int columns) const {
        const auto load_piece = [](Place<T> from) { return converted<Input>(*(const Pack<T, 8>*)from.get()); };
        Pack<Input, 8> held[HELD<HEIGHT, WRITERS>];
        int count = 0;
        each_piece<HEIGHT, WRITERS>(0, writer, to, stride, [&](Place<T> from, Input*, int, int) {
            if (REGULAR) held[count++] = load_piece(from);
        });
        count = 0;
        each_piece<HEIGHT, WRITERS>(0, writer, to, stride, [&](Place<T> from, Input* piece, int row, int column) {
            const Pack<Input, 8> pack = REGULAR ? held[count++] : load_piece(from);
            if (row < rows && column < columns) store(piece, pack, columns - column);
        });
    }
};

// A matrix as cores of 8 × 8, a row of them after another. It is the same in global and in shared memory: a warp stores
// whole lines of it, it is copied as it lies, and both a warp and a wgmma can read it.
template <int ROWS, int COLUMNS> struct alignas(16) Cores {
    T v[ROWS * COLUMNS];

    static DEVICE int index(u32 row, u32 column) { return row / 8 * 8 * COLUMNS + row % 8 * 8 + column * 8; }

    struct Tile {
        using Element = T;
        Place<T> corner;

        DEVICE Place<T> piece(int row, int half) const { return corner + opaque(index(row, 8 * half)); }
    };

    // `top` and `left` are multiples of 8.
    DEVICE Tile tile(int top, int left) const { return {Place<T>(v, top * COLUMNS + left * 8)}; }
    DEVICE const Cores& from_row(int top) const { return *(const Cores*)(v + top * COLUMNS); }

    // LOADERS threads start copying a part of a wider matrix, whose first core is at `from`. It has zeros past the
    // cores that hold `rows` and `columns`.
    template <int WIDER, int LOADERS>
    DEVICE void fetch(u32 loader, const T* from, int rows = ROWS, int columns = COLUMNS) {
        UNROLL
        for (int first = 0; first < ROWS * COLUMNS / 8; first += LOADERS) {
            const u32 piece = first + loader;
            if (ROWS * COLUMNS / 8 % LOADERS && piece >= ROWS * COLUMNS / 8) break;
            const u32 band = piece / COLUMNS;
            const bool exists = (int)band * 8 < rows && (int)(piece % COLUMNS) < columns;
            start_piece(Place<T>(v, piece * 8), from + (piece + band * (WIDER - COLUMNS)) * 8, exists);
        }
    }
};

// LOADERS threads start copying whole pieces that lie together.
template <int LOADERS> DEVICE void fetch_bytes(void* to, const void* from, int bytes, u32 loader) {
    UNROLL
    for (int first = 0; first < bytes; first += 16 * LOADERS) {
        const int at = first + 16 * loader;
        if (first + 16 * LOADERS <= bytes || at < bytes) start_copy(Place<u8>((u8*)to, at), (const u8*)from + at);
    }
}

// The tiles in the lower triangle of so many rows, which is also where the next row starts.
DEVICE constexpr int triangle(int rows) { return rows * (rows + 1) / 2; }

// The large products, each of a warp's fragment with a whole band of a matrix. Here a warp makes them alone. Hopper has
// another set, in which a GROUP of four makes them together while their threads go on. So products come between `begin`
// and `commit`, and neither their sums nor their fragments may be touched until `await` has named them.
struct WarpProducts {
    static constexpr int GROUP = 1;

    // For a number that is the same in all lanes, and that decides which products are made.
    static DEVICE int uniform(int x) { return x; }
    // Comes between the arrival of a thread's copies and the barrier that hands them to other warps.
    static DEVICE void publish() {}
    template <class... Operands> static DEVICE void begin(Operands&...) {}
    static DEVICE void commit() {}
    template <class... Operands> static DEVICE void await(Operands&...) {}

    // sums[n] += a · (16 rows from 16n on, and 16 columns from `left` on)ᵀ. Sums from `count` on are left undefined.
    template <int N, class Matrix>
    static DEVICE void times_rows(Accumulator (&sums)[N], const Fragment<T>& a, const Matrix& b, int left,
                                  int count = N) {
        UNROLL
        for (int n = 0; n < N; n++) {
            if (n < count) multiply_add(sums[n], a, load_fragment<RIGHT, false>(b.tile(n * TILE, left)));
        }
    }

    // sums[n] += a · (16 rows from `top` on, and 16 columns from 16n on)
    template <int N, class Matrix>
    static DEVICE void times_columns(Accumulator (&sums)[N], const Fragment<T>& a, const Matrix& b, int top) {
        UNROLL
        for (int n = 0; n < N; n++) {
            multiply_add(sums[n], a, load_fragment<RIGHT, true>(b.tile(top, n * TILE)));
        }
    }

    template <class Tile> static DEVICE void store_transposed(const Tile& tile, const Fragment<T>& a) {
        store_fragment(tile, transposed(a));
    }
};

// A decay between two tokens is exp2 of a difference of running sums. This floor is 0 as a factor, but keeps a gate of
// −1e8 or −∞ from swamping those sums. NaN stays.
DEVICE float log2_decay_of(float g) {
    constexpr float FLOOR = -160;
    return g * LOG2_E < FLOOR ? FLOOR : g * LOG2_E;
}

// What channel_prepare.cu makes of a chunk's queries and keys.
struct ChunkScores {
    float query_squares[TILE], key_squares[TILE];
    Accumulator qk[WARP], kk[WARP];
};
constexpr int CHUNK_SCORES_BYTES = 2176;
static_assert(sizeof(ChunkScores) == CHUNK_SCORES_BYTES, "the host makes room for them");

// What the kernels of channels.cuh leave of one chunk of one head.
template <int DEPTH, bool DELTA> struct ChunkRecord {
    // What reads or writes the state; and in the same order, what backward gets from z, dy and dv.
    enum { QUERIES, WRITERS, READERS };
    enum { BY_Z, BY_DY, BY_DV };

    // The first three have a row for each token. In the others each tile is transposed.
    Cores<TILE, DEPTH> rows[2 + DELTA];
    union {
        ChunkScores scores;
        // P, and under it A.
        Cores<2 * TILE, TILE> pairs;
    };
    float decays[DEPTH], overlaps[DEPTH];

    DEVICE auto tile(int which, int channel) const { return rows[which].tile(0, channel); }
};

// Tile `d` of a band of 16 rows and DEPTH columns.
template <int DEPTH> DEVICE HeldTile& held_tile(const float* bands, i64 band, int d) {
    return ((HeldTile*)bands)[band * (DEPTH / TILE) + d];
}

// A checkpoint is Cores of [value, DEPTH].
template <int DEPTH> DEVICE T* checkpoint_at(const GatedArguments& a, void* all, i64 span, i64 head) {
    return (T*)all + (span * a.heads + head) * (ceil_div<int>(a.value, TILE) * (TILE * DEPTH));
}

template <int N> DEVICE void round_all(Fragment<T> (&rounded)[N], const Accumulator (&tiles)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) {
        rounded[i] = to_fragment<T>(tiles[i]);
    }
}

// Stores a warp's 16 rows of a checkpoint.
template <int DEEP> DEVICE void store_checkpoint(T* rows, const Fragment<T> (&tiles)[DEEP]) {
    // Each tile has a pointer of its own, which lets the compiler see constant offsets in global memory.
    UNROLL
    for (int d = 0; d < DEEP; d++) {
        store_fragment_anywhere(((Cores<TILE, DEEP * TILE>*)(rows + d * TILE * 8))->tile(0, 0), tiles[d]);
    }
}

// Scales each column, which is a token of a chunk's tile number `tile`.
DEVICE Accumulator by_tokens(const Accumulator& x, const float* factors, int tile) {
    return tile_of([&](int e) { return x.v[e] * factors[tile * TILE + tile_column(e)]; });
}

// Calls body(row, value) in the lanes that hold the tile's diagonal.
template <class Body> DEVICE void each_on_diagonal(const Accumulator& tile, Body body) {
    UNROLL
    for (int r = 0; r < LANE_ROWS; r++) {
        float value = 0;
        bool is_held = false;
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const bool is_diagonal = which_row(e) == r && tile_row(e) == tile_column(e);
            value = is_diagonal ? tile.v[e] : value;
            is_held |= is_diagonal;
        }
        if (is_held) body(lane_row(r), value);
    }
}

DEVICE float sum_along_row(float x) {
    return over_row(x, [](float a, float b) { return a + b; });
}

}  // namespace xma
