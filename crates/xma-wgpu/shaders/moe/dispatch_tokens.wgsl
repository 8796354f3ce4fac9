// Moving rows between the order of the tokens and the order of the experts. Every kernel gathers, and sets its result.

// An entry of the order or of the places, or 0 for one that is out of range, and the factor that makes its result NaN.
struct Entry { index: u32, factor: f32 }

fn entry_at(place: u32) -> Entry {
    let index = indices_index(place);
    if index < args.choices { return Entry(index, 1.0); }
    raise();
    return Entry(0u, not_a_number());
}

fn weight_of(choice: u32) -> f32 { return select(1.0, weights_get(choice), weights_given); }

// y[place] = weights[order[place]] · x[order[place] / top_k]
fn dispatch(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let choice = entry_at(p.row);
    let values = x_get2(x_row(choice.index / args.top_k) + p.column, p.left);
    y_set2(y_row(p.row) + p.column, p.left, values * (weight_of(choice.index) * choice.factor));
}

// y[token] = Σ weights[token, j] · x[places[token, j]]
fn combine(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    var sums = vec2f();
    for (var choice = p.row * args.top_k; choice < (p.row + 1u) * args.top_k; choice++) {
        let place = entry_at(choice);
        sums += x_get2(x_row(place.index) + p.column, p.left) * (weight_of(choice) * place.factor);
    }
    y_set2(y_row(p.row) + p.column, p.left, sums);
}

// dweights[token, j] = dy[token] · x[places[token, j]]
fn weight_gradient(group: u32) {
    let place = entry_at(group);
    let at = vec2u(x_row(place.index), dy_row(group / args.top_k));
    var along = 0.0;
    for i in strided(args.width) { along += x_get(at.x + i) * dy_get(at.y + i); }
    along = reduce_sum(along);
    if thread == 0u { dweights_set(group, along * place.factor); }
}
