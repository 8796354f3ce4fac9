// The tiled loop of attention's passes and of paged attention. A workgroup has ROWS resident rows, and chunks of CHUNK
// rows of the other side are streamed past them. Each side has two tensors, of widths args.key and args.value.
//
// A dispatch takes the chunks from args.first_chunk to args.end_chunk, and a longer sum is handed on in `carry`.
//
// The products are a library's: attention/on_matrices.wgsl or attention/on_registers.wgsl. A thread has OWN rows, and
// in each QUADS fours of a chunk's scores. Its share of the accumulator comes in PARTS parts.
// The kernel's file defines:
//
//   resident_fetch(tensor, row, column)          eight columns, for resident_quads to finish; zeros if there are none
//   streamed_fetch(tensor, chunk, row, column)   likewise, for streamed_quads
//   is_elsewhere(place)                          whether another dispatch takes this streamed row

alias Scores = array<array<vec4f, QUADS>, OWN>;
alias Sums = array<array<vec4f, PART_QUADS>, OWN>;

struct Chunk { first: u32, head: u32 }

// The streamed places that a row sees, and its own among them.
struct Sight { begin: u32, end: u32, own: i32 }
var<private> sights: array<Sight, OWN>;

// For each of the thread's rows: a score that none so far is much above, and its share of the sum of exponentials.
var<private> running_largest: vec4f;
var<private> running_total: vec4f;

fn width_of(tensor: u32) -> u32 { return select(args.key, args.value, tensor == 1u); }

// The accumulator has the first tensor's columns in FIRST_PARTS, and then the second's. Either may have none.
fn tensor_of(part: u32) -> u32 { return u32(part >= FIRST_PARTS); }
fn part_within(part: u32) -> u32 { return part - tensor_of(part) * FIRST_PARTS; }

// Every GPU's exponential keeps a NaN.
fn weights_of(x: vec4f) -> vec4f { return select(exp(x), vec4f(), x < vec4f(-87.3)); }

fn quad_places(chunk: Chunk, quad: u32) -> vec4u { return chunk.first + quad_start(quad) + vec4u(0u, 1u, 2u, 3u); }

// Whether a row's scores are just its scaled products, as those of most chunks are.
fn is_plain(chunk: Chunk, own: u32) -> bool {
    let is_seen = sights[own].begin <= chunk.first && chunk.first + CHUNK <= sights[own].end;
    return is_seen && args.softcap == 0.0 && !slopes_given && IS_IN_PIECES == 0u;
}

fn masked_scores(capped_dots: vec4f, chunk: Chunk, own: u32, quad: u32, slope: f32) -> vec4f {
    let places = quad_places(chunk, quad);
    var is_visible = (places >= vec4u(sights[own].begin)) & (places < vec4u(sights[own].end));
    for i in 0..4 { is_visible[i] = is_visible[i] && !is_elsewhere(places[i]); }
    return scores_of(capped_dots, slope, vec4f(vec4i(places) - sights[own].own) - args.placed_level, is_visible);
}

// Takes a chunk into the softmax, and returns its weights. `slopes` are those of the thread's rows.
fn softmax_weights(chunk: Chunk, scale: f32, slopes: vec4f) -> Scores {
    var scores = products(0u, chunk);
    var largest = running_largest;
    for r in 0..OWN {
        for q in 0..QUADS { scores[r][q] *= scale; }
        if !is_plain(chunk, r) {
            for q in 0..QUADS { scores[r][q] = masked_scores(capped(scores[r][q]), chunk, r, q, slopes[r]); }
        }
        for q in 0..QUADS { largest[r] = largest_of(largest[r], scores[r][q]); }
    }
    if must_rescale(largest - running_largest) {
        largest = across_rows(largest, false);
        let kept = exponentials(running_largest - largest);
        running_largest = largest;
        running_total *= kept;
        for p in 0..PARTS {
            var part = read_part(p);
            for r in 0..OWN {
                for q in 0..PART_QUADS { part[r][q] *= kept[r]; }
            }
            write_part(p, part);
        }
    }
    for r in 0..OWN {
        for q in 0..QUADS {
            scores[r][q] = weights_of(scores[r][q] - running_largest[r]);
            running_total[r] += scores[r][q].x + scores[r][q].y + scores[r][q].z + scores[r][q].w;
        }
    }
    return scores;
}

// Of four sums of a part. The softmax comes after all those.
fn carried_at(group: u32, part: u32, own: u32, quad: u32) -> u32 {
    let entry = (part * OWN + own) * PART_QUADS + quad;
    return (group * (4u * PARTS * PART_QUADS + 2u) * OWN + 4u * entry) * THREADS + 4u * thread;
}

fn carried_softmax_at(group: u32, own: u32) -> u32 {
    return carried_at(group, PARTS, 0u, 0u) - 2u * thread + 2u * own * THREADS;
}

fn resume(group: u32) {
    running_largest = vec4f(-LARGEST);
    if !carry_given || args.resumes == 0u { return; }
    for p in 0..PARTS {
        var part: Sums;
        for r in 0..OWN {
            for q in 0..PART_QUADS { part[r][q] = carry_get4(carried_at(group, p, r, q), 4u); }
        }
        write_part(p, part);
    }
    for r in 0..OWN {
        running_largest[r] = carry_get(carried_softmax_at(group, r));
        running_total[r] = carry_get(carried_softmax_at(group, r) + 1u);
    }
}

// Whether a later dispatch goes on.
fn suspends(group: u32) -> bool {
    if !carry_given || args.suspends == 0u { return false; }
    for p in 0..PARTS {
        let part = read_part(p);
        for r in 0..OWN {
            for q in 0..PART_QUADS { carry_set4(carried_at(group, p, r, q), 4u, part[r][q]); }
        }
    }
    for r in 0..OWN { carry_set2(carried_softmax_at(group, r), 2u, vec2f(running_largest[r], running_total[r])); }
    return true;
}

// A tensor's share of the accumulator goes to y0 or y1. `starts` are those of the thread's rows there, or OUT_OF_RANGE.
// Rows that are `blank` get zeros.
fn store_accumulator(tensor: u32, starts: vec4u, factors: vec4f, blank: vec4<bool>) {
    for p in 0..PARTS {
        if tensor_of(p) == tensor {
            let part = read_part(p);
            for r in 0..OWN {
                for q in 0..PART_QUADS {
                    let column = part_column(part_within(p)) + 4u * q;
                    let values = select(part[r][q] * factors[r], vec4f(), blank[r]);
                    if starts[r] != OUT_OF_RANGE && column < width_of(tensor) {
                        store_quad(tensor, starts[r] + column, width_of(tensor) - column, values);
                    }
                }
            }
        }
    }
}

fn store_quad(tensor: u32, index: u32, left: u32, values: vec4f) {
    if tensor == 0u {
        y0_set4(index, left, values);
    } else {
        y1_set4(index, left, values);
    }
}
