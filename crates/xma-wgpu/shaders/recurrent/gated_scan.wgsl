// The gated scans a token at a time, on prelude/strips.wgsl; xma-gpu's kernels/gated/scan.cuh has the formulas.
//
// `q` and `k` are f32 and already normalised, and every token has a `decay` and a `beta`. `x` is v or dy. A state's
// rows are the key's channels, or with BY_KEYS the value's.

// The vectors along the key, and along the value.
const Q = 0u;
const K = 1u;
const DECAY = 2u;
const X = 0u;
const Z = 1u;
const DW = 2u;
// Further vectors along the columns: after those of the value, or of the key.
const BETA = select(1u + IS_REVERSE, 3u, BY_KEYS != 0u);
const DG = 4u;
const DK = 5u;

// Where the sequence starts in x, and in q and k.
var<private> x_first: u32;
var<private> key_first: u32;

fn step_of(turn: u32) -> u32 { return select(turn, strip.s.length - 1u - turn, IS_REVERSE != 0u); }
// A token's head among those of the contiguous tensors.
fn entry_of(turn: u32) -> u32 { return (strip.s.start + step_of(turn)) * args.heads + strip.head; }

// All but x are f32.
fn along_key(vector: u32, turn: u32, channel: u32) -> vec4u {
    let at = key_first + step_of(turn) * args.key_heads * args.key + channel;
    let left = args.key - channel;
    if vector == Q { return q_fetch(at, 1u, left); }
    if vector == K { return k_fetch(at, 1u, left); }
    if vector == DG { return dg_fetch(entry_of(turn) * args.key + channel, 1u, left); }
    if vector == DK { return dk_fetch(entry_of(turn) * args.key + channel, 1u, left); }
    if IS_PER_CHANNEL != 0u { return decay_fetch(entry_of(turn) * args.key + channel, 1u, left); }
    return vec4u(decay_bits(entry_of(turn)));
}

fn along_value(vector: u32, turn: u32, channel: u32) -> vec4u {
    let left = args.value - channel;
    if vector == X { return x_fetch(x_first + step_of(turn) * args.x.middle_stride + channel, 1u, left); }
    if vector == Z { return z_fetch(entry_of(turn) * args.value + channel, 1u, left); }
    return dw_fetch(entry_of(turn) * args.value + channel, 1u, left);
}

fn fetch_rows(vector: u32, turn: u32, row: u32) -> vec4u {
    if BY_KEYS != 0u { return along_value(vector, turn, row); }
    return along_key(vector, turn, row);
}

fn fetch_columns(vector: u32, turn: u32, column: u32) -> vec4u {
    if vector == BETA { return vec4u(beta_bits(entry_of(turn))); }
    if BY_KEYS != 0u { return along_key(vector, turn, column); }
    return along_value(vector, turn, column);
}

fn rows_from(vector: u32, bits: vec4u, row: u32) -> vec4f {
    return select(bitcast<vec4f>(bits), x_quad(bits, row), BY_KEYS != 0u && vector == X);
}

fn columns_from(vector: u32, bits: vec4u, column: u32) -> vec4f {
    return select(bitcast<vec4f>(bits), x_quad(bits, column), BY_KEYS == 0u && vector == X);
}

fn store_results(turn: u32, column: u32, results: array<vec4f, 3>) {
    let at = entry_of(turn) * args.width + column;
    let left = args.width - column;
    if BY_KEYS == 0u {
        if out_given { out_set4(out_token(strip.s.start + step_of(turn), strip.head) + column, left, results[0]); }
        kept_set4(at, left, results[1]);
    } else {
        dk_set4(at, left, results[0]);
        dg_set4(at, left, results[1]);
        if IS_REVERSE == 0u { dq_set4(at, left, results[2]); }
    }
}

fn begin_scan(group: u32) -> bool {
    if !begin_strip(group) { return false; }
    x_first = x_token(strip.s.start, strip.head);
    key_first = (strip.s.start * args.key_heads + strip.head / (args.heads / args.key_heads)) * args.key;
    return true;
}

// Sets `out` to y, and `kept` to the residuals. Either may be absent.
fn forward(group: u32) {
    if !begin_scan(group) { return; }
    let skip = skips_from(strip_column());
    for turn in turns() {
        let v = columns_at(X, turn);
        var keys: array<vec4f, HELD>;
        var recalled = vec4f();
        for b in 0..HELD {
            keys[b] = rows_at(K, turn, b);
            state_blocks[b] = scaled_lines(state_blocks[b], rows_at(DECAY, turn, b));
            recalled = plus_product(recalled, state_blocks[b], keys[b]);
        }
        var residual = v;
        if IS_DELTA != 0u { residual -= sum_slices(recalled); }
        let written = columns_at(BETA, turn) * residual;
        var y = vec4f();
        for b in 0..HELD {
            state_blocks[b] = plus_outer(state_blocks[b], keys[b], written);
            y = plus_product(y, state_blocks[b], rows_at(Q, turn, b));
        }
        if out_given { set_result(0u, turn, args.scale * sum_slices(y) + select(vec4f(), skip * v, skip_given)); }
        set_result(1u, turn, residual);
    }
    end_strip();
}

// Sets `out` to dv, and `kept` to dw. Adds to `skip_terms`.
fn reverse(group: u32) {
    if !begin_scan(group) { return; }
    let skip = skips_from(strip_column());
    var dskip = vec4f();
    for turn in turns() {
        let dy = columns_at(X, turn);
        var keys: array<vec4f, HELD>;
        var gradient = vec4f();
        for b in 0..HELD {
            keys[b] = rows_at(K, turn, b);
            state_blocks[b] = plus_outer(state_blocks[b], rows_at(Q, turn, b), args.scale * dy);
            gradient = plus_product(gradient, state_blocks[b], keys[b]);
        }
        gradient = sum_slices(gradient);
        let dv = columns_at(BETA, turn) * gradient;
        for b in 0..HELD {
            if IS_DELTA != 0u { state_blocks[b] = plus_outer(state_blocks[b], keys[b], -dv); }
            state_blocks[b] = scaled_lines(state_blocks[b], rows_at(DECAY, turn, b));
        }
        set_result(0u, turn, dv + select(vec4f(), skip * dy, skip_given));
        set_result(1u, turn, gradient);
        dskip += dy * columns_at(Z, turn);
    }
    end_strip();
    let at = strip.state * args.value + strip_column();
    let left = select(0u, columns_left(strip_column(), args.value), own_slice() == 0u);
    skip_terms_set4(at, left, skip_terms_get4(at, left) + dskip);
}

// Where a line of a block is kept after the last token of a span, and how many elements it has.
fn checkpoint_of(step: u32, block: u32, line: u32) -> vec2u {
    let span = strip.s.start / SPAN + strip.s.index + step / SPAN;
    let row = held_row(block) + line;
    let at = ((span * args.heads + strip.head) * args.value + row) * args.key + strip_column();
    return vec2u(at, select(0u, columns_left(strip_column(), args.key), row < args.value));
}

fn ends_span(step: u32) -> bool {
    return checkpoints_given && ((step + 1u) % SPAN == 0u || step + 1u == strip.s.length);
}

fn scaled_columns(block: mat4x4f, factors: vec4f) -> mat4x4f {
    return mat4x4f(block[0] * factors, block[1] * factors, block[2] * factors, block[3] * factors);
}

// Goes forward with the state, and sets each head's `dq`, and the parts of `dk` and `dg` that come from reading it.
fn keys_forward(group: u32) {
    if !begin_scan(group) { return; }
    for turn in turns() {
        let beta = columns_at(BETA, turn);
        let key = beta * columns_at(K, turn);
        let factors = columns_at(DECAY, turn);
        // The products of the state with dy and with dw, and of z with dy.
        var read = vec4f();
        var erased = vec4f();
        var direct = 0.0;
        for b in 0..HELD {
            let dy = rows_at(X, turn, b);
            let z = rows_at(Z, turn, b);
            state_blocks[b] = scaled_columns(state_blocks[b], factors);
            read = plus_product(read, state_blocks[b], dy);
            if IS_DELTA != 0u { erased = plus_product(erased, state_blocks[b], rows_at(DW, turn, b)); }
            direct += dot(z, dy);
            state_blocks[b] = plus_outer(state_blocks[b], z, key);
        }
        if ends_span(turn.index) {
            for b in 0..HELD {
                for i in 0..4 {
                    let place = checkpoint_of(turn.index, b, i);
                    checkpoints_set4(place.x, place.y, state_blocks[b][i]);
                }
            }
        }
        read = sum_slices(read);
        if IS_DELTA != 0u { erased = sum_slices(erased); }
        set_result(0u, turn, -beta * erased);
        set_result(1u, turn, args.scale * columns_at(Q, turn) * read - key * erased);
        set_result(2u, turn, args.scale * (read + key * sum_slices(vec4f(direct)).x));
    }
    end_strip();
}

// Goes back with the state's gradient, and completes `dk` and `dg`.
//
// dg[t] = dg[t + 1] + what token t reads − what it writes for later tokens. Rounding would build up along that sum, so
// at the end of each span it starts afresh from state · dstate.
fn keys_reverse(group: u32) {
    if !begin_scan(group) { return; }
    var dg = vec4f();
    if args.first_step > 0u { dg = dg_load4(entry_of(args.first_step - 1u) * args.key, strip_column(), args.key); }
    for turn in turns() {
        let step = step_of(turn.index);
        if ends_span(step) {
            var terms = vec4f();
            for b in 0..HELD {
                for i in 0..4 {
                    let place = checkpoint_of(step, b, i);
                    terms += state_blocks[b][i] * checkpoints_get4(place.x, place.y);
                }
            }
            dg = sum_slices(terms);
        }
        let beta = columns_at(BETA, turn);
        let key = beta * columns_at(K, turn);
        let query = args.scale * columns_at(Q, turn);
        let factors = columns_at(DECAY, turn);
        // The products of the state's gradient with z, and of z with dy.
        var written = vec4f();
        var direct = 0.0;
        for b in 0..HELD {
            let dy = rows_at(X, turn, b);
            let z = rows_at(Z, turn, b);
            written = plus_product(written, state_blocks[b], z);
            direct += dot(z, dy);
            state_blocks[b] = plus_outer(state_blocks[b], dy, query);
            if IS_DELTA != 0u { state_blocks[b] = plus_outer(state_blocks[b], rows_at(DW, turn, b), -key); }
            state_blocks[b] = scaled_columns(state_blocks[b], factors);
        }
        written = sum_slices(written);
        dg = select(dg + (columns_at(DG, turn) - key * written), vec4f(), step == 0u && args.has_state == 0u);
        set_result(0u, turn, columns_at(DK, turn) + beta * (written + query * sum_slices(vec4f(direct)).x));
        set_result(1u, turn, dg);
    }
    end_strip();
}
