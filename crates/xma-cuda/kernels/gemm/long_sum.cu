// y = a b in f32, for a long sum, as the gradient of a loss's input is.
//
// It is made as yᵀ = bᵀ aᵀ. A wgmma always has 64 rows, but may have any multiple of 8 columns. So the rows of y are
// shared evenly among an even number of tiles, whose height the kernel chooses, and few are wasted. The two blocks of a
// pair take the same panels of b, and each loads half of those for both. gemm.cuh draws the pipeline.
#include "gemm/epilogue.cuh"
#include "pipeline/wgmma_widths.cuh"

namespace xma {

// A tile's height is a multiple of 8 between these.
constexpr int SHORTEST = 64;
constexpr int TALLEST = 160;
constexpr int WIDEST = 256;
// Of the map of a.
constexpr int BOX_HEIGHT = 32;

struct LongSum {
    Matrix y;
    // Checked already. If they are given, only the rows of their one group are made.
    const i64* offsets;
    // The slabs' results: [part, TALLEST, WIDEST].
    float* parts;
    int m, n, k;
    // Those that multiply.
    u32 blocks;
};

struct LongSumArguments {
    TensorMap a, b;
    LongSum sum;
};

// Slabs take at most this many rounds, so there are at most as many parts for each block.
constexpr int SLAB_ROUNDS = 3;

// With few tiles and a long sum, a last round that leaves blocks idle is much of the time. So its tiles are cut along
// the sum, into slabs that fill the blocks. Blocks that run together have the same slab, and share its reads in the L2
// cache.
struct Slabs {
    // The tiles before the last round, those in it as whole pairs, and the slabs of each.
    u32 whole, spare, count;

    static DEVICE Slabs of(u32 tiles, u32 steps, u32 blocks) {
        // What a slab costs beside its steps, in steps.
        constexpr u32 OVERHEAD = 8;
        Slabs best = {tiles - tiles % blocks, (tiles % blocks + 1) / 2 * 2, 1};
        u32 least_time = steps + OVERHEAD;
        for (u32 rounds = 1; rounds <= SLAB_ROUNDS && best.spare > 0; rounds++) {
            const u32 count = lesser(rounds * blocks / best.spare, ceil_div(steps, OVERHEAD));
            const u32 time = rounds * (ceil_div(steps, count) + OVERHEAD);
            if (time < least_time) best.count = count;
            least_time = lesser(least_time, time);
        }
        return best;
    }

    DEVICE u32 first_step(u32 slab, u32 steps) const { return slab * (steps / count) + lesser(slab, steps % count); }
};

// A tile of y, or one slab of it. `part` is -1 for a whole tile.
struct Slab {
    int row, rows, column, columns, first_step, steps, part;

    DEVICE int panels() const { return ceil_div(columns, 64); }
};

struct LongSumPlan {
    int rows, height, width;
    u32 pairs_down, across, steps;
    Slabs slabs;

    DEVICE LongSumPlan(const LongSum& sum) {
        rows = sum.offsets ? sum.offsets[1] : sum.m;
        pairs_down = ceil_div(rows, 2 * TALLEST);
        height = greater<int>(8 * ceil_div<u32>(rows, 2 * 8 * greater(pairs_down, 1u)), SHORTEST);
        across = ceil_div(sum.n, WIDEST);
        width = 64 * ceil_div<u32>(sum.n, 64 * across);
        steps = ceil_div(sum.k, DEPTH);
        slabs = Slabs::of(2 * pairs_down * across, steps, sum.blocks);
    }

    DEVICE u32 count() const { return slabs.whole + slabs.spare * slabs.count; }

    // Pairs go by band of rows, by column, and then by row, so that those that run together share much of a and b.
    DEVICE Slab at(const LongSum& sum, u32 number) const {
        const bool is_cut = number >= slabs.whole && slabs.count > 1;
        const u32 part = number - slabs.whole;
        const u32 pair = (is_cut ? slabs.whole + part % slabs.spare : number) / 2;
        const u32 band_height = ceil_div(pairs_down, ceil_div(pairs_down, 8u));
        const u32 top = pair / (band_height * across) * band_height;
        const u32 within = pair - top * across;
        const u32 down = lesser(band_height, pairs_down - top);
        const int row = (2 * (top + within % down) + number % 2) * height;
        const int column = within / down * width;
        const int first = is_cut ? slabs.first_step(part / slabs.spare, steps) : 0;
        const int end = is_cut ? slabs.first_step(part / slabs.spare + 1, steps) : steps;
        return {row,         lesser(rows - row, height), column, lesser(sum.n - column, width), first,
                end - first, is_cut ? (int)part : -1};
    }
};

struct LongSumShared {
    static constexpr int STAGES = 4;

    struct Stage {
        u8 a[TALLEST * LINE_BYTES], b[WIDEST / 64][PANEL_BYTES];
    } stages[STAGES];
    Mbarrier full[STAGES], empty[STAGES];
};

DEVICE void load_slabs(const LongSumArguments& a, LongSumShared& s) {
    const LongSumPlan plan(a.sum);
    const int boxes = ceil_div(plan.height, BOX_HEIGHT);
    PipelineStage<LongSumShared::STAGES> pipe;
    for (u32 number = blockIdx.x; number < plan.count(); number += gridDim.x) {
        const Slab slab = plan.at(a.sum, number);
        NO_UNROLL
        for (int step = slab.first_step; step < slab.first_step + slab.steps; step++, pipe.advance()) {
            LongSumShared::Stage& stage = s.stages[pipe.stage];
            Mbarrier& full = s.full[pipe.stage];
            s.empty[pipe.stage].await(!pipe.phase);
            full.arrive_expecting(boxes * BOX_HEIGHT * LINE_BYTES + slab.panels() * PANEL_BYTES);
            NO_UNROLL
            for (int panel = blockIdx.x % 2; panel < slab.panels(); panel += 2) {
                const u32 to = ptx::shared_address(stage.b[panel]);
                tma_load_multicast(to, a.b, full, slab.column + 64 * panel, step * DEPTH, 0);
            }
            NO_UNROLL
            for (int line = 0; line < plan.height; line += BOX_HEIGHT) {
                tma_load(ptx::shared_address(stage.a + line * LINE_BYTES), a.a, full, step * DEPTH, slab.row + line, 0);
            }
        }
    }
}

// A warp's 16 columns of a panel.
template <int COUNT> DEVICE void write_panel(const LongSum& sum, const Slab& slab, int panel, float (&sums)[COUNT]) {
    const int top = lane() % 4 * 2;
    const int left = 64 * panel + 16 * (thread() / WARP % 4) + lane() / 4;
    const i64 stride = slab.part < 0 ? sum.y.stride : WIDEST;
    float* corner = slab.part < 0 ? sum.y.at<float>(slab.row, slab.column) : sum.parts + slab.part * TALLEST * WIDEST;
    float* line = corner + top * stride + left;
    fence_registers(sums);
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const int right = i / 2 % 2 * 8;
        if (top + i / 4 * 8 + i % 2 < slab.rows && left + right < slab.columns) line[i % 2 * stride + right] = sums[i];
        if (i % 4 == 3) line += 8 * stride;
    }
}

// Consumer r takes panels r and r + 2.
template <class T> struct SlabConsumer {
    LongSumShared& s;
    const int rank = warpgroup() - 1;
    // A shorter tile has the first of each.
    float sums[2][TALLEST / 2] = {};
    PipelineStage<LongSumShared::STAGES> pipe;

    DEVICE void release(u32 stage) const {
        if (lane() < 2) s.empty[stage].arrive_in(lane());
    }

    template <int HEIGHT, int PANELS> DEVICE void start_step(bool adds) {
        const u32 offset = pipe.stage * sizeof(LongSumShared::Stage);
        const auto a = SharedDescriptor<true>::at(ptx::shared_address(s.stages[0].a), PANEL_BYTES) + offset;
        const auto b = SharedDescriptor<false>::at(ptx::shared_address(s.stages[0].b[rank]), PANEL_BYTES) + offset;
        wgmma_fence();
        UNROLL
        for (int i = 0; i < DEPTH / 16; i++) {
            UNROLL
            for (int panel = 0; panel < PANELS; panel++) {
                auto& used = (float (&)[HEIGHT / 2]) sums[panel];
                wgmma(T{}, used, (b + 2 * panel * PANEL_BYTES).slice(i), a.slice(i), adds || i > 0);
            }
        }
        wgmma_commit();
    }

    template <int HEIGHT = SHORTEST> DEVICE void multiply(int height, int panels, int steps) {
        if constexpr (HEIGHT < TALLEST) {
            if (height > HEIGHT) return multiply<HEIGHT + 8>(height, panels, steps);
        }
        u32 last = 0;
        NO_UNROLL
        for (int step = 0; step < steps; step++, pipe.advance()) {
            s.full[pipe.stage].await(pipe.phase);
            if (panels == 2) {
                start_step<HEIGHT, 2>(step > 0);
            } else if (panels == 1) {
                start_step<HEIGHT, 1>(step > 0);
            }
            wgmma_wait<1>();
            if (step > 0) release(last);
            last = pipe.stage;
        }
        wgmma_wait<0>();
        release(last);
    }

    DEVICE void run(const LongSum& sum) {
        const LongSumPlan plan(sum);
        for (u32 number = blockIdx.x; number < uniform(plan.count()); number += gridDim.x) {
            const Slab slab = plan.at(sum, number);
            const int panels = slab.rows > 0 ? (slab.panels() + 1 - rank) / 2 : 0;
            multiply(uniform(plan.height), uniform(panels), uniform(slab.steps));
            write_panel(sum, slab, rank, sums[0]);
            write_panel(sum, slab, rank + 2, sums[1]);
        }
    }
};

template <class T> KERNEL void long_sum(const LongSumArguments& a, LongSumShared& shared) {
    run_pair<false>(shared, [&] { load_slabs(a, shared); }, [&] { SlabConsumer<T>{shared}.run(a.sum); });
}

// Sets the tiles that were cut to the sums of their slabs, in order. A thread takes four neighbours.
template <class = void> KERNEL void add_slabs(const LongSum& sum) {
    constexpr int ELEMENTS = TALLEST * WIDEST;
    const LongSumPlan plan(sum);
    if (plan.slabs.count == 1) return;
    FOR_EACH_THREAD(index, plan.slabs.spare * (ELEMENTS / 4)) {
        const Slab tile = plan.at(sum, plan.slabs.whole + 4 * index / ELEMENTS);
        const int row = 4 * index % ELEMENTS / WIDEST;
        const int column = 4 * index % WIDEST;
        if (row >= tile.rows || column >= tile.columns) continue;
        Floats<4> total = {};
        UNROLL_BY(4)
        for (u32 slab = 0; slab < plan.slabs.count; slab++) {
            const Floats<4> part = load_floats<4, true>(sum.parts + slab * plan.slabs.spare * ELEMENTS + 4 * index, 4);
            UNROLL
            for (int i = 0; i < 4; i++) {
                total.v[i] += part.v[i];
            }
        }
        store_floats<true>(sum.y.at<float>(tile.row + row, tile.column + column), total, 4);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
