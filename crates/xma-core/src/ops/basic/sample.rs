use crate::backend::Fault;
use crate::ops::prelude::*;

const CHECK: Check = Check("sample");

/// Chooses a token for each row of logits: the first of the largest, or a draw from `softmax(logits / temperature)`.
///
/// `top_k` and then `top_p` narrow a draw. Tokens that tie with the last one kept are kept too. The random numbers
/// depend only on the seed, the row's entry of `draws` and the token, so they are the same on every backend and in any
/// batch. A row with NaN or +∞, or with nothing but −∞, gives −1, and a later call reports it.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let logits = Tensor::from_slice(&stream, &[1, 3], &[0.0f32, 2.0, 1.0])?;
/// let tokens = xma::sample(&stream, Sample::new(logits.view()))?;
/// assert_eq!(tokens.to_vec::<i64>()?, [1]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Sample<'a> {
    /// `[..., vocabulary]`.
    pub logits: View<'a>,
    /// 0 takes the largest.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest of the likeliest tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Selects the random numbers.
    pub seed: u64,
    /// i32 or i64 `[...]`: a number for each draw, which a temperature above 0 needs. It is a tensor, so that a graph
    /// can draw anew.
    pub draws: Option<View<'a>>,
}

/// [`Sample`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SampleForward<'a> {
    /// The inputs.
    pub op: Sample<'a>,
    /// i32 or i64 `[...]`.
    pub tokens: ViewMut<'a>,
}

/// Kernels for [`Sample`]. There is at least one row. The logits have [`rows`](View::rows), and the other views are
/// contiguous. `top_k` is below the vocabulary, and without a temperature nothing narrows the choice.
pub trait SampleKernels {
    /// Sets each token to the first kept one with the largest `logit − temperature · ln(−ln(1 − u))`, where `u` is
    /// [`Sample::uniform`]. A bad row raises [`Sample::fault`].
    fn forward(&self, stream: &Stream, call: Checked<SampleForward<'_>>) -> Result<()>;
}

/// One output of SplitMix64.
fn split_mix(state: u64, index: u64) -> u64 {
    let z = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

impl<'a> Sample<'a> {
    /// Takes the largest logit of each row.
    pub fn new(logits: View<'a>) -> Self {
        Self { logits, temperature: 0.0, top_k: None, top_p: 1.0, seed: 0, draws: None }
    }

    setters! {
        /// Draws at random, if above 0.
        temperature: f32;
        /// Draws among this many of the likeliest tokens.
        top_k: Some(usize);
        /// Draws among the likeliest tokens that hold this much of the probability.
        top_p: f32;
        /// Selects the random numbers.
        seed: u64;
        /// Numbers each row's draw. The same number gets the same random numbers again.
        draws: Some(View<'a>);
    }

    /// Writes the choices to `tokens`.
    pub fn forward(self, tokens: ViewMut<'a>) -> SampleForward<'a> {
        SampleForward { op: self, tokens }
    }

    /// For backends: a token's random number in a draw, between 0 and 1.
    #[inline]
    pub fn uniform(seed: u64, draw: i64, token: usize) -> f32 {
        let bits = split_mix(split_mix(split_mix(seed, 0), draw.cast_unsigned()), token as u64) >> 32;
        ((bits as u32 as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON / 2.0)
    }

    /// For backends: what a bad row raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("logits", "rows with a finite logit, and with no NaN or +inf")
    }
}

impl SampleForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let Sample { logits, temperature, top_k, top_p, draws, .. } = call.op;
        let (rows, vocabulary) = CHECK.rows("logits", &logits)?;
        CHECK.fits_i32("logits", vocabulary, "tokens")?;
        CHECK.value("temperature", temperature, (0.0..=1e30).contains(&temperature), "a number from 0 to 1e30")?;
        top_k.map_or(Ok(()), |top_k| CHECK.value("top_k", top_k, top_k > 0, "at least 1"))?;
        CHECK.value("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "a number above 0 and at most 1")?;
        if temperature > 0.0 && draws.is_none() {
            let expected = "a number for each row, since there is a temperature";
            return Err(crate::Error::invalid_argument(CHECK.0, "draws", "no value", expected));
        }
        CHECK.index("draws", draws)?;
        CHECK.shape("draws", draws, rows)?;
        CHECK.index("tokens", &call.tokens)?;
        CHECK.shape("tokens", &call.tokens, rows)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.tokens.is_empty() {
            return Ok(());
        }
        call.op.top_k = top_k.filter(|&top_k| top_k < vocabulary && temperature > 0.0);
        call.op.top_p = if temperature > 0.0 { top_p } else { 1.0 };
        let kernels = stream.kernels(Backend::sample)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for SampleForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("logits", &mut self.op.logits, Need::Rows)?;
        visit.input("draws", &mut self.op.draws, Need::Contiguous)?;
        visit.output("tokens", &mut self.tokens, Need::Contiguous)
    }
}
