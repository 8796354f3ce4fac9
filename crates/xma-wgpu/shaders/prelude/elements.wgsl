// Where a tensor's elements are, and how 16-bit ones are packed in words. No kernel needs the f16 extension.

// Three axes, of which the outer one needs no size. `readers` heads share each entry of the inner one.
struct Place {
    offset: u32, format: u32, inner: u32, middle: u32,
    inner_stride: u32, middle_stride: u32, outer_stride: u32, readers: u32,
}

// The format is the bytes of an element, and 16 more for bf16.
fn size_of(place: Place) -> u32 { return place.format % 16u; }
fn is_bf16(place: Place) -> bool { return place.format > 16u; }

// An index that is negative or too large for any tensor.
const OUT_OF_RANGE = 0xffffffffu;

fn row_start(place: Place, row: u32) -> u32 {
    let rest = row / place.inner;
    return row % place.inner * place.inner_stride + rest % place.middle * place.middle_stride
        + rest / place.middle * place.outer_stride;
}

// Of the low 16 bits.
fn widen(bits: u32, is_bfloat: bool) -> f32 {
    return select(unpack2x16float(bits).x, bitcast<f32>(bits << 16u), is_bfloat);
}

// To nearest, ties to even. pack2x16float promises neither that nor infinities.
fn narrow(value: f32, is_bfloat: bool) -> u32 {
    let bits = bitcast<u32>(value);
    let size = bits & 0x7fffffffu;
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let subnormal = bitcast<u32>(bitcast<f32>(size) + 0.5) - 0x3f000000u;
    let as_f16 = select(normal, subnormal, size < 0x38800000u);
    let as_bf16 = (size + 0x7fffu + ((size >> 16u) & 1u)) >> 16u;
    return select(select(as_f16, as_bf16, is_bfloat), 0x7fffu, is_nan(value)) | ((bits >> 16u) & 0x8000u);
}

fn widen4(words: vec2u, is_bfloat: bool) -> vec4f {
    if is_bfloat { return bitcast<vec4f>(vec4u(words << vec2u(16u), words & vec2u(0xffff0000u)).xzyw); }
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

// As `narrow`, and in fewer steps for bf16.
fn narrow4(values: vec4f, is_bfloat: bool) -> vec2u {
    if is_bfloat {
        let bits = bitcast<vec4u>(values);
        let nearest = bits + 0x7fffu + ((bits >> vec4u(16u)) & vec4u(1u));
        let rounded = select(nearest, vec4u(0x7fff0000u), bits + bits > vec4u(0xff000000u));
        return (rounded.xz >> vec2u(16u)) | (rounded.yw & vec2u(0xffff0000u));
    }
    return vec2u(
        narrow(values.x, false) | (narrow(values.y, false) << 16u),
        narrow(values.z, false) | (narrow(values.w, false) << 16u),
    );
}

fn first_of(values: vec4f, count: u32) -> vec4f {
    return select(vec4f(), values, vec4u(0u, 1u, 2u, 3u) < vec4u(count));
}

fn absent_load(word: u32) -> u32 { return 0u; }
fn absent_store(word: u32, bits: u32) {}
fn absent_merge(word: u32, bits: u32, mask: u32) {}
fn absent_unit(unit: u32) -> vec4u { return vec4u(); }
fn absent_set_unit(unit: u32, bits: vec4u) {}
fn absent_max(word: u32, bits: u32) {}

const LARGEST_F8 = 448.0;

// Of the low 8 bits, as E4M3.
fn widen_f8(bits: u32) -> f32 {
    let size = bits & 0x7fu;
    let magnitude = select(bitcast<f32>((size + (120u << 3u)) << 20u), f32(size) * 0x1p-9f, size < 8u);
    return select(bitcast<f32>(bitcast<u32>(magnitude) | ((bits & 0x80u) << 24u)), not_a_number(), size == 0x7fu);
}

// To nearest, ties to even. Magnitudes past the largest become it.
fn narrow_f8(value: f32) -> u32 {
    let size = min(bitcast<u32>(value) & 0x7fffffffu, bitcast<u32>(f32(LARGEST_F8)));
    let normal = ((size + 0x7ffffu + ((size >> 20u) & 1u)) >> 20u) - (120u << 3u);
    let subnormal = u32(round(bitcast<f32>(size) * 512.0));
    let minus = (bitcast<u32>(value) >> 24u) & 0x80u;
    return select(select(normal, subnormal, size < 0x3c800000u) | minus, 0x7fu, is_nan(value));
}

fn columns_left(column: u32, width: u32) -> u32 { return max(column, width) - column; }
