// Rows of a recurrent state times square weights. Mirrors src/ops/recurrent/bands.rs.
//
// A workgroup has a band of ROWS rows, and a thread four columns of one. A head's MATRICES weights are each padded with
// zeros to SIDE · SIDE, and followed by their transpose.
//
// A small state of one row has SLICES threads for each four columns.

const SIDE = 4u * QUADS;
const WEIGHT_QUADS = MATRICES * 2u * SIDE * QUADS;

// Two copies of a band, through which threads read each other's columns.
var<workgroup> band_copies: array<array<vec4f, THREADS / SLICES>, 2>;
var<workgroup> cached_weights: array<vec4f, select(1u, WEIGHT_QUADS, CACHED != 0u)>;
var<private> first_weight: u32;

fn thread_row() -> u32 { return thread / QUADS; }
fn thread_column() -> u32 { return thread / SLICES % QUADS * 4u; }

fn stored_weights(quad: u32) -> vec4f { return weights_get4(first_weight + 4u * quad, 4u); }

// They are ready after the next `publish`.
fn choose_weights(head: u32) {
    first_weight = head * WEIGHT_QUADS * 4u;
    if CACHED != 0u {
        for quad in strided(WEIGHT_QUADS) { cached_weights[quad] = stored_weights(quad); }
    }
}

fn weights_at(quad: u32) -> vec4f {
    if CACHED != 0u { return cached_weights[quad]; }
    return stored_weights(quad);
}

fn set_copy(copy: u32, values: vec4f) {
    if thread % SLICES == 0u { band_copies[copy][thread / SLICES] = values; }
}

fn publish(copy: u32, values: vec4f) {
    workgroupBarrier();
    set_copy(copy, values);
    workgroupBarrier();
}

// This thread's columns of a published band times a weight, or with `transposed` of 1 its transpose.
fn times(copy: u32, matrix: u32, transposed: u32) -> vec4f {
    var sums = vec4f();
    var at = (2u * matrix + transposed) * SIDE * QUADS + thread % QUADS;
    for (var quad = 0u; quad < QUADS; quad++) {
        let h = band_copies[copy][thread_row() * QUADS + quad];
        sums += h.x * weights_at(at) + h.y * weights_at(at + QUADS) + h.z * weights_at(at + 2u * QUADS)
            + h.w * weights_at(at + 3u * QUADS);
        at += 4u * QUADS;
    }
    return sums;
}

fn tanh4(x: vec4f) -> vec4f {
    return vec4f(hyperbolic_tangent(x.x), hyperbolic_tangent(x.y), hyperbolic_tangent(x.z), hyperbolic_tangent(x.w));
}

// The values, and then the slopes.
fn sigmoid4(x: vec4f) -> mat2x4f { return transpose(mat4x2f(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w))); }
