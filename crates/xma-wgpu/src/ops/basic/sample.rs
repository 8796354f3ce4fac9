use crate::ops::prelude::*;

/// One over the row for each bit of a key, and one before those.
const SEARCH_PASSES: usize = 33;
/// A few rows are cut into parts of at least this many logits, so that each has many workgroups.
const LEAST_PART: usize = 2 * THREADS;
const ENOUGH_PARTS: usize = 2048;

impl SampleKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<SampleForward<'_>>) -> Result<()> {
        let op = &call.op;
        let limits = [op.top_k.map(|top_k| (top_k as f32, false)), (op.top_p < 1.0).then_some((op.top_p, true))];
        // Every limit keeps the largest logit.
        let is_drawn = op.temperature > 0.0;
        let limits = limits.map(|limit| limit.filter(|_| is_drawn));
        let is_narrowed = limits.iter().any(Option::is_some);
        let least = Tensor::zeros(stream, DType::I32, &[if is_narrowed { call.tokens.len() } else { 0 }])?;
        // A kernel takes an empty tensor for an absent one.
        let absent = least.view().narrow(0, 0, 0)?;
        let tensors =
            [op.logits, op.seen.unwrap_or(absent), least.view(), op.draws.unwrap_or(absent), call.tokens.view()];
        self.in_runs_of_rows(tensors, |[logits, seen, least, draws, tokens]| {
            let (rows, width) = rows_and_width(logits);
            let launch = |function| {
                (self.kernel("basic/sample", function).reads("logits", logits).reads("seen", seen))
                    .float("temperature", op.temperature)
                    .float("repetition_penalty", op.repetition_penalty)
                    .float("presence_penalty", op.presence_penalty)
            };
            let part = width.div_ceil((ENOUGH_PARTS / rows.max(1)).clamp(1, THREADS)).max(LEAST_PART);
            let parts = width.div_ceil(part);
            let scratch = Scratch::new(stream, [&[rows, parts, 2], &[if is_drawn { rows } else { 0 }, parts, 2]])?;
            let [tops, leaders] = scratch.views()?;
            let search = |tops: Option<View<'_>>, bests: View<'_>| {
                (launch("search_part").reads("least", least).reads("draws", draws).reads("tops", tops))
                    .writes("bests", bests)
                    .count("parts", parts)
                    .count("part", part)
                    .count("width", width)
                    .flag("has_margin", op.min_p_margin().is_some())
                    .float("margin", op.min_p_margin().unwrap_or(0.0))
                    .long(op.seed)
                    .iterations(part.div_ceil(THREADS))
                    .run(rows * parts)
            };
            search(None, tops)?;
            for (wanted, by_mass) in limits.into_iter().flatten() {
                let threads = if width > 8 * THREADS { self.device.most_threads } else { THREADS };
                (launch("narrow_choice").reads("tops", tops).writes("least", least))
                    .count("parts", parts)
                    .count("part", part)
                    .count("part_threads", (threads / parts.next_power_of_two()).max(32))
                    .count("width", width)
                    .float("wanted", wanted)
                    .flag("by_mass", by_mass)
                    .threads(threads)
                    .iterations(SEARCH_PASSES * width.div_ceil(threads))
                    .run(rows)?;
            }
            if is_drawn {
                search(Some(tops), leaders)?;
            }
            (self.kernel("basic/sample", "choose").reads("tops", tops).reads("leaders", leaders))
                .writes("tokens", Operand::from(tokens).in_units(4))
                .count("words", call.tokens.dtype().size() / 4)
                .count("parts", parts)
                .fault(Sample::fault(stream))
                .run(rows)
        })
    }
}
