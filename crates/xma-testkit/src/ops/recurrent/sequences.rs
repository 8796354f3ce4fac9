//! What the recurrences share: where their sequences and heads lie, and the cases that all of them get.

use std::ops::Range;

use super::pieces;
use crate::case::{Operand, Role};
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::random::Random;

/// Steps over which rounding errors must not grow past the usual tolerance.
pub const LONG_SCAN: usize = 16384;

/// The runs between offsets, if those start at 0, never fall, and end within `rows`.
pub fn runs(offsets: &[f64], rows: usize) -> Option<Vec<Range<usize>>> {
    let is_valid = offsets[0] == 0.0 && offsets.is_sorted() && offsets[offsets.len() - 1] <= rows as f64;
    is_valid.then(|| offsets.windows(2).map(|ends| ends[0] as usize..ends[1] as usize).collect())
}

pub struct Sequences {
    /// The tokens of each sequence. Empty if the offsets are bad.
    pub ranges: Vec<Range<usize>>,
    pub count: usize,
    pub tokens: usize,
    /// The results of a token that is in no sequence.
    pub unreached: f64,
}

impl Sequences {
    pub fn of(given: &Given<'_>, token_axes: &[usize]) -> Self {
        let offsets = given.optional("cu_seqlens").map_or_else(
            || (0..=token_axes[0]).map(|sequence| (sequence * token_axes[1]) as f64).collect(),
            <[f64]>::to_vec,
        );
        let tokens = token_axes.iter().product();
        let ranges = runs(&offsets, tokens);
        let unreached = if ranges.is_some() { 0.0 } else { f64::NAN };
        Self { ranges: ranges.unwrap_or_default(), count: offsets.len() - 1, tokens, unreached }
    }
}

/// An input whose heads may each be read by several, and its gradient.
pub struct Shared<'a> {
    values: &'a [f64],
    pub gradient: Vec<f64>,
    heads: usize,
    readers: usize,
    width: usize,
}

impl<'a> Shared<'a> {
    /// `[..., heads, width]`, read by `readers` heads in all.
    pub fn per_token(given: &'a Given<'_>, name: &str, readers: usize, start: f64) -> Self {
        let (values, shape) = (given.get(name), given.case.shape(name));
        let (heads, width) = (shape[shape.len() - 2], shape[shape.len() - 1]);
        Self { values, gradient: vec![start; values.len()], heads, readers, width }
    }

    /// `[heads, size, size]`, which counts as token 0.
    pub fn weight(given: &'a Given<'_>, name: &str, readers: usize) -> Self {
        let shape = given.case.shape(name);
        Self { heads: shape[0], width: shape[1] * shape[2], ..Self::per_token(given, name, readers, 0.0) }
    }

    fn start(&self, token: usize, head: usize) -> usize {
        (token * self.heads + head / (self.readers / self.heads)) * self.width
    }

    pub fn at(&self, token: usize, head: usize) -> &'a [f64] {
        &self.values[self.start(token, head)..][..self.width]
    }

    pub fn add_gradient(&mut self, token: usize, head: usize, term: &[f64]) {
        self.add_scaled_gradient(token, head, 1.0, term);
    }

    pub fn add_scaled_gradient(&mut self, token: usize, head: usize, factor: f64, term: &[f64]) {
        let start = self.start(token, head);
        crate::ops::add_scaled(&mut self.gradient[start..], factor, term);
    }
}

/// Makes a recurrence's case from a dtype, the axes of the tokens, and the number of sequences.
pub type Build<'a> = &'a dyn Fn(DType, &[usize], usize) -> Case;

pub fn is_weight(operand: &Operand) -> bool {
    ["weight", "bias", "rate", "skip"].iter().any(|ending| operand.name.ends_with(ending))
}

pub fn is_per_token(operand: &Operand) -> bool {
    !is_weight(operand) && !operand.name.ends_with("state") && operand.name != "cu_seqlens"
}

/// Edits the operands that `is_chosen` picks.
pub fn each(mut case: Case, is_chosen: impl Fn(&Operand) -> bool, edit: impl Fn(&mut Operand)) -> Case {
    case.operands.iter_mut().filter(|operand| is_chosen(operand)).for_each(edit);
    case
}

pub fn adding_to_weights(case: Case) -> Case {
    each(case, |operand| is_weight(operand) && operand.role == Role::Output, |sum| sum.role = Role::Accumulator)
}

pub fn f32_beside_tokens(case: Case) -> Case {
    each(case, |operand| !is_per_token(operand) && operand.dtype.is_float(), |operand| operand.dtype = F32)
}

pub fn with_offsets(case: Case, offsets: &[f64]) -> Case {
    case.indices("cu_seqlens", &[offsets.len()], Values::given(offsets))
}

pub fn clipped(case: Case) -> Case {
    case.set("gradient_clipping", 0.5)
}

pub fn stateless(case: Case) -> Case {
    case.without("state dstate final_state dfinal_state")
}

fn packed(build: Build<'_>, dtype: DType, tokens: usize, offsets: &[f64]) -> Case {
    with_offsets(build(dtype, &[tokens], offsets.len() - 1), offsets)
}

/// Offsets into seven rows that are wrong in each way, with the dtype that holds them.
pub fn bad_offsets() -> [([f64; 3], DType); 6] {
    let wraps = 2f64.powi(32) + 3.0;
    [[0., 3., 8.], [0., 5., 4.], [1., 3., 7.], [0., -2., 7.], [0., 2e9, 7.], [0., wraps, 7.]]
        .map(|offsets| (offsets, if offsets[1] == wraps { DType::I64 } else { DType::I32 }))
}

/// States, dtypes, lengths, packing, and runs in several calls.
pub fn common_cases(cases: &mut Cases, label: &str, build: Build<'_>) {
    let (usual, named) = (|dtype| build(dtype, &[2, 5], 2), |name: &str| format!("{label} {name}"));
    cases.in_each_dtype(named("no state"), |dtype| stateless(usual(dtype)));
    cases.small(named("only a final state"), usual(BF16).without("state dfinal_state"));
    cases.small(named("forward alone"), usual(BF16).forward_alone());
    cases.in_each_dtype(named("f32 beside the tokens"), |dtype| adding_to_weights(f32_beside_tokens(usual(dtype))));
    cases.medium(named("f32 final state"), usual(BF16).typed("final_state dfinal_state", F32));
    cases.medium(named("16 bits beside f32 tokens"), usual(F32).typed("state", BF16).typed("dstate", F16));
    if usual(BF16).operands.iter().any(is_weight) {
        cases.in_each_dtype(named("adding to the weights' gradients"), |dtype| adding_to_weights(usual(dtype)));
        cases.small(named("adding no tokens"), adding_to_weights(build(BF16, &[2, 0], 2)));
        let mut frozen = usual(BF16).without("dstate");
        frozen.operands.retain(|operand| !is_weight(operand) || operand.role == Role::Input);
        cases.small(named("frozen weights"), frozen);
    }
    for length in [0, 1, 2, 17, 65] {
        cases.in_each_dtype(named(&format!("length {length}")), |dtype| build(dtype, &[2, length], 2));
    }
    for length in [3, 15, 16, 31, 32, 33, 63, 64, 127, 128, 129, 257] {
        for dtype in [F32, BF16] {
            cases.medium(named(&format!("length {length}")), build(dtype, &[2, length], 2));
        }
    }
    cases.small(named("an empty batch"), build(BF16, &[0, 5], 0));
    for dtype in FLOATS {
        cases.medium(named("a long scan"), build(dtype, &[1, LONG_SCAN], 1));
        cases.medium(named("a batch of 37"), build(dtype, &[37, 9], 37));
        let offsets = [0., 31., 64., 128., 129., 160., 225., 226., 227., 420.];
        cases.medium(named("packed, around chunks"), packed(build, dtype, 470, &offsets));
        let offsets: Vec<_> = (0..40).map(|sequence| f64::from(sequence * sequence / 3)).collect();
        cases.medium(named("packed, ever longer"), packed(build, dtype, 510, &offsets));
    }
    packed_cases(cases, label, build);
    pieces::cases(cases, label, build);
    let float_offsets = packed(build, BF16, 7, &[0., 7.]).typed("cu_seqlens", F32);
    cases.small(named("float offsets"), float_offsets.refused_for("cu_seqlens"));
}

pub fn packed_cases(cases: &mut Cases, label: &str, build: Build<'_>) {
    let named = |name: &str| format!("{label} packed, {name}");
    let with = |dtype, tokens, offsets: &[f64]| packed(build, dtype, tokens, offsets);
    cases.in_each_dtype(named("with empty sequences"), |dtype| with(dtype, 41, &[0., 0., 34., 34., 35., 41., 41.]));
    cases.small(named("i64 offsets"), with(BF16, 7, &[0., 3., 7.]).typed("cu_seqlens", DType::I64));
    let spaced = each(with(BF16, 7, &[0., 3., 7.]), is_per_token, |operand| operand.layout = Layout::Spaced);
    cases.small(named("spaced offsets"), spaced.laid_out("cu_seqlens", Layout::Spaced));
    cases.in_each_dtype(named("rows past the last offset"), |dtype| with(dtype, 9, &[0., 6.]));
    let unread = |operand: &mut Operand| {
        operand.values = operand.values.clone().patched(f64::NAN, operand.len() / 9 * 6..operand.len());
    };
    cases.in_each_dtype(named("NaN past the last offset"), |dtype| {
        each(with(dtype, 9, &[0., 2., 6.]), is_per_token, unread)
    });
    cases.small(named("no state"), stateless(with(BF16, 45, &[0., 2., 2., 7.])));
    cases.small(named("only empty sequences"), with(BF16, 4, &[0., 0., 0.]));
    cases.small(named("no sequences"), with(BF16, 4, &[0.]));
    cases.small(named("no tokens"), with(BF16, 0, &[0., 0.]));
    for (offsets, dtype) in bad_offsets() {
        let bad = with(BF16, 7, &offsets).typed("cu_seqlens", dtype).demand(Demand::Fault("cu_seqlens"));
        let bad = each(bad, |operand| !is_per_token(operand), |operand| operand.specified = Some(0..0));
        cases.small(named(&format!("offsets {offsets:?}")), bad);
    }
}

/// More sequences than a grid's axis holds. `build` should make tiny heads.
pub fn many_sequences(cases: &mut Cases, build: Build<'_>) {
    cases.medium("many sequences", build(F32, &[PAST_GRID_LIMIT, 1], PAST_GRID_LIMIT));
    let offsets: Vec<_> = (0..=PAST_GRID_LIMIT).map(|sequence| (sequence / 64) as f64).collect();
    cases.medium("many packed sequences", packed(build, BF16, PAST_GRID_LIMIT / 64, &offsets));
}

/// Counts that all divide the largest.
pub fn random_heads<const N: usize>(random: &mut Random) -> [usize; N] {
    let mut heads = [(); N].map(|()| random.pick(&[1, 2, 3, 6]));
    if !heads.contains(&6) {
        heads[N / 2] = 6;
    }
    heads
}

pub fn random_case(random: &mut Random, dtype: DType, build: Build<'_>) -> Case {
    let case = if random.coin() {
        let batch = random.between(1, 3);
        build(dtype, &[batch, random.between(4, 70)], batch)
    } else {
        let mut offsets = vec![0.0, random.between(4, 40) as f64];
        (0..random.between(0, 3)).for_each(|last| offsets.push(offsets[last + 1] + random.between(0, 40) as f64));
        packed(build, dtype, offsets[offsets.len() - 1] as usize + random.between(0, 2), &offsets)
    };
    case.when(random.coin(), stateless)
}
