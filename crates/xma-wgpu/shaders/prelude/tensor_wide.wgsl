// The tensor NAME in packs of eight, where its rows are made of whole, aligned units of 16 bytes.

// Most tensors have their rows on one axis, and need no division.
fn NAME_start(row: u32) -> u32 {
    if row < args.NAME.inner { return row * args.NAME.inner_stride; }
    return NAME_row(row);
}

// The unit that holds an element. An absent tensor has a SIZE of 0.
fn NAME_unit_of(index: u32) -> u32 { return (args.NAME.offset + index) / (16u / max(SIZE, 1u)); }
fn NAME_unit_at(unit: u32) -> vec4u { return BUFFER_unit(unit); }
fn NAME_unit(index: u32) -> vec4u { return BUFFER_unit(NAME_unit_of(index)); }
fn NAME_set_unit(index: u32, bits: vec4u) { BUFFER_set_unit(NAME_unit_of(index), bits); }

fn NAME_fetch_pack(index: u32) -> Fetched {
    var bits = Fetched(NAME_unit(index), vec4u());
    if SIZE == 4u { bits.high = NAME_unit(index + 4u); }
    return bits;
}

fn NAME_fetch_nearest(start: u32, column: u32) -> Fetched { return NAME_fetch_pack(start + readable(column)); }

fn NAME_quads(bits: Fetched) -> mat2x4f {
    if SIZE == 4u { return mat2x4f(NAME_quad(bits.low, 0u), NAME_quad(bits.high, 4u)); }
    return mat2x4f(NAME_quad(bits.low, 0u), NAME_quad(bits.low, 4u));
}

fn NAME_unpacked(bits: Fetched) -> Pack {
    let both = NAME_quads(bits);
    return Pack(both[0].x, both[0].y, both[0].z, both[0].w, both[1].x, both[1].y, both[1].z, both[1].w);
}

fn NAME_whole_pack(index: u32) -> Pack { return NAME_unpacked(NAME_fetch_pack(index)); }
fn NAME_fetch8(index: u32, left: u32) -> Fetched { return NAME_fetch_pack(index); }
fn NAME_get8(index: u32) -> mat2x4f { return NAME_quads(NAME_fetch_pack(index)); }

fn NAME_set_whole_pack(index: u32, values: Pack) {
    let low = vec4f(values[0], values[1], values[2], values[3]);
    NAME_set8(index, 8u, mat2x4f(low, vec4f(values[4], values[5], values[6], values[7])));
}

fn NAME_set8(index: u32, left: u32, values: mat2x4f) {
    if SIZE == 4u {
        NAME_set_unit(index, bitcast<vec4u>(values[0]));
        NAME_set_unit(index + 4u, bitcast<vec4u>(values[1]));
    } else {
        NAME_set_unit(index, vec4u(narrow4(values[0], IS_BF16), narrow4(values[1], IS_BF16)));
    }
}

fn NAME_pack(start: u32, column: u32) -> Pack { return NAME_whole_pack(start + column); }
fn NAME_set_pack(start: u32, column: u32, values: Pack) { NAME_set_whole_pack(start + column, values); }

// Four neighbours, for NAME_quad to finish. Nothing waits for the load until then.
fn NAME_fetch(index: u32, stride: u32, left: u32) -> vec4u { return NAME_unit(index); }

// `place` is the first one's column.
fn NAME_quad(fetched: vec4u, place: u32) -> vec4f {
    if SIZE == 4u { return bitcast<vec4f>(fetched); }
    return widen4(select(fetched.xy, fetched.zw, place % 8u == 4u), IS_BF16);
}

// Four neighbours, of f32.
fn NAME_set_quad(index: u32, left: u32, values: vec4f) { NAME_set_unit(index, bitcast<vec4u>(values)); }
