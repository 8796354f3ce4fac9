// Hopper's clusters: blocks that run together and can read each other's shared memory. rows.cuh uses them for rows that
// are too long for one block's registers.
#pragma once

#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)

namespace xma {

// Combines the blocks' values in the order of their ranks. Every thread has its block's value, and must call this.
template <class T, class Combine> DEVICE T reduce_over_cluster(T value, Combine combine, T* scratch) {
    Words<sizeof(T) / 4> words;
    if (thread() == 0) *scratch = value;
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(ptx::shared_address(scratch)), "r"(lane() % CLUSTER));
    UNROLL for (u32 i = 0; i < sizeof(T) / 4; i++) {
        asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(words.v[i]) : "r"(remote + 4 * i) : "memory");
    }
    value = reduce<CLUSTER>(bit_cast<T>(words), combine, scratch);
    // No block may reuse its scratch, or end, while another still reads it.
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    return value;
}

}  // namespace xma
