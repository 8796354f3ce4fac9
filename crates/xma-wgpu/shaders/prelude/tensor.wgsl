// What a kernel can do with the tensor NAME, whose elements have SIZE bytes and lie in BUFFER. An index counts elements
// from the tensor's first, and `left` is how many of its row remain from there.

// SIZE, and IS_BF16 for whether it is bf16, are constants where the launch is tuned for it. Otherwise only the SIZE of
// what is written is, so that one kernel reads every dtype.

const NAME_given = GIVEN;

fn NAME_row(row: u32) -> u32 { return row_start(args.NAME, row); }

// `token` counts from the start of the whole batch.
fn NAME_token(token: u32, head: u32) -> u32 {
    return row_start(args.NAME, token * args.NAME.inner + head / args.NAME.readers);
}

// The word that holds an element. Nothing waits for the load until it is used.
fn NAME_word(index: u32) -> u32 { return BUFFER_load((args.NAME.offset + index) >> (2u - min(SIZE, 4u) / 2u)); }
fn NAME_bits_in(word: u32, index: u32) -> u32 { return word >> ((args.NAME.offset + index) * SIZE % 4u * 8u); }

// An element of up to a word, in the low bits.
fn NAME_bits(index: u32) -> u32 { return NAME_bits_in(NAME_word(index), index); }

fn NAME_set_bits(index: u32, bits: u32) {
    let at = args.NAME.offset + index;
    if SIZE >= 4u {
        BUFFER_store(at, bits);
    } else {
        let shift = at * SIZE % 4u * 8u;
        BUFFER_merge(at * SIZE / 4u, bits << shift, select(0xffu, 0xffffu, SIZE == 2u) << shift);
    }
}

fn NAME_value_in(word: u32, index: u32) -> f32 {
    let bits = NAME_bits_in(word, index);
    return select(bitcast<f32>(bits), widen(bits, IS_BF16), SIZE == 2u);
}

fn NAME_get(index: u32) -> f32 { return NAME_value_in(NAME_word(index), index); }

fn NAME_set(index: u32, value: f32) {
    if SIZE == 2u {
        NAME_set_bits(index, narrow(value, IS_BF16));
    } else {
        NAME_set_bits(index, bitcast<u32>(value));
    }
}

// Past the end of the row, the first element comes again.
fn NAME_get2(index: u32, left: u32) -> vec2f { return vec2f(NAME_get(index), NAME_get(index + u32(left > 1u))); }

// `count` elements of 16 bits, one at a time.
fn NAME_set_halves(index: u32, count: u32, words: vec2u) {
    for (var i = 0u; i < count; i++) { NAME_set_bits(index + i, select(words.x, words.y, i > 1u) >> (i % 2u * 16u)); }
}

fn NAME_set2(index: u32, left: u32, values: vec2f) {
    let at = args.NAME.offset + index;
    if SIZE == 2u {
        let word = narrow(values.x, IS_BF16) | (narrow(values.y, IS_BF16) << 16u);
        if left > 1u && at % 2u == 0u {
            BUFFER_store(at / 2u, word);
        } else {
            NAME_set_halves(index, min(left, 2u), vec2u(word));
        }
        return;
    }
    BUFFER_store(at, bitcast<u32>(values.x));
    if left > 1u { BUFFER_store(at + 1u, bitcast<u32>(values.y)); }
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

// Four elements of a row of `width`, with zeros past its end. It has no branch, so that loads are in flight together.
fn NAME_load4(start: u32, column: u32, width: u32) -> vec4f {
    let nearest = min(column, (width - 1u) / 4u * 4u);
    return first_of(NAME_quad(NAME_fetch(start + nearest, 1u, width - nearest), nearest), columns_left(column, width));
}

fn NAME_set4(index: u32, left: u32, values: vec4f) {
    let at = args.NAME.offset + index;
    if SIZE != 2u {
        for i in 0..4 {
            if i < left { BUFFER_store(at + i, bitcast<u32>(values[i])); }
        }
        return;
    }
    let words = narrow4(values, IS_BF16);
    if left < 4u || at % 2u == 1u {
        NAME_set_halves(index, min(left, 4u), words);
        return;
    }
    BUFFER_store(at / 2u, words.x);
    BUFFER_store(at / 2u + 1u, words.y);
}

// For a cache, which may be in FP8.
fn NAME_stored4(index: u32, left: u32) -> vec4f {
    if SIZE != 1u { return NAME_get4(index, left); }
    let at = index + min(vec3u(1u, 2u, 3u), vec3u(left - 1u));
    let bits = vec4u(NAME_bits(index), NAME_bits(at.x), NAME_bits(at.y), NAME_bits(at.z));
    return first_of(vec4f(widen_f8(bits.x), widen_f8(bits.y), widen_f8(bits.z), widen_f8(bits.w)), left);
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
fn NAME_mark(word: u32) { BUFFER_store(word, 1u); }
