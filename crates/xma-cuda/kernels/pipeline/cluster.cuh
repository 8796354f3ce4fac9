// Hopper's clusters: blocks that run together and can write to each other's shared memory. rows.cuh uses them for rows
// that are too long for one block's registers.
#pragma once

namespace xma {

// Each block sends its value to all, and waits for theirs. For reduction n, each block uses mailbox n % 2:
//
//   thread 0      announces 8 bytes from each block to the mailbox's mbarrier
//   thread r      st.async of this block's value  ──>  block r's mailbox, which counts the bytes on its mbarrier
//   all threads   wait on their own block's mbarrier, and then combine the values
//
// Nothing is read from another block, so a block may end as soon as it has its own result. Two mailboxes are enough,
// since no block gets more than one reduction ahead. The first reduction waits until all mbarriers are initialised.
struct Cluster {
    struct Mailbox {
        u64 barrier, values[CLUSTER];
    };
    using Mailboxes = Mailbox[2];
    Mailboxes& mailboxes;
    u32 reductions = 0;

    DEVICE Mailbox& mailbox(u32 number) { return mailboxes[number % 2]; }

    static DEVICE u32 in_block(int rank, const void* shared) {
        u32 address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(ptx::shared_address(shared)), "r"(rank));
        return address;
    }

    DEVICE Cluster(Mailboxes& mailboxes) : mailboxes(mailboxes) {
        if (thread() < 2) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(ptx::shared_address(&mailbox(thread()).barrier))
                         : "memory");
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        }
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    // Combines the blocks' values in the order of their ranks. Every thread must call this, with its block's value,
    // and with a barrier of the block between one call and the next.
    template <class T, class Combine> DEVICE T reduce(T value, Combine combine) {
        if (reductions == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
        struct alignas(8) Padded {
            T value;
        } padded = {value};
        Mailbox& box = mailbox(reductions);
        const u32 barrier = ptx::shared_address(&box.barrier);
        const u32 phase = reductions++ / 2 % 2;
        if (thread() == 0) {
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(8 * CLUSTER)
                         : "memory");
        }
        if (thread() < CLUSTER) {
            const u32 to = in_block(thread(), &box.values[blockIdx.x % CLUSTER]);
            const u32 its_barrier = in_block(thread(), &box.barrier);
            asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(to),
                         "l"(bit_cast<u64>(padded)), "r"(its_barrier)
                         : "memory");
        }
        for (u32 arrived = 0; !arrived;) {
            asm volatile(
                "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                : "=r"(arrived)
                : "r"(barrier), "r"(phase)
                : "memory");
        }
        return xma::reduce<CLUSTER>(bit_cast<Padded>(box.values[lane() % CLUSTER]).value, combine);
    }
};

}  // namespace xma
