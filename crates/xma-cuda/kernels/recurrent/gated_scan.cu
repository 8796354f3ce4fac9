// The gated scans of xma-gpu's kernels/gated, fed by the TMA. Copies that threads make queue with the scanners' own
// loads from shared memory, and hold those up.
//
// A chunk's keys and notes go round one ring, and its values round a shorter one. No barrier spans the block. After the
// scanners come the preparers, which take the chunks in turn, and the last warp is the mover:
//
//   mover                            preparers                     scanners
//   load the keys ── `has_keys` ───> prepare ───┐
//   load the values ────────────────────────────┴── `is_ready` ──> scan, leaving the results in place of v or dy
//   store the results, and refill <──────────────── `is_done` ─────┘
//
// A box would take in the next sequence's tokens, so the mover's own lanes copy a sequence's last, short chunk.
#include "gated/preparer.cuh"
#include "gated/scanner.cuh"
#include "pipeline/pipeline.cuh"
#include "recurrent/gated_products.cuh"

namespace xma {

struct RingArguments {
    // A box is a chunk of one head. `values` is v or dy, and `results` is y or dv.
    TensorMap q, k, values, results, residuals[2];
    GatedArguments scan;
};

// With PARKS, checkpoints go out through shared memory, so that the scanners need not wait for them.
template <class Plan, int PREPARERS, int SLOTS, int VALUE_SLOTS, int PARKS> struct ScanRing {
    static constexpr int SCAN = Plan::SCAN;
    static constexpr int CHUNK = Plan::CHUNK;
    static constexpr u32 BOX_BYTES = CHUNK * LINE_BYTES;
    static_assert(VALUE_SLOTS <= SLOTS && SLOTS > PREPARERS, "the rings would stall");

    typename Plan::Keys keys[SLOTS];
    typename Plan::Values values[VALUE_SLOTS];
    Cores<PARKS ? Plan::STRIP : 8, PARKS ? Plan::DEPTH : 8> parked;
    typename Plan::Notes notes[SLOTS];
    typename Plan::Scratch scratch[PREPARERS];
    Mbarrier has_keys[SLOTS], is_ready[SLOTS], is_done[SLOTS];

    static DEVICE u32 address(const void* shared) { return ptx::shared_address(shared); }
    static DEVICE u32 phase(u32 turn) { return turn / SLOTS % 2; }

    // A warpgroup whose columns are all past the state's has nothing to do.
    static DEVICE int scanners(const GatedArguments& a, const ScanJob<Plan>& job) {
        return lesser(Plan::SCANNERS, ceil_div(job.width(a) - job.left(), 64) * WarpgroupProducts::GROUP);
    }

    DEVICE void move(const RingArguments& maps, const ScanJob<Plan>& job) {
        const GatedArguments& a = maps.scan;
        const Mover<Plan> mover = {a, job};
        const int key_head = uniform(a.q.by_readers.quotient(job.head));
        const int head = uniform(job.head);
        const int residual_head = uniform(divide(job.head, greater<i64>(a.z[0].readers, 1)));
        const int batch = uniform(job.s.batch);
        const int start = uniform(job.s.start);
        const int length = uniform(job.s.length);
        const int chunks = ceil_div<u32>(length, CHUNK);
        const int panels = uniform(scanners(a, job) / WarpgroupProducts::GROUP);
        // A transition's values are zeros, as is a box past the last column.
        const int left = uniform(job.is_transition ? ceil_div<int>(a.value, 64) * 64 : job.left());
        const auto first_token = [&](int turn) { return (SCAN == REVERSE ? chunks - 1 - turn : turn) * CHUNK; };
        const auto is_short = [&](int first) { return __builtin_expect(first + CHUNK > length, false); };
        const auto copy_by_lanes = [&](Mbarrier& full, auto fetch) {
            fetch();
            commit_copies();
            await_copies<0>();
            WarpgroupProducts::publish();
            sync_warp();
            if (lane() == 0) full.arrive();
        };
        // Calls body(address, column) for the first `count` panels, from row `top` on.
        const auto each_box = [](const auto& rows, int top, int count, auto body) {
            UNROLL
            for (int panel = 0; panel < rows.COUNT; panel++) {
                if (panel == 0 || panel < count) body(address(&rows.panels[panel]) + top * LINE_BYTES, 64 * panel);
            }
        };

        const auto load_keys = [&](u32 slot, int first) {
            auto& to = keys[slot];
            Mbarrier& full = has_keys[slot];
            if constexpr (Plan::PER_CHANNEL) {
                if (!is_elected()) return;
                full.arrive_expecting(sizeof(to) + sizeof(notes[0].decays));
                mover.each_recorded(to, notes[slot], first, [&](void* part, const void* from, int bytes) {
                    bulk_load(address(part), from, bytes, full);
                });
            } else if (is_short(first)) {
                copy_by_lanes(full, [&] { mover.fetch_keys(to, notes[slot], first); });
            } else if (is_elected()) {
                const auto load = [&](int top, const TensorMap& map) {
                    each_box(to, top, to.COUNT, [&](u32 box, int column) {
                        tma_load(box, map, full, column, start + first, key_head, batch);
                    });
                };
                full.arrive_expecting(sizeof(to));
                load(Plan::READERS, maps.k);
                if (SCAN != RESIDUALS) load(Plan::QUERIES, maps.q);
            }
        };

        const auto load_values = [&](auto& to, Mbarrier& full, int first) {
            if (is_short(first)) {
                copy_by_lanes(full, [&] { mover.fetch_values(to, first); });
            } else if (is_elected()) {
                const auto load = [&](int top, const TensorMap& map, int entry) {
                    each_box(to, top, panels, [&](u32 box, int column) {
                        tma_load(box, map, full, left + column, start + first, entry, batch);
                    });
                };
                full.arrive_expecting((1 + mover.reads_residuals) * panels * BOX_BYTES);
                load(0, maps.values, head);
                if (mover.reads_residuals) load(CHUNK, maps.residuals[head & 1], residual_head);
            }
        };

        const auto store_results = [&](const auto& from, int first) {
            WarpgroupProducts::publish();
            if (is_short(first)) {
                mover.write_results(from, first);
            } else if (is_elected()) {
                const TensorMap& map = SCAN == RESIDUALS ? maps.residuals[head & 1] : maps.results;
                each_box(from, 0, panels, [&](u32 box, int column) {
                    tma_store(map, box, left + column, start + first, SCAN == RESIDUALS ? residual_head : head, batch);
                });
            }
            commit_stores();
        };

        // Each turn refills the slots of the chunk that is done. The first SLOTS turns have only empty ones.
        PipelineStage<SLOTS> slot = {0, 1};
        PipelineStage<SLOTS> ready;
        PipelineStage<VALUE_SLOTS> value_slot;
        NO_UNROLL
        for (int turn = -SLOTS; turn < chunks; turn++) {
            if (turn >= 0) is_done[slot.stage].await(slot.phase);
            if (turn >= 0 && mover.writes) {
                store_results(values[value_slot.stage], first_token(turn));
                mover.write_strength_gradients(notes[slot.stage], first_token(turn));
                sync_warp();
            }
            if (turn + SLOTS < chunks) load_keys(slot.stage, first_token(turn + SLOTS));
            slot.advance();
            if (turn < -VALUE_SLOTS) continue;
            await_stores_read<0>();
            sync_warp();
            if (turn + VALUE_SLOTS < chunks) {
                load_values(values[value_slot.stage], is_ready[ready.stage], first_token(turn + VALUE_SLOTS));
            }
            ready.advance();
            value_slot.advance();
        }
    }

    DEVICE void prepare(const GatedArguments& a, const ScanJob<Plan>& job, int own) {
        const Preparer<Plan> preparer = {a, job, scratch[own]};
        typename Preparer<Plan>::Loaded loaded = {};
        if (own < job.chunks()) loaded = preparer.load(job.first_token(own));
        NO_UNROLL
        for (u32 turn = own; turn < job.chunks(); turn += PREPARERS) {
            const auto arrived = loaded;
            if (turn + PREPARERS < job.chunks()) loaded = preparer.load(job.first_token(turn + PREPARERS));
            // Another preparer took this slot's last keys, and loads may land in any order. While those keys are on
            // their way, the parity alone would say that this turn's have come.
            is_done[turn % SLOTS].await(!phase(turn));
            has_keys[turn % SLOTS].await(phase(turn));
            preparer.prepare(keys[turn % SLOTS], notes[turn % SLOTS], job.first_token(turn), arrived);
            sync_warp();
            if (lane() == 0) is_ready[turn % SLOTS].arrive();
        }
    }

    DEVICE void scan(const GatedArguments& a, const ScanJob<Plan>& job, int own) {
        Scanner<Plan, WarpgroupProducts> scanner = {{a, job, own * TILE}};
        const auto save = [&](T* checkpoint, const auto& tiles) {
            if (!PARKS) return store_checkpoint(checkpoint, tiles);
            await_stores_read<0>();
            sync_warp();
            UNROLL
            for (int d = 0; d < Plan::DEPTH / TILE; d++) {
                store_fragment(parked.tile(own * TILE, d * TILE), tiles[d]);
            }
            WarpgroupProducts::publish();
            sync_warp();
            if (is_elected()) bulk_store(checkpoint, address(&parked.from_row(own * TILE)), 2 * TILE * Plan::DEPTH);
            commit_stores();
        };
        scanner.begin();
        const int chunks = uniform(job.chunks());
        PipelineStage<SLOTS> slot;
        PipelineStage<VALUE_SLOTS> value_slot;
        NO_UNROLL
        for (int turn = 0; turn < chunks; turn++) {
            is_ready[slot.stage].await(slot.phase);
            scanner.scan_chunk(keys[slot.stage], values[value_slot.stage], notes[slot.stage], turn, save);
            sync_warp();
            if (lane() == 0) is_done[slot.stage].arrive();
            slot.advance();
            value_slot.advance();
        }
        scanner.end();
        await_stores_read<0>();
    }

    // Each role runs this loop in a branch of its own, which lets it have its own number of registers.
    template <class Role> DEVICE void each_job(const GatedArguments& a, Role role) {
        FOR_EACH_BLOCK(index, ScanJob<Plan>::count(a)) {
            const ScanJob<Plan> job(a, index);
            if (index != blockIdx.x) sync_block();
            if (thread() < SLOTS) {
                if (index != blockIdx.x) invalidate(has_keys[thread()], is_ready[thread()], is_done[thread()]);
                has_keys[thread()].reset(1);
                is_ready[thread()].reset(2);
                is_done[thread()].reset(scanners(a, job));
                publish_barriers();
            }
            sync_block();
            role(job);
        }
    }

    DEVICE void run(const RingArguments& maps) {
        constexpr int WARPGROUPS = THREADS / WARPGROUP * RESIDENT_BLOCKS;
        const GatedArguments& a = maps.scan;
        const int own = uniform(warp());
        if (own < Plan::SCANNERS) {
            if constexpr (WARPGROUPS > 2) take_registers<WARPGROUPS == 3 ? 184 : 160>();
            each_job(a, [&](const ScanJob<Plan>& job) {
                if (own < uniform(scanners(a, job))) scan(a, job, own);
            });
        } else {
            if constexpr (WARPGROUPS > 2) give_up_registers<WARPGROUPS == 3 ? 136 : 96>();
            each_job(a, [&](const ScanJob<Plan>& job) {
                if (own - Plan::SCANNERS < PREPARERS) {
                    prepare(a, job, own - Plan::SCANNERS);
                } else if (own == WARPS - 1) {
                    move(maps, job);
                }
            });
        }
    }
};

template <int PREPARERS, int SLOTS, int VALUE_SLOTS, int PARKS, int... PLAN>
KERNEL void gated_scan_ring(const RingArguments& a,
                            ScanRing<ScanPlan<PLAN...>, PREPARERS, SLOTS, VALUE_SLOTS, PARKS>& ring) {
    await_earlier_kernels();
    ring.run(a);
}

}  // namespace xma

#include "platform/entry.cuh"
