// h = rmsnorm(x) weightᵀ + bias for a few rows of x, and what becomes of h. The weight is read once for TOKENS rows.
//
// A workgroup makes two runs of RUN outputs, and its threads share out the inputs. The second run has what the first is
// combined with: the gates' `up`, or the other halves of the pairs that turn. The norm's factor is applied to the sums.

const PLAIN = 0u;
const GATED = 1u;
const HEADS = 2u;

// For each token, the sums of the two runs.
var<workgroup> products: array<vec4f, TOKENS * RUN / 2u>;

struct Job { first_token: u32, runs: vec2u }

// Neighbouring workgroups take the same outputs, so that the weight is cached for further tokens.
fn job_of(group: u32) -> Job {
    let batches = select((args.tokens + TOKENS - 1u) / TOKENS, 1u, IS_ONE_TOKEN != 0u);
    let index = args.skipped_jobs + group / batches;
    let first = index * 2u * RUN;
    var runs = first + vec2u(0u, RUN);
    if OUTPUT == GATED { runs = index * RUN + vec2u(0u, args.outputs / 2u); }
    if OUTPUT == HEADS { runs = runs_in_heads(first); }
    return Job(group % batches * TOKENS, runs);
}

fn runs_in_heads(first: u32) -> vec2u {
    let column = first % args.dim;
    if args.interleaved == 0u && column < 2u * args.pairs { return first - column / 2u + vec2u(0u, args.pairs); }
    return first + vec2u(0u, RUN);
}

// Tokens past the last repeat it.
fn x_start_of(job: Job, token: u32) -> u32 {
    return min(job.first_token + token, args.tokens - 1u) * args.x.inner_stride;
}

fn output_at(job: Job, slot: u32) -> u32 { return select(job.runs.x, job.runs.y, slot >= RUN) + slot % RUN; }

fn mean_square(start: u32, unit: f32) -> f32 {
    var total = 0.0;
    for (var column = thread * PACK; column < args.width; column += THREADS * PACK) {
        let values = x_pack(start, column);
        for e in 0..PACK {
            let value = select(0.0, opaque(values[e] * unit), is_within(column, e));
            total = fma(value, value, total);
        }
    }
    return sum_across(vec4f(total), THREADS, 1u).x / f32(args.width) + opaque(args.eps * unit) * unit;
}

// What the norm multiplies a row by. Squares that left the range of f32 are summed again in another unit.
fn norm_factor(start: u32, squares: f32) -> f32 {
    let mean = squares / f32(args.width) + args.eps;
    if is_finite(mean) && mean > 0x1p-80f { return inverseSqrt(mean); }
    let unit = select(0x1p-72f, 0x1p72f, is_finite(mean));
    return unit * opaque(inverseSqrt(mean_square(start, unit)));
}

// Sums a token's products over the threads. Each thread has the four outputs `quad`, and `sharers` threads have all.
fn gather(job: Job, token: u32, quad: u32, sharers: u32, sums: vec4f, squares: f32) {
    var total = sum_across(sums, THREADS, sharers);
    if norm_weight_given {
        total *= norm_factor(x_start_of(job, token), sum_across(vec4f(squares), THREADS, sharers).x);
    }
    if thread < sharers { products[token * RUN / 2u + quad] = total; }
}

fn dense(group: u32) {
    let job = job_of(group);
    var starts: array<u32, 4>;
    for r in 0..4 { starts[r] = min(output_at(job, r), args.outputs - 1u) * args.weight.inner_stride; }
    var sums: array<vec4f, TOKENS>;
    var squares: array<f32, TOKENS>;
    for (var first = thread * PACK; first < args.width; first += HELD * THREADS * PACK) {
        var fetched: array<array<Fetched, 4>, HELD>;
        for slot in 0..HELD {
            for r in 0..4 { fetched[slot][r] = weight_fetch_nearest(starts[r], first + slot * THREADS * PACK); }
        }
        for slot in 0..HELD {
            let column = first + slot * THREADS * PACK;
            var weights: array<Pack, 4>;
            for r in 0..4 { weights[r] = weight_unpacked(fetched[slot][r]); }
            let gains = norm_weight_pack(0u, readable(column));
            for t in 0..TOKENS {
                let values = x_pack(x_start_of(job, t), readable(column));
                var more = sums[t];
                for e in 0..PACK {
                    let value = values[e] * select(1.0, gains[e], norm_weight_given);
                    let four = vec4f(weights[0][e], weights[1][e], weights[2][e], weights[3][e]);
                    more = select(more, fma(four, vec4f(value), more), is_within(column, e));
                }
                sums[t] = select(sums[t], more, column < args.width);
                var terms: Pack;
                for e in 0..PACK { terms[e] = values[e] * values[e]; }
                squares[t] = plus_terms(squares[t], column, terms);
            }
        }
    }
    for t in 0..TOKENS { gather(job, t, 0u, 1u, sums[t], squares[t]); }
    write_outputs(job);
}

// A thread takes a block of four rows. With `offsets`, TOKENS is 1, and each token has its expert's matrix.
fn quantized(group: u32) {
    let job = job_of(group);
    var matrix = 0u;
    if offsets_given { matrix = last_starting_by(job.first_token, 1u, 0u).index; }
    if tile_of(matrix, job.runs.x) >= args.bound_tiles { return; }
    let row = min(output_at(job, thread % 4u * 4u), (args.outputs - 1u) / 4u * 4u);
    var sums: array<vec4f, TOKENS>;
    var squares: array<f32, TOKENS>;
    for (var block = thread / 4u; block < args.blocks; block += THREADS / 4u) {
        let blocks = fetch_blocks(tile_of(matrix, row), row, block);
        for half in 0..2 {
            var scales: array<Scales, 4>;
            for r in 0..4 { scales[r] = scales_of(blocks[r], half); }
            var dots: array<vec4f, TOKENS>;
            var totals: array<f32, TOKENS>;
            for eighth in 0..2 {
                let column = block * BLOCK_COLUMNS + 16u * half + 8u * eighth;
                let gains = norm_weight_get8(column);
                var values: array<mat2x4f, TOKENS>;
                for t in 0..TOKENS { values[t] = x_get8(x_start_of(job, t) + column); }
                for q in 0..2 {
                    var levels: mat4x4f;
                    for r in 0..4 { levels[r] = levels_of(blocks[r], 4u * half + 2u * eighth + q, scales[r].zero); }
                    levels = transpose(levels);
                    for t in 0..TOKENS {
                        let four = values[t][q] * select(vec4f(1.0), gains[q], norm_weight_given);
                        for e in 0..4 { dots[t] = fma(levels[e], vec4f(four[e]), dots[t]); }
                        for e in 0..4 { squares[t] = fma(values[t][q][e], values[t][q][e], squares[t]); }
                        totals[t] += four.x + four.y + four.z + four.w;
                    }
                }
            }
            let scale = vec4f(scales[0].scale, scales[1].scale, scales[2].scale, scales[3].scale);
            let least = vec4f(scales[0].least, scales[1].least, scales[2].least, scales[3].least);
            for t in 0..TOKENS {
                sums[t] = fma(dots[t], scale, sums[t]);
                if HAS_LEAST { sums[t] -= least * totals[t]; }
            }
        }
    }
    for t in 0..TOKENS { gather(job, t, thread % 4u, 4u, sums[t], squares[t]); }
    write_outputs(job);
}

// Two neighbouring outputs, with their bias.
fn product_pair(job: Job, token: u32, slot: u32) -> vec2f {
    let four = products[token * RUN / 2u + slot / 4u];
    let output = min(output_at(job, slot), args.outputs - 1u);
    return select(four.xy, four.zw, slot % 4u == 2u) + bias_get2(output, args.outputs - output);
}

// A thread takes two neighbours.
fn write_outputs(job: Job) {
    workgroupBarrier();
    let token = job.first_token + thread / RUN;
    let slot = thread % RUN * 2u;
    let output = output_at(job, slot);
    let end = select(args.outputs, args.outputs / 2u, OUTPUT == GATED);
    if thread >= TOKENS * RUN || token >= args.tokens || output >= end { return; }
    let own = product_pair(job, thread / RUN, slot);
    let other = product_pair(job, thread / RUN, slot ^ RUN);
    if OUTPUT == HEADS {
        write_head(token, args.first_output + output, own, other);
    } else {
        let values = select(own, activate2(own)[0] * other, OUTPUT == GATED);
        y_write2(token * args.y.inner_stride + output, end - output, values);
    }
}

// Turns two neighbours of a query or a key, whose pairs' other halves are `other` unless they are interleaved.
fn turn(token: u32, column: u32, own: vec2f, other: vec2f) -> vec2f {
    let in_half = select(column - args.pairs, column, column < args.pairs);
    let pairs = select(in_half + vec2u(0u, 1u), vec2u(column / 2u), args.interleaved != 0u);
    let first = rotation(token, pairs.x, rate_of(pairs.x));
    let second = rotation(token, pairs.y, rate_of(pairs.y));
    var partners = select(other, -other, column < args.pairs);
    if args.interleaved != 0u { partners = vec2f(-own.y, own.x); }
    return own * vec2f(first.x, second.x) + partners * vec2f(first.y, second.y);
}

// `y` gets the queries.
fn write_head(token: u32, output: u32, own: vec2f, other: vec2f) {
    let head = output / args.dim;
    let column = output % args.dim;
    let slot = slots_long(token);
    let is_value = head >= args.heads + args.kv_heads;
    var values = own;
    if !is_value && column < 2u * args.pairs { values = turn(token, column, own, other); }
    if head < args.heads {
        y_set2(token * args.y.middle_stride + head * args.y.inner_stride + column, 2u, values);
        return;
    }
    if !is_slot_written(slot) { return; }
    let kv_head = head - args.heads - select(0u, args.kv_heads, is_value);
    let block = slot.x / args.k_cache.middle;
    let place = slot.x - block * args.k_cache.middle;
    if is_value {
        if v_scale_given { values = exact_quotients(values, v_scale_get(kv_head)); }
        v_cache_store2(cached_row(args.v_cache, block, place, kv_head) + column, 2u, values);
    } else {
        if k_scale_given { values = exact_quotients(values, k_scale_get(kv_head)); }
        k_cache_store2(cached_row(args.k_cache, block, place, kv_head) + column, 2u, values);
    }
}

// A scale in which none of a head's squares overflows, and the inverse of its root mean square in that scale.
fn head_norm(start: u32) -> vec2f {
    var largest = sqrt(args.eps);
    for (var i = 0u; i < args.dim; i++) { largest = larger(largest, abs(h_get(start + i))); }
    let scale = 1.0 / unit_near(largest);
    var squares = 0.0;
    for (var i = 0u; i < args.dim; i++) {
        let value = opaque(h_get(start + i) * scale);
        squares = fma(value, value, squares);
    }
    return vec2f(scale, inverseSqrt(squares / f32(args.dim) + opaque(args.eps * scale) * scale));
}

// Two neighbours of a query or a key, after its norm.
fn normed_pair(values: vec2f, head: u32, column: u32, norm: vec2f) -> vec2f {
    let gains = select(k_weight_get2(column, 2u), q_weight_get2(column, 2u), head < args.heads);
    return vec2f(opaque(values.x * norm.x), opaque(values.y * norm.x)) * norm.y * gains;
}

// The heads of a product `h` that is already made. args.width does not count the gates that may follow each query.
fn split_heads(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let head = p.column / args.dim;
    let column = p.column - head * args.dim;
    let start = p.row * args.h.inner_stride + (head + select(0u, min(head, args.heads), gates_given)) * args.dim;
    var partner = column;
    if column < 2u * args.pairs && args.interleaved == 0u {
        partner = select(column - args.pairs, column + args.pairs, column < args.pairs);
    }
    var own = h_get2(start + column, 2u);
    var other = h_get2(start + partner, 2u);
    if q_weight_given && head < args.heads + args.kv_heads {
        let norm = head_norm(start);
        own = normed_pair(own, head, column, norm);
        other = normed_pair(other, head, partner, norm);
    }
    if gates_given && head < args.heads {
        gates_set2(gates_token(p.row, head) + column, 2u, h_get2(start + args.dim + column, 2u));
    }
    write_head(p.row, p.column, own, other);
}
