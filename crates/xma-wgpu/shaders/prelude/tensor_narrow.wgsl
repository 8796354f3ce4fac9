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

fn NAME_set_pack(start: u32, column: u32, values: Pack) { NAME_set2(start + column, args.width - column, vec2f(values[0], values[1])); }

// Four elements, of which `left` exist, for NAME_quad to finish.
fn NAME_fetch(index: u32, stride: u32, left: u32) -> vec4u {
    let at = index + min(vec3u(1u, 2u, 3u), vec3u(left - 1u)) * stride;
    return bitcast<vec4u>(vec4f(NAME_get(index), NAME_get(at.x), NAME_get(at.y), NAME_get(at.z)));
}

fn NAME_quad(fetched: vec4u, place: u32) -> vec4f { return bitcast<vec4f>(fetched); }

fn NAME_set_first(start: u32, value: f32) { NAME_set(start, value); }
