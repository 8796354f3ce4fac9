// The tensor NAME in packs of two, at any offset and width.

fn NAME_start(row: u32) -> u32 { return NAME_row(row); }

// A unit is one element's bits.
fn NAME_unit(index: u32) -> vec4u { return vec4u(NAME_bits(index)); }
fn NAME_set_unit(index: u32, bits: vec4u) { NAME_set_bits(index, bits.x); }

fn NAME_whole_pack(index: u32) -> Pack { return Pack(NAME_get(index), NAME_get(index + 1u)); }
fn NAME_set_whole_pack(index: u32, values: Pack) { NAME_set2(index, 2u, vec2f(values[0], values[1])); }

// A row of args.width may end within the pack.
fn NAME_pack(start: u32, column: u32) -> Pack {
    let values = NAME_get2(start + column, args.width - column);
    return Pack(values.x, values.y);
}

fn NAME_set_pack(start: u32, column: u32, values: Pack) {
    NAME_set2(start + column, args.width - column, vec2f(values[0], values[1]));
}

// Four elements, of which `left` exist, for NAME_quad to finish.
fn NAME_fetch(index: u32, stride: u32, left: u32) -> vec4u {
    let at = index + min(vec3u(1u, 2u, 3u), vec3u(left - 1u)) * stride;
    return bitcast<vec4u>(vec4f(NAME_get(index), NAME_get(at.x), NAME_get(at.y), NAME_get(at.z)));
}

fn NAME_quad(fetched: vec4u, place: u32) -> vec4f { return bitcast<vec4f>(fetched); }
fn NAME_set_quad(index: u32, left: u32, values: vec4f) { NAME_set4(index, left, values); }

// The row's last element stands in for those outside it.
fn NAME_fetch_nearest(start: u32, column: u32) -> Fetched {
    let at = start + min(column + vec2u(0u, 1u), vec2u(args.width - 1u));
    let bits = vec2u(NAME_bits(at.x), NAME_bits(at.y));
    return Fetched(vec4u(select(bits.x, (bits.x & 0xffffu) | (bits.y << 16u), SIZE == 2u), bits.y, 0u, 0u), vec4u());
}

fn NAME_unpacked(bits: Fetched) -> Pack {
    let values = select(bitcast<vec2f>(bits.low.xy), widen4(bits.low.xy, IS_BF16).xy, SIZE == 2u);
    return Pack(values.x, values.y);
}

// Eight elements, of which `left` exist.
fn NAME_set8(index: u32, left: u32, values: mat2x4f) {
    NAME_set4(index, left, values[0]);
    if left > 4u { NAME_set4(index + 4u, left - 4u, values[1]); }
}

fn NAME_fetch8(index: u32, left: u32) -> Fetched {
    var high = vec4f();
    if left > 4u { high = NAME_stored4(index + 4u, left - 4u); }
    return Fetched(bitcast<vec4u>(NAME_stored4(index, left)), bitcast<vec4u>(high));
}

fn NAME_quads(bits: Fetched) -> mat2x4f { return mat2x4f(bitcast<vec4f>(bits.low), bitcast<vec4f>(bits.high)); }
fn NAME_get8(index: u32) -> mat2x4f { return NAME_quads(NAME_fetch8(index, 8u)); }
