// WGSL lets a compiler assume that there is no NaN or infinity, and refuses them as constants. So they are made and
// recognised by their bits, and the built-in functions are kept to the ranges where every platform agrees.

const LARGEST = 0x1.fffffep127f;

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }
fn minus_infinity() -> f32 { return from_bits(0xff800000u); }
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u; }
fn is_masked(x: f32) -> bool { return bitcast<u32>(x) == 0xff800000u; }

// Compilers regroup products, so that (0 · huge) · huge becomes NaN. They cannot see through this.
fn opaque(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) | args.zero); }

// A GPU multiplies by the reciprocal, which it flushes to zero if the divisor is past 2¹²⁶.
fn divided(a: f32, b: f32) -> f32 {
    let shrink = select(1.0, 0.25, abs(b) > 0x1p126f);
    return opaque(a * shrink) / opaque(b * shrink);
}

// `result`, unless `x` is NaN.
fn keeping_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan(x)); }

// Passes over a NaN in `x`.
fn larger(so_far: f32, x: f32) -> f32 { return select(max(so_far, x), so_far, is_nan(x)); }

fn clamp_magnitude(x: f32, limit: f32) -> f32 { return keeping_nan(x, clamp(x, -limit, limit)); }

fn clamp_magnitude4(x: vec4f, limit: f32) -> vec4f {
    return vec4f(
        clamp_magnitude(x.x, limit),
        clamp_magnitude(x.y, limit),
        clamp_magnitude(x.z, limit),
        clamp_magnitude(x.w, limit),
    );
}

// For x ≤ 0.
fn exponential(x: f32) -> f32 { return keeping_nan(x, select(exp(x), 0.0, x < -87.3)); }

// log(1 + x). Near 1 the built-in logarithm has only an absolute bound, so there it is 2 · atanh(x / (2 + x)).
fn log_one_plus(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let q = s * s;
    let series = 2.0 * s * (1.0 + q * (1.0 / 3.0 + q * (0.2 + q * (1.0 / 7.0 + q * (1.0 / 9.0 + q / 11.0)))));
    return keeping_nan(x, select(log(1.0 + x), series, abs(s) < 0.25));
}

// The built-in one overflows to NaN on Metal, and loses small arguments elsewhere.
fn hyperbolic_tangent(x: f32) -> f32 {
    let q = x * x;
    let tail = 2.0 / 15.0 + q * (-17.0 / 315.0 + q * (62.0 / 2835.0 - q * (1382.0 / 155925.0)));
    let series = x + x * q * (-1.0 / 3.0 + q * tail);
    let small = exponential(-2.0 * abs(x));
    let size = (1.0 - small) / (1.0 + small);
    return keeping_nan(x, select(select(size, -size, x < 0.0), series, abs(x) < 0.35));
}

// A unit for numbers up to `largest` that has a reciprocal, and in which their squares cannot overflow.
fn unit_near(largest: f32) -> f32 { return clamp(largest, 0x1p-126f, 0x1p126f); }

// Unsigned numbers in the order of the floats.
fn key_of(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

fn float_of(key: u32) -> f32 { return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u)); }

// What gradients are scaled by to keep their norm within args.max_norm.
fn clip_factor() -> f32 {
    if !norm_given { return 1.0; }
    let ratio = divided(args.max_norm, norm_get(0u) + 1e-6);
    return keeping_nan(ratio, min(ratio, 1.0));
}

// sums + matrix · vector, as one chain of multiply-adds.
fn plus_product(sums: vec4f, matrix: mat4x4f, vector: vec4f) -> vec4f {
    let half = fma(matrix[1], vector.yyyy, fma(matrix[0], vector.xxxx, sums));
    return fma(matrix[3], vector.wwww, fma(matrix[2], vector.zzzz, half));
}

// Line i of the result is that of `sums`, plus a[i] · b.
fn plus_outer(sums: mat4x4f, a: vec4f, b: vec4f) -> mat4x4f {
    return mat4x4f(fma(a.xxxx, b, sums[0]), fma(a.yyyy, b, sums[1]), fma(a.zzzz, b, sums[2]), fma(a.wwww, b, sums[3]));
}

// Line i is multiplied by factors[i].
fn scaled_lines(lines: mat4x4f, factors: vec4f) -> mat4x4f {
    return mat4x4f(lines[0] * factors.x, lines[1] * factors.y, lines[2] * factors.z, lines[3] * factors.w);
}
