// y = scale · a b + bias, set or added.
#include "gemm/epilogue.cuh"

namespace xma {

// A choice that an earlier kernel has made. Without a flag it holds.
struct Condition {
    const float* flag;
    float wanted;

    DEVICE bool holds() const { return !flag || *flag == wanted; }
};

constexpr int WARP_ROWS = 16;

struct GemmArguments {
    Operands product;
    // Of y, in boxes of a warp's rows, where the TMA stores it.
    TensorMap y_map;
    Matrix y;
    Bias bias;
    // A further factor, if it is not null.
    const float* factor;
    float scale;
    // Only for a grouped sum that does not gather.
    Condition only_if;
};

// With TRANSPOSED, the lines of y are its columns.
template <class G, int WIDTH, int GROUPING, bool TRANSPOSED, bool ADDS, class T, class Y> struct Store {
    // Other results need their f32 sums, and are written at once.
    static constexpr bool PARKS = same<T, Y> && !ADDS;
    // A group's sum is often so short that the threads' own stores would take longer. Its tiles end where y does.
    static constexpr bool BY_TMA = PARKS && GROUPING == GROUPED_SUM && !TRANSPOSED;
    static constexpr int CHORES = BY_TMA ? WIDTH / 128 : PARKS ? WIDTH / 32 : 0;
    // An element gets one such sum, so the order is fixed. A prefetch would only slow it.
    static constexpr bool ADDS_IN_CACHE = ADDS && same<Y, float> && !TRANSPOSED;
    const GemmArguments& a;
    TileBias<G, WIDTH> bias;
    Parked<G, WIDTH, false, TRANSPOSED, T> parked;

    DEVICE bool is_affine() const { return a.bias.values.address || a.factor || a.scale != 1; }

    DEVICE void begin(const Tile& tile) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            bias.fetch(half, a.bias, tile.group, tile.column + half * (WIDTH / 2), a.product.n);
        }
        if (ADDS && !TRANSPOSED && !ADDS_IN_CACHE) prefetch_old(tile);
    }

    // Two threads take each row, so that what is added to comes from the L2 cache.
    DEVICE void prefetch_old(const Tile& tile) const {
        constexpr int LINE = 128 / sizeof(Y);
        const int row = 16 * G::warp() + lane() / 2;
        UNROLL
        for (int first = 0; first < WIDTH; first += 2 * LINE) {
            const int column = tile.column + first + lane() % 2 * LINE;
            if (row < tile.rows && column < a.product.n) prefetch(a.y.at<Y>(tile.row + row, column, tile.group));
        }
    }

    DEVICE void before_sums(const Tile&) const {
        if (is_affine()) bias.share(a.bias, a.bias);
    }

    DEVICE void take(float (&sums)[WIDTH / 2], const Tile& tile) {
        if (is_affine()) bias.add(sums, a.factor ? a.scale * *a.factor : a.scale);
        if constexpr (PARKS) {
            if (BY_TMA) await_stores_read<0>();
            parked.park(sums);
        } else {
            write(sums, tile);
        }
    }

    DEVICE void write(const float (&sums)[WIDTH / 2], const Tile& tile) const {
        const int top = 16 * G::warp() + lane() / 4;
        const int left = tile.column + lane() % 4 * 2;
        Y* corner =
            TRANSPOSED ? a.y.at<Y>(left, tile.row + top, tile.group) : a.y.at<Y>(tile.row + top, left, tile.group);
        const i64 down = TRANSPOSED ? 1 : a.y.stride;
        const i64 across = TRANSPOSED ? a.y.stride : 1;
        const auto exists = [&](int pair) {
            return top + pair % 2 * 8 < tile.rows && left + pair / 2 * 8 < a.product.n;
        };
        const auto at = [&](int pair) { return corner + pair % 2 * 8 * down + pair / 2 * 8 * across; };
        if (ADDS_IN_CACHE) {
            UNROLL
            for (int pair = 0; pair < WIDTH / 4; pair++) {
                add_in_cache(at(pair), sums[2 * pair], sums[2 * pair + 1], exists(pair));
            }
            return;
        }
        // Pairs of neighbours are loaded a batch at a time, since a store would hold up the loads after it.
        constexpr int BATCH = 16;
        UNROLL
        for (int first = 0; first < WIDTH / 4; first += BATCH) {
            Floats<2> pairs[BATCH];
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                const Y* old = at(first + i);
                pairs[i] = !ADDS || !exists(first + i) ? Floats<2>{}
                           : TRANSPOSED                ? Floats<2>{{widen(old[0]), widen(old[across])}}
                                                       : load_floats<2, true>(old, 2);
            }
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                const int pair = first + i;
                const Floats<2> y = {{pairs[i].v[0] + sums[2 * pair], pairs[i].v[1] + sums[2 * pair + 1]}};
                if (exists(pair) && TRANSPOSED) {
                    at(pair)[0] = narrow<Y>(y.v[0]);
                    at(pair)[across] = narrow<Y>(y.v[1]);
                }
                if (exists(pair) && !TRANSPOSED) store_floats<true>(at(pair), y, 2);
            }
        }
    }

    DEVICE void chore(int index, const Tile& tile) const {
        if (BY_TMA) return store_round(index, tile);
        store_parked<decltype(parked), TRANSPOSED, T>(parked, index, tile, a.y, a.product.n);
    }

    DEVICE void store_round(int round, const Tile& tile) const {
        if (round == 1) {
            await_stores_read<0>();
            parked.start_second_round();
        }
        publish_writes();
        sync_warp();
        const int row = WARP_ROWS * G::warp();
        if (lane() == 0 && row < tile.rows) {
            UNROLL
            for (int panel = 0; panel < 2; panel++) {
                const u32 from = ptx::shared_address(G::staging().bytes[panel]);
                tma_store(a.y_map, from, tile.column + 128 * round + 64 * panel, tile.row + row, tile.group, 0);
            }
            commit_stores();
        }
        sync_warp();
    }
};

template <int WIDTH, bool A_K_MAJOR, bool B_K_MAJOR, int GROUPING, bool GATHERS, bool TRANSPOSED, bool ADDS, class T,
          class Y>
KERNEL void gemm(const GemmArguments& a, GemmShared<WIDTH>& shared) {
    using G = Gemm<WIDTH, A_K_MAJOR, B_K_MAJOR, GROUPING, GATHERS, false, T>;
    if (GROUPING == GROUPED_SUM && !GATHERS && !a.only_if.holds()) return;
    using Epilogue = Store<G, WIDTH, GROUPING, TRANSPOSED, ADDS, T, Y>;
    G::template run<Epilogue>(a, shared);
    if (Epilogue::BY_TMA) await_stores_read<0>();
}

struct StandInArguments {
    // Contiguous.
    const float* sums;
    Matrix y;
    i64 rows, columns, adds;
    // The product's.
    const float* factor;
    Condition only_if;
};

// Writes given sums in place of a product whose condition fails. A thread takes eight neighbours.
template <class Y> KERNEL void stand_in(const StandInArguments& a) {
    if (a.only_if.holds()) return;
    const float factor = a.factor ? *a.factor : 1;
    FOR_EACH_THREAD(index, a.rows * a.columns / 8) {
        const Floats<8> sums = load_floats<8, true>(a.sums + 8 * index, 8);
        const i64 row = divide(index, a.columns / 8);
        Y* to = a.y.at<Y>(row, 8 * index - row * a.columns);
        Floats<8> y = a.adds ? load_floats<8, true>(to, 8) : Floats<8>{};
        UNROLL
        for (int i = 0; i < 8; i++) {
            y.v[i] = fmaf(sums.v[i], factor, y.v[i]);
        }
        store_floats<true>(to, y, 8);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
