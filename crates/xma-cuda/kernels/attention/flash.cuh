// What Hopper's passes of attention share.
//
// A block stays on its multiprocessor and draws jobs. A job owns 64 rows of one head for each of two multiplying
// warpgroups: queries, or BY_KEYS keys. One warp loads them, and then the chunks of the other side that they can see.
#pragma once
#include "pipeline/pipeline.cuh"
#include "tile/reduce.cuh"
#include "recurrent/sequences.cuh"
#include "pipeline/wgmma.cuh"

namespace xma {

constexpr int RESIDENT_ROWS = 128;
constexpr int MULTIPLYING_WARPS = 8;

struct Flash {
    TensorMap resident_maps[2], streamed_maps[2];
    Sequences resident, streamed;
    // Counts the jobs that have been drawn, from 0.
    u32* drawn;
    // The ages that are visible, and that of the first key to the first query if the caller has placed them.
    signed64 youngest, oldest, first_age;
    i64 is_placed;
    // A stream is a resident head, of one entry of the batch or of all packed sequences, and has `lines` jobs. The jobs
    // of a section of streams are drawn longest first, and what passes them fits in the L2 cache.
    u32 heads, group, streams, section, lines, size;
    float scale;
};

// With no rows, it ends a block's work.
struct Job {
    // `token` is that of the first row, in the batch's entry.
    int batch, head, token, rows;
    // Places in the streamed sequence: of the first chunk, its end, and the least and most that row 0 could see.
    int first, end, least, most;
    int chunks;
};

// What backward needs of each query; attention_backward.cu makes them.
struct alignas(8) Normaliser {
    float lse, mean;
};

// Rows are PANELS lines long. With V_ACROSS, the second streamed tensor has a line for each of that many columns.
template <int PANELS, int CHUNK, int RESIDENT_TENSORS, bool BY_KEYS, int V_ACROSS = 0> struct Attend {
    static constexpr int RESIDENT_BYTES = PANELS * RESIDENT_ROWS * LINE_BYTES;
    static constexpr int CHUNK_BYTES = PANELS * CHUNK * LINE_BYTES;
    static constexpr int ROOM = 192 << 10;
    static constexpr int RESIDENT_STAGES =
        2 * RESIDENT_TENSORS * RESIDENT_BYTES + 4 * CHUNK_BYTES <= ROOM && RESIDENT_TENSORS * RESIDENT_BYTES < 64 << 10
            ? 2
            : 1;
    static constexpr int STAGES =
        lesser((ROOM - RESIDENT_STAGES * RESIDENT_TENSORS * RESIDENT_BYTES) / (2 * CHUNK_BYTES), 4);

    struct Shared {
        u8 resident[RESIDENT_STAGES][RESIDENT_TENSORS][RESIDENT_BYTES], streamed[STAGES][2][CHUNK_BYTES];
        u8 patches[MULTIPLYING_WARPS][16 * LINE_BYTES];
        Normaliser normalisers[STAGES][CHUNK];
        Barrier resident_full[RESIDENT_STAGES], resident_empty[RESIDENT_STAGES], full[STAGES][2], empty[STAGES][2];
        // Each warp copies its job, so that the stage can be filled again, and reads it there to spare registers.
        Job jobs[RESIDENT_STAGES], warps_jobs[MULTIPLYING_WARPS];
    };
    static_assert(STAGES >= 2 && THREADS == 3 * WARPGROUP, "the launch does not suit the kernel");
    static DEVICE Shared& shared() { return shared_memory<Shared>(); }

    // `streamed_start` is the token at which the streamed sequence starts.
    static DEVICE Job job_of(const Flash& f, u32 number, int& streamed_start) {
        const u32 first_stream = number / (f.section * f.lines) * f.section;
        const u32 within = number - first_stream * f.lines;
        const u32 width = lesser(f.section, f.streams - first_stream);
        const u32 stream = first_stream + within % width;
        // Under a causal mask the last queries and the first keys take longest.
        u32 line = BY_KEYS ? within / width : f.lines - 1 - within / width;
        u32 index = stream / f.heads;
        if (f.resident.offsets) {
            // Packed sequence g has the lines from offsets[g] / RESIDENT_ROWS + g on, which is enough for any length.
            const auto first_line = [&](i64 g) { return (u32)f.resident.offsets[g] / RESIDENT_ROWS + g; };
            index = entry_at(line, f.resident.count, first_line);
            line -= first_line(index);
        }
        const Sequence resident = f.resident[index];
        const Sequence streamed = f.streamed[index];
        const int top = line * RESIDENT_ROWS;
        const int rows = lesser<int>(RESIDENT_ROWS, resident.length - top);
        const i64 level =
            top + (f.is_placed ? (BY_KEYS ? -f.first_age : f.first_age) : streamed.length - resident.length);
        const auto near = [&](i64 place) -> int {
            return greater<i64>(-2 * RESIDENT_ROWS, lesser(place, streamed.length));
        };
        const int least = near(BY_KEYS ? level + f.youngest : level - f.oldest);
        const int most = near(BY_KEYS ? level + f.oldest : level - f.youngest);
        const int begin = greater(least, 0);
        const int end = lesser<int>(most + rows, streamed.length);
        const int first = begin / CHUNK * CHUNK;
        streamed_start = streamed.start;
        return {(int)resident.batch,
                (int)(stream % f.heads),
                (int)resident.start + top,
                rows,
                first,
                (int)streamed.length,
                least,
                most,
                begin < end ? ceil_div(end - first, CHUNK) : 0};
    }

    template <int ROWS>
    static DEVICE void load_rows(const u8* to, const TensorMap& map, Barrier& full, int y, int z, int w) {
        UNROLL
        for (int panel = 0; panel < PANELS; panel++) {
            load_box(ptx::shared_address(to) + panel * ROWS * LINE_BYTES, map, full, 64 * panel, y, z, w);
        }
    }

    // What follows a packed sequence need not be finite. So its last chunk has zeros first, from before the start of a
    // ragged map, and then the rows that are left. Other sequences end where their map does.
    static DEVICE int zero_rows(const Flash& f, int left) {
        return !V_ACROSS && f.resident.offsets ? greater(CHUNK - left, 0) : 0;
    }

    static DEVICE void load_normalisers(Normaliser* to, const Normaliser* from, int zeros, int left) {
        UNROLL
        for (int row = lane(); row < CHUNK; row += WARP) {
            const bool exists = (u32)(row - zeros) < left;
            asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(ptx::shared_address(to + row)),
                         "l"(from + (exists ? row - zeros : 0)), "r"(exists ? 8 : 0)
                         : "memory");
        }
    }

    // `normalisers` is [query heads, tokens of the whole batch].
    static DEVICE void produce(const Flash& f, const Normaliser* normalisers, i64 tokens) {
        Shared& s = shared();
        PipelineStage<RESIDENT_STAGES> resident;
        PipelineStage<STAGES> pipe;
        for (u32 number = blockIdx.x, next; number < f.streams * f.lines; number = __shfl_sync(~0u, next, 0)) {
            if (lane() == 0) next = gridDim.x + atomicAdd(f.drawn, 1);
            int start;
            const Job job = job_of(f, number, start);
            if (job.rows <= 0) continue;
            s.resident_empty[resident.stage].await(!resident.phase);
            if (lane() == 0) {
                s.jobs[resident.stage] = job;
                s.resident_full[resident.stage].arrive_expecting(RESIDENT_TENSORS * RESIDENT_BYTES);
                UNROLL
                for (int i = 0; i < RESIDENT_TENSORS; i++) {
                    load_rows<RESIDENT_ROWS>(s.resident[resident.stage][i], f.resident_maps[i],
                                             s.resident_full[resident.stage], job.token, job.head, job.batch);
                }
            }
            resident.advance();
            NO_UNROLL
            for (u32 member = 0; member < (BY_KEYS ? f.group : 1); member++) {
                const int head = BY_KEYS ? job.head * f.group + member : job.head / f.group;
                NO_UNROLL
                for (int chunk = 0, place = job.first; chunk < job.chunks; chunk++, place += CHUNK, pipe.advance()) {
                    const int zeros = zero_rows(f, job.end - place);
                    UNROLL
                    for (int i = 0; i < 2; i++) {
                        Barrier& full = s.full[pipe.stage][i];
                        const u8* to = s.streamed[pipe.stage][i];
                        s.empty[pipe.stage][i].await(!pipe.phase);
                        if (lane() == 0) {
                            full.arrive_expecting(V_ACROSS && i == 1 ? V_ACROSS * LINE_BYTES : CHUNK_BYTES);
                            if (V_ACROSS && i == 1) {
                                load_box(ptx::shared_address(to), f.streamed_maps[i], full, place, 0, head, job.batch);
                            } else if (f.resident.offsets) {
                                load_rows<CHUNK>(to, f.streamed_maps[i], full, -zeros, start + place, head);
                            } else {
                                load_rows<CHUNK>(to, f.streamed_maps[i], full, place, head, job.batch);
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
        }
        s.resident_empty[resident.stage].await(!resident.phase);
        if (lane() == 0) {
            s.jobs[resident.stage].rows = 0;
            s.resident_full[resident.stage].arrive();
        }
    }

    // A multiplying warpgroup's place in the rings. Sum i of a thread is in its row i / 2 % 2.
    struct Consumer {
        PipelineStage<RESIDENT_STAGES> resident;
        PipelineStage<STAGES> pipe;
        // Of the warpgroup's resident rows, in the ring.
        u32 resident_offset;
        // The job's chunks, and the run of them in which nothing is hidden.
        int chunks, first_whole, wholes;

        static DEVICE Job& job() { return shared().warps_jobs[fresh_thread() / WARP - 4]; }

        static DEVICE int row(int half) { return (fresh_thread() / WARP - 4) * 16 + lane() / 4 + 8 * half; }

        DEVICE bool next_job() {
            shared().resident_full[resident.stage].await(resident.phase);
            // The other lanes may still be reading the last job.
            sync_warp();
            // Only the lane that will release the stage reads it, so its arrival alone orders the read before the next
            // write.
            if (lane() == 0) job() = shared().jobs[resident.stage];
            sync_warp();
            const Job given = job();
            resident_offset = uniform(resident.stage * RESIDENT_TENSORS * RESIDENT_BYTES + 64 * rank * LINE_BYTES);
            const int from = given.least + 64 * rank + 63 - given.first;
            const int to = lesser(given.most + 64 * rank + 1, given.end) - given.first;
            chunks = uniform(given.chunks);
            first_whole = uniform(ceil_div(greater(from, 0), CHUNK));
            wholes = uniform(greater(greater(to, 0) / CHUNK - first_whole, 0));
            return uniform(given.rows) > 0;
        }

        DEVICE void release_resident() {
            if (lane() == 0) shared().resident_empty[resident.stage].arrive();
            resident.advance();
        }

        static DEVICE void await(const PipelineStage<STAGES>& at, int tensor) {
            shared().full[at.stage][tensor].await(at.phase);
        }
        static DEVICE void release(const PipelineStage<STAGES>& at, int tensor) {
            if (lane() == 0) shared().empty[at.stage][tensor].arrive();
        }

        // Where exponentials are most of the work, the warpgroups take them in turn. Together they would queue for one
        // unit, and then both leave it idle.
        static constexpr bool TAKES_TURNS = PANELS == 1 && !BY_KEYS && !V_ACROSS;
        const int rank = warpgroup() - 1;
        DEVICE void await_turn() const {
            if (TAKES_TURNS) meet(1 + rank, 2 * WARPGROUP);
        }
        DEVICE void pass_turn() const {
            if (TAKES_TURNS) pass(2 - rank, 2 * WARPGROUP);
        }

        // Starts c = resident streamedᵀ, over SLICES of 32 bytes.
        template <class T, int SLICES> DEVICE void start_scores(float (&c)[CHUNK / 2], int tensor) const {
            const auto a =
                SharedDescriptor<true>::at(ptx::shared_address(shared().resident[0][tensor])) + resident_offset;
            const auto b = SharedDescriptor<true>::at(ptx::shared_address(shared().streamed[0][tensor])) +
                           pipe.stage * 2 * CHUNK_BYTES;
            open_products();
            UNROLL
            for (int i = 0; i < SLICES; i++) {
                start_product(T{}, c, (a + i / 4 * RESIDENT_ROWS * LINE_BYTES).slice(i % 4),
                              (b + i / 4 * CHUNK * LINE_BYTES).slice(i % 4), i > 0);
            }
            commit_products();
        }

        // Starts c += weights streamed.
        template <class T>
        static DEVICE void start_sum(float (&c)[32 * PANELS], u32 (&weights)[CHUNK / 4],
                                     const PipelineStage<STAGES>& at, int tensor) {
            const auto b = SharedDescriptor<false>::at(ptx::shared_address(shared().streamed[at.stage][tensor]),
                                                       CHUNK * LINE_BYTES);
            pin(c);
            pin(weights);
            open_products();
            UNROLL
            for (int i = 0; i < CHUNK / 16; i++) {
                start_product(T{}, c, weights + 4 * i, b.slice(i), true);
            }
            commit_products();
        }

        DEVICE bool is_whole(int chunk) const { return (u32)(chunk - first_whole) < wholes; }

        // Sets a chunk's hidden scores to −∞.
        DEVICE void mask(const Flash& f, float (&scores)[CHUNK / 2], int chunk) const {
            if (is_whole(chunk)) return;
            const Job& job = this->job();
            const int place = job.first + chunk * CHUNK;
            const int mine = place - zero_rows(f, job.end - place) + lane() % 4 * 2;
            UNROLL
            for (int half = 0; half < 2; half++) {
                const int least = greater(job.least + row(half), place) - mine;
                const int most = lesser(job.most + row(half), job.end - 1) - mine;
                UNROLL
                for (int i = 0; i < CHUNK / 4; i++) {
                    const int column = i / 2 * 8 + i % 2;
                    if (column < least || column > most) scores[i / 2 * 4 + 2 * half + i % 2] = -infinity();
                }
            }
        }

        // Writes the job's rows, each times its factor.
        template <class T, int COUNT>
        DEVICE void write(const Tokens& out, int columns, const float (&sums)[COUNT], const float (&factors)[2]) const {
            const u8* patch = shared().patches[thread() / WARP - 4];
            const int top = row(0) - lane() / 4 + lane() / 8;
            const int left = lane() % 8 * 8;
            T* first = (T*)out.data.address + place_of(out, top) + left;
            UNROLL
            for (int panel = 0; panel < COUNT / 32; panel++) {
                sync_warp();
                UNROLL
                for (int tile = 0; tile < 4; tile++) {
                    const float* from = sums + 32 * panel + 8 * tile;
                    u32 words[4];
                    UNROLL
                    for (int i = 0; i < 4; i++) {
                        words[i] = round_pair<T>(from[2 * i] * factors[i % 2], from[2 * i + 1] * factors[i % 2]);
                    }
                    ptx::stmatrix_x4(Place<u8>(patch, in_panel(lane() % 16, 2 * tile + lane() / 16)), words);
                }
                sync_warp();
                UNROLL
                for (int line = 0; line < 16; line += 4) {
                    const Pack<T, 8> pack = *(const Pack<T, 8>*)(patch + in_panel(line + lane() / 8, lane()));
                    if (top + line < job().rows && 64 * panel + left < columns) {
                        store<true>(first + line * out.token_stride + 64 * panel, pack, 8);
                    }
                }
            }
        }

        DEVICE i64 place_of(const Tokens& out, int row) const {
            return job().batch * out.batch_stride + (job().token + row) * out.token_stride +
                   job().head * out.head_stride;
        }

        // Writes y = sums / total, and if it is wanted lse = offset + log(total).
        template <class T, int COUNT>
        DEVICE void write_softmax(const Flash& f, const Tokens& y, const Tokens& lse, const float (&sums)[COUNT],
                                  const float (&offsets)[2], const float (&lanes_totals)[2]) const {
            float factors[2];
            UNROLL
            for (int half = 0; half < 2; half++) {
                const float total = sum_over<4>(lanes_totals[half]);
                factors[half] = total == 0 ? 0 : fast_reciprocal(total);
                if (lse.data.address && lane() % 4 == 0 && row(half) < job().rows) {
                    ((float*)lse.data.address)[place_of(lse, row(half))] = offsets[half] + __logf(total);
                }
            }
            write<T>(y, f.size, sums, factors);
        }
    };

    template <class Consume>
    static DEVICE void run(const Flash& f, Shared& s, Consume consume, const Normaliser* normalisers = nullptr,
                           i64 tokens = 0) {
        if (thread() < RESIDENT_STAGES) {
            s.resident_full[thread()].reset(1);
            s.resident_empty[thread()].reset(MULTIPLYING_WARPS);
        }
        if (thread() < STAGES) {
            UNROLL
            for (int i = 0; i < 2; i++) {
                s.full[thread()][i].reset(BY_KEYS && i == 0 ? 1 + WARP : 1);
                s.empty[thread()][i].reset(MULTIPLYING_WARPS);
            }
        }
        publish_barriers();
        sync_block();
        if (warpgroup() == 0) {
            give_up_registers<V_ACROSS ? 24 : 40>();
            if (thread() < WARP) produce(f, normalisers, tokens);
        } else {
            take_registers<V_ACROSS ? 240 : 232>();
            Consumer consumer;
            if (consumer.rank == 1) consumer.pass_turn();
            // The warp meets after each job, so that the compiler knows it to be whole, and uses uniform registers.
            while (consumer.next_job()) {
                consume(consumer);
                sync_warp();
            }
        }
    }
};

// The largest score of one of a thread's two rows. NaN is passed over.
template <int COUNT> DEVICE float largest_in_row(const float (&scores)[COUNT], int half) {
    float even = scores[2 * half];
    float odd = scores[2 * half + 1];
    UNROLL
    for (int i = 4 + 2 * half; i < COUNT; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
    }
    return reduce<4>(fmaxf(even, odd), [](float x, float y) { return fmaxf(x, y); });
}

// scale · (score − largest) takes one multiply-add, unless scale · largest is past this, where its rounding would show.
constexpr float FARTHEST_OFFSET = 1024;

// scores = 2^(scale · scores + the row's offset). Returns the lane's sum of each row.
template <int COUNT> DEVICE Floats<2> exponentiate(float (&scores)[COUNT], float scale, const float (&offsets)[2]) {
    float sums[4];
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        scores[i] = fast_exp2(fmaf(scores[i], scale, offsets[i / 2 % 2]));
        sums[i % 4] = i < 4 ? scores[i] : sums[i % 4] + scores[i];
    }
    return {{sums[0] + sums[1], sums[2] + sums[3]}};
}

template <class T, int COUNT> DEVICE void round_all(u32 (&pairs)[COUNT / 2], const float (&sums)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT / 2; i++) {
        pairs[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
    }
}

}  // namespace xma
