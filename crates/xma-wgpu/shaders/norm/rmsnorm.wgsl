// sum = x · multiplier + residual;  rstd = 1 / √(mean(sum²) + eps);  y = sum · rstd · (weight + weight_offset)

var<private> held_sums: array<Pack, HELD>;

fn load_sums(row: Row, chunk: u32) {
    let x_at = x_start(row.index);
    let residual_at = residual_start(row.index);
    for (slot, column) in packs(chunk) {
        let x = x_pack(x_at, readable(column));
        let residual = residual_pack(residual_at, readable(column));
        for e in 0..PACK { held_sums[slot][e] = fma(x[e], args.multiplier, residual[e]); }
    }
}

fn gain_of(weight: f32) -> f32 { return select(1.0, weight + args.weight_offset, weight_given); }

// Squares that leave f32's range are taken in one of these scales.
const GROW = 0x1p80f;
const SHRINK = 0x1p-80f;

// This thread's share of the row's sum of squares. The last chunk stays held.
fn scaled_squares(row: Row, scale: f32) -> f32 {
    var squares = 0.0;
    for chunk in sweep(args.chunks, COLD, load_sums(row, chunk)) {
        for (slot, column) in packs(chunk) {
            var part = 0.0;
            for e in 0..PACK {
                let scaled = select(0.0, opaque(held_sums[slot][e] * scale), is_within(column, e));
                part = fma(scaled, scaled, part);
            }
            squares += select(0.0, part, column < args.width);
        }
    }
    return squares;
}

// Sets y, and rstd and sum if they are given.
fn forward(group: u32) {
    let row = row_at(row_index(group));
    var scale = 1.0;
    var squares: f32;
    var mean: f32;
    // A row that needs no scale still joins the second sum, for the barriers of the rows that do.
    for (var attempt = 0u; attempt < 2u; attempt++) {
        if attempt == 0u || scale != 1.0 { squares = scaled_squares(row, scale); }
        mean = reduce_sum(squares) / f32(args.width) + opaque(args.eps * scale) * scale;
        if attempt == 0u { scale = select(SHRINK, select(1.0, GROW, mean < 1e-30), is_finite(mean)); }
    }
    let inverse_root = inverseSqrt(mean);
    if is_leader(row) { rstd_set(row.index, scale * inverse_root); }
    let y_at = y_start(row.index);
    let sum_at = sum_start(row.index);
    for chunk in sweep_back(args.chunks, WARM, load_sums(row, chunk)) {
        for (slot, column) in packs(chunk) {
            var y = weight_pack(0u, readable(column));
            if column < row.width {
                // rstd itself may be subnormal, and flushed to zero.
                for e in 0..PACK { y[e] = opaque(held_sums[slot][e] * scale) * inverse_root * gain_of(y[e]); }
                sum_set_pack(sum_at, column, held_sums[slot]);
                y_set_pack(y_at, column, y);
            }
        }
    }
}

struct Inputs { x: Fetched, residual: Fetched, dy: Fetched }
var<private> fetched_inputs: array<Inputs, HELD>;
var<private> held_inputs: array<Inputs, HELD>;

// This thread's sums of dy · n, for KEPT chunks. If those are all the chunks, they stay in registers to the end of its
// run of rows.
var<private> held_dweight: array<array<Pack, HELD>, KEPT>;

fn fetch_inputs(index: u32, chunk: u32) {
    let row = row_at(index).index;
    let x_at = x_start(row);
    let residual_at = residual_start(row);
    let dy_at = dy_start(row);
    for (slot, column) in packs(chunk) {
        let x = x_fetch_nearest(x_at, column);
        let residual = residual_fetch_nearest(residual_at, column);
        fetched_inputs[slot] = Inputs(x, residual, dy_fetch_nearest(dy_at, column));
    }
}

// Holds the chunk that was fetched, and fetches chunk `next`, or else the next row's first. Short rows are faster
// without that, since more workgroups then share a processor.
fn hold_inputs(index: u32, next: u32, is_last_row: bool) {
    if IS_LONG == 0u { fetch_inputs(index, 0u); }
    held_inputs = fetched_inputs;
    let is_over = next >= args.chunks;
    if IS_LONG != 0u && !(is_over && is_last_row) { fetch_inputs(index + u32(is_over), select(next, 0u, is_over)); }
}

fn normalised(pack: Inputs, rstd: f32) -> Pack {
    var n = x_unpacked(pack.x);
    let residual = residual_unpacked(pack.residual);
    for e in 0..PACK { n[e] = opaque(fma(n[e], args.multiplier, residual[e]) * rstd); }
    return n;
}

fn flush_dweight(run: u32, column: u32, sums: Pack, is_first: bool) {
    var whole = sums;
    if !is_first { whole = pack_sum(sums, parts_pack(run * args.width, column)); }
    parts_set_pack(run * args.width, column, whole);
}

// With n = sum · rstd and d = dy · gain, sets dresidual = rstd · (d − n · mean(d · n)) + dsum, and dx to a multiple.
fn backward_row(run: u32, place: u32) {
    let index = run * args.run_length + place;
    let row = row_at(index);
    let is_last = place + 1u == args.run_length;
    let rstd = rstd_get(row.index);
    // A constant for short rows, so that both passes can share their conversions.
    let chunks = select(1u, args.chunks, IS_LONG != 0u);
    var along = 0.0;
    for chunk in sweep(chunks, COLD, hold_inputs(index, chunk_after(chunk), is_last)) {
        for (slot, column) in packs(chunk) {
            let weight = weight_pack(0u, readable(column));
            let n = normalised(held_inputs[slot], rstd);
            let dy = dy_unpacked(held_inputs[slot].dy);
            var terms: Pack;
            for e in 0..PACK { terms[e] = dy[e] * gain_of(weight[e]) * n[e]; }
            along = plus_terms(along, column, terms);
        }
    }
    along = reduce_sum(along) / f32(args.width);
    let dsum_at = dsum_start(row.index);
    let dx_at = dx_start(row.index);
    let dresidual_at = dresidual_start(row.index);
    let flushes = chunks > KEPT || is_last || row.index + 1u == args.rows;
    for (chunk, kept) in unrolled_sweep_back(KEPT, chunks, WARM, hold_inputs(index, chunk - 1u, is_last)) {
        for (slot, column) in packs(chunk) {
            let weight = weight_pack(0u, readable(column));
            var dresidual = dsum_pack(dsum_at, readable(column));
            if column < row.width {
                let n = normalised(held_inputs[slot], rstd);
                let dy = dy_unpacked(held_inputs[slot].dy);
                var dx: Pack;
                for e in 0..PACK {
                    dresidual[e] += (dy[e] * gain_of(weight[e]) - n[e] * along) * rstd;
                    dx[e] = dresidual[e] * args.dx_multiplier;
                    held_dweight[kept][slot][e] += dy[e] * n[e];
                }
                dx_set_pack(dx_at, column, dx);
                dresidual_set_pack(dresidual_at, column, dresidual);
                if parts_given && flushes {
                    flush_dweight(run, column, held_dweight[kept][slot], chunks == KEPT || place == 0u);
                    held_dweight[kept][slot] = Pack();
                }
            }
        }
    }
}

// The threads of a row take a run of rows, and set a row of `parts` to its share of dweight.
fn backward(group: u32) {
    if IS_LONG != 0u { fetch_inputs(row_index(group) * args.run_length, 0u); }
    for (var place = 0u; place < args.run_length; place++) { backward_row(row_index(group), place); }
}
