// h = x weightᵀ + bias for many rows of x, with both operands in bytes, and then a residual or a gate.
//
// A block stays on its multiprocessor, and makes tiles of 256 outputs for 128 tokens. It works out hᵀ, since the
// weight's layout suits the operand that wgmma takes in registers. A tile has two halves of 128 outputs, which are the
// same columns of gate and up if there is a gate, and each consumer warp has 16 outputs of each. Blocks come in pairs
// with different tokens, which each load one half of the weight for both, with the barriers that gemm.cuh shows.
//
// The tensor cores sum only one step of 128 columns, which is then scaled and added in f32. While one warpgroup does
// that, the other multiplies.
#include "basic/project.cuh"
#include "pipeline/pipeline.cuh"
#include "pipeline/wgmma.cuh"
#include "project/rounded_x.cuh"

namespace xma {

constexpr int HALF_TILES = 8;
constexpr int HALF_OUTPUTS = HALF_TILES * TILE;
// The pairs of token tiles that take the weight's tiles together, so that both operands stay in the L2 cache.
constexpr int BAND = 8;

struct ByteGemmArguments {
    TensorMap weight_map, x_map;
    ProjectArguments project;
    QuantizedWeight weight;
    // `gated` takes the place of y, for a product that will read it in bytes.
    RoundedX x, gated;
};

template <int F, bool ROUNDS_GATE> struct ByteShared {
    static constexpr int STAGES = ROUNDS_GATE && F == INT8 ? 3 : 4;

    struct Stage {
        u8 weights[2][HALF_TILES][TILE * ROUNDED_COLUMNS], x[BYTE_TOKENS * ROUNDED_COLUMNS];
    } stages[STAGES];
    // The gate's results in 16 bits. A token's pieces are swizzled.
    u8 gated[ROUNDS_GATE ? BYTE_TOKENS : 1][2 * HALF_OUTPUTS];
    TokenScales<F> scales[STAGES];
    Mbarrier full[STAGES], empty[STAGES];
};

struct ByteTile {
    // The first tile of the weight in each half.
    u32 halves[2], token;
};

template <int OUTPUT, class Body> DEVICE void for_each_byte_tile(const ProjectArguments& a, Body body) {
    const u32 across = ceil_div<u32>(a.outputs, 2 * HALF_OUTPUTS);
    const u32 pairs = ceil_div<u32>(a.tokens, CLUSTER * BYTE_TOKENS);
    NO_UNROLL
    for (u32 index = blockIdx.x / CLUSTER; index < across * pairs; index += gridDim.x / CLUSTER) {
        const u32 band = index / (BAND * across) * BAND;
        const u32 place = index - band * across;
        const u32 width = lesser<u32>(BAND, pairs - band);
        const u32 first = place / width * (OUTPUT == GATED ? 1 : 2) * HALF_TILES;
        const u32 second = first + (OUTPUT == GATED ? (u32)a.outputs / 2 / TILE : HALF_TILES);
        body(ByteTile{{first, second}, ((band + place % width) * CLUSTER + blockIdx.x % CLUSTER) * BYTE_TOKENS});
    }
}

template <int F, int OUTPUT, class Shared> DEVICE void produce_bytes(const ByteGemmArguments& a, Shared& shared) {
    PipelineStage<Shared::STAGES> pipe;
    const int rank = blockIdx.x % CLUSTER;
    for_each_byte_tile<OUTPUT>(a.project, [&](const ByteTile& tile) {
        const TokenScales<F>* scales = a.x.scales_of<F>(tile.token);
        NO_UNROLL
        for (int step = 0; step < (int)a.x.steps; step++, pipe.advance()) {
            auto& stage = shared.stages[pipe.stage];
            Mbarrier& full = shared.full[pipe.stage];
            shared.empty[pipe.stage].await(!pipe.phase);
            full.arrive_expecting(sizeof(stage) + sizeof(*scales));
            tma_load_multicast(ptx::shared_address(stage.weights[rank]), a.weight_map, full, 0, step * TILE,
                               rank ? tile.halves[1] : tile.halves[0]);
            tma_load(ptx::shared_address(stage.x), a.x_map, full, step * ROUNDED_COLUMNS, tile.token, 0);
            bulk_load(ptx::shared_address(&shared.scales[pipe.stage]), scales + step, sizeof(*scales), full);
        }
    });
}

// IS_GROUPED says that a row of the weight has several groups, each of whole steps, and X_IS_GROUPED that a token's
// steps may differ in scale. Otherwise a scale is applied at the end.
template <int F, bool IS_GROUPED, bool X_IS_GROUPED, class Shared> struct ByteConsumer {
    static constexpr int SUMS = BYTE_TOKENS / 2;
    using Dots = typename Choice<F == FP8, float, u32>::Type[SUMS];

    const ByteGemmArguments& a;
    Shared& shared;
    // Element 4j + 2r + e is row `row() + r` of this warp's tile of a half, for token `token(j, e)`.
    float sums[2][SUMS];
    PipelineStage<Shared::STAGES> pipe;

    static DEVICE int warp() { return thread() / WARP - 4; }
    // A lane takes neighbouring rows, in an order that spreads a half warp's loads over the banks.
    static DEVICE int row() { return (lane() >> 1 & 2) | (lane() & 8) | (lane() >> 2 & 4); }
    static DEVICE int token(int j, int e) { return 8 * j + lane() % 4 * 2 + e; }

    DEVICE StoredGroup<F, 2> group(u32 first_tile, u32 index) const {
        StoredGroup<F, 2> stored;
        stored.load(a.weight, a.weight.tile(0, lesser<u32>(first_tile + warp(), a.weight.tile_count - 1)), index,
                    row());
        return stored;
    }

    // A line has two words of each row.
    DEVICE void load_weights(u32 (&fragments)[16], int half) const {
        const u8* tile = shared.stages[pipe.stage].weights[half][warp()];
        UNROLL
        for (int i = 0; i < 8; i++) {
            const u32 at = swizzled(2 * i + lane() % 4 / 2, lane() % 2 * 4 + row() / 4) + row() % 4 * 4;
            const Words<2> rows = *(const Words<2>*)(tile + at);
            fragments[2 * i] = rows.v[0];
            fragments[2 * i + 1] = rows.v[1];
        }
    }

    // The scale of the lane's token number `place`.
    static DEVICE float power_of(const Words<8>& powers, int place) {
        return bit_cast<float>(ptx::prmt(powers.v[place / 4], 0, place % 4 << 12 | 0x444));
    }

    DEVICE void add_scaled(float (&to)[SUMS], const Dots& dots, const StoredGroup<F, 2>& group, const Words<8>& powers,
                           const TokenScales<F>& of_x) const {
        UNROLL
        for (int i = 0; i < SUMS; i++) {
            const int r = i / 2 % 2;
            float dot = dots[i];
            float scale = X_IS_GROUPED ? power_of(powers, i / 4 * 2 + i % 2) : 1;
            if constexpr (F == INT8) {
                const Words<2> scales = *(const Words<2>*)&of_x.scales[token(i / 4, 0)];
                const Words<2> x_sums = *(const Words<2>*)&of_x.sums[token(i / 4, 0)];
                scale = bit_cast<float>(scales.v[i % 2]);
                dot = (int)(dots[i] - (u8)(group.zeros >> 8 * r) * x_sums.v[i % 2]);
            }
            if constexpr (IS_GROUPED) dot *= bit_cast<float>(group.scales.v[r]);
            to[i] += dot * scale;
        }
    }

    DEVICE void release(u32 stage) const {
        sync_warp();
        if (lane() < CLUSTER) shared.empty[stage].arrive_in(lane());
    }

    DEVICE void multiply(const ByteTile& tile) {
        StoredGroup<F, 2> groups[2];
        UNROLL
        for (int i = 0; i < 2 * SUMS; i++) {
            sums[i / SUMS][i % SUMS] = 0;
        }
        // Without a first value, ptxas 12.8 and older serialise the wgmma instructions (C7515).
        Dots dots = {};
        // The end of the tile would wait for its scales, and there are no registers to hold them in.
        if (!IS_GROUPED && lane() < 2) {
            const u32 index = lesser<u32>((lane() ? tile.halves[1] : tile.halves[0]) + warp(), a.weight.tile_count - 1);
            asm volatile("prefetch.global.L1 [%0];" ::"l"(a.weight.tile(0, index) + a.weight.group_scales));
        }
        Words<8> powers = {};
        u32 fragments[16];
        shared.full[pipe.stage].await(pipe.phase);
        load_weights(fragments, 0);
        NO_UNROLL
        for (int step = 0; step < (int)a.x.steps; step++) {
            const u32 stage = pipe.stage;
            const auto x = SharedDescriptor<true>::at(ptx::shared_address(shared.stages[stage].x));
            UNROLL
            for (int half = 0; half < 2; half++) {
                if (IS_GROUPED) groups[half] = group(tile.halves[half], a.weight.group_of(4 * step));
                if (!IS_GROUPED && F == INT8 && step == 0) groups[half] = group(tile.halves[half], 0);
                fence_registers(fragments);
                fence_registers(dots);
                wgmma_fence();
                UNROLL
                for (int i = 0; i < 4; i++) {
                    wgmma(typename Choice<F == FP8, f8e4m3, u8>::Type{}, dots, fragments + 4 * i, x.slice(i), i > 0);
                }
                wgmma_commit();
                // Loaded once for both halves, all 32 would be kept as floats, and spill.
                if (F == FP8 && (X_IS_GROUPED || step == 0))
                    powers = ((const Words<8>*)&shared.scales[stage])[lane() % 4];
                if (half == 1) {
                    pipe.advance();
                    if (step + 1 < (int)a.x.steps) shared.full[pipe.stage].await(pipe.phase);
                }
                wgmma_wait<0>();
                fence_registers(dots);
                fence_registers(fragments);
                // After the last step these go unused.
                load_weights(fragments, 1 - half);
                if (F == FP8 && half == 1) release(stage);
                add_scaled(sums[half], dots, groups[half], powers, shared.scales[stage]);
                fence_registers(sums[half]);
            }
            if (F == INT8) release(stage);
        }

        UNROLL
        for (int half = 0; half < 2; half++) {
            const StoredGroup<F, 2> whole = group(tile.halves[half], 0);
            UNROLL
            for (int r = 0; r < 2; r++) {
                const u32 output = lesser<u32>(first_output(tile, half) + r, a.project.outputs - 1);
                const float bias = a.project.bias.address ? a.project.bias.get(output) : 0;
                const float scale = IS_GROUPED ? 1 : bit_cast<float>(whole.scales.v[r]);
                UNROLL
                for (int i = 0; i < SUMS / 2; i++) {
                    float& sum = sums[half][i / 2 * 4 + 2 * r + i % 2];
                    sum = sum * (X_IS_GROUPED ? scale : scale * power_of(powers, i)) + bias;
                }
            }
        }
    }

    static DEVICE u32 first_output(const ByteTile& tile, int half) {
        return (tile.halves[half] + warp()) * TILE + row();
    }

    // Calls body(token of the tile, its two outputs).
    template <class Body> DEVICE void each_pair(int half, Body body) const {
        UNROLL
        for (int i = 0; i < SUMS / 2; i++) {
            const int at = i / 2 * 4 + i % 2;
            body(token(i / 2, i % 2), Floats<2>{{sums[half][at], sums[half][at + 2]}});
        }
    }

    template <class Y> DEVICE void write(const ByteTile& tile, int half, u32 outputs, bool add) const {
        const ProjectArguments& p = a.project;
        const u32 output = first_output(tile, half);
        if (output >= outputs) return;
        Y* first = (Y*)p.y.address + tile.token * p.y_stride + output;
        const int tokens = p.tokens - tile.token;
        // Each element has one writer, so the result is that of a load and a store, without the wait.
        if (REGULAR && same<Y, float> && add) {
            return each_pair(half, [&](int token, const Floats<2>& h) {
                if (token >= tokens) return;
                asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(first + token * p.y_stride), "f"(h.v[0]),
                             "f"(h.v[1])
                             : "memory");
            });
        }
        each_pair(half, [&](int token, const Floats<2>& h) {
            if (token < tokens)
                store_floats(first + token * p.y_stride, h, outputs - output, add && !(REGULAR && same<Y, float>));
        });
    }

    // The first half of a tile is one step of the next product. Its tokens meet their other columns in shared memory.
    template <int NEXT, class Y> DEVICE void write_rounded(const ByteTile& tile) const {
        const auto piece = [&](int token, int index) { return shared.gated[token] + (index ^ token % 8) * 16; };
        const auto sync_consumers = [] { sync_named(1, 2 * WARPGROUP); };
        const bool has_output = first_output(tile, 0) < a.project.outputs / 2;
        sync_consumers();
        each_pair(0, [&](int token, const Floats<2>& h) {
            *(u32*)(piece(token, 2 * warp() + row() / 8) + row() % 8 * 2) =
                has_output ? round_pair<Y>(h.v[0], h.v[1]) : 0;
        });
        sync_consumers();
        constexpr int LANES = 4;
        UNROLL
        for (int first = 0; first < BYTE_TOKENS; first += 2 * WARPGROUP / LANES) {
            const int token = first + (thread() - WARPGROUP) / LANES;
            Pack<Y, 8> pieces[ROUNDED_COLUMNS / 8 / LANES];
            UNROLL
            for (int i = 0; i < ROUNDED_COLUMNS / 8 / LANES; i++) {
                pieces[i] = *(const Pack<Y, 8>*)piece(token, lane() % LANES * (ROUNDED_COLUMNS / 8 / LANES) + i);
            }
            const auto x = widen(*(const Pack<Y, ROUNDED_COLUMNS / LANES>*)pieces);
            a.gated.round<NEXT>(x, largest_magnitude<LANES>(x), tile.token + token, tile.halves[0] / HALF_TILES,
                                tile.token + token < a.project.tokens);
        }
    }
};

// With ROUNDS_GATE, NEXT is the format of the weight that will multiply the gate's result.
template <int F, bool IS_GROUPED, bool X_IS_GROUPED, int OUTPUT, int ACTIVATION, bool ROUNDS_GATE, int NEXT, class Y>
KERNEL void byte_gemm(const ByteGemmArguments& a, ByteShared<F, ROUNDS_GATE>& shared) {
    using Shared = ByteShared<F, ROUNDS_GATE>;
    static_assert(THREADS == 3 * WARPGROUP && CLUSTER == 2, "the launch does not suit the kernel");
    if (thread() < Shared::STAGES) {
        shared.full[thread()].reset(1);
        shared.empty[thread()].reset(CLUSTER * HALF_TILES);
        publish_barriers();
    }
    sync_block();
    sync_cluster();
    if (warpgroup() == 0) {
        give_up_registers<24>();
        if (warp() == 0 && is_elected()) produce_bytes<F, OUTPUT>(a, shared);
    } else {
        take_registers<240>();
        ByteConsumer<F, IS_GROUPED, X_IS_GROUPED, Shared> consumer = {a, shared};
        for_each_byte_tile<OUTPUT>(a.project, [&](const ByteTile& tile) {
            consumer.multiply(tile);
            if constexpr (OUTPUT == PLAIN) {
                consumer.template write<Y>(tile, 0, a.project.outputs, a.project.add);
                consumer.template write<Y>(tile, 1, a.project.outputs, a.project.add);
            } else {
                UNROLL
                for (int i = 0; i < consumer.SUMS; i++) {
                    consumer.sums[0][i] = activate<ACTIVATION>(consumer.sums[0][i]).value * consumer.sums[1][i];
                }
                if constexpr (ROUNDS_GATE) {
                    consumer.template write_rounded<NEXT, Y>(tile);
                } else {
                    consumer.template write<Y>(tile, 0, a.project.outputs / 2, false);
                }
            }
        });
    }
    // The other block may still be arriving at this one's barriers.
    sync_cluster();
}

}  // namespace xma

#include "platform/entry.cuh"
