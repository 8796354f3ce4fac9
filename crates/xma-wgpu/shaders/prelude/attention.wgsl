// Attention's scores and softmax, for its passes and for paged attention.

fn exponentials(x: vec4f) -> vec4f {
    return vec4f(exponential(x.x), exponential(x.y), exponential(x.z), exponential(x.w));
}

// Each scaled product's tanh under a softcap, or else the scaled product.
fn capped(scaled: vec4f) -> vec4f {
    if args.softcap == 0.0 { return scaled; }
    let u = scaled / args.softcap;
    return vec4f(hyperbolic_tangent(u.x), hyperbolic_tangent(u.y), hyperbolic_tangent(u.z), hyperbolic_tangent(u.w));
}

fn scores_of(capped_dots: vec4f, slope: f32, ages: vec4f, is_visible: vec4<bool>) -> vec4f {
    let scores = capped_dots * select(args.softcap, 1.0, args.softcap == 0.0) - slope * abs(ages);
    return select(vec4f(minus_infinity()), scores, is_visible);
}

// It may or may not pass over a NaN, whose own weight spoils the row anyway.
fn largest_of(so_far: f32, x: vec4f) -> f32 { return max(max(max(so_far, x.x), x.y), max(x.z, x.w)); }

fn share_of(total: f32) -> f32 { return keeping_nan(total, select(1.0 / total, 0.0, total == 0.0)); }

// A row's finished softmax: its log-sum-exp, and what its accumulator is multiplied by.
struct Finished { lse: f32, factor: f32 }

fn with_sink(head: u32, largest_score: f32, sum: f32) -> Finished {
    var largest = largest_score;
    var total = sum;
    var fade = 1.0;
    if sinks_given {
        largest = larger(largest, sinks_get(head));
        fade = exponential(largest_score - largest);
        total = total * fade + exponential(sinks_get(head) - largest);
    }
    let lse = select(largest + log(total), minus_infinity(), total == 0.0);
    return Finished(keeping_nan(total, lse), fade * share_of(total));
}
