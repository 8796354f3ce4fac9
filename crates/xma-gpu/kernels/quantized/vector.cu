// h = rmsnorm(x) weightᵀ + bias for a quantised weight and one or two rows of x, and then a residual, a gate, or RoPE
// and the cache.
//
// An item is TILES tiles of the weight. Four lanes take one block of its columns, four rows each. They fetch the next
// as they go, from one item to another, and the first before earlier kernels have ended. The next kernel's blocks start
// as this one's end, which keeps memory busy in between.
//
// Unpacking is what costs, and integer dot products take the levels as bytes. So for integer levels each block of x is
// rounded to 16-bit integers with a scale of its own, which loses less than bf16 would.
#include "quantized/products.cuh"

namespace xma {

constexpr int BLOCK_LANES = 4;
constexpr int VECTOR_ROWS = TILE / BLOCK_LANES;

// One of the weights of a stack.
struct VectorPart {
    QuantizedWeight weight;
    // Where its rows start among the outputs, their number in items, and the blocks of threads that share those.
    i64 first_row, items, blocks;
};

struct VectorArguments {
    ProjectArguments project;
    VectorPart parts[2];
};

struct ChoicesArguments {
    ProjectArguments project;
    // Each choice has its number of blocks.
    VectorPart part;
    const i32* experts;
    // All the choices, and those that have the same row of x.
    i64 choices, sharing;
};

// One token's block of x. Each of the four lanes has two of its quads.
template <bool IS_FLOAT> struct BlockOfX {
    Floats<8> own;
    static constexpr float scale = 1;

    using Sum = float;
    using Quad = Floats<4>;

    DEVICE void set(const Floats<8>& x) { own = x; }
    DEVICE float sum(int, int) const { return 0; }

    DEVICE Quad quad(int index) const {
        Quad four;
        UNROLL
        for (int i = 0; i < 4; i++) {
            four.v[i] = bit_cast<float>(shuffle_in_four(bit_cast<u32>(own.v[index % 2 * 4 + i]), index / 2));
        }
        return four;
    }

    static DEVICE void add(Sum& sum, const Quad& x, u32 levels) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            sum += widen_half<f16>(f8_pair_to_f16(levels >> i / 2 * 16 & 0xffff), i % 2) * x.v[i];
        }
    }
};

template <> struct BlockOfX<false> {
    Words<4> own;
    float scale, half_sum;

    using Sum = int;
    using Quad = Words<2>;

    DEVICE void set(const Floats<8>& x) {
        // Added to this, a number is rounded and left in the low bits.
        constexpr float ROUNDER = 0x1.8p23f;
        const float exact = largest_magnitude<BLOCK_LANES>(x) * (1.0f / 32767);
        scale = exact < 0x1p-126f ? 0x1p-126f : exact;
        const float inverse = fast_reciprocal(scale);
        const auto rounded = [&](int i) { return bit_cast<u32>(fmaf(x.v[i], inverse, ROUNDER)); };
        UNROLL
        for (int i = 0; i < 4; i++) {
            own.v[i] = (rounded(2 * i) & 0xffff) | rounded(2 * i + 1) << 16;
        }
        constexpr u32 ONES = 0x01010101;
        half_sum = sum_over<2>((float)add_dot(add_dot(0, own.v[0], own.v[1], ONES), own.v[2], own.v[3], ONES));
    }

    // Of one of the block's parts.
    DEVICE float sum(int part, int parts) const {
        return parts == 1 ? half_sum + shuffle_xor<float>(half_sum, 2)
                          : bit_cast<float>(shuffle_in_four(bit_cast<u32>(half_sum), 2 * part));
    }

    DEVICE Quad quad(int index) const {
        return {
            {shuffle_in_four(own.v[index % 2 * 2], index / 2), shuffle_in_four(own.v[index % 2 * 2 + 1], index / 2)}};
    }

    static DEVICE void add(Sum& sum, const Quad& x, u32 levels) { sum = add_dot(sum, x.v[0], x.v[1], levels); }
};

// One block of four rows of each tile.
template <int F, int TILES> struct HeldBlock {
    using X = BlockOfX<Format<F>::HAS_FLOAT_LEVELS>;
    StoredBlock<F, VECTOR_ROWS, 4> blocks[TILES];
    StoredGroup<F, VECTOR_ROWS> groups[TILES];

    template <int TOKENS> DEVICE void multiply(float (&sums)[TOKENS][TILES * VECTOR_ROWS], const X (&x)[TOKENS]) const {
        constexpr int PARTS = Format<F>::PARTS;
        constexpr int ROWS = TILES * VECTOR_ROWS;
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            typename X::Sum dots[TOKENS][ROWS] = {};
            UNROLL
            for (int i = 0; i < 8 / PARTS; i++) {
                const int q = part * 8 / PARTS + i;
                UNROLL
                for (int t = 0; t < TOKENS; t++) {
                    const typename X::Quad four = x[t].quad(q);
                    UNROLL
                    for (int r = 0; r < ROWS; r++) {
                        X::add(dots[t][r], four, blocks[r / VECTOR_ROWS].quad(r % VECTOR_ROWS, q / 4, 0, q % 4));
                    }
                }
            }
            UNROLL
            for (int t = 0; t < TOKENS; t++) {
                const float x_sum = x[t].sum(part, PARTS);
                UNROLL
                for (int r = 0; r < ROWS; r++) {
                    const Scales scales = blocks[r / VECTOR_ROWS].scales(r % VECTOR_ROWS, groups[r / VECTOR_ROWS]);
                    sums[t][r] += x[t].scale * add_worth<F>(-0.0f, dots[t][r], x_sum, scales, part, -0.0f);
                }
            }
        }
    }
};

// Items take turns with the two buffers, so one barrier serves each.
template <int TOKENS> struct VectorSums {
    double squares[TOKENS][WARPS];
    PairSums<TOKENS, WARPS> pairs[2];
};

// A pass is one block of columns for each four threads. If a row has only KEPT passes, x is prepared once for all
// items.
template <int F, int TOKENS, int TILES, int KEPT, int OUTPUT, int ACTIVATION, class X, class NORM, class C>
struct Vector {
    static constexpr int N = BLOCK_COLUMNS / BLOCK_LANES;
    static constexpr int STRIDE = THREADS / BLOCK_LANES;
    static constexpr int PAIRS = TILES * TILE / 2;
    // The passes that are on their way from memory.
    static constexpr int DEPTH = lesser(2 / TILES, KEPT ? KEPT : 2);
    // The passes of the loop's body.
    static constexpr int ROUND = KEPT ? KEPT : DEPTH;
    using Held = HeldBlock<F, TILES>;
    static_assert(TILES == 2 || OUTPUT == PLAIN, "other pairs lie in two tiles");
    static_assert(ROUND % DEPTH == 0, "a pass has the same registers in every round");

    struct StoredX {
        Pack<X, N> rows[TOKENS];
        Pack<typename Choice<present<NORM>, NORM, X>::Type, N> norm_weights;
    };

    const ProjectArguments& a;
    const VectorPart& part;
    VectorSums<TOKENS>& shared;
    const u32 matrix = 0, first_of_x = 0, first_of_y = 0;
    const u32 blocks = part.weight.blocks;
    // In f32 they could overflow where the result does not.
    double squares[TOKENS] = {};

    // Lanes past the end still take part in the shuffles. They have the last block, and zeros for x.
    static DEVICE u32 block_of(u32 pass) { return pass * STRIDE + thread() / BLOCK_LANES; }
    DEVICE u32 first_pair(u32 item) const { return (u32)part.first_row / 2 + item * PAIRS; }

    struct Tiles {
        const u8* v[TILES];
    };

    DEVICE Tiles tiles_of(u32 item) const {
        Tiles tiles;
        UNROLL
        for (int t = 0; t < TILES; t++) {
            tiles.v[t] =
                part.weight.tile(matrix, tile_of_pairs<OUTPUT>(a, first_pair(item), t) - (u32)part.first_row / TILE);
        }
        return tiles;
    }

    DEVICE void fetch(Held& held, const Tiles& tiles, u32 pass) const {
        const u32 block = lesser(block_of(pass), blocks - 1);
        const int row = thread() % BLOCK_LANES * VECTOR_ROWS;
        UNROLL
        for (int t = 0; t < TILES; t++) {
            held.blocks[t].load(part.weight, tiles.v[t], block, 0, row, 0);
            held.groups[t].load(part.weight, tiles.v[t], part.weight.group_of(block), row);
        }
    }

    DEVICE StoredX fetch_x(u32 pass) const {
        const u32 column = lesser(block_of(pass), blocks - 1) * BLOCK_COLUMNS + thread() % BLOCK_LANES * N;
        StoredX x;
        if constexpr (present<NORM>) x.norm_weights = load<N>((const NORM*)a.norm_weight + column, N);
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            x.rows[t] = load<N>((const X*)a.x + (first_of_x + t) * a.x_stride + column, N);
        }
        return x;
    }

    DEVICE void prepare(typename Held::X (&x)[TOKENS], const StoredX& stored, u32 pass) {
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            Floats<N> wide = widen(block_of(pass) < blocks ? stored.rows[t] : Pack<X, N>{});
            UNROLL
            for (int i = 0; present<NORM> && i < N; i++) {
                squares[t] += (double)wide.v[i] * wide.v[i];
                wide.v[i] *= widen(stored.norm_weights).v[i];
            }
            x[t].set(wide);
        }
    }

    DEVICE void store_squares() const {
        UNROLL
        for (int t = 0; present<NORM> && t < TOKENS; t++) {
            const double total = sum_over<WARP>(squares[t]);
            if (lane() == 0) shared.squares[t][warp()] = total;
        }
    }

    // The warps take turns at the outputs.
    DEVICE void finish(float (&sums)[TOKENS][TILES * VECTOR_ROWS], u32 item, u32 turn) const {
        const u32 pair = first_pair(item) + lane() % PAIRS;
        const int token = lane() / PAIRS;
        const bool finishes = warp() == turn % WARPS && token < TOKENS && pair < ceil_div<u32>(a.outputs, 2);
        Epilogue<OUTPUT, ACTIVATION, C> epilogue;
        if (finishes) {
            epilogue = {pair_at<OUTPUT>(a, pair), first_of_y + token};
            epilogue.prepare(a);
        }
        const int r = lane() / BLOCK_LANES;
        const int column = r / VECTOR_ROWS * TILE + lane() % BLOCK_LANES * VECTOR_ROWS + r % VECTOR_ROWS;
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            const float total = totals_by_lane<BLOCK_LANES>(sums[t]);
            if (r < TILES * VECTOR_ROWS) shared.pairs[turn % 2].sums[warp()][t][column] = total;
        }
        sync_block();
        if (!finishes) return;
        float h[2];
        shared.pairs[turn % 2].add_up(h, epilogue.pair, tile_of_pairs<OUTPUT>(a, first_pair(item), 0), token, 0, WARPS);
        if constexpr (present<NORM>) apply_norm(h, shared.squares[token], a);
        epilogue.finish(a, h);
    }

    DEVICE void run(u32 item) {
        const u32 passes = KEPT ? KEPT : ceil_div<u32>(blocks, STRIDE);
        Tiles tiles = tiles_of(item);
        Held held[DEPTH];
        UNROLL
        for (int d = 0; d < DEPTH; d++) {
            fetch(held[d], tiles, d);
        }
        await_earlier_kernels();
        // Loads return in order, so x is asked for as far ahead as the weights.
        StoredX stored[ROUND];
        typename Held::X x[ROUND][TOKENS];
        UNROLL
        for (int d = 0; d < ROUND; d++) {
            stored[d] = fetch_x(d);
        }
        UNROLL
        for (int d = 0; d < KEPT; d++) {
            prepare(x[d], stored[d], d);
        }
        if (KEPT) store_squares();

        NO_UNROLL
        for (u32 turn = 0; item < part.items; item += part.blocks, turn++) {
            const bool has_next = item + part.blocks < part.items;
            float sums[TOKENS][TILES * VECTOR_ROWS] = {};
            NO_UNROLL
            for (u32 first = 0; first < passes; first += ROUND) {
                const bool is_last = first + ROUND >= passes;
                UNROLL
                for (int d = 0; d < ROUND; d++) {
                    // What is fetched from here on belongs to the next round, which may be the next item's.
                    const bool wraps = d + DEPTH >= ROUND;
                    if (d + DEPTH == ROUND && is_last && has_next) tiles = tiles_of(item + part.blocks);
                    const u32 ahead = wraps && is_last ? d + DEPTH - ROUND : first + d + DEPTH;
                    if (!KEPT) {
                        prepare(x[d], stored[d], first + d);
                        stored[d] = fetch_x(ahead);
                    }
                    if (first + d < passes) held[d % DEPTH].multiply(sums, x[d]);
                    if (wraps && is_last ? has_next : ahead < passes) fetch(held[d % DEPTH], tiles, ahead);
                }
            }
            if (!KEPT && turn == 0) store_squares();
            finish(sums, item, turn);
        }
    }
};

// There is a second part if its format G is another.
template <int F, int G, int TOKENS, int TILES, int KEPT, int OUTPUT, int ACTIVATION, class X, class NORM, class C>
KERNEL void quantized_vector(const VectorArguments& a, VectorSums<TOKENS>& shared) {
    let_later_kernels_start();
    if (!a.project.is_fixed) await_earlier_kernels();
    const bool is_second = blockIdx.x >= a.parts[0].blocks;
    const u32 item = blockIdx.x - (is_second ? a.parts[0].blocks : 0);
    if (F == G || !is_second) {
        Vector<F, TOKENS, TILES, KEPT, OUTPUT, ACTIVATION, X, NORM, C>{a.project, a.parts[0], shared}.run(item);
    } else {
        Vector<G, TOKENS, TILES, KEPT, OUTPUT, ACTIVATION, X, NORM, C>{a.project, a.parts[1], shared}.run(item);
    }
}

// One row for each choice of an expert.
template <int F, int KEPT, int OUTPUT, int ACTIVATION, class X>
KERNEL void quantized_choices(const ChoicesArguments& a, VectorSums<1>& shared) {
    let_later_kernels_start();
    await_earlier_kernels();
    FOR_EACH_BLOCK(item, a.choices * a.part.blocks) {
        const u32 choice = (u32)item / (u32)a.part.blocks;
        const u32 expert = a.experts[choice];
        const u32 token = choice / (u32)a.sharing;
        Vector<F, 1, 2, KEPT, OUTPUT, ACTIVATION, X, none, none>{a.project, a.part, shared, expert, token, choice}.run(
            (u32)item % (u32)a.part.blocks);
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
