// The warp that draws a block's jobs and loads their rows. flash.cuh has the protocol.
#pragma once
#include "attention/flash_layout.cuh"

namespace xma {

template <int ROWS>
DEVICE void load_rows(const u8* to, int panels, const TensorMap& map, Mbarrier& full, int y, int z, int w) {
    UNROLL
    for (int panel = 0; panel < panels; panel++) {
        tma_load(ptx::shared_address(to) + panel * ROWS * LINE_BYTES, map, full, 64 * panel, y, z, w);
    }
}

// A warp hands a job to the consumers.
template <class Layout>
DEVICE void load_resident(const Flash& f, typename Layout::Shared& s, const Job& job,
                          PipelineStage<Layout::RESIDENT_STAGES>& resident) {
    s.resident_empty[resident.stage].await(!resident.phase);
    if (lane() == 0) {
        s.jobs[resident.stage] = job;
        s.resident_full[resident.stage].arrive_expecting(Layout::RESIDENT_BYTES);
        const int head = Layout::BY_KEYS ? job.head / f.splits : job.head;
        UNROLL
        for (int i = 0; i < Layout::RESIDENT_TENSORS; i++) {
            load_rows<RESIDENT_ROWS>(s.resident[resident.stage] + Layout::resident_offset(i), Layout::panels(i),
                                     f.resident_maps[i], s.resident_full[resident.stage], job.token, head, job.batch);
        }
    }
    resident.advance();
}

template <class Layout>
DEVICE void end_jobs(typename Layout::Shared& s, const PipelineStage<Layout::RESIDENT_STAGES>& resident) {
    s.resident_empty[resident.stage].await(!resident.phase);
    if (lane() == 0) {
        s.jobs[resident.stage].rows = 0;
        s.resident_full[resident.stage].arrive();
    }
}

// A warp draws the block's jobs and hands them over, and calls stream(job, start) for each. `start` is as job_of leaves
// it.
template <class Layout, class Stream>
DEVICE void for_each_job(const Flash& f, typename Layout::Shared& s, Stream stream) {
    PipelineStage<Layout::RESIDENT_STAGES> resident;
    for (u32 number = blockIdx.x, next; number < f.batch_heads * f.row_tiles; number = __shfl_sync(~0u, next, 0)) {
        if (lane() == 0) next = draw_job(f, number);
        int start;
        const Job job = job_of<Layout::CHUNK, Layout::BY_KEYS>(
            f, number, f.resident, [&](u32 index) { return f.streamed[index]; }, start);
        if (job.rows <= 0) continue;
        load_resident<Layout>(f, s, job, resident);
        stream(job, start);
    }
    end_jobs<Layout>(s, resident);
}

template <class Layout> struct FlashProducer {
    using Shared = typename Layout::Shared;
    static constexpr int CHUNK = Layout::CHUNK;
    static constexpr bool BY_KEYS = Layout::BY_KEYS;
    static constexpr int V_ACROSS = Layout::V_ACROSS;
    static constexpr int THREAD_COUNT = WARP;
    static constexpr int REGISTERS = V_ACROSS ? 24 : 40;

    // BY_KEYS: [query heads, tokens of the whole batch].
    const Normaliser* normalisers = nullptr;
    i64 tokens = 0;

    // At a tensor's `full`.
    static DEVICE constexpr int arrivals(int tensor) { return BY_KEYS && tensor == 0 ? 1 + WARP : 1; }

    static DEVICE void load_normalisers(float (&to)[2][BY_KEYS ? CHUNK : 4], const Normaliser* from, int zeros,
                                        int left) {
        UNROLL
        for (int i = 0; i < 2 * CHUNK / WARP; i++) {
            const int row = i / 2 * WARP + lane();
            const bool exists = (u32)(row - zeros) < left;
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                             ptx::shared_address(to[i % 2] + normaliser_place(row))),
                         "l"((const float*)(from + (exists ? row - zeros : 0)) + i % 2), "r"(exists ? 4 : 0)
                         : "memory");
        }
    }

    // A buffer that two stages share is free once the stage before has been released.
    static DEVICE void await_buffer(Shared& s, const PipelineStage<Layout::STAGES>& pipe, int tensor) {
        if (Layout::IS_CRAMPED && tensor == 1) {
            s.empty[1 - pipe.stage][1].await(pipe.stage == 0 ? !pipe.phase : pipe.phase);
        } else {
            s.empty[pipe.stage][tensor].await(!pipe.phase);
        }
    }

    DEVICE void run(const Flash& f, Shared& s) const {
        PipelineStage<Layout::STAGES> pipe;
        for_each_job<Layout>(f, s, [&](const Job& job, int start) {
            NO_UNROLL
            for (int step = 0; step < job.chunks; step++) {
                const int place = job.first + Layout::chunk_at(step, job.chunks) * CHUNK;
                NO_UNROLL
                for (u32 member = 0; member < (BY_KEYS ? f.group : 1); member++, pipe.advance()) {
                    const int head = BY_KEYS ? job.head * f.group + member : job.head / f.group;
                    const int zeros = Layout::zero_rows(f, job.end - place);
                    UNROLL
                    for (int i = 0; i < 2; i++) {
                        Mbarrier& full = s.full[pipe.stage][i];
                        const u8* to = s.streamed + Layout::streamed_offset(pipe.stage, i);
                        const int panels = Layout::panels(i);
                        await_buffer(s, pipe, i);
                        if (lane() == 0) {
                            full.arrive_expecting((V_ACROSS && i == 1 ? V_ACROSS : panels * CHUNK) * LINE_BYTES);
                            if (V_ACROSS && i == 1) {
                                tma_load(ptx::shared_address(to), f.streamed_maps[i], full, place, 0, head, job.batch);
                            } else if (f.is_ragged) {
                                load_rows<CHUNK>(to, panels, f.streamed_maps[i], full, -zeros, start + place, head);
                            } else {
                                load_rows<CHUNK>(to, panels, f.streamed_maps[i], full, place, head, job.batch);
                            }
                        }
                        if (BY_KEYS && i == 0) {
                            load_normalisers(s.normalisers[pipe.stage],
                                             normalisers + head * tokens + job.batch * f.streamed.length + start +
                                                 place,
                                             zeros, job.end - place);
                            full.arrive_after_copies();
                        }
                    }
                }
            }
        });
    }
};

}  // namespace xma
