// Paged attention with one query for each sequence. A workgroup takes MEMBERS heads that share their keys, over one of
// args.splits runs of the keys. With several, it leaves its sums in `parts`, for `merge_splits`.
//
// LANES threads take a key, eight columns each, and keep a softmax of their own. They have four keys in flight.

const STREAMS = THREADS / LANES;
const ROUND = 4u * STREAMS;

struct Softmax { largest: f32, total: f32, sums: mat2x4f }

var<workgroup> stream_sums: array<vec4f, 2u * THREADS>;
var<workgroup> stream_softmax: array<vec2f, STREAMS>;

// With its sum of exponentials, and four columns of the weighted values.
struct Part { largest: f32, total: f32, sums: vec4f }

fn splits() -> u32 { return select(1u, args.splits, parts_given); }

fn head_start(tensor: Place, sequence: u32, head: u32) -> u32 {
    return sequence * tensor.middle_stride + head * tensor.inner_stride;
}

fn finish(sequence: u32, head: u32, column: u32, part: Part) {
    let factor = with_sink(head, part.largest, part.total).factor;
    let values = part.sums * factor * select(1.0, v_scale_get(head / GROUP_HEADS), v_scale_given);
    let is_bad = lengths_index(sequence) > args.longest;
    y_set4(head_start(args.y, sequence, head) + column, 4u, select(values, vec4f(not_a_number()), is_bad));
}

fn part_start(sequence: u32, head: u32, split: u32) -> u32 {
    return ((sequence * HEADS + head) * splits() + split) * (args.dim + 4u);
}

// The streams' softmaxes become one. Threads with the same thread / GATHERERS get the same four columns.
const GATHERERS = STREAMS / 2u;

fn merge_streams(own: Softmax) -> Part {
    workgroupBarrier();
    for q in 0..2 { stream_sums[(thread % LANES * 2u + q) * STREAMS + thread / LANES] = own.sums[q]; }
    if thread % LANES == 0u { stream_softmax[thread / LANES] = vec2f(own.largest, own.total); }
    workgroupBarrier();
    let larger_of_two = max(stream_softmax[thread % GATHERERS].x, stream_softmax[thread % GATHERERS + GATHERERS].x);
    let largest = reduce_across(vec4f(larger_of_two), GATHERERS, 1u, false).x;
    var total = 0.0;
    var sums = vec4f();
    for i in 0..2 {
        let stream = thread % GATHERERS + i * GATHERERS;
        let weight = exponential(stream_softmax[stream].x - largest);
        total += weight * stream_softmax[stream].y;
        sums += weight * stream_sums[thread / GATHERERS * STREAMS + stream];
    }
    return Part(largest, sum_across(vec4f(total), GATHERERS, 1u).x, sum_across(sums, GATHERERS, 1u));
}

fn attend_split(group: u32) {
    let first_head = group % (HEADS / MEMBERS) * MEMBERS;
    let split = group / (HEADS / MEMBERS) % splits();
    let sequence = group / (HEADS / MEMBERS) / splits();
    let kv_head = first_head / GROUP_HEADS;
    let column = min(thread % LANES * 8u, args.dim - 8u);
    let has_columns = thread % LANES * 8u < args.dim;

    var queries: array<mat2x4f, MEMBERS>;
    var softmax: array<Softmax, MEMBERS>;
    for m in 0..MEMBERS {
        queries[m] = q_get8(head_start(args.q, sequence, first_head + m) + column);
        queries[m] *= select(1.0, k_scale_get(kv_head), k_scale_given);
        softmax[m].largest = -LARGEST;
    }
    let given = lengths_index(sequence);
    if given > args.longest { flags_raise(0u, args.length_fault); }
    let length = select(given, 0u, given > args.longest);
    let oldest = length - min(length, args.oldest + 1u);
    let each = ((length - oldest + splits() - 1u) / splits() + STREAMS - 1u) / STREAMS * STREAMS;
    let end = min(oldest + (split + 1u) * each, length);

    for (var first = oldest + split * each; first < end; first += ROUND) {
        let places = first + thread / LANES + vec4u(0u, 1u, 2u, 3u) * STREAMS;
        // A stale slot may hold NaN, so a key past the end is the last one again.
        let read = min(places, vec4u(end - 1u));
        var blocks: vec4u;
        for i in 0..4 { blocks[i] = block_of(sequence, read[i]); }
        let is_bad = blocks >= vec4u(args.blocks);
        blocks = select(blocks, vec4u(), is_bad);
        var keys: array<Fetched, 4>;
        var values: array<Fetched, 4>;
        for i in 0..4 {
            keys[i] = k_cache_fetch8(cached_row(args.k_cache, blocks[i], read[i] % BLOCK_SIZE, kv_head) + column, 8u);
            values[i] = v_cache_fetch8(cached_row(args.v_cache, blocks[i], read[i] % BLOCK_SIZE, kv_head) + column, 8u);
        }
        if any(is_bad) { raise(); }
        for m in 0..MEMBERS {
            var dots: vec4f;
            for i in 0..4 {
                let key = k_cache_quads(keys[i]);
                dots[i] = dot(key[0], queries[m][0]) + dot(key[1], queries[m][1]);
            }
            dots = select(sum_across(select(vec4f(), dots, has_columns), LANES, 1u), vec4f(not_a_number()), is_bad);
            let ages = vec4f(length - 1u - read);
            let scores = scores_of(capped(dots * args.scale), slopes_get(first_head + m), ages, places < vec4u(end));
            let largest = largest_of(softmax[m].largest, scores);
            let kept = exponential(softmax[m].largest - largest);
            let weights = exponentials(scores - largest);
            var sums = softmax[m].sums * kept;
            for i in 0..4 { sums += v_cache_quads(values[i]) * weights[i]; }
            softmax[m] = Softmax(largest, softmax[m].total * kept + dot(weights, vec4f(1.0)), sums);
        }
    }

    let output = thread / GATHERERS * 4u;
    for m in 0..MEMBERS {
        let part = merge_streams(softmax[m]);
        if thread % GATHERERS == 0u && output < args.dim {
            if parts_given {
                let start = part_start(sequence, first_head + m, split);
                parts_set4(start + output, 4u, part.sums);
                if output == 0u { parts_set2(start + args.dim, 2u, vec2f(part.largest, part.total)); }
            } else {
                finish(sequence, first_head + m, output, part);
            }
        }
    }
}

// A thread takes four columns of a head.
fn merge_splits(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let column = item % (args.dim / 4u) * 4u;
    let head = item / (args.dim / 4u) % HEADS;
    let sequence = item / (args.dim / 4u) / HEADS;
    var whole = Part(-LARGEST, 0.0, vec4f());
    for (var split = 0u; split < splits(); split++) {
        let start = part_start(sequence, head, split);
        let softmax = parts_get2(start + args.dim, 2u);
        let largest = max(whole.largest, softmax.x);
        let weights = vec2f(exponential(whole.largest - largest), exponential(softmax.x - largest));
        let sums = whole.sums * weights.x + parts_get4(start + column, 4u) * weights.y;
        whole = Part(largest, dot(vec2f(whole.total, softmax.y), weights), sums);
    }
    finish(sequence, head, column, whole);
}
