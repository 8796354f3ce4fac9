// Hopper's TMA (tensor memory accelerator), and the pipelines of shared memory that it fills.
//
// Each stage of a pipeline has two mbarriers:
//
//   producer                                    consumers
//   await `empty`      <──────────────┐
//   `full`.arrive_expecting(bytes)    │
//   tma_load  ────────────────────────┼──────>  await `full`
//                                     │         wgmma on the stage, and wgmma_wait
//                                     └───────  arrive at `empty`, once for each warp
#pragma once
#include "tile/memory.cuh"

namespace xma {

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// A phase ends when enough threads have arrived, and all the bytes that they announced.
struct Mbarrier {
    u64 state;

    DEVICE u32 address() const { return ptx::shared_address(this); }
    DEVICE void reset(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }
    // Once this thread's start_copy calls have finished. Their bytes are in shared memory by then, so no proxy fence
    // follows: on sm_90a that would only wait for the reader's own loads and stores.
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    }
    // At this barrier's twin in a block of the cluster.
    DEVICE void arrive_in(int rank) {
        asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, "
                     "[twin]; }" ::"r"(address()),
                     "r"(rank)
                     : "memory");
    }
    // A new mbarrier counts as past a phase of parity 1.
    DEVICE void await(u32 parity) const {
        asm volatile(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::
                "r"(address()),
            "r"(parity)
            : "memory");
    }
};

// True in one lane of the warp, always the same. Unlike a test of the lane's number, it tells the compiler that one
// thread gives the TMA its operands, which spares a loop around each copy.
DEVICE bool is_elected() {
    u32 is_one;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(is_one));
    return is_one;
}

// Comes before a barrier is reset again.
template <class... Barriers> DEVICE void invalidate(Barriers&... barriers) {
    (
        [](u32 address) {
            asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address) : "memory");
        }(barriers.address()),
        ...);
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// It orders no memory but barriers.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// A place in a pipeline. The phase flips each time that the stages wrap round. Consumers await `full` with `phase`. The
// producer awaits `empty` with `!phase`, so it does not wait the first time round.
template <int STAGES> struct PipelineStage {
    u32 stage = 0;
    u32 phase = 0;

    DEVICE void advance() {
        if (++stage == STAGES) {
            stage = 0;
            phase ^= 1;
        }
    }
};

// Copies a map's box, with zeros for what lies outside the tensor.
DEVICE void tma_load(u32 to, const TensorMap& map, const Mbarrier& full, int x, int y, int z, int w = 0) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
                 "%6}], [%2];" ::"r"(to),
                 "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// The same, to the same place in both blocks of a cluster.
DEVICE void tma_load_multicast(u32 to, const TensorMap& map, const Mbarrier& full, int x, int y, int z, int w = 0) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
                 "[%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
                 "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w), "h"((u16)3)
                 : "memory");
}

// Bytes that lie together, in whole pieces of 16.
DEVICE void bulk_load(u32 to, const void* from, u32 bytes, const Mbarrier& full) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(full.address())
                 : "memory");
}
// Both kinds of load, for what is read only once.
DEVICE void bulk_load_once(u32 to, const void* from, u32 bytes, const Mbarrier& full) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
                 "[%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(full.address()), "l"(ptx::evict_first())
                 : "memory");
}
DEVICE void tma_load_once(u32 to, const TensorMap& map, const Mbarrier& full, int x, int y) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
                 "[%1, {%3, %4, 0, 0}], [%2], %5;" ::"r"(to),
                 "l"(&map), "r"(full.address()), "r"(x), "r"(y), "l"(ptx::evict_first())
                 : "memory");
}

// Writes to the twin of `to` in a block of the cluster, and counts the 8 bytes on the twin of `full`.
DEVICE void send(int rank, const void* to, u64 value, const Mbarrier& full) {
    asm volatile(
        "{ .reg .b32 to, full; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 full, %1, %3; "
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %2, [full]; }" ::"r"(ptx::shared_address(to)),
        "r"(full.address()), "l"(value), "r"(rank)
        : "memory");
}

// Comes between a thread's writes to shared memory and the TMA's, or a wgmma's, reads of them.
DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void bulk_store(void* to, u32 from, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
                 : "memory");
}

// Copies a box out, but for what lies outside the tensor.
DEVICE void tma_store(const TensorMap& map, u32 from, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
                 "r"(from), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// Closes a group of this thread's stores, and waits until at most PENDING groups still read shared memory.
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_stores_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The L2 cache adds two f32 by itself, and nothing waits for it.
// With a branch in place of the predicate, the compiler works out each address anew.
DEVICE void add_in_cache(const void* pair, float first, float second, bool exists) {
    asm volatile(
        "{ .reg .pred exists; setp.ne.b32 exists, %3, 0; @exists red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(pair),
        "f"(first), "f"(second), "r"((int)exists)
        : "memory");
}

// The same for a store. A branch around it costs attention's backward pass a spill.
DEVICE void store_pair(void* pair, float first, float second, bool exists) {
    asm volatile(
        "{ .reg .pred exists; setp.ne.b32 exists, %3, 0; @exists st.global.v2.f32 [%0], {%1, %2}; }" ::"l"(pair),
        "f"(first), "f"(second), "r"((int)exists)
        : "memory");
}

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

}  // namespace xma
