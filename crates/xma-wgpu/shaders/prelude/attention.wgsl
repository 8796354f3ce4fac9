// What attention's passes and paged attention share. A workgroup has EDGE resident rows. Chunks of EDGE rows of the
// other side are streamed past them, in slices of EDGE columns. A thread has four of one row's scores, and four columns
// of each slice of its accumulator.
//
// A dispatch takes the chunks from args.first_chunk to args.end_chunk, and a longer sum is handed on in `carry`. The
// kernel's file defines resident_values and streamed_values, which give four columns of its first or second tensor.

const EDGE = 32u;
const ROW_THREADS = EDGE / 4u;
// One more keeps neighbouring rows in different banks.
var<workgroup> resident_slice: array<array<vec4f, ROW_THREADS + 1u>, EDGE>;
var<workgroup> streamed_slice: array<array<vec4f, ROW_THREADS + 1u>, EDGE>;
var<workgroup> chunk_weights: array<array<vec4f, ROW_THREADS + 1u>, EDGE>;
var<workgroup> row_shares: array<f32, THREADS>;

var<private> accumulator: array<vec4f, SLICES>;
// The largest score so far, and this thread's share of the sum of exponentials.
var<private> running_softmax: vec2f;

fn tile_row() -> u32 { return thread / ROW_THREADS; }
fn tile_quad() -> u32 { return thread % ROW_THREADS; }
// The rows of a chunk that this thread has scores for.
fn score_places(first: u32) -> vec4u { return first + tile_quad() + vec4u(0u, 1u, 2u, 3u) * ROW_THREADS; }
fn columns_left(column: u32, width: u32) -> u32 { return max(column, width) - column; }

fn streamed_rows(first: u32, share: u32) -> mat4x4f {
    return mat4x4f(
        streamed_slice[first][share],
        streamed_slice[first + ROW_THREADS][share],
        streamed_slice[first + 2u * ROW_THREADS][share],
        streamed_slice[first + 3u * ROW_THREADS][share],
    );
}

// The products of the resident rows of a tensor with its chunk from `first` on.
fn products(tensor: u32, first: u32, width: u32) -> vec4f {
    var sums = vec4f();
    for (var start = 0u; start < width; start += EDGE) {
        let column = start + 4u * tile_quad();
        let resident = resident_values(tensor, column, columns_left(column, width));
        let streamed = streamed_values(tensor, first + tile_row(), column, columns_left(column, width));
        workgroupBarrier();
        resident_slice[tile_row()][tile_quad()] = resident;
        streamed_slice[tile_row()][tile_quad()] = streamed;
        workgroupBarrier();
        for (var share = 0u; share < ROW_THREADS; share++) {
            sums += resident_slice[tile_row()][share] * streamed_rows(tile_quad(), share);
        }
    }
    return sums;
}

// accumulator = kept · accumulator + weights · the chunk of a tensor.
fn accumulate(kept: f32, weights: vec4f, tensor: u32, first: u32, width: u32) {
    for (var slice = 0u; slice < SLICES; slice++) {
        let column = slice * EDGE + 4u * tile_quad();
        let streamed = streamed_values(tensor, first + tile_row(), column, columns_left(column, width));
        workgroupBarrier();
        chunk_weights[tile_row()][tile_quad()] = weights;
        streamed_slice[tile_row()][tile_quad()] = streamed;
        workgroupBarrier();
        var sums = vec4f();
        for (var share = 0u; share < ROW_THREADS; share++) {
            sums += streamed_rows(share, tile_quad()) * chunk_weights[tile_row()][share];
        }
        accumulator[slice] = kept * accumulator[slice] + sums;
    }
}

// The sum or the largest of the shares of this thread's row.
fn reduce_tile_row(share: f32, is_sum: bool) -> f32 {
    workgroupBarrier();
    row_shares[thread] = share;
    workgroupBarrier();
    var whole = row_shares[tile_row() * ROW_THREADS];
    for (var i = 1u; i < ROW_THREADS; i++) {
        let next = row_shares[tile_row() * ROW_THREADS + i];
        whole = select(max(whole, next), whole + next, is_sum);
    }
    return whole;
}

fn exponentials(x: vec4f) -> vec4f {
    return vec4f(exponential(x.x), exponential(x.y), exponential(x.z), exponential(x.w));
}

// Each product's tanh under a softcap, or else the scaled product.
fn capped(dots: vec4f) -> vec4f {
    let x = dots * args.scale;
    if args.softcap == 0.0 { return x; }
    let u = x / args.softcap;
    return vec4f(hyperbolic_tangent(u.x), hyperbolic_tangent(u.y), hyperbolic_tangent(u.z), hyperbolic_tangent(u.w));
}

fn scores_of(capped_dots: vec4f, slope: f32, ages: vec4f, is_visible: vec4<bool>) -> vec4f {
    let scores = capped_dots * select(args.softcap, 1.0, args.softcap == 0.0) - slope * abs(ages);
    return select(vec4f(minus_infinity()), scores, is_visible);
}

fn largest_of(so_far: f32, x: vec4f) -> f32 { return larger(larger(larger(larger(so_far, x.x), x.y), x.z), x.w); }

// Takes a chunk's scores into the softmax, and its rows of the second tensor into the sums, times `factors`.
fn attend(scores: vec4f, factors: vec4f, first: u32, width: u32) {
    let partial = largest_of(running_softmax.x, scores);
    let largest = reduce_tile_row(partial, false);
    let kept = exponential(running_softmax.x - largest);
    let weights = exponentials(scores - largest);
    running_softmax = vec2f(largest, running_softmax.y * kept + dot(weights, vec4f(1.0)));
    accumulate(kept, weights * factors, 1u, first, width);
}

fn carried_at(group: u32) -> u32 { return item_of(group) * (4u * SLICES + 2u); }

fn resume(group: u32) {
    running_softmax = vec2f(-LARGEST, 0.0);
    if args.resumes == 0u { return; }
    for (var slice = 0u; slice < SLICES; slice++) {
        accumulator[slice] = carry_get4(carried_at(group) + 4u * slice, 4u);
    }
    running_softmax = carry_get2(carried_at(group) + 4u * SLICES, 2u);
}

// Whether a later dispatch goes on.
fn suspends(group: u32) -> bool {
    if args.suspends == 0u { return false; }
    for (var slice = 0u; slice < SLICES; slice++) {
        carry_set4(carried_at(group) + 4u * slice, 4u, accumulator[slice]);
    }
    carry_set2(carried_at(group) + 4u * SLICES, 2u, running_softmax);
    return true;
}

fn share_of(total: f32) -> f32 { return keeping_nan(total, select(1.0 / total, 0.0, total == 0.0)); }

// A row's finished softmax: its log-sum-exp, and what its accumulator is multiplied by.
struct Finished { lse: f32, factor: f32 }

fn with_sink(head: u32, largest_score: f32, sum: f32) -> Finished {
    var largest = largest_score;
    var total = sum;
    var fade = 1.0;
    if sinks_given {
        largest = larger(largest, sinks_get(head));
        fade = exponential(largest_score - largest);
        total = total * fade + exponential(sinks_get(head) - largest);
    }
    let lse = select(largest + log(total), minus_infinity(), total == 0.0);
    return Finished(keeping_nan(total, lse), fade * share_of(total));
}

fn finish_softmax(head: u32) -> Finished {
    return with_sink(head, running_softmax.x, reduce_tile_row(running_softmax.y, true));
}

fn store_accumulator(row: u32, width: u32, factor: f32) {
    for (var slice = 0u; slice < SLICES; slice++) {
        let column = slice * EDGE + 4u * tile_quad();
        y_set4(row + column, columns_left(column, width), accumulator[slice] * factor);
    }
}
