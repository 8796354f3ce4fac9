// The small passes around a gated scan. A thread takes one element, or eight share a row of `args.width`.

// Near 1, an approximate exp would be a bias that a slow gate repeats thousands of times.
fn decays(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let g = x_get(x_row(item / args.width) + item % args.width);
    let series = 1.0 + g * (1.0 + g * (0.5 + g * (1.0 / 6.0 + g * (1.0 / 24.0))));
    y_set(item, select(exponential(g), series, is_finite(g) && abs(g) < 0.0625));
}

// Threads past the last row keep up with the sums: they have that row, with no width.
fn shared_row(group: u32) -> Row {
    return Row(min(item_of(group), args.items - 1u) / 8u, select(0u, args.width, item_of(group) < args.items));
}

generator own_quads(ROW) {
    for (var column = thread % 8u * 4u; column < ROW.width; column += 32u) {
        let left = ROW.width - column;
        yield column, left;
    }
}

fn sum_row(terms: vec4f) -> f32 { return sum_across(vec4f(dot(terms, vec4f(1.0))), 8u, 1u).x; }

fn norm_of(row: Row, start: u32) -> f32 {
    if args.normalize_qk == 0u { return 1.0; }
    var squares = vec4f();
    for (column, left) in own_quads(row) { squares += x_get4(start + column, left) * x_get4(start + column, left); }
    return sqrt(sum_row(squares) + args.eps);
}

fn unit_rows(group: u32) {
    let row = shared_row(group);
    let start = x_row(row.index);
    let factor = 1.0 / norm_of(row, start);
    for (column, left) in own_quads(row) {
        y_set4(row.index * args.width + column, left, x_get4(start + column, left) * factor);
    }
}

// From the gradient of a normalised row to that of the row.
fn unit_rows_backward(group: u32) {
    let row = shared_row(group);
    let start = x_row(row.index);
    let norm = norm_of(row, start);
    var terms = vec4f();
    for (column, left) in own_quads(row) {
        terms += x_get4(start + column, left) * dy_get4(row.index * args.width + column, left);
    }
    let along = sum_row(terms);
    for (column, left) in own_quads(row) {
        var gradient = dy_get4(row.index * args.width + column, left);
        if args.normalize_qk != 0u {
            gradient = (gradient - x_get4(start + column, left) / norm * (along / norm)) / norm;
        }
        dx_set4(dx_row(row.index) + column, left, gradient);
    }
}

fn row_products(group: u32) {
    let row = shared_row(group);
    let start = row.index * args.width;
    var terms = vec4f();
    for (column, left) in own_quads(row) { terms += a_get4(start + column, left) * b_get4(start + column, left); }
    let sum = sum_row(terms);
    if thread % 8u == 0u && row.width > 0u { y_set(row.index, sum); }
}

// The gates, as xma-core's `Gates` defines them. `x` is `decay` or `beta`, whose row is one head of one token.

fn times_gradient(factor: f32, gradient: f32) -> f32 {
    return select(factor * gradient, 0.0, (bitcast<u32>(gradient) << 1u) == 0u);
}

struct Step { value: f32, slope: f32, rate: f32 }

fn step_of(item: u32) -> Step {
    let entry = item % (args.heads * args.width);
    var input = x_get(x_row(item / args.width) + item % args.width);
    if bias_given { input += bias_get(entry); }
    var step = Step(input, 1.0, 1.0);
    if args.softplus != 0u {
        step.value = keeping_nan(input, max(input, 0.0) + log_one_plus(exponential(-abs(input))));
        step.slope = sigmoid(input).x;
    }
    if args.is_limited != 0u && !is_nan(input) && (step.value < args.min_step || step.value > args.max_step) {
        step = Step(select(args.max_step, args.min_step, step.value < args.min_step), 0.0, 1.0);
    }
    if rate_given { step.rate = rate_get(entry / args.width); }
    if args.log_rate != 0u { step.rate = -exponential(step.rate); }
    return step;
}

fn steps(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let step = step_of(item);
    log_decay_set(item, step.value * step.rate);
    if strength_given { strength_set(item, step.value); }
}

// `log_decay` and `strength` are their gradients.
fn steps_backward(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let step = step_of(item);
    let g = step.value * step.rate;
    let dg = select(log_decay_get(item), 0.0, !is_nan(g) && exponential(g) == 0.0);
    var dstep = times_gradient(step.rate, dg);
    if strength_given { dstep += strength_get(item); }
    let gradient = times_gradient(step.slope, dstep);
    if dx_given { dx_set(dx_row(item / args.width) + item % args.width, gradient); }
    if bias_terms_given { bias_terms_set(item, gradient); }
    if rate_terms_given { rate_terms_set(item, times_gradient(select(step.value, g, args.log_rate != 0u), dg)); }
}

// With `dx`, it goes backward, and `strength` is its gradient.
fn betas(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    var beta = vec2f(x_get(x_row(item)), 1.0);
    if args.has_sigmoid != 0u { beta = args.beta_sigmoid * sigmoid(beta.x); }
    if dx_given {
        dx_set(dx_row(item), times_gradient(beta.y, strength_get(item)));
    } else {
        strength_set(item, beta.x);
    }
}
