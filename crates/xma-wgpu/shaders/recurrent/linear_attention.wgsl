// One scan serves linear attention and its three gradients:
//   state += in_scale · b cᵀ;  y = out_scale · aᵀ state
// over the steps in order or in reverse. It sets y, and keeps the state in `carry` between dispatches.
//
// A workgroup takes STRIP columns of one head's state, and a thread HELD rows of one column. The threads' shares of y
// are added up after every CHUNK steps.

const SLICES = THREADS / STRIP;
const CHUNK = 8u;
var<workgroup> shares: array<array<f32, THREADS>, CHUNK>;

fn step_at(s: Sequence, done: u32) -> u32 { return select(done, s.length - 1u - done, args.reverse != 0u); }

fn scan(group: u32) {
    let strips = (args.width + STRIP - 1u) / STRIP;
    let item = group / strips;
    let head = item % args.heads;
    let s = sequence_at(item / args.heads);
    let end = segment_end(s);
    if args.first_step >= end { return; }
    let column = group % strips * STRIP + thread % STRIP;
    let slice = thread / STRIP;
    let rows = select(0u, args.depth, column < args.width);
    let carried = item * args.depth * args.width + column * args.column_stride;
    let starts = vec4u(
        a_token(s.start, head),
        b_token(s.start, head),
        c_token(s.start, head) + column,
        y_token(s.start, head) + column,
    );
    let strides = vec4u(args.a.middle_stride, args.b.middle_stride, args.c.middle_stride, args.y.middle_stride);

    var held: array<f32, HELD>;
    for (var i = 0u; i < HELD; i++) {
        if i * SLICES + slice < rows { held[i] = carry_get(carried + (i * SLICES + slice) * args.row_stride); }
    }
    for (var first = args.first_step; first < end; first += CHUNK) {
        let count = min(CHUNK, end - first);
        for (var t = 0u; t < count; t++) {
            let at = starts + step_at(s, first + t) * strides;
            var share = 0.0;
            if slice < rows {
                let c = c_get(at.z) * args.in_scale;
                for (var i = 0u; i < HELD; i++) {
                    let row = i * SLICES + slice;
                    if row < rows {
                        held[i] += b_get(at.y + row) * c;
                        share += a_get(at.x + row) * held[i];
                    }
                }
            }
            shares[t][thread] = share;
        }
        workgroupBarrier();
        if slice < count && rows > 0u {
            var total = 0.0;
            for (var other = thread % STRIP; other < THREADS; other += STRIP) { total += shares[slice][other]; }
            y_set(starts.w + step_at(s, first + slice) * strides.w, total * args.out_scale);
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < HELD; i++) {
        if i * SLICES + slice < rows { carry_set(carried + (i * SLICES + slice) * args.row_stride, held[i]); }
    }
}
