// What attention's passes and paged attention share. A workgroup owns EDGE rows, and chunks of EDGE rows of the other
// side stream past, in slices of EDGE columns. A thread has four of one row's scores, and four columns of each slice of
// its sums.
//
// A dispatch takes the turns from args.first_turn to args.end_turn, and a longer sum is handed on in `carry`. The file
// defines resident_values and streamed_values, which give four columns of a row of its first or second tensor.

const EDGE = 32u;
const SHARERS = EDGE / 4u;
// One more keeps neighbouring rows in different banks.
var<workgroup> resident_slice: array<array<vec4f, SHARERS + 1u>, EDGE>;
var<workgroup> streamed_slice: array<array<vec4f, SHARERS + 1u>, EDGE>;
var<workgroup> chunk_weights: array<array<vec4f, SHARERS + 1u>, EDGE>;
var<workgroup> row_shares: array<f32, THREADS>;

var<private> weighed: array<vec4f, SLICES>;
// The largest score so far, and this thread's share of the sum of exponentials.
var<private> running_softmax: vec2f;

fn my_row() -> u32 { return lane / SHARERS; }
fn my_share() -> u32 { return lane % SHARERS; }
// The rows of a chunk that this thread has scores for.
fn my_places(first: u32) -> vec4u { return first + my_share() + vec4u(0u, 1u, 2u, 3u) * SHARERS; }
fn columns_left(column: u32, width: u32) -> u32 { return max(column, width) - column; }

fn streamed_rows(first: u32, share: u32) -> mat4x4f {
    return mat4x4f(
        streamed_slice[first][share],
        streamed_slice[first + SHARERS][share],
        streamed_slice[first + 2u * SHARERS][share],
        streamed_slice[first + 3u * SHARERS][share],
    );
}

// The products of the resident rows of a tensor with its chunk from `first` on.
fn products(tensor: u32, first: u32, width: u32) -> vec4f {
    var sums = vec4f();
    for (var start = 0u; start < width; start += EDGE) {
        let column = start + 4u * my_share();
        let resident = resident_values(tensor, column, columns_left(column, width));
        let streamed = streamed_values(tensor, first + my_row(), column, columns_left(column, width));
        workgroupBarrier();
        resident_slice[my_row()][my_share()] = resident;
        streamed_slice[my_row()][my_share()] = streamed;
        workgroupBarrier();
        for (var share = 0u; share < SHARERS; share++) {
            sums += resident_slice[my_row()][share] * streamed_rows(my_share(), share);
        }
    }
    return sums;
}

// weighed = kept · weighed + weights · the chunk of a tensor.
fn add_weighed(kept: f32, weights: vec4f, tensor: u32, first: u32, width: u32) {
    for (var slice = 0u; slice < SLICES; slice++) {
        let column = slice * EDGE + 4u * my_share();
        let streamed = streamed_values(tensor, first + my_row(), column, columns_left(column, width));
        workgroupBarrier();
        chunk_weights[my_row()][my_share()] = weights;
        streamed_slice[my_row()][my_share()] = streamed;
        workgroupBarrier();
        var sums = vec4f();
        for (var share = 0u; share < SHARERS; share++) {
            sums += streamed_rows(share, my_share()) * chunk_weights[my_row()][share];
        }
        weighed[slice] = kept * weighed[slice] + sums;
    }
}

// The sum or the largest of the shares of this thread's row.
fn over_row(share: f32, is_sum: bool) -> f32 {
    workgroupBarrier();
    row_shares[lane] = share;
    workgroupBarrier();
    var whole = row_shares[my_row() * SHARERS];
    for (var i = 1u; i < SHARERS; i++) {
        let next = row_shares[my_row() * SHARERS + i];
        whole = select(max(whole, next), whole + next, is_sum);
    }
    return whole;
}

fn exponentials(x: vec4f) -> vec4f {
    return vec4f(exponential(x.x), exponential(x.y), exponential(x.z), exponential(x.w));
}

// Each product's tanh under a softcap, or else the scaled product.
fn squashed(dots: vec4f) -> vec4f {
    let x = dots * args.scale;
    if args.softcap == 0.0 { return x; }
    let u = x / args.softcap;
    return vec4f(hyperbolic_tangent(u.x), hyperbolic_tangent(u.y), hyperbolic_tangent(u.z), hyperbolic_tangent(u.w));
}

fn scores_of(squashed_dots: vec4f, slope: f32, ages: vec4f, is_visible: vec4<bool>) -> vec4f {
    let scores = squashed_dots * select(args.softcap, 1.0, args.softcap == 0.0) - slope * abs(ages);
    return select(vec4f(minus_infinity()), scores, is_visible);
}

// Takes a chunk's scores into the softmax, and its rows of the second tensor into the sums.
fn attend(scores: vec4f, first: u32, width: u32) {
    let largest = over_row(
        larger(larger(larger(larger(running_softmax.x, scores.x), scores.y), scores.z), scores.w),
        false,
    );
    let kept = exponential(running_softmax.x - largest);
    let weights = exponentials(scores - largest);
    running_softmax = vec2f(largest, running_softmax.y * kept + dot(weights, vec4f(1.0)));
    add_weighed(kept, weights, 1u, first, width);
}

fn carried_at(group: u32) -> u32 { return item_of(group) * (4u * SLICES + 2u); }

fn resume(group: u32) {
    running_softmax = vec2f(-LARGEST, 0.0);
    if args.first_turn == 0u { return; }
    for (var slice = 0u; slice < SLICES; slice++) { weighed[slice] = carry_get4(carried_at(group) + 4u * slice, 4u); }
    running_softmax = carry_get2(carried_at(group) + 4u * SLICES, 2u);
}

// Whether a later dispatch goes on.
fn suspends(group: u32) -> bool {
    if args.end_turn >= args.turns { return false; }
    for (var slice = 0u; slice < SLICES; slice++) { carry_set4(carried_at(group) + 4u * slice, 4u, weighed[slice]); }
    carry_set2(carried_at(group) + 4u * SLICES, 2u, running_softmax);
    return true;
}

fn share_of(total: f32) -> f32 { return keeping_nan(total, select(1.0 / total, 0.0, total == 0.0)); }

fn store_weighed(row: u32, width: u32, factor: f32) {
    for (var slice = 0u; slice < SLICES; slice++) {
        let column = slice * EDGE + 4u * my_share();
        y_set4(row + column, columns_left(column, width), weighed[slice] * factor);
    }
}
