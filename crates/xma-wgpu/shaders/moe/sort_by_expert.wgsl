// A stable counting sort. The choices are cut into runs, each a workgroup's. A run's experts are counted in `cursors`,
// [run, expert], and the counts become starting places in the order of expert and then run. Bad choices count as one
// more expert.

fn run_end(run: u32) -> u32 { return min(args.count, (run + 1u) * args.run_length); }
fn expert_of(choice: u32) -> u32 { return min(choices_index(choice), args.experts); }
fn cursor_of(run: u32, expert: u32) -> u32 { return run * (args.experts + 1u) + expert; }

fn count_runs(run: u32) {
    for choice in strided_from(run * args.run_length, run_end(run)) {
        let expert = expert_of(choice);
        if expert == args.experts { raise(); }
        cursors_increase(cursor_of(run, expert), 1u);
    }
}

// Replaces each of `count` counts by `earlier` plus those before it, and returns the whole sum.
fn scan_counts(first: u32, stride: u32, count: u32, earlier: u32) -> u32 {
    var total = earlier;
    for (var done = 0u; done < count; done += 8u) {
        // Loaded first, so that they are in flight together.
        var held: array<u32, 8>;
        for i in 0..8 { held[i] = counts_bits(first + min(done + i, count - 1u) * stride); }
        for i in 0..8 {
            if done + i < count {
                counts_set_bits(first + (done + i) * stride, total);
                total += held[i];
            }
        }
    }
    return total;
}

// Scans each expert's cursors, and leaves its total in `offsets`.
fn scan_runs(group: u32) {
    let expert = item_of(group);
    if expert < args.items { offsets_set_bits(expert, scan_counts(expert, args.items, args.runs, 0u)); }
}

var<workgroup> posted: array<u32, THREADS>;

// One workgroup. Scans the experts' totals.
fn scan_experts(group: u32) {
    let each = args.experts / THREADS + 1u;
    let first = min(args.experts + 1u, thread * each);
    let count = min(args.experts + 1u - first, each);
    var total = 0u;
    for (var expert = first; expert < first + count; expert++) { total += counts_bits(expert); }
    posted[thread] = total;
    workgroupBarrier();
    total = 0u;
    for (var before = 0u; before < thread; before++) { total += posted[before]; }
    scan_counts(first, 1u, count, total);
}

// Each thread takes a choice, and counts the threads before it that have the same expert.
fn place_runs(run: u32) {
    let end = run_end(run);
    for (var first = run * args.run_length; first < end; first += THREADS) {
        let choice = first + thread;
        let expert = expert_of(min(choice, end - 1u));
        let cursor = cursors_bits(cursor_of(run, expert));
        posted[thread] = select(OUT_OF_RANGE, expert, choice < end);
        workgroupBarrier();
        var before = 0u;
        var alike = 0u;
        for (var other = 0u; other < THREADS; other += 8u) {
            for i in 0..8 {
                let is_alike = posted[other + i] == expert;
                alike += u32(is_alike);
                before += u32(is_alike && other + i < thread);
            }
        }
        storageBarrier();
        if choice < end {
            let place = offsets_bits(expert) + cursor + before;
            order_set_bits(place, choice);
            places_set_bits(choice, place);
            if before == 0u { cursors_set_bits(cursor_of(run, expert), cursor + alike); }
        }
        storageBarrier();
        workgroupBarrier();
    }
}
