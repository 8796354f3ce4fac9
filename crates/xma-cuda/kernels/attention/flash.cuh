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
// BY_KEYS, each chunk comes for every head of the group in turn, and the producer's lanes also copy the queries'
// normalisers, and arrive at full[0] after them.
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

// Calls consume(consumer) for each job.
template <class Layout, class Producer, class Consume>
DEVICE void run_flash(const Flash& f, typename Layout::Shared& s, const Producer& producer, Consume consume) {
    if (thread() < Layout::RESIDENT_STAGES) {
        s.resident_full[thread()].reset(1);
        s.resident_empty[thread()].reset(CONSUMER_WARPS);
    }
    if (thread() < Layout::STAGES) {
        UNROLL
        for (int i = 0; i < 2; i++) {
            s.full[thread()][i].reset(Producer::arrivals(i));
            s.empty[thread()][i].reset(CONSUMER_WARPS);
        }
    }
    publish_barriers();
    sync_block();
    if (warpgroup() == 0) {
        give_up_registers<Producer::REGISTERS>();
        if (thread() < Producer::THREAD_COUNT) producer.run(f, s);
    } else {
        // Each of the three warpgroups starts with 168.
        take_registers<(3 * 168 - Producer::REGISTERS) / 2>();
        FlashConsumer<Layout> consumer;
        if (consumer.rank == 1) consumer.release_exp_unit();
        // With a sync_warp after each job the compiler knows the warp to be whole, and uses uniform registers.
        while (consumer.next_job()) {
            consume(consumer);
            sync_warp();
        }
    }
}

}  // namespace xma
