// One step on one parameter, in place.

// exp_avg = β₁ exp_avg + (1 − β₁) g;  exp_avg_sq = β₂ exp_avg_sq + (1 − β₂) g²
// weight = weight · decay − step_size · exp_avg / (√exp_avg_sq · inverse_root_correction + eps)
fn adamw(group: u32) {
    let p = pack_of(group);
    if p.left == 0u { return; }
    let gradient = gradient_pack(0u, p.column);
    var first = exp_avg_pack(0u, p.column);
    var second = exp_avg_sq_pack(0u, p.column);
    var weight = weight_pack(0u, p.column);
    let factor = clip_factor();
    var rates = vec3f(args.decay, args.step_size, args.inverse_root_correction);
    if rates_given { rates = vec3f(rates_get(0u), rates_get(1u), rates_get(2u)); }
    for e in 0..PACK {
        let g = gradient[e] * factor;
        first[e] = args.keep_first * first[e] + args.take_first * g;
        second[e] = args.keep_second * second[e] + args.take_second * g * g;
        let change = first[e] / (sqrt(second[e]) * rates.z + args.eps);
        weight[e] = weight[e] * rates.x - rates.y * change;
    }
    exp_avg_set_pack(0u, p.column, first);
    exp_avg_sq_set_pack(0u, p.column, second);
    weight_set_pack(0u, p.column, weight);
    working_copy_set_pack(0u, p.column, weight);
}

// g = ±gradient + weight_decay · weight;  velocity = g, or momentum · velocity + take · g after the first step
// weight −= lr · (g, velocity, or g + momentum · velocity)
fn sgd(group: u32) {
    let p = pack_of(group);
    if p.left == 0u { return; }
    let gradient = gradient_pack(0u, p.column);
    var weight = weight_pack(0u, p.column);
    var velocity = velocity_pack(0u, p.column);
    let factor = args.sign * clip_factor();
    for e in 0..PACK {
        var g = gradient[e] * factor;
        if args.weight_decay != 0.0 { g += args.weight_decay * weight[e]; }
        velocity[e] = select(g, args.momentum * velocity[e] + args.take * g, velocity_given && args.is_first == 0u);
        weight[e] -= args.lr * select(velocity[e], g + args.momentum * velocity[e], args.nesterov != 0u);
    }
    velocity_set_pack(0u, p.column, velocity);
    weight_set_pack(0u, p.column, weight);
    working_copy_set_pack(0u, p.column, weight);
}
