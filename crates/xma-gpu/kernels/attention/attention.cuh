// What attention's passes share: which rows are resident in a block, which are streamed past them, and the scores.
//
// In forward and for dq the queries are resident. For dk and dv the keys are (BY_KEYS), and the scores are transposed.
// Scores are held times log₂ e.
#pragma once
#include "attention/attention_blocks.cuh"
#include "attention/dropout.cuh"
#include "attention/options.cuh"

namespace xma {

// The options that take registers or branches, and so have kernels of their own. ADJUSTS is for a softcap, slopes, or a
// scale that is not positive.
constexpr int HAS_RANGES = 1;
constexpr int DROPS = 2;
constexpr int ADJUSTS = 4;
constexpr int SPLITS_GROUPS = 8;

// A launch's work. A slot is a resident head of one sequence, or of all the packed ones, and has `row_tiles`. Those of
// `together` slots start longest first, so that the GPU is not left waiting for a long one.
struct AttentionGrid {
    i64 first_slot, slots, row_tiles, together;
};

struct AttentionInputs {
    AttentionGrid grid;
    Sequences queries, keys;
    Tokens q, k, v;
    AnyFloats slopes, sinks;
    Indices key_ranges;
    DropoutInputs dropout;
    i64 heads, group, key, value;
    // The ages that are visible, and that of the first key to the first query if the caller has placed them.
    signed64 youngest, oldest, first_age;
    i64 is_placed;
    // A softcap of 0 is none.
    float scale, softcap;
    // With SPLITS_GROUPS, each head of the keys counts as this many, and `group` is the share of each.
    i64 splits;
};

// The power of two that holds rows of both widths.
DEVICE constexpr int columns_for(int key, int value) {
    return greater(key, value) <= TILE ? TILE : 2 * columns_for((key + 1) / 2, (value + 1) / 2);
}

// A chunk of the streamed side, for one query head.
struct StreamedChunk {
    u32 start;
    int head;
};

// A block's rows: up to WARPS · DOWN tiles of one head of one sequence.
template <int DOWN, int CHUNK, bool BY_KEYS, int OPTIONS> struct Work {
    static constexpr int ROWS = WARPS * DOWN * TILE;
    // The keys' padding is left out of these. `skipped` of it comes before them.
    Sequence resident, streamed;
    int sequence, skipped;
    // The first query head that these rows belong to, and its head of keys.
    int head, key_head;
    int top, rows;
    // A streamed row's place less a resident row's, at an age of 0.
    i64 level;
    // The streamed places that the block's rows can see, from the start of a tile.
    u32 begin, end;
    // The first and the last that this warp's first row can see. Each later row's are one further.
    int warp_least, warp_most;

    static DEVICE i64 count(const AttentionInputs& op) { return op.grid.slots * op.grid.row_tiles; }

    DEVICE Work(const AttentionInputs& op, i64 item) {
        const AttentionGrid& grid = op.grid;
        // Counting from the end leaves the last group of slots a whole one.
        const i64 from_end = count(op) - 1 - item;
        const i64 later_slots = divide(from_end, grid.together * grid.row_tiles) * grid.together;
        const i64 present = lesser(grid.together, grid.slots - later_slots);
        const i64 within = from_end - later_slots * grid.row_tiles;
        const i64 rank = divide(within, present);
        const i64 slot = grid.first_slot + grid.slots - 1 - later_slots - (within - rank * present);
        // Under a causal mask the last queries and the first keys take longest.
        const i64 row_tile = BY_KEYS ? grid.row_tiles - 1 - rank : rank;

        const Sequences& s = BY_KEYS ? op.keys : op.queries;
        const i64 resident_heads = BY_KEYS ? divide(op.heads, op.group) : op.heads;
        // Packed sequence g has the row tiles from offsets[g] / ROWS + g on, which is enough for any length.
        const auto first_row_tile = [&](i64 index) { return s.offsets ? s.offsets[index] / ROWS + index : 0; };
        const i64 index = s.offsets ? entry_at(row_tile, s.count, first_row_tile) : divide(slot, resident_heads);
        const i64 resident_head = s.offsets ? slot : slot - index * resident_heads;
        resident = s[index];
        streamed = (BY_KEYS ? op.queries : op.keys)[index];
        head = BY_KEYS ? resident_head * op.group : resident_head;
        key_head = BY_KEYS ? resident_head : divide(resident_head, op.group);
        if (OPTIONS & SPLITS_GROUPS) key_head = divide(resident_head, op.splits);
        sequence = index;
        level = op.is_placed ? (BY_KEYS ? -op.first_age : op.first_age) : streamed.length - resident.length;
        skipped = OPTIONS & HAS_RANGES ? drop_padding(BY_KEYS ? resident : streamed, op.key_ranges) : 0;
        level += BY_KEYS ? skipped : -skipped;
        top = lesser((row_tile - first_row_tile(index)) * ROWS, resident.length);
        rows = lesser<i64>(ROWS, resident.length - top);
        const i64 least = top + (BY_KEYS ? level + op.youngest : level - op.oldest);
        const i64 most = top + (BY_KEYS ? level + op.oldest : level - op.youngest);
        const auto near = [&](i64 place, int lowest) {
            return (int)greater<i64>(lowest, lesser(place, streamed.length));
        };
        end = opaque(near(most + rows, 0));
        begin = near(least, 0) < end ? near(least, 0) / TILE * TILE : end;
        const int warp_top = warp() * DOWN * TILE;
        warp_least = near(least + warp_top, -DOWN * TILE);
        warp_most = warp_top < rows ? near(most + warp_top, -DOWN * TILE) : -DOWN * TILE;
    }

    // As Tokens::first, without its division.
    template <class T> DEVICE T* first_row(const Tokens& tokens, const Sequence& s, bool is_of_keys) const {
        const i64 start = s.batch * tokens.batch_stride + s.start * tokens.token_stride;
        return (T*)tokens.data.address + start + (is_of_keys ? key_head : head) * tokens.head_stride;
    }

    template <class T> DEVICE HeadRows<T> resident_rows(const Tokens& tokens, i64 columns) const {
        return {first_row<T>(tokens, resident, BY_KEYS) + top * tokens.token_stride, tokens.step(), rows, (int)columns};
    }

    // Sets these rows of an f32 tensor that has a head for each split.
    template <int ACROSS>
    DEVICE void write_part(const AttentionInputs& op, const Tokens& parts, int columns,
                           const Accumulator (&sums)[DOWN][ACROSS]) const {
        const i64 start = resident.batch * parts.batch_stride + (resident.start + top) * parts.token_stride;
        float* first = (float*)parts.data.address + start + (u32)head / (u32)op.group * parts.head_stride;
        EACH_ENTRY(m, i, e, DOWN, ACROSS) {
            const int row = (warp() * DOWN + m) * TILE + tile_row(e);
            const int column = i * TILE + tile_column(e);
            if (row < rows && column < columns) first[row * parts.token_stride + column] = sums[m][i].v[e];
        }
    }

    DEVICE int rows_in(const StreamedChunk& chunk) const { return lesser<u32>(CHUNK, end - chunk.start); }

    // A function that starts copying a chunk of a streamed tensor to a block of COLUMNS. The chunk may be past the end.
    // Where it can, it keeps this thread's address and has no branch, so that its instructions mix with the products'.
    template <class T, int COLUMNS> DEVICE auto fetcher(const Tokens& tokens, const i64& columns) const {
        constexpr int PIECES = COLUMNS / 8;
        constexpr int AT_ONCE = THREADS / PIECES;
        const T* first = first_row<T>(tokens, streamed, !BY_KEYS);
        const auto offset_of = [&tokens](const StreamedChunk& chunk) {
            return (i64)(int)chunk.start * tokens.step() + (BY_KEYS ? chunk.head * tokens.head_stride : 0);
        };
        if constexpr (ON_NVIDIA && REGULAR && in_pairs<T> && CHUNK % AT_ONCE == 0) {
            const int row = (u32)thread() / PIECES;
            const int column = (u32)thread() % PIECES * 8;
            const T* own = first + (i64)row * tokens.step() + column;
            const int own_end = column < columns ? (int)end - row : 0;
            return [=, &tokens](Block<T, CHUNK, COLUMNS>& block, const StreamedChunk& chunk) {
                const char* source = (const char*)(own + offset_of(chunk));
                const int left = own_end - (int)chunk.start;
                UNROLL
                for (int i = 0; i < CHUNK; i += AT_ONCE) {
                    const Place<T> to = block.at(row + i % 8, column) + i / 8 * 8 * COLUMNS;
                    // Otherwise each address is made from the last, in registers that its copy is still reading.
                    const u32 rows_on = opaque(i * sizeof(T));
                    start_copy(to, source + (u64)rows_on * (u32)tokens.step(), i < left ? 16 : 0);
                }
            };
        } else {
            return [=, &tokens, &columns, work = this](auto& block, const StreamedChunk& chunk) {
                if (chunk.start >= work->end) return;
                block.fetch(
                    HeadRows<T>{(T*)first + offset_of(chunk), tokens.step(), work->rows_in(chunk), (int)columns});
            };
        }
    }

    // A function from an entry of this warp's scores for a chunk to whether dropout keeps it.
    DEVICE auto kept_entries(const AttentionInputs& op, const StreamedChunk& chunk) const {
        const DropoutMask mask(op.dropout, sequence, head + chunk.head);
        const u32 first_row = top + warp() * DOWN * TILE + (BY_KEYS ? skipped : 0);
        const u32 first_column = chunk.start + (BY_KEYS ? 0 : skipped);
        return [=](int m, int c, int e) {
            const u32 row = first_row + m * TILE + tile_row(e);
            const u32 column = first_column + c * TILE + tile_column(e);
            return BY_KEYS ? mask.keeps(column, row) : mask.keeps(row, column);
        };
    }

    // Brings the resident rows and the first chunk.
    template <class First, class Fetch> DEVICE void start(First fetch_resident, Fetch fetch) const {
        sync_block();
        fetch_resident();
        if (begin < end) fetch(0, StreamedChunk{begin, 0});
        commit_copies();
        await_copies<0>();
        sync_block();
    }

    // After `start`, calls body(stage, chunk) for each chunk. With two stages:
    //
    //   fetch(stage, chunk)        chunk n + 1, into the stage of chunk n − 1
    //   body(stage, chunk)         chunk n
    //   await_copies, sync_block   chunk n + 1 has arrived, and all warps have finished with chunk n
    //
    // With one stage, the fetch comes after the body and a second barrier.
    template <int STAGES, class Fetch, class Body>
    DEVICE void for_each_chunk(const AttentionInputs& op, Fetch fetch, Body body) const {
        const auto exists = [&](const StreamedChunk& chunk) {
            return BY_KEYS ? chunk.head < (int)op.group : chunk.start < end;
        };
        if (begin >= end) return;
        StreamedChunk now = {begin, 0};
        NO_UNROLL
        for (int stage = 0; exists(now); stage = (stage + 1) % STAGES) {
            StreamedChunk next = {now.start + CHUNK, now.head};
            if (BY_KEYS && next.start >= end) next = {begin, now.head + 1};
            const auto fetch_next = [&] {
                if (exists(next)) fetch((stage + 1) % STAGES, next);
                commit_copies();
            };
            if constexpr (STAGES > 1) fetch_next();
            body(stage, now);
            if constexpr (STAGES == 1) {
                sync_block();
                fetch_next();
            }
            await_copies<0>();
            sync_block();
            now = next;
        }
    }
};

// One warp's rows against one chunk.
template <class T, int DOWN, int CHUNK> struct WarpScores {
    static constexpr int ROWS = DOWN * TILE;
    static constexpr int ACROSS = CHUNK / TILE;
    using Scores = Accumulator[DOWN][ACROSS];
    // A column's place in the chunk less a row's in the warp: the least and most that are visible, and at an age of 0.
    int least, most, columns;
    i64 level;
    bool is_hidden;

    template <class W> DEVICE WarpScores(const W& work, const StreamedChunk& chunk) {
        const int start = chunk.start;
        least = greater(work.warp_least, start - ROWS) - start;
        most = greater(work.warp_most, start - ROWS) - start;
        columns = work.rows_in(chunk);
        level = work.level + work.top + warp() * ROWS - start;
        is_hidden = most <= -ROWS || least >= columns;
    }

    // Returns what turns the products into scores, which is left for the exponential's multiply-add where it can be.
    // Hidden ones become −∞. Calls capped(m, c, e, slope) with the softcap's slope.
    template <int OPTIONS, class Capped>
    DEVICE float score(Scores& s, const AttentionInputs& op, i64 head, Capped capped) const {
        if constexpr (OPTIONS & ADJUSTS) adjust(s, op, head, capped);
        if (least > 1 - ROWS || most < CHUNK - 1 || columns < CHUNK) {
            EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                if (lead(m, c, e) < least || lead(m, c, e) > most || c * TILE + tile_column(e) >= columns) {
                    s[m][c].v[e] = -infinity();
                }
            }
        }
        return OPTIONS & ADJUSTS ? 1 : op.scale * LOG2_E;
    }

    static DEVICE int lead(int m, int c, int e) { return (c - m) * TILE + tile_column(e) - tile_row(e); }

    template <class Capped> DEVICE void adjust(Scores& s, const AttentionInputs& op, i64 head, Capped capped) const {
        const float scale = op.softcap ? op.scale * fast_reciprocal(op.softcap) : op.scale * LOG2_E;
        EACH_ENTRY(m, c, e, DOWN, ACROSS) {
            s[m][c].v[e] *= scale;
        }
        if (op.softcap) {
            EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                const float squashed = in_pairs<T> ? rough_tanh(s[m][c].v[e]) : tanhf(s[m][c].v[e]);
                s[m][c].v[e] = squashed * op.softcap * LOG2_E;
                capped(m, c, e, fmaf(-squashed, squashed, 1));
            }
        }
        if (op.slopes.address) {
            const float slope = -LOG2_E * op.slopes.get(head);
            const float corner = lead(0, 0, 0) - level;
            EACH_ENTRY(m, c, e, DOWN, ACROSS) {
                s[m][c].v[e] = fmaf(slope, fabsf(corner + (lead(m, c, e) - lead(0, 0, 0))), s[m][c].v[e]);
            }
        }
    }
};

}  // namespace xma
