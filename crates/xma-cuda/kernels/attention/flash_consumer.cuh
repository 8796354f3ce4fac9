// What a pass does with a job: waiting for its stages, starting its products, masking, and writing its results.
// flash.cuh has the protocol.
#pragma once
#include "attention/flash_layout.cuh"
#include "tile/reduce.cuh"

namespace xma {

// A consumer warpgroup's place in both pipelines. Element i of a thread's accumulator is in its row i / 2 % 2.
template <class Layout> struct FlashConsumer {
    using Shared = typename Layout::Shared;
    static constexpr int CHUNK = Layout::CHUNK;
    static constexpr int STAGES = Layout::STAGES;

    PipelineStage<Layout::RESIDENT_STAGES> resident;
    PipelineStage<STAGES> pipe;
    // Of the warpgroup's resident rows, from the first stage.
    u32 resident_offset;
    // The job's chunks, and the run of them in which nothing is hidden.
    int chunks, first_whole, wholes;

    static DEVICE Shared& shared() { return shared_memory<Shared>(); }
    static DEVICE Job& job() { return shared().warps_jobs[fresh_thread() / WARP - 4]; }

    static DEVICE int row(int half) { return (fresh_thread() / WARP - 4) * 16 + lane() / 4 + 8 * half; }

    DEVICE bool next_job() {
        shared().resident_full[resident.stage].await(resident.phase);
        // The other lanes may still be reading the last job.
        sync_warp();
        // Only the lane that will release the stage reads it.
        // So its arrival alone orders the read before the next write.
        if (lane() == 0) job() = shared().jobs[resident.stage];
        sync_warp();
        const Job given = job();
        resident_offset = uniform(resident.stage * Layout::RESIDENT_BYTES + 64 * rank * LINE_BYTES);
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

    // The compiler moves a wgmma_wait above the arithmetic that was to run beside the product, but not above a loop. So
    // this awaits again a tensor that has long arrived.
    template <int N>
    static DEVICE void finish_before_wait(float (&results)[N], const PipelineStage<STAGES>& at, int tensor) {
        fence_registers(results);
        await(at, tensor);
    }

    // Where exponentials are most of the work, the warpgroups ping-pong: one has the exponential unit while the other
    // multiplies. Together they would queue for that unit, and then both leave it idle.
    static constexpr bool PING_PONGS =
        Layout::panels(0) + Layout::panels(1) == 2 && !Layout::BY_KEYS && !Layout::V_ACROSS;
    const int rank = warpgroup() - 1;
    DEVICE void await_exp_unit() const {
        if (PING_PONGS) sync_named(1 + rank, 2 * WARPGROUP);
    }
    DEVICE void release_exp_unit() const {
        if (PING_PONGS) arrive_named(2 - rank, 2 * WARPGROUP);
    }

    // Starts c = resident streamedᵀ, over SLICES of 32 bytes.
    template <class T, int SLICES> DEVICE void start_scores(float (&c)[CHUNK / 2], int tensor) const {
        const u32 rows = ptx::shared_address(shared().resident) + Layout::resident_offset(tensor);
        const auto a = SharedDescriptor<true>::at(rows) + resident_offset;
        const auto b = SharedDescriptor<true>::at(ptx::shared_address(shared().streamed)) +
                       Layout::streamed_offset(pipe.stage, tensor);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < SLICES; i++) {
            wgmma(T{}, c, (a + i / 4 * RESIDENT_ROWS * LINE_BYTES).slice(i % 4),
                  (b + i / 4 * CHUNK * LINE_BYTES).slice(i % 4), i > 0);
        }
        wgmma_commit();
    }

    // Starts c += weights streamed.
    template <class T, int COUNT>
    static DEVICE void start_sum(float (&c)[COUNT], u32 (&weights)[CHUNK / 4], const PipelineStage<STAGES>& at,
                                 int tensor) {
        const u32 rows = ptx::shared_address(shared().streamed) + Layout::streamed_offset(at.stage, tensor);
        const auto b = SharedDescriptor<false>::at(rows, CHUNK * LINE_BYTES);
        fence_registers(c);
        fence_registers(weights);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < CHUNK / 16; i++) {
            wgmma(T{}, c, weights + 4 * i, b.slice(i), true);
        }
        wgmma_commit();
    }

    DEVICE bool is_whole(int chunk) const { return (u32)(chunk - first_whole) < wholes; }

    // The streamed place of the thread's first column, in the chunk that starts at `place`.
    static DEVICE int first_column(const Flash& f, int place) {
        return place - Layout::zero_rows(f, job().end - place) + lane() % 4 * 2;
    }

    // Applies any softcap and ALiBi, in the units of unscaled scores. Calls capped(i, slope) with the softcap's slope.
    template <class Capped>
    static DEVICE void adjust(const Flash& f, float (&scores)[CHUNK / 2], int chunk, int head, Capped capped) {
        if (f.softcap) {
            const float gain = f.scale * fast_reciprocal(f.softcap);
            const float cap = f.softcap * fast_reciprocal(f.scale);
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                const float squashed = rough_tanh(scores[i] * gain);
                scores[i] = squashed * cap;
                capped(i, fmaf(-squashed, squashed, 1));
            }
        }
        if (f.slopes.address) {
            const float slope = -f.slopes.get(head) * fast_reciprocal(f.scale);
            const float corner = first_column(f, job().first + chunk * CHUNK) - row(0) - job().level;
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                scores[i] = fmaf(slope, fabsf(corner + (i / 4 * 8 + i % 2 - i / 2 % 2 * 8)), scores[i]);
            }
        }
    }

    // Sets a chunk's hidden scores to −∞.
    DEVICE void mask(const Flash& f, float (&scores)[CHUNK / 2], int chunk) const {
        if (is_whole(chunk)) return;
        const Job& job = this->job();
        const int place = job.first + chunk * CHUNK;
        const int mine = first_column(f, place);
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

    // A function from an element of a chunk's accumulator to whether dropout keeps it.
    static DEVICE auto kept_elements(const Flash& f, int chunk, int head) {
        const DropoutMask mask(f.dropout, job().sequence, head);
        const u32 top = job().row_origin + row(0);
        const u32 left = job().streamed_origin + first_column(f, job().first + chunk * CHUNK);
        return [=](int i) {
            const u32 resident = top + i / 2 % 2 * 8;
            const u32 streamed = left + i / 4 * 8 + i % 2;
            return Layout::BY_KEYS ? mask.keeps(streamed, resident) : mask.keeps(resident, streamed);
        };
    }

    // Writes the job's rows, times a factor, to an f32 tensor. A launch adds once to an element, so the order is fixed.
    template <int COUNT>
    DEVICE void write_floats(const Tokens& out, int columns, const float (&sums)[COUNT], float factor,
                             bool adds) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            float* first = (float*)out.data.address + place_of(out, row(half)) + lane() % 4 * 2;
            const int width = row(half) < job().rows ? columns : 0;
            UNROLL
            for (int i = 2 * half; i < COUNT; i += 4) {
                const Floats<2> pair = {{sums[i] * factor, sums[i + 1] * factor}};
                add_in_cache(first + i / 4 * 8, pair.v[0], pair.v[1], adds && i / 4 * 8 < width);
                store_pair(first + i / 4 * 8, pair.v[0], pair.v[1], !adds && i / 4 * 8 < width);
            }
        }
    }

    template <class T, int COUNT>
    DEVICE void write_from_registers(const Tokens& out, int columns, const float (&sums)[COUNT],
                                     const float (&factors)[2]) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            u32* const pairs = (u32*)((T*)out.data.address + place_of(out, row(half))) + lane() % 4;
            const int width = row(half) < job().rows ? columns : 0;
            UNROLL
            for (int i = 2 * half; i < COUNT; i += 4) {
                const u32 pair = round_pair<T>(sums[i] * factors[half], sums[i + 1] * factors[half]);
                if (i / 4 * 8 < width) pairs[i / 4 * 4] = pair;
            }
        }
    }

    // Writes the job's rows, each times its factor.
    template <class T, int COUNT>
    DEVICE void write(const Tokens& out, int columns, const float (&sums)[COUNT], const float (&factors)[2]) const {
        if (Layout::IS_CRAMPED) return write_from_registers<T>(out, columns, sums, factors);
        write_staged<T>(out, columns, sums, factors, [](int row) { return row; });
    }

    // Row r of the accumulators is row_of(r) of the job.
    template <class T, int COUNT, class RowOf>
    DEVICE void write_staged(const Tokens& out, int columns, const float (&sums)[COUNT], const float (&factors)[2],
                             RowOf row_of) const {
        const u8* staging = shared().staging[thread() / WARP - 4];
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
                ptx::stmatrix_x4(Place<u8>(staging, swizzled(lane() % 16, 2 * tile + lane() / 16)), words);
            }
            sync_warp();
            UNROLL
            for (int line = 0; line < 16; line += 4) {
                const Pack<T, 8> pack = *(const Pack<T, 8>*)(staging + swizzled(line + lane() / 8, lane()));
                if (row_of(top + line) < job().rows && 64 * panel + left < columns) {
                    store<true>(first + (row_of(top + line) - top) * out.token_stride + 64 * panel, pack, 8);
                }
            }
        }
    }

    DEVICE i64 place_of(const Tokens& out, int row) const {
        return job().batch * out.batch_stride + (job().token + row) * out.token_stride + job().head * out.head_stride;
    }

    // Writes y = sums / total, and if it is wanted lse = offset + log(total). A sink joins the total.
    template <class T, int COUNT>
    DEVICE void write_softmax(const Flash& f, const Tokens& y, const Tokens& lse, const float (&sums)[COUNT],
                              const float (&offsets)[2], const float (&lanes_totals)[2], float boost = 1) const {
        float factors[2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            float total = sum_over<4>(lanes_totals[half]);
            float offset = offsets[half];
            const float fade = f.sinks.address ? add_sink(offset, total, f.sinks.get(job().head)) : 1;
            factors[half] = total == 0 ? 0 : boost * fade * fast_reciprocal(total);
            if (lse.data.address && lane() % 4 == 0 && row(half) < job().rows) {
                ((float*)lse.data.address)[place_of(lse, row(half))] = offset + __logf(total);
            }
        }
        write<T>(y, f.value, sums, factors);
    }
};

}  // namespace xma
