// What a kernel can do with the tensor NAME, whose elements have SIZE bytes and lie in BUFFER. An index counts elements
// from the tensor's first, and `left` is how many of its row remain from there.

// SIZE is a constant only where the tensor is written, so that one kernel reads every dtype.

const NAME_given = GIVEN;

fn NAME_row(row: u32) -> u32 { return row_start(args.NAME, row); }

// `token` counts from the start of the whole batch.
fn NAME_token(token: u32, head: u32) -> u32 { return row_start(args.NAME, token * args.NAME.inner + head / args.NAME.readers); }

// An element of up to a word, in the low bits.
fn NAME_bits(index: u32) -> u32 {
    let at = args.NAME.offset + index;
    return BUFFER_load(at >> (2u - SIZE / 2u)) >> (at * SIZE % 4u * 8u);
}

fn NAME_set_bits(index: u32, bits: u32) {
    let at = args.NAME.offset + index;
    if SIZE >= 4u {
        BUFFER_store(at, bits);
    } else {
        let shift = at * SIZE % 4u * 8u;
        BUFFER_merge(at * SIZE / 4u, bits << shift, select(0xffu, 0xffffu, SIZE == 2u) << shift);
    }
}

fn NAME_get(index: u32) -> f32 {
    let bits = NAME_bits(index);
    return select(bitcast<f32>(bits), widen(bits, is_bf16(args.NAME)), SIZE == 2u);
}

fn NAME_set(index: u32, value: f32) {
    if SIZE == 2u { NAME_set_bits(index, narrow(value, is_bf16(args.NAME))); } else { NAME_set_bits(index, bitcast<u32>(value)); }
}

// Past the end of the row, the first element comes again.
fn NAME_get2(index: u32, left: u32) -> vec2f { return vec2f(NAME_get(index), NAME_get(index + u32(left > 1u))); }

fn NAME_set2(index: u32, left: u32, values: vec2f) {
    var bits = bitcast<vec2u>(values);
    if SIZE == 2u {
        bits = vec2u(narrow(values.x, is_bf16(args.NAME)), narrow(values.y, is_bf16(args.NAME)));
        let at = args.NAME.offset + index;
        if left > 1u && at % 2u == 0u {
            BUFFER_store(at / 2u, bits.x | (bits.y << 16u));
            return;
        }
    }
    NAME_set_bits(index, bits.x);
    if left > 1u { NAME_set_bits(index + 1u, bits.y); }
}

// Sets, or adds under `args.add`.
fn NAME_write2(index: u32, left: u32, values: vec2f) {
    var sums = values;
    if args.add != 0u { sums += NAME_get2(index, left); }
    NAME_set2(index, left, sums);
}

// Zeros past the end of the row.
fn NAME_get4(index: u32, left: u32) -> vec4f {
    if left == 0u { return vec4f(); }
    let at = index + min(vec3u(1u, 2u, 3u), vec3u(left - 1u));
    return first_of(vec4f(NAME_get(index), NAME_get(at.x), NAME_get(at.y), NAME_get(at.z)), left);
}

fn NAME_set4(index: u32, left: u32, values: vec4f) {
    if left > 0u { NAME_set2(index, left, values.xy); }
    if left > 2u { NAME_set2(index + 2u, left - 2u, values.zw); }
}

// For a cache, which may be in FP8.
fn NAME_stored4(index: u32, left: u32) -> vec4f {
    if SIZE != 1u { return NAME_get4(index, left); }
    let at = index + min(vec3u(1u, 2u, 3u), vec3u(left - 1u));
    return first_of(vec4f(widen_f8(NAME_bits(index)), widen_f8(NAME_bits(at.x)), widen_f8(NAME_bits(at.y)), widen_f8(NAME_bits(at.z))), left);
}

fn NAME_store2(index: u32, left: u32, values: vec2f) {
    if SIZE != 1u {
        NAME_set2(index, left, values);
        return;
    }
    NAME_set_bits(index, narrow_f8(values.x));
    if left > 1u { NAME_set_bits(index + 1u, narrow_f8(values.y)); }
}

// An i32 or an i64, as the two words of an i64.
fn NAME_long(index: u32) -> vec2u {
    let at = args.NAME.offset + index;
    if SIZE == 8u { return vec2u(BUFFER_load(2u * at), BUFFER_load(2u * at + 1u)); }
    let low = BUFFER_load(at);
    return vec2u(low, 0u - (low >> 31u));
}

fn NAME_index(index: u32) -> u32 {
    let words = NAME_long(index);
    return select(OUT_OF_RANGE, words.x, words.y == 0u);
}

// Adds to the low word of an i32 or an i64.
fn NAME_increase(index: u32, count: u32) { BUFFER_add((args.NAME.offset + index) * (SIZE / 4u), count); }

fn NAME_raise(word: u32, code: u32) { BUFFER_max(word, code); }
