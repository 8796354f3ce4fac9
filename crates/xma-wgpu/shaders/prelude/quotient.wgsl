// Division rounded as IEEE 754 says, in integers. A GPU's own may be 2.5 units off in the last place.

// A finite magnitude above 0, as 24 digits with the top one set, and a biased exponent.
struct Digits { digits: u32, exponent: i32 }

fn digits_of(size: u32) -> Digits {
    let shift = max(countLeadingZeros(size), 8u) - 8u;
    return Digits(((size << shift) & 0x7fffffu) | 0x800000u, i32(max(size >> 23u, 1u)) - i32(shift));
}

fn exact_quotient(a: f32, b: f32) -> f32 {
    let sizes = bitcast<vec2u>(vec2f(a, b)) & vec2u(0x7fffffffu);
    let minus = (bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u;
    let vanishes = sizes.x == 0u || sizes.y == 0x7f800000u;
    let overflows = sizes.y == 0u || sizes.x == 0x7f800000u;
    if is_nan(a) || is_nan(b) || (vanishes && overflows) { return not_a_number(); }
    if vanishes || overflows { return bitcast<f32>(minus | select(0u, 0x7f800000u, overflows)); }

    let above = digits_of(sizes.x);
    let below = digits_of(sizes.y);
    let is_less = u32(above.digits < below.digits);
    let dividend = above.digits << is_less;
    // 25 digits of the quotient. The guess is a little low, so that what it leaves fits in a word.
    let guess = u32(f32(dividend) / f32(below.digits) * 0x1p24f) - 32u;
    let rest = (dividend << 24u) - guess * below.digits;
    let digits = guess + rest / below.digits;

    let exponent = above.exponent - below.exponent + 127 - i32(is_less);
    let dropped = u32(clamp(2 - exponent, 1, 26));
    let half = 1u << (dropped - 1u);
    let breaks_ties_up = rest % below.digits != 0u || (digits >> dropped) % 2u == 1u;
    let rounded = (digits + half - u32(!breaks_ties_up)) >> dropped;
    return bitcast<f32>(minus | min((u32(clamp(exponent, 1, 255) - 1) << 23u) + rounded, 0x7f800000u));
}

fn exact_quotients(a: vec2f, b: f32) -> vec2f { return vec2f(exact_quotient(a.x, b), exact_quotient(a.y, b)); }
