// What paged attention's kernels share.
//
// A row is one head of one query. The rows that read one head of the cache are taken together, so it is read once for
// them all. Their keys are cut into `splits` shares, whose results paged_attention_merge joins.
// Scores are held times log₂ e.
#pragma once
#include "attention/kv_cache.cuh"
#include "recurrent/sequences.cuh"

namespace xma {

// A softmax so far: its largest score, and its denominator relative to that.
struct alignas(8) Running {
    float largest, total;
};

// Adds a share of a softmax and its sum to those of the shares before.
DEVICE void join(Running& softmax, float& sum, Running share, float share_sum) {
    const float largest = fmaxf(softmax.largest, share.largest);
    const float kept = fast_exp2(softmax.largest - largest);
    const float weight = fast_exp2(share.largest - largest);
    softmax = {largest, softmax.total * kept + share.total * weight};
    sum = sum * kept + share_sum * weight;
}

struct PagedArguments {
    Sequences queries;
    TokenHeads q, y;
    Cache k, v;
    Indices table, lengths;
    AnyFloats slopes, sinks;
    FaultFlag length_fault, block_fault;
    // With several splits: [token, head, split], and that with a row of sums.
    Running* softmaxes;
    float* parts;
    i64 table_row, table_step, tokens, kv_heads, group, dim, blocks, block_size, longest, window, splits;
    // Sequences with more are left to another kernel.
    i64 most_queries;
    // The tiles of rows in all, and for each sequence. Where the latter is 0, sequence s has those from
    // offsets[s] · group / ROWS + s on, which is enough for any length.
    i64 row_tiles, row_tiles_each;
    // A softcap of 0 is none.
    float scale, softcap;
};

// What a product with a key is multiplied by, before `capped`.
DEVICE float score_scale(const PagedArguments& a, int kv_head) {
    return a.scale * a.k.scale(kv_head) * (a.softcap ? fast_reciprocal(a.softcap) : LOG2_E);
}

template <class T> DEVICE float capped(const PagedArguments& a, float x) {
    return a.softcap ? (in_pairs<T> ? rough_tanh(x) : tanhf(x)) * a.softcap * LOG2_E : x;
}

// What a score gains for each position of its key's age.
DEVICE float age_slope(const PagedArguments& a, i64 head) {
    return a.slopes.address ? -LOG2_E * a.slopes.get(head) : 0;
}

// A power of two near a magnitude, and its inverse. Queries in bf16 are divided by it to become f16.
struct Unit {
    float size, inverse;

    static DEVICE Unit near(float magnitude) {
        const u32 exponent = greater(1u, lesser(bit_cast<u32>(magnitude) >> 23, 253u));
        return {bit_cast<float>(exponent << 23), bit_cast<float>((254 - exponent) << 23)};
    }
};

// Writes one column of one split of a row's sum of values.
template <class T>
DEVICE void publish_split(const PagedArguments& a, i64 token, i64 head, int split, int column, Running softmax,
                          float sum) {
    // A sink is one more share, with a total of 1 and no values.
    if (a.sinks.address && split == 0) join(softmax, sum, {a.sinks.get(head) * LOG2_E, 1}, 0);
    if (a.splits == 1) {
        a.y.row<T>(token, head)[column] = narrow<T>(softmax.total == 0 ? 0 : sum / softmax.total);
        return;
    }
    const i64 part = (token * a.kv_heads * a.group + head) * a.splits + split;
    a.parts[part * a.dim + column] = sum;
    if (column == 0) a.softmaxes[part] = softmax;
}

// A key and its value. Null past a share, which reads as zeros. A bad block's key reads as NaN.
template <class C> struct alignas(16) KeySource {
    const C *k, *v;

    DEVICE bool is_bad() const { return !k && v; }
};

// Up to ROWS rows of one sequence, and one share of their keys. A share is a multiple of GRAIN.
template <int ROWS, int GRAIN> struct Share {
    const PagedArguments& a;
    i64 sequence, first_token;
    // The first row is head `skipped` of its group. Its query's keys end at `first_end`.
    int kv_head, split, skipped, rows, first_end;
    u32 begin, end;
    bool is_bad;
    float scale;

    static DEVICE i64 count(const PagedArguments& given) { return given.row_tiles * given.splits * given.kv_heads; }

    // Heads come first, so that a page is read at one time whatever its layout.
    // This awaits earlier kernels, as late as it can.
    DEVICE Share(const PagedArguments& given, i64 item) : a(given) {
        const i64 rest = divide(item, a.kv_heads);
        const i64 row_tile = divide(rest, a.splits);
        const i64 each = a.row_tiles_each;
        kv_head = item - rest * a.kv_heads;
        split = rest - row_tile * a.splits;
        if (a.queries.offsets) await_earlier_kernels();
        const auto first_row_tile = [&](i64 s) { return each ? s * each : a.queries.offsets[s] * a.group / ROWS + s; };
        sequence = each ? divide(row_tile, each) : entry_at(row_tile, a.queries.count, first_row_tile);
        const Sequence queries = a.queries[sequence];
        const i64 top = (row_tile - first_row_tile(sequence)) * ROWS;
        const i64 query = divide(top, a.group);
        first_token = queries.token + query;
        skipped = top - query * a.group;
        rows = greater<i64>(0, lesser<i64>(ROWS, queries.length * a.group - top));
        if (queries.length > a.most_queries) rows = 0;
        await_earlier_kernels();
        const i64 length = a.lengths[sequence];
        is_bad = length < 0 || length > a.longest;
        if (is_bad && rows) a.length_fault.raise();
        first_end = is_bad || !rows ? 0 : length + 1 - queries.length + query;
        const u32 first = begin_of(0);
        const u32 last = is_bad || !rows ? 0 : end_of(rows - 1);
        const i64 size = ceil_div<u32>(ceil_div<u32>(last - first, a.splits), GRAIN) * GRAIN;
        begin = lesser<i64>(first + split * size, last);
        end = lesser<i64>(begin + size, last);
        scale = score_scale(a, kv_head);
    }

    DEVICE int query_of(int row) const { return (u32)(skipped + row) / (u32)a.group; }
    DEVICE i64 token_of(int row) const { return first_token + query_of(row); }
    DEVICE i64 head_of(int row) const { return kv_head * a.group + (u32)(skipped + row) % (u32)a.group; }
    DEVICE u32 end_of(int row) const { return greater<i64>(0, (i64)first_end + query_of(row)); }
    DEVICE u32 begin_of(int row) const { return greater<i64>(0, end_of(row) - a.window); }

    // What one row makes of its products with keys.
    struct RowMask {
        // The keys that it sees, and its own position.
        u32 begin, end, position;
        float slope;
    };

    DEVICE RowMask mask_of(int row) const {
        if (row >= rows) return {};
        return {begin_of(row), lesser(end_of(row), end), end_of(row) - 1, age_slope(a, head_of(row))};
    }

    template <class T> DEVICE float score(const RowMask& mask, u32 key, float product) const {
        const float x = capped<T>(a, product * scale);
        return key >= mask.begin && key < mask.end ? fmaf(mask.slope, (int)(mask.position - key), x) : -infinity();
    }

    DEVICE i64 block_of(u32 key) const {
        return key < end ? a.table[sequence * a.table_row + key / (u32)a.block_size * a.table_step] : 0;
    }

    template <class C> DEVICE KeySource<C> source(u32 key, i64 block) const {
        if (key >= end) return {};
        if (block < 0 || block >= a.blocks) {
            a.block_fault.raise();
            return KeySource<C>{nullptr, (const C*)a.q.address};
        }
        const u32 place = key % (u32)a.block_size;
        return {a.k.row<C>(block, place, kv_head), a.v.row<C>(block, place, kv_head)};
    }

    // Writes one column of a row's sum of values.
    template <class T> DEVICE void publish(int row, int column, Running softmax, float sum) const {
        if (is_bad) softmax.total = not_a_number();
        publish_split<T>(a, token_of(row), head_of(row), split, column, softmax, sum * a.v.scale(kv_head));
    }
};

}  // namespace xma
