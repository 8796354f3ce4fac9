// The product a b on Hopper, in tiles of 128 x WIDTH, for any epilogue.
//
// A block stays on its multiprocessor. A producer warpgroup fills the pipeline, and two consumers multiply 64 rows
// each. Blocks come in pairs, which each load half of a tile of b for both. So a stage is empty only when the consumers
// of both blocks have released it:
//
//   producer of block 0                                    consumer warps of block 0 (and of block 1)
//   await `empty`   <──── 16 arrivals ──────────────────┐
//   the Tile, beside its first stage                    │
//   TMA of a, or cp.async of gathered rows  ──┐         │
//   TMA of half of b, to both blocks  ────────┼─ `full` ─> wgmma on the stage
//   block 1's TMA of the other half  ─────────┘         └─ one step later, arrive at `empty` in both blocks
//
// A Tile with no steps ends the consumers. Blocks whose tiles have different columns each load all of their b.
//
// A finished tile is rounded and parked. The epilogue works it off in small chores between the steps of the next tile,
// so that the tensor cores wait for little but the rounding.
//
// An epilogue has:
//   CHORES
//   begin(tile)            once the tile's first step is under way
//   before_sums(tile)      while its last step is
//   take(sums, tile)       the finished tile's accumulator
//   chore(index, tile)     part of the work on the tile that it took last
#pragma once
#include "gemm/gemm_producer.cuh"

namespace xma {

// Sets up a block's barriers and gives each warpgroup its role. Unless it GATHERS, the producer is one thread.
template <bool GATHERS, class Shared, class Produce, class Consume>
DEVICE void run_pair(Shared& shared, Produce produce, Consume consume) {
    static_assert(Shared::STAGES >= 2 && THREADS == 3 * WARPGROUP && CLUSTER == 2,
                  "the launch does not suit the kernel");
    if (thread() < Shared::STAGES) {
        shared.full[thread()].reset(GATHERS ? 1 + WARPGROUP : 1);
        shared.empty[thread()].reset(2 * CONSUMER_WARPS);
        publish_barriers();
    }
    sync_block();
    sync_cluster();
    if (warpgroup() == 0) {
        give_up_registers<GATHERS ? 56 : 40>();
        if (GATHERS || thread() == 0) produce();
    } else {
        take_registers<GATHERS ? 224 : 232>();
        consume();
    }
    // The other block may still be arriving at this one's barriers.
    sync_cluster();
}

// With GATED, the halves of a tile are the same WIDTH / 2 columns of two matrices.
template <int WIDTH, bool A_K_MAJOR, bool B_K_MAJOR, int GROUPING, bool GATHERS, bool GATED, class T> struct Gemm {
    using Shared = GemmShared<WIDTH>;
    static constexpr int A_BYTES = Shared::A_BYTES;
    static constexpr int B_BYTES = Shared::B_BYTES;
    static constexpr int STAGES = Shared::STAGES;

    static DEVICE Shared& shared() { return shared_memory<Shared>(); }
    // Among the consumer warps.
    static DEVICE int warp() { return thread() / WARP - 4; }
    static DEVICE Staging& staging() { return shared().staging[warp()]; }

    template <class Epilogue> static DEVICE void consume(Epilogue epilogue) {
        const u32 stages = ptx::shared_address(shared().stages);
        const auto a = SharedDescriptor<A_K_MAJOR>::at(stages + (warpgroup() - 1) * PANEL_BYTES, PANEL_BYTES);
        const auto b = SharedDescriptor<B_K_MAJOR>::at(stages + A_BYTES, PANEL_BYTES);
        const auto release = [](u32 stage) {
            if (lane() < 2) shared().empty[stage].arrive_in(lane());
        };
        // Without a first value, ptxas 12.8 and older serialise the wgmma instructions (C7515).
        float sums[WIDTH / 2] = {};
        PipelineStage<STAGES> pipe;
        Tile parked;
        int chore = Epilogue::CHORES;
        for (;;) {
            shared().full[pipe.stage].await(pipe.phase);
            const Tile tile = shared().tiles[pipe.stage];
            const int steps = uniform(tile.steps);
            if (steps == 0) break;
            const bool has_rows = uniform(warp() / 4 * 64 < tile.rows);
            const int whole_steps = GROUPING == GROUPED_SUM ? uniform(steps - tile.ends_in_half_step) : steps;
            u32 last = 0;
            NO_UNROLL
            for (int step = 0; step < steps; step++) {
                shared().full[pipe.stage].await(pipe.phase);
                const auto multiply_from = [&](int first) {
                    const u32 offset = pipe.stage * (A_BYTES + B_BYTES);
                    wgmma_fence();
                    UNROLL
                    for (int i = first; i < DEPTH / 16; i++) {
                        wgmma(T{}, sums, (a + offset).slice(i), (b + offset).slice(i), step > 0 || i > first);
                    }
                    wgmma_commit();
                };
                if (has_rows && step < whole_steps) {
                    multiply_from(0);
                } else if (has_rows && GROUPING == GROUPED_SUM) {
                    multiply_from(DEPTH / 32);
                }
                wgmma_wait<1>();
                if (step > 0) {
                    release(last);
                } else {
                    epilogue.begin(tile);
                }
                last = pipe.stage;
                pipe.advance();
                // Chores are spread evenly over the steps.
                NO_UNROLL
                while (chore < Epilogue::CHORES && chore * steps < (step + 1) * Epilogue::CHORES) {
                    epilogue.chore(chore++, parked);
                }
            }
            epilogue.before_sums(tile);
            wgmma_wait<0>();
            fence_registers(sums);
            release(last);
            epilogue.take(sums, tile);
            parked = tile;
            chore = 0;
        }
        NO_UNROLL
        while (chore < Epilogue::CHORES) {
            epilogue.chore(chore++, parked);
        }
    }

    template <class Epilogue, class Arguments> static DEVICE void run(const Arguments& a, Shared& shared) {
        using Producer = GemmProducer<WIDTH, A_K_MAJOR, B_K_MAJOR, GROUPING, GATHERS, GATED>;
        run_pair<GATHERS>(shared, [&] { Producer::run(a.product); }, [&] { consume(Epilogue{a}); });
    }
};

}  // namespace xma
