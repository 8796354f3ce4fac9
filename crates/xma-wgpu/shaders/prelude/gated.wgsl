// What the gated scans' kernels share: the skip, the chunks and their records. Mirrors gated_scan/chunked.rs.

fn skips_from(column: u32) -> vec4f {
    let columns = min(column + vec4u(0u, 1u, 2u, 3u), vec4u(args.value - 1u));
    let at = strip.head * args.skip_width + columns / (args.value / args.skip_width);
    return vec4f(skip_get(at.x), skip_get(at.y), skip_get(at.z), skip_get(at.w));
}

// Near 1, an approximate exp would be a bias that a slow gate repeats thousands of times.
fn decay_of(g: f32) -> f32 {
    let series = 1.0 + g * (1.0 + g * (0.5 + g * (1.0 / 6.0 + g * (1.0 / 24.0))));
    return select(exponential(g), series, is_finite(g) && abs(g) < 0.0625);
}

fn decays_of(g: vec4f) -> vec4f { return vec4f(decay_of(g.x), decay_of(g.y), decay_of(g.z), decay_of(g.w)); }

// Chunks start afresh in each sequence. Packed ones are numbered with gaps, which needs no pass over the offsets.
fn chunks_before(s: Sequence, size: u32) -> u32 {
    return select(s.index * ((args.longest + size - 1u) / size), s.start / size + s.index, args.is_packed != 0u);
}

// Sets the strip's sequence, and returns the chunk's first step. That is past the end if the chunk is a gap.
fn find_chunk(chunk: u32, size: u32) -> u32 {
    if args.is_packed != 0u {
        strip.s = last_starting_by(chunk, size, 1u);
    } else {
        strip.s = sequence_at(chunk / ((args.longest + size - 1u) / size));
    }
    return (chunk - chunks_before(strip.s, size)) * size;
}

// Of the strip's head, among those of all the chunks.
fn chunk_entry(step: u32, size: u32) -> u32 {
    return (chunks_before(strip.s, size) + step / size) * args.heads + strip.head;
}

// The first step of the chunk that a scan takes after `turn` steps.
fn first_step_at(turn: u32, size: u32) -> u32 {
    return select(turn, (strip.s.length - 1u) / size * size - turn, IS_REVERSE != 0u);
}

// A head's record of a chunk has each token's factors, and then these triangles. D is the decay from one token to a
// later one, and L = strict_lower(D ∘ k kᵀ), or 0 without the delta rule.
//
//   SCORES           scale · lower(D ∘ q kᵀ) (I + beta L)⁻¹, and times beta if it is for the outputs
//   SOLVER           (I + L beta)⁻¹
//   REVERSE_SOLVER   (I + beta L)⁻¹, in backward
//
// The scores are solved before they are rounded, since with nearly parallel keys that cancels most of each.
// With a decay for each channel, D is inside the products, and the record ends with each channel's total decay.
const SCORES = 0u;
const SOLVER = 1u;
const REVERSE_SOLVER = 2u;

// `log_decay` is summed from the chunk's start. `query` and `key` bring those to unit length.
struct Factors { log_decay: f32, beta: f32, query: f32, key: f32 }

fn record_start(record: u32) -> u32 { return 4u * record * args.record_units; }
fn factors_start(record: u32, step: u32) -> u32 { return record_start(record) + 4u * step; }
fn triangle_start(record: u32, which: u32) -> u32 { return factors_start(record, CHUNK + which * TRIANGLE_UNITS); }

fn factors_of(bits: vec4u) -> Factors {
    let all = bitcast<vec4f>(bits);
    return Factors(all.x, all.y, all.z, all.w);
}

// Of eight columns of a rounded state, which lie as the lanes of a subgroup write and read them.
fn kept_state_at(record: u32, row: u32, column: u32) -> u32 {
    return (record * args.value + column) * args.key + 8u * row;
}

// One for each eight of a lane's values, which are in one row.
alias LaneFactors = array<f32, LANE_UNITS>;

fn scaled_lanes(own: LaneValues, factors: LaneFactors) -> LaneValues {
    var scaled: LaneValues;
    for q in 0..QUADS { scaled[q] = own[q] * factors[q / 2u]; }
    return scaled;
}

fn lane_sums(first: LaneValues, sign: f32, second: LaneValues) -> LaneValues {
    var sums: LaneValues;
    for q in 0..QUADS { sums[q] = first[q] + sign * second[q]; }
    return sums;
}
