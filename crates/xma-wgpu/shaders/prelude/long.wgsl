// Unsigned numbers of 64 bits, as their low and high words.

fn long_sum(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }

fn long_negative(a: vec2u) -> vec2u { return long_sum(~a, vec2u(1u, 0u)); }

// To the left, or by a negative count to the right.
fn long_shifted(a: vec2u, count: i32) -> vec2u {
    let bits = u32(abs(count));
    if bits == 0u { return a; }
    if bits >= 64u { return vec2u(); }
    if bits >= 32u { return select(vec2u(a.y >> (bits - 32u), 0u), vec2u(0u, a.x << (bits - 32u)), count > 0); }
    let right = vec2u((a.x >> bits) | (a.y << (32u - bits)), a.y >> bits);
    let left = vec2u(a.x << bits, (a.y << bits) | (a.x >> (32u - bits)));
    return select(right, left, count > 0);
}

fn whole_product(a: u32, b: u32) -> vec2u {
    let parts = vec4u(a & 0xffffu, a >> 16u, a & 0xffffu, a >> 16u)
        * vec4u(b & 0xffffu, b & 0xffffu, b >> 16u, b >> 16u);
    let middle = (parts.x >> 16u) + (parts.y & 0xffffu) + (parts.z & 0xffffu);
    return vec2u(a * b, parts.w + (parts.y >> 16u) + (parts.z >> 16u) + (middle >> 16u));
}

// The low half of the product.
fn long_product(a: vec2u, b: vec2u) -> vec2u { return whole_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x); }

// The high half, less up to 2: the product of two fractions of 2⁶⁴.
fn fraction_product(a: vec2u, b: vec2u) -> vec2u {
    let most = long_sum(whole_product(a.y, b.y), vec2u(whole_product(a.x, b.y).y, 0u));
    return long_sum(most, vec2u(whole_product(a.y, b.x).y, 0u));
}
