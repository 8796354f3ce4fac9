// Sets y = softmax(x · multiplier), and zeros for a row that is masked throughout.
fn forward(group: u32) {
    let x = x_row(group);
    var largest = -LARGEST;
    for (var i = lane; i < args.width; i += THREADS) { largest = larger(largest, unscaled_logit(x_get(x + i))); }
    largest = max_over(largest);
    var total = 0.0;
    for (var i = lane; i < args.width; i += THREADS) { total += logit_term(unscaled_logit(x_get(x + i)), largest); }
    total = sum_over(total);
    let share = keeping_nan(total, select(1.0 / total, 0.0, total == 0.0));
    let y = y_row(group);
    for (var i = 2u * lane; i < args.width; i += 2u * THREADS) {
        let logits = x_get2(x + i, args.width - i);
        let terms = vec2f(logit_term(unscaled_logit(logits.x), largest), logit_term(unscaled_logit(logits.y), largest));
        y_set2(y + i, args.width - i, terms * share);
    }
}

// Sets dx = multiplier · y · (dy − Σ y · dy).
fn backward(group: u32) {
    let at = vec3u(y_row(group), dy_row(group), dx_row(group));
    var along = 0.0;
    for (var i = lane; i < args.width; i += THREADS) { along += y_get(at.x + i) * dy_get(at.y + i); }
    along = sum_over(along);
    for (var i = 2u * lane; i < args.width; i += 2u * THREADS) {
        let left = args.width - i;
        dx_set2(at.z + i, left, y_get2(at.x + i, left) * (dy_get2(at.y + i, left) - along) * args.multiplier);
    }
}
