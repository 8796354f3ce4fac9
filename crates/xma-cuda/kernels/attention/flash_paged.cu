// Prompts over a paged cache: the forward pass, with a whole warpgroup that gathers each chunk's keys and values.
//
// Each warp takes a quarter of a chunk's rows. The TMA copies them where blocks are whole boxes and the job sees them
// all. Slots that none of its queries sees may hold anything, so otherwise the lanes copy, and write zeros in their
// place.
#include "attention/flash_forward.cuh"
#include "attention/kv_cache.cuh"

namespace xma {

constexpr int BOX_ROWS = 16;

struct FlashPagedArguments {
    // The streamed sequences are not used. With `has_boxes`, the streamed maps are the caches, by place, head and
    // block.
    Flash flash;
    // The queries'. If the resident sequences have no offsets, there is one sequence, and these are yet to be checked.
    GivenOffsets offsets;
    Tokens y;
    Cache k, v;
    Indices table, lengths;
    FaultFlag length_fault, block_fault;
    i64 table_row, table_step, blocks, block_size, longest, has_boxes;
    Divisor by_group, by_block_size;
    // Sequences with fewer are left alone.
    i64 least_queries;
};

// What a bad block's keys read as, in f16 and in bf16.
__device__ const Words<4> NOT_NUMBERS = {{~0u, ~0u, ~0u, ~0u}};

// The sequences of queries. After bad offsets they are all empty.
struct Queries {
    Sequences sequences;
    i64 end;
    bool is_bad;

    static DEVICE Queries of(const FlashPagedArguments& a) {
        const Sequences& checked = a.flash.resident;
        if (checked.offsets) return {checked, checked.offsets[checked.count], checked.offsets[checked.count + 1] != 0};
        const Indices& given = a.offsets.given;
        const Halves<u32> stored[2] = {given.fetch(0), given.fetch(1)};
        const i64 given_end = given.value(stored[1]);
        const bool is_bad = given.value(stored[0]) != 0 || a.offsets.is_bad_run(0, given_end);
        if (is_bad && thread() == 0) a.offsets.fault.raise();
        const i64 end = is_bad ? 0 : given_end;
        return {{nullptr, 1, end}, end, is_bad};
    }
};

template <class Layout> struct PagedProducer {
    using Shared = typename Layout::Shared;
    static constexpr int CHUNK = Layout::CHUNK;
    static constexpr int ROWS_OF_WARP = CHUNK / 4;
    static constexpr int THREAD_COUNT = WARPGROUP;
    static constexpr int REGISTERS = 56;

    const FlashPagedArguments& a;

    static DEVICE constexpr int arrivals(int) { return WARPGROUP; }

    // Lane r has the address of the warp's row r, which is 0 for zeros.
    DEVICE void copy_rows(const u8* to, u64 lanes_row, int panels) const {
        const int piece = lane() % 8;
        UNROLL
        for (int first = 0; first < ROWS_OF_WARP; first += 4) {
            const u64 from = __shfl_sync(~0u, lanes_row, first + lane() / 8);
            const bool is_real = from != 0 && from != (u64)&NOT_NUMBERS;
            const u32 place = swizzled(thread() / WARP * ROWS_OF_WARP + first + lane() / 8, piece);
            UNROLL
            for (int panel = 0; panel < panels; panel++) {
                const u32 column = 64 * panel + 8 * piece;
                const bool exists = from != 0 && column < a.flash.key;
                const void* source = is_real && exists ? (const u16*)from + column : (const void*)&NOT_NUMBERS;
                start_copy(Place<u8>(to, panel * CHUNK * LINE_BYTES + place), source, exists ? 16 : 0);
            }
        }
    }

    // Lane r has the block and the place of the warp's row r.
    DEVICE void load_boxes(const u8* to, int tensor, Mbarrier& full, int lanes_block, int lanes_place, int head) const {
        const u32 rows = ptx::shared_address(to) + uniform(thread() / WARP) * ROWS_OF_WARP * LINE_BYTES;
        if (lane() == 0) {
            full.arrive_expecting(Layout::panels(tensor) * ROWS_OF_WARP * LINE_BYTES);
        } else {
            full.arrive();
        }
        UNROLL
        for (int first = 0; first < ROWS_OF_WARP; first += BOX_ROWS) {
            const int block = __shfl_sync(~0u, lanes_block, first);
            const int place = __shfl_sync(~0u, lanes_place, first);
            if (!is_elected()) continue;
            UNROLL
            for (int panel = 0; panel < Layout::panels(tensor); panel++) {
                tma_load(rows + (panel * CHUNK + first) * LINE_BYTES, a.flash.streamed_maps[tensor], full, 64 * panel,
                         place, head, block);
            }
        }
    }

    // A bad length makes every block bad, and so every result NaN.
    DEVICE void stream(Shared& s, const Job& job, i64 sequence, bool has_bad_length,
                       PipelineStage<Layout::STAGES>& pipe) const {
        const int end = lesser(job.most + job.rows, job.end);
        const int head = a.by_group.quotient(job.head);
        NO_UNROLL
        for (int chunk = 0; chunk < job.chunks; chunk++, pipe.advance()) {
            const int key = job.first + chunk * CHUNK + thread() / WARP * ROWS_OF_WARP + lane() % ROWS_OF_WARP;
            const bool is_seen = key >= job.least && key < end;
            const u32 page = a.by_block_size.quotient((u32)key);
            const i64 block = is_seen && !has_bad_length ? a.table[sequence * a.table_row + page * a.table_step] : -1;
            const bool is_good = (u64)block < a.blocks;
            if (is_seen && !is_good && !has_bad_length) a.block_fault.raise();
            const u32 place = key - page * (u32)a.block_size;
            const bool takes_boxes = __all_sync(~0u, is_good) && a.has_boxes;
            UNROLL
            for (int i = 0; i < 2; i++) {
                const u8* to = s.streamed + Layout::streamed_offset(pipe.stage, i);
                s.empty[pipe.stage][i].await(!pipe.phase);
                if (takes_boxes) {
                    load_boxes(to, i, s.full[pipe.stage][i], block, place, head);
                    continue;
                }
                const u64 row = (u64)(i == 0 ? a.k : a.v).row<u16>(block, place, head);
                const u64 stand_in = is_seen && i == 0 ? (u64)&NOT_NUMBERS : 0;
                copy_rows(to, is_good ? row : stand_in, Layout::panels(i));
                s.full[pipe.stage][i].arrive_after_copies();
            }
        }
    }

    // One thread draws for all four warps. The two places take turns, so that one barrier is enough.
    static DEVICE u32 draw(const Flash& f, Shared& s, u32 round, u32 last) {
        if (thread() == WARP) s.drawn[round % 2] = draw_job(f, last);
        sync_named(3, WARPGROUP);
        return s.drawn[round % 2];
    }

    // Sets the rows past the last offset to zero, or to NaN after bad offsets.
    DEVICE void fill_tail() const {
        const Queries queries = Queries::of(a);
        constexpr int OWN_WARPS = WARPGROUP / WARP;
        const Words<4> filler = queries.is_bad ? NOT_NUMBERS : Words<4>{};
        const i64 first = queries.end + blockIdx.x * OWN_WARPS + thread() / WARP;
        for (i64 token = first; token < a.offsets.tokens && 8 * lane() < a.flash.value;
             token += gridDim.x * OWN_WARPS) {
            for (u32 head = 0; head < a.flash.heads; head++) {
                store_words(a.y.first<u16>(Sequence{0, token}, head) + 8 * lane(), filler);
            }
        }
    }

    DEVICE void run(const Flash& f, Shared& s) const {
        const Sequences queries = Queries::of(a).sequences;
        PipelineStage<Layout::RESIDENT_STAGES> resident;
        PipelineStage<Layout::STAGES> pipe;
        for (u32 round = 0, number = blockIdx.x; number < f.batch_heads * f.row_tiles;
             number = draw(f, s, ++round, number)) {
            u32 sequence;
            bool has_bad_length;
            const auto keys_of = [&](u32 index) {
                const i64 length = a.lengths[index];
                sequence = index;
                has_bad_length = length < 0 || length > a.longest;
                return Sequence{0, 0, has_bad_length ? queries[index].length : length};
            };
            int start;
            const Job job = job_of<CHUNK, false>(f, number, queries, keys_of, start);
            if (job.rows <= 0 || queries[sequence].length < a.least_queries) continue;
            if (has_bad_length) a.length_fault.raise();
            if (thread() < WARP) load_resident<Layout>(f, s, job, resident);
            stream(s, job, sequence, has_bad_length, pipe);
        }
        if (thread() < WARP) end_jobs<Layout>(s, resident);
        fill_tail();
    }
};

// A short prompt waits for a chain of loads: the offsets, a length, the table, a map, and keys. One warp starts the
// first sequence's, while another sets up the barriers.
DEVICE void prefetch_first_loads(const FlashPagedArguments& a) {
    const auto prefetch_entry = [](const Indices& list, i64 at) { prefetch((u32*)list.address + (at << list.wide)); };
    const i64 page = 16 * lane();
    prefetch_entry(a.offsets.given, 0);
    prefetch_entry(a.lengths, 0);
    if (page * a.block_size < a.longest) prefetch_entry(a.table, page * a.table_step);
    if (!is_elected()) return;
    prefetch_map(a.flash.resident_maps[0]);
    if (a.has_boxes) prefetch_map(a.flash.streamed_maps[0]);
    if (a.has_boxes) prefetch_map(a.flash.streamed_maps[1]);
}

template <int SIZE, int CHUNK, bool ADJUSTS, class T>
KERNEL void flash_paged(const FlashPagedArguments& a, typename ForwardLayout<SIZE, SIZE, CHUNK>::Shared& shared) {
    using Layout = ForwardLayout<SIZE, SIZE, CHUNK>;
    if (uniform(warp()) == 1) prefetch_first_loads(a);
    run_flash<Layout>(a.flash, shared, PagedProducer<Layout>{a},
                      [&](FlashConsumer<Layout>& c) { attend<ADJUSTS, false, T>(c, a.flash, a.y, Tokens{}); });
}

}  // namespace xma

#include "platform/entry.cuh"
