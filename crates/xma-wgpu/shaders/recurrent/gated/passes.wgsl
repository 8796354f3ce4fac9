// The small passes around a gated scan. A thread takes one element, or eight share a row of `args.width`.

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

// From the gradient of a normalised row to that of the row.
fn unit_rows_backward(group: u32) {
    let row = shared_row(group);
    let starts = vec3u(x_row(row.index), row.index * args.width, dx_row(row.index));
    // Of x · x and of x · dy.
    var terms = vec2f();
    for (column, left) in own_quads(Row(row.index, row.width * args.normalize_qk)) {
        let x = first_of(x_quad(x_fetch(starts.x + column, 1u, left), column), left);
        terms += vec2f(dot(x, x), dot(x, dy_quad(dy_fetch(starts.y + column, 1u, left), column)));
    }
    let sums = sum_across(vec4f(terms, 0.0, 0.0), 8u, 1u);
    let norm = sqrt(sums.x + args.eps);
    for (column, left) in own_quads(row) {
        var gradient = dy_quad(dy_fetch(starts.y + column, 1u, left), column);
        if args.normalize_qk != 0u {
            let x = x_quad(x_fetch(starts.x + column, 1u, left), column);
            gradient = (gradient - x / norm * (sums.y / norm)) / norm;
        }
        dx_set4(starts.z + column, left, gradient);
    }
}

// Sets direct = z · dy, and dbeta = z · dw.
fn residual_products(group: u32) {
    let row = shared_row(group);
    let starts = vec3u(z_row(row.index), dy_row(row.index), row.index * args.width);
    var terms = vec2f();
    for (column, left) in own_quads(row) {
        let z = first_of(z_quad(z_fetch(starts.x + column, 1u, left), column), left);
        terms.x += dot(z, dy_quad(dy_fetch(starts.y + column, 1u, left), column));
        terms.y += dot(z, dw_quad(dw_fetch(starts.z + column, 1u, left), column));
    }
    let sums = sum_across(vec4f(terms, 0.0, 0.0), 8u, 1u);
    if thread % 8u == 0u && row.width > 0u {
        direct_set(row.index, sums.x);
        dbeta_set(row.index, sums.y);
    }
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
