// A block of a gated scan on the matrix cores. It takes STRIP columns of one head's state, 16 for each scanning warp.
// Each of the CHUNKS feeding warps moves and prepares one chunk of every stage. Each role has a loop of its own, with
// one barrier in a turn:
//
//   feeders                                         scanners
//   write stage n − 1, and fetch the values of      scan stage n, leaving the results in place of v or dy
//     n + 1 there; fetch the keys of n + 2
//   prepare stage n + 1, and await its values
//   sync_block                                      sync_block
#pragma once
#include "gated/preparer.cuh"
#include "gated/scanner.cuh"

namespace xma {

template <class Plan, int CHUNKS> struct ScanBlock {
    // Only keys that a feeder multiplies must come a stage before the values.
    static constexpr int KEY_BUFFERS = Plan::PER_CHANNEL ? 2 : 3;

    typename Plan::Keys keys[KEY_BUFFERS][CHUNKS];
    typename Plan::Values values[2][CHUNKS];
    typename Plan::Notes notes[2][CHUNKS];
    typename Plan::Scratch scratch[CHUNKS];

    // Takes chunk number `own` of every stage.
    DEVICE void feed(const GatedArguments& a, const ScanJob<Plan>& job, int own) {
        const Mover<Plan> mover = {a, job};
        const Preparer<Plan> preparer = {a, job, scratch[own]};
        const u32 chunks = job.chunks();
        typename Preparer<Plan>::Loaded loaded = {};
        // `next` is the buffer of the keys of the stage after the scanners'.
        for (int stage = -2, next = KEY_BUFFERS - 1; stage <= ceil_div<int>(chunks, CHUNKS); stage++) {
            // Calls body(first token) for this warp's chunk of a nearby stage, if there is one.
            const auto in_stage = [&](int ahead, auto body) {
                const u32 turn = (stage + ahead) * CHUNKS + own;
                if (turn < chunks) body(job.first_token(turn));
            };
            const int later = next == KEY_BUFFERS - 1 ? 0 : next + 1;
            auto& own_values = values[(stage + 1) & 1][own];
            auto& own_notes = notes[(stage + 1) & 1][own];
            in_stage(-1, [&](int first) {
                if (!mover.writes) return;
                mover.write_results(own_values, first);
                mover.write_strength_gradients(own_notes, first);
            });
            sync_warp();
            in_stage(1, [&](int first) {
                if (Plan::PER_CHANNEL) mover.fetch_keys(keys[next][own], own_notes, first);
                mover.fetch_values(own_values, first);
            });
            commit_copies();
            const auto arrived = loaded;
            in_stage(2, [&](int first) {
                if (!Plan::PER_CHANNEL) mover.fetch_keys(keys[later][own], own_notes, first);
                loaded = preparer.load(first);
            });
            commit_copies();
            await_copies<2>();
            sync_warp();
            in_stage(1, [&](int first) { preparer.prepare(keys[next][own], own_notes, first, arrived); });
            await_copies<1>();
            sync_block();
            next = later;
        }
    }

    DEVICE void scan(const GatedArguments& a, const ScanJob<Plan>& job, int left) {
        Scanner<Plan, WarpProducts> scanner = {{a, job, left}};
        const auto save = [&](T* checkpoint, const auto& tiles) { store_checkpoint(checkpoint, tiles); };
        const int chunks = job.left() + left < job.width(a) ? job.chunks() : 0;
        scanner.begin();
        sync_block();
        sync_block();
        for (int stage = 0, buffer = 0; stage <= ceil_div(job.chunks(), CHUNKS); stage++) {
            const int count = lesser(CHUNKS, chunks - stage * CHUNKS);
            NO_UNROLL
            for (int i = 0; i < count; i++) {
                scanner.scan_chunk(keys[buffer][i], values[stage & 1][i], notes[stage & 1][i], stage * CHUNKS + i,
                                   save);
            }
            sync_block();
            buffer = buffer == KEY_BUFFERS - 1 ? 0 : buffer + 1;
        }
        scanner.end();
    }

    DEVICE void run(const GatedArguments& a) {
        FOR_EACH_BLOCK(index, ScanJob<Plan>::count(a)) {
            const ScanJob<Plan> job(a, index);
            if (warp() < Plan::SCANNERS) {
                scan(a, job, warp() * TILE);
            } else {
                feed(a, job, warp() - Plan::SCANNERS);
            }
        }
    }
};

}  // namespace xma
