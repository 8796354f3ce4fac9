// One step on one parameter, in place.

// exp_avg = β₁ exp_avg + (1 − β₁) g;  exp_avg_sq = β₂ exp_avg_sq + (1 − β₂) g²
// weight = weight · decay − step_size · exp_avg / (√exp_avg_sq · inverse_root_correction + eps)
fn adamw(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let g = gradient_get2(p.column, p.left) * clip_factor();
    let first = args.keep_first * exp_avg_get2(p.column, p.left) + args.take_first * g;
    let second = args.keep_second * exp_avg_sq_get2(p.column, p.left) + args.take_second * g * g;
    let change = first / (sqrt(second) * args.inverse_root_correction + args.eps);
    let weight = weight_get2(p.column, p.left) * args.decay - args.step_size * change;
    exp_avg_set2(p.column, p.left, first);
    exp_avg_sq_set2(p.column, p.left, second);
    weight_set2(p.column, p.left, weight);
    working_copy_set2(p.column, p.left, weight);
}

// g = ±gradient + weight_decay · weight;  velocity = g, or momentum · velocity + take · g after the first step
// weight −= lr · (g, velocity, or g + momentum · velocity)
fn sgd(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    var weight = weight_get2(p.column, p.left);
    var g = gradient_get2(p.column, p.left) * (args.sign * clip_factor());
    if args.weight_decay != 0.0 { g += args.weight_decay * weight; }
    var velocity = g;
    if velocity_given && args.is_first == 0u { velocity = args.momentum * velocity_get2(p.column, p.left) + args.take * g; }
    weight -= args.lr * select(velocity, g + args.momentum * velocity, args.nesterov != 0u);
    velocity_set2(p.column, p.left, velocity);
    weight_set2(p.column, p.left, weight);
    working_copy_set2(p.column, p.left, weight);
}
