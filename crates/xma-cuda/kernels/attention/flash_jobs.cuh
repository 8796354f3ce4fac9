// The arguments that Hopper's passes of attention share, and how a pass is cut into jobs.
#pragma once
#include "attention/dropout.cuh"
#include "attention/options.cuh"
#include "pipeline/pipeline.cuh"

namespace xma {

// The rows of a job.
constexpr int RESIDENT_ROWS = 128;

struct Flash {
    TensorMap resident_maps[2], streamed_maps[2];
    Sequences resident, streamed;
    AnyFloats sinks, slopes;
    Indices key_ranges;
    DropoutInputs dropout;
    // Whether the streamed maps are ragged. Those have one axis of tokens, where entries of the batch lie this far
    // apart.
    u32 is_ragged, ragged_batch_step;
    // Counts the jobs that have been drawn, from 0. It may be absent if no block has more than two.
    u32* drawn;
    // The ages that are visible, and that of the first key to the first query if the caller has placed them.
    signed64 youngest, oldest, first_age;
    i64 is_placed;
    // Each of the `batch_heads` is a resident head of one entry of the batch, or of all packed sequences. It has a job
    // for each of its `row_tiles`. They are taken `section` at a time, so that their streamed side fits in the L2
    // cache, and within a section the longest jobs are drawn first.
    u32 heads, group, batch_heads, section, row_tiles, key, value;
    // Where the keys are resident, each of their heads may count as several, which share out its group of queries'
    // heads.
    u32 splits;
    // A launch may take a part of a pass: its heads and row tiles start here, and it streams only these places.
    u32 first_batch_head, first_row_tile;
    int streamed_begin, streamed_end;
    // Whether a job streams whole runs of RESIDENT_ROWS, though it sees only part of the first and the last.
    u32 streams_whole_tiles;
    // Whether the launch before is a pass of the same call, whose results this one does not need.
    u32 is_independent;
    // A softcap of 0 is none.
    float scale, softcap;
};

// The number of the block's job after this one, for one thread to call. Without a counter, the longest jobs are
// followed by the shortest.
DEVICE u32 draw_job(const Flash& f, u32 last) {
    if (f.drawn) return gridDim.x + atomicAdd(f.drawn, 1);
    return last < gridDim.x ? 2 * gridDim.x - 1 - last : ~0u;
}

// With no rows, it ends a block's work.
struct Job {
    // `token` is that of the first row, in the batch's entry.
    int batch, head, token, rows;
    // Places in the streamed sequence: of the first chunk, its end, and the least and most that row 0 could see.
    int first, end, least, most;
    int chunks;
    // The streamed place that is level with row 0.
    float level;
    // For dropout: the sequence, and the places of row 0 and of streamed place 0 in it, with any padding.
    int sequence, row_origin, streamed_origin;
};

// streamed_of(index) is a streamed sequence. `streamed_start` is the token of a ragged map at which that starts, and 0
// in other maps.
template <int CHUNK, bool BY_KEYS, class StreamedOf>
DEVICE Job job_of(const Flash& f, u32 number, const Sequences& residents, StreamedOf streamed_of, int& streamed_start) {
    const u32 first_head = number / (f.section * f.row_tiles) * f.section;
    const u32 within = number - first_head * f.row_tiles;
    const u32 width = lesser(f.section, f.batch_heads - first_head);
    const u32 batch_head = f.first_batch_head + first_head + within % width;
    // Under a causal mask the last queries and the first keys take longest.
    u32 row_tile = f.first_row_tile + (BY_KEYS ? within / width : f.row_tiles - 1 - within / width);
    u32 index = batch_head / f.heads;
    if (residents.offsets) {
        // Packed sequence g has the row tiles from offsets[g] / RESIDENT_ROWS + g on, which is enough for any length.
        const auto first_row_tile = [&](i64 g) { return (u32)residents.offsets[g] / RESIDENT_ROWS + g; };
        index = entry_at(row_tile, residents.count, first_row_tile);
        row_tile -= first_row_tile(index);
    }
    Sequence resident = residents[index];
    Sequence streamed = streamed_of(index);
    const i64 padded_level = f.is_placed ? (BY_KEYS ? -f.first_age : f.first_age) : streamed.length - resident.length;
    const int skipped = drop_padding(BY_KEYS ? resident : streamed, f.key_ranges);
    const int top = row_tile * RESIDENT_ROWS;
    const int rows = lesser<int>(RESIDENT_ROWS, resident.length - top);
    const i64 level = top + padded_level + (BY_KEYS ? skipped : -skipped);
    const auto near = [&](i64 place) -> int {
        return greater<i64>(-2 * RESIDENT_ROWS, lesser(place, streamed.length));
    };
    const int least = near(BY_KEYS ? level + f.youngest : level - f.oldest);
    const int most = near(BY_KEYS ? level + f.oldest : level - f.youngest);
    const int begin = greater(least, f.streamed_begin);
    const int end = lesser<int>(lesser(most + rows, f.streamed_end), streamed.length);
    const int grain = f.streams_whole_tiles ? RESIDENT_ROWS : CHUNK;
    const int first = begin & -grain;
    const int last = lesser<int>((end + grain - 1) & -grain, streamed.length);
    streamed_start = (u32)streamed.batch * f.ragged_batch_step + streamed.start;
    return {(int)resident.batch,
            (int)(batch_head % f.heads),
            (int)resident.start + top,
            rows,
            first,
            (int)streamed.length,
            least,
            most,
            begin < end ? ceil_div(last - first, CHUNK) : 0,
            (float)level,
            (int)index,
            top + (BY_KEYS ? skipped : 0),
            BY_KEYS ? 0 : skipped};
}

}  // namespace xma
