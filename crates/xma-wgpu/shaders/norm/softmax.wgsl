// Sets y = softmax(x · multiplier), and zeros for a row that is masked throughout.
fn forward(group: u32) {
    let row = row_at(row_group_of(group));
    let start = y_start(row.index);
    let x = logits_of(row, y_is_in_word(start));
    var found = Statistics(-LARGEST, 0.0);
    fetch_logits(x, 0u);
    for (var turn = 0u; turn < args.rounds; turn++) {
        hold_logits(x, round_after(turn));
        found = with_held_logits(found, x, turn, OUT_OF_RANGE);
    }
    found = statistics_over(found);
    let share = keeping_nan(found.total, select(1.0 / found.total, 0.0, found.total == 0.0));
    for (var left = args.rounds; left > 0u; left--) {
        if IS_LONG != 0u && left < args.rounds { hold_logits(x, left - 2u); }
        for i in 0..HELD {
            let column = column_in(x, left - 1u, i);
            if row.width > 0u && has_pack(x, column) {
                var y: Pack;
                for e in 0..PACK { y[e] = logit_term(held_logits[i][e], found.largest) * share; }
                y_set_early_pack(start, column, y);
            }
        }
    }
}

struct Results { y: Fetched, dy: Fetched }
var<private> fetched_results: array<Results, HELD>;
var<private> held_results: array<Results, HELD>;

// The first round stays in registers for the second pass, since it is the first to leave the cache.
var<private> first_results: array<Results, HELD>;

fn fetch_results(at: vec3u, turn: u32) {
    for i in 0..HELD {
        fetched_results[i] = Results(
            y_fetch_nearest(at.x, column_at(turn, i)),
            dy_fetch_nearest(at.y, column_at(turn, i)),
        );
    }
}

// Holds the round that was fetched, and fetches round `next` if the row has one.
fn hold_results(at: vec3u, next: u32) {
    held_results = fetched_results;
    if IS_LONG == 0u { return; }
    if next == 0u {
        fetched_results = first_results;
    } else if next < args.rounds {
        fetch_results(at, next);
    }
}

// Sets dx = multiplier · y · (dy − Σ y · dy).
fn backward(group: u32) {
    let row = row_at(row_group_of(group));
    let at = vec3u(y_start(row.index), dy_start(row.index), dx_start(row.index));
    var along = 0.0;
    fetch_results(at, 0u);
    first_results = fetched_results;
    for (var turn = 0u; turn < args.rounds; turn++) {
        hold_results(at, round_after(turn));
        for i in 0..HELD {
            let column = column_at(turn, i);
            let y = y_opened(held_results[i].y);
            let dy = dy_opened(held_results[i].dy);
            var part = 0.0;
            for e in 0..PACK { part += select(0.0, y[e] * dy[e], is_within(column, e)); }
            along += select(0.0, part, column < args.width);
        }
    }
    along = sum_over(along);
    for (var left = args.rounds; left > 0u; left--) {
        if IS_LONG != 0u && left < args.rounds { hold_results(at, left - 2u); }
        for i in 0..HELD {
            let column = column_at(left - 1u, i);
            if column < row.width {
                let y = y_opened(held_results[i].y);
                var dx = dy_opened(held_results[i].dy);
                for e in 0..PACK { dx[e] = y[e] * (dx[e] - along) * args.multiplier; }
                dx_set_pack(at.z, column, dx);
            }
        }
    }
}
