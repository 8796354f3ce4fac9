// A stable counting sort. The choices are cut into runs, each a thread's. A run's experts are counted in `cursors`,
// [run, expert], and the counts become starting places in the order of expert and then run. Bad choices count as one
// more expert.

fn run_end(run: u32) -> u32 { return min(args.count, (run + 1u) * args.run_length); }
fn expert_of(choice: u32) -> u32 { return min(choices_index(choice), args.experts); }

// Returns a cursor and moves it on.
fn advance_cursor(run: u32, expert: u32) -> u32 {
    let at = run * (args.experts + 1u) + expert;
    let cursor = cursors_bits(at);
    cursors_set_bits(at, cursor + 1u);
    return cursor;
}

fn count_runs(group: u32) {
    let run = item_of(group);
    if run >= args.items { return; }
    for (var choice = run * args.run_length; choice < run_end(run); choice++) {
        let expert = expert_of(choice);
        if expert == args.experts { raise(); }
        advance_cursor(run, expert);
    }
}

// Replaces each count by the sum of its expert's earlier ones, and leaves the expert's total in `offsets`.
fn scan_runs(group: u32) {
    let expert = item_of(group);
    if expert >= args.items { return; }
    var total = 0u;
    for (var at = expert; at < args.runs * args.items; at += args.items) {
        let count = cursors_bits(at);
        cursors_set_bits(at, total);
        total += count;
    }
    offsets_set_bits(expert, total);
}

var<workgroup> thread_totals: array<u32, THREADS>;

// One workgroup. Replaces each expert's total by the sum of those before it.
fn scan_experts(group: u32) {
    let each = args.experts / THREADS + 1u;
    let end = min(args.experts + 1u, (lane + 1u) * each);
    var total = 0u;
    for (var expert = lane * each; expert < end; expert++) { total += offsets_bits(expert); }
    thread_totals[lane] = total;
    workgroupBarrier();
    total = 0u;
    for (var before = 0u; before < lane; before++) { total += thread_totals[before]; }
    for (var expert = lane * each; expert < end; expert++) {
        let count = offsets_bits(expert);
        offsets_set_bits(expert, total);
        total += count;
    }
}

fn place_runs(group: u32) {
    let run = item_of(group);
    if run >= args.items { return; }
    for (var choice = run * args.run_length; choice < run_end(run); choice++) {
        let expert = expert_of(choice);
        let place = offsets_bits(expert) + advance_cursor(run, expert);
        order_set_bits(place, choice);
        places_set_bits(choice, place);
    }
}
