// The frame of Hopper's passes of attention.
//
// A block stays on its multiprocessor and draws jobs. A job's resident rows are 128 queries of one head, or BY_KEYS
// keys, 64 for each of two consumer warpgroups. One producer warp loads them, and then streams past them the chunks of
// the other side that they can see. So there are two pipelines, each as pipeline.cuh shows:
//
//   producer                                          each consumer warp
//   for each job:
//     await resident_empty
//     the Job, and TMA  ─────── resident_full ──────>  next_job: copies the Job
//     for each chunk, and each of its two tensors:
//       await empty[tensor]
//       TMA  ────────────────── full[tensor] ───────>  await(pipe, tensor), and its products
//                        <───── empty[tensor] ───────  release(pipe, tensor), once those have finished
//                        <───── resident_empty ──────  release_resident, after the last scores
//   a Job with no rows  ─────── resident_full ──────>  ends
//
// A pass must release the resident stage once for each job, even one with no chunks, and both tensors of each chunk.
// BY_KEYS, the producer's lanes also copy the queries' normalisers, and arrive at full[0] after them.
//
// The warpgroups may also ping-pong with await_exp_unit and release_exp_unit, on named barriers 1 and 2:
//
//   warpgroup 0   await, exponentials, release ─┐  products                      ┌─> await, exponentials, ...
//   warpgroup 1   products                      └─> await, exponentials, release ┘   products
#pragma once
#include "attention/flash_consumer.cuh"
#include "attention/flash_producer.cuh"
#include "attention/flash_softmax.cuh"

namespace xma {

template <int PANELS, int CHUNK, int RESIDENT_TENSORS, bool BY_KEYS, int V_ACROSS = 0> struct FlashPass {
    using Layout = FlashLayout<PANELS, CHUNK, RESIDENT_TENSORS, BY_KEYS, V_ACROSS>;
    using Shared = typename Layout::Shared;
    static constexpr int CHUNK_BYTES = Layout::CHUNK_BYTES;
    static constexpr int RESIDENT_STAGES = Layout::RESIDENT_STAGES;
    static constexpr int STAGES = Layout::STAGES;
    using Producer = FlashProducer<PANELS, CHUNK, RESIDENT_TENSORS, BY_KEYS, V_ACROSS>;
    using Consumer = FlashConsumer<PANELS, CHUNK, RESIDENT_TENSORS, BY_KEYS, V_ACROSS>;

    // Calls consume(consumer) for each job.
    template <class Consume>
    static DEVICE void run(const Flash& f, Shared& s, Consume consume, const Normaliser* normalisers = nullptr,
                           i64 tokens = 0) {
        if (thread() < RESIDENT_STAGES) {
            s.resident_full[thread()].reset(1);
            s.resident_empty[thread()].reset(CONSUMER_WARPS);
        }
        if (thread() < STAGES) {
            UNROLL
            for (int i = 0; i < 2; i++) {
                s.full[thread()][i].reset(BY_KEYS && i == 0 ? 1 + WARP : 1);
                s.empty[thread()][i].reset(CONSUMER_WARPS);
            }
        }
        publish_barriers();
        sync_block();
        if (warpgroup() == 0) {
            give_up_registers<V_ACROSS ? 24 : 40>();
            if (thread() < WARP) Producer::run(f, s, normalisers, tokens);
        } else {
            take_registers<V_ACROSS ? 240 : 232>();
            Consumer consumer;
            if (consumer.rank == 1) consumer.release_exp_unit();
            // With a sync_warp after each job the compiler knows the warp to be whole, and uses uniform registers.
            while (consumer.next_job()) {
                consume(consumer);
                sync_warp();
            }
        }
    }
};

}  // namespace xma
