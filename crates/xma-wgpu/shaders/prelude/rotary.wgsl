// RoPE's angles. There is no f64, so frequencies are fractions of a revolution in 64 bits, whose product with a
// position drops the whole revolutions.

// 1 / 2π
const REVOLUTIONS_PER_RADIAN = vec2u(0x9391054au, 0x28be60dbu);

// A pair's frequency: the given one, or the pair's power of args.low and args.high.
fn rate_of(pair: u32) -> vec2u {
    var rate = REVOLUTIONS_PER_RADIAN;
    if frequencies_given {
        let bits = frequencies_bits(pair);
        let exponent = i32((bits >> 23u) & 0xffu);
        rate = long_shifted(fraction_product(rate, vec2u(0u, (bits << 8u) | 0x80000000u)), exponent - 126);
        return select(rate, long_negative(rate), bits >= 0x80000000u);
    }
    var power = vec2u(args.low, args.high);
    for (var rest = pair; rest > 0u; rest /= 2u) {
        if rest % 2u == 1u { rate = fraction_product(rate, power); }
        power = fraction_product(power, power);
    }
    return rate;
}

// The cosine and sine of a fraction of 2³² of a revolution. The built-in ones are good to only 11 bits.
fn cos_sin(fraction: u32) -> vec2f {
    let quarters = (fraction + 0x20000000u) >> 30u;
    let x = f32(bitcast<i32>(fraction - (quarters << 30u))) * (1.5707963268 / 0x1p30);
    let q = x * x;
    let near = vec2f(
        1.0 - q / 2.0 * (1.0 - q / 12.0 * (1.0 - q / 30.0 * (1.0 - q / 56.0))),
        x * (1.0 - q / 6.0 * (1.0 - q / 20.0 * (1.0 - q / 42.0 * (1.0 - q / 72.0)))),
    );
    let rotated = select(near, vec2f(-near.y, near.x), quarters % 2u == 1u);
    return select(rotated, -rotated, quarters >= 2u);
}

// The cosine and sine of a token's angle for a pair that has this rate.
fn rotation(token: u32, pair: u32, rate: vec2u) -> vec2f {
    let both = cos_sin(long_product(positions_long(token), rate).y);
    return select(vec2f(not_a_number()), both, is_finite(frequencies_get(pair)));
}
