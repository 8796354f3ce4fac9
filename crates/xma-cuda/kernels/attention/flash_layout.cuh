// The shared memory of Hopper's attention. flash.cuh shows how its mbarriers are used.
#pragma once
#include "attention/flash_jobs.cuh"
#include "pipeline/wgmma.cuh"

namespace xma {

constexpr int CONSUMER_WARPS = 8;

// What backward needs of each query; attention_backward.cu makes them.
struct alignas(8) Normaliser {
    float lse, mean;
};

// A lane's columns of an accumulator are pairs that are 8 apart. This puts two such pairs together, for one load.
DEVICE int normaliser_place(int column) { return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2; }

// On both sides, tensor 0 is q or k, with rows of KEY_PANELS lines, and tensor 1 is dy or v, with rows of VALUE_PANELS.
// With ACROSS, the streamed v instead has a line for each of that many columns.
template <int KEY_PANELS, int VALUE_PANELS, int CHUNK_ROWS, int RESIDENTS, bool KEYS_ARE_RESIDENT, int ACROSS = 0>
struct FlashLayout {
    static constexpr int CHUNK = CHUNK_ROWS;
    static constexpr int RESIDENT_TENSORS = RESIDENTS;
    static constexpr bool BY_KEYS = KEYS_ARE_RESIDENT;
    static constexpr int V_ACROSS = ACROSS;

    static DEVICE constexpr int panels(int tensor) { return tensor == 0 ? KEY_PANELS : VALUE_PANELS; }

    static constexpr int KEYS_BYTES = KEY_PANELS * CHUNK * LINE_BYTES;
    static constexpr int VALUES_BYTES = VALUE_PANELS * CHUNK * LINE_BYTES;
    static constexpr int STAGE_BYTES = KEYS_BYTES + VALUES_BYTES;
    static constexpr int RESIDENT_BYTES =
        ((RESIDENTS > 0) * KEY_PANELS + (RESIDENTS > 1) * VALUE_PANELS) * RESIDENT_ROWS * LINE_BYTES;
    static constexpr int ROOM = 208 << 10;
    static constexpr int RESIDENT_STAGES =
        2 * (RESIDENT_BYTES + STAGE_BYTES) <= 192 << 10 && RESIDENT_BYTES < 64 << 10 ? 2 : 1;
    static constexpr int STAGES = greater(2, lesser((ROOM - RESIDENT_STAGES * RESIDENT_BYTES) / STAGE_BYTES, 4));
    // Backward with the widest heads has no room to stage its results, and both stages of tensor 1 share one buffer.
    static constexpr bool IS_CRAMPED = RESIDENT_BYTES + 2 * STAGE_BYTES > ROOM;

    struct Shared {
        u8 resident[RESIDENT_STAGES][greater(RESIDENT_BYTES, 1024)];
        u8 streamed[STAGES * STAGE_BYTES - IS_CRAMPED * VALUES_BYTES];
        // Each consumer warp's results on their way out.
        u8 staging[CONSUMER_WARPS][IS_CRAMPED ? 16 : 16 * LINE_BYTES];
        // The queries' lse, and their means, each at its normaliser_place.
        alignas(16) float normalisers[STAGES][2][BY_KEYS ? CHUNK : 4];
        Mbarrier resident_full[RESIDENT_STAGES], resident_empty[RESIDENT_STAGES], full[STAGES][2], empty[STAGES][2];
        // Each warp copies its job, so that the stage can be filled again, and reads it there to spare registers.
        Job jobs[RESIDENT_STAGES], warps_jobs[CONSUMER_WARPS];
        // For a producer of several warps.
        u32 drawn[2];
    };
    static_assert(THREADS == 3 * WARPGROUP, "the launch does not suit the kernel");

    // Where a tensor lies in a resident stage, and in `streamed`.
    static DEVICE constexpr u32 resident_offset(int tensor) { return tensor * KEY_PANELS * RESIDENT_ROWS * LINE_BYTES; }
    static DEVICE u32 streamed_offset(u32 stage, int tensor) {
        return tensor == 0 ? stage * STAGE_BYTES : KEYS_BYTES + (IS_CRAMPED ? 0 : stage * STAGE_BYTES);
    }

    // Under a causal mask, all jobs of resident queries see the first keys, and all of resident keys the last queries.
    // They start there, so that those that run together read the same chunks, which the L2 cache then serves.
    static DEVICE int chunk_at(int step, int chunks) { return BY_KEYS ? chunks - 1 - step : step; }

    // What follows a packed sequence or a range of keys need not be finite. So its last chunk has zeros first, from
    // before the start of a ragged map, and then the rows that are left. Other sequences end where their map does.
    static DEVICE int zero_rows(const Flash& f, int left) {
        return !V_ACROSS && f.is_ragged ? greater(CHUNK - left, 0) : 0;
    }
};

}  // namespace xma
