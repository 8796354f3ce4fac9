// Sets y = softmax(x · multiplier), and zeros for a row that is masked throughout.
fn forward(group: u32) {
    let row = row_at(team_of(group));
    let at = vec2u(x_start(row.index), y_start(row.index));
    var found = Statistics(-LARGEST, 0.0);
    for (var turn = 0u; turn < args.rounds; turn++) {
        hold_logits(at.x, turn);
        found = with_held_logits(found, turn, OUT_OF_RANGE);
    }
    found = statistics_over(found);
    let share = keeping_nan(found.total, select(1.0 / found.total, 0.0, found.total == 0.0));
    for (var left = args.rounds; left > 0u; left--) {
        if left < args.rounds { hold_logits(at.x, left - 1u); }
        for i in 0..HELD {
            let column = column_at(left - 1u, i);
            if column < row.width {
                var y: Pack;
                for e in 0..PACK { y[e] = logit_term(held_logits[i][e], found.largest) * share; }
                y_set_pack(at.y, column, y);
            }
        }
    }
}

var<private> held_y: array<Pack, HELD>;
var<private> held_dy: array<Pack, HELD>;

fn hold_results(at: vec3u, turn: u32) {
    for i in 0..HELD {
        held_y[i] = y_pack(at.x, readable(column_at(turn, i)));
        held_dy[i] = dy_pack(at.y, readable(column_at(turn, i)));
    }
}

// Sets dx = multiplier · y · (dy − Σ y · dy).
fn backward(group: u32) {
    let row = row_at(team_of(group));
    let at = vec3u(y_start(row.index), dy_start(row.index), dx_start(row.index));
    var along = 0.0;
    for (var turn = 0u; turn < args.rounds; turn++) {
        hold_results(at, turn);
        for i in 0..HELD {
            let column = column_at(turn, i);
            var part = 0.0;
            for e in 0..PACK { part += select(0.0, held_y[i][e] * held_dy[i][e], is_within(column, e)); }
            along += select(0.0, part, column < args.width);
        }
    }
    along = sum_over(along);
    for (var left = args.rounds; left > 0u; left--) {
        if left < args.rounds { hold_results(at, left - 1u); }
        for i in 0..HELD {
            let column = column_at(left - 1u, i);
            if column < row.width {
                var dx: Pack;
                for e in 0..PACK { dx[e] = held_y[i][e] * (held_dy[i][e] - along) * args.multiplier; }
                dx_set_pack(at.z, column, dx);
            }
        }
    }
}
