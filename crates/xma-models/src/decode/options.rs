use xma::ops::Sample;
use xma::{DType, View};

use crate::{Error, Result};

/// How each token is chosen; see [`Sample`]. The default is greedy.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Draws among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Draws among the likeliest tokens that hold this much of the probability.
    pub top_p: f32,
    /// Selects the random numbers. Each sequence has its own, by the order in which they were added.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: None, top_p: 1.0, seed: 0 }
    }
}

impl Sampling {
    pub(crate) fn validate(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, .. } = *self;
        Error::unless((0.0..=1e30).contains(&temperature), "temperature", temperature, "a number from 0 to 1e30")?;
        Error::unless(top_k != Some(0), "top_k", 0, "at least 1")?;
        Error::unless(top_p > 0.0 && top_p <= 1.0, "top_p", top_p, "a number above 0 and at most 1")
    }

    pub(crate) fn op<'a>(&self, logits: View<'a>, draws: View<'a>) -> Sample<'a> {
        Sample::new(logits)
            .temperature(self.temperature)
            .top_k(self.top_k)
            .top_p(self.top_p)
            .seed(self.seed)
            .draws(draws)
    }

    /// The number of the draw that follows `tokens` tokens of a sequence.
    pub(crate) fn draw(sequence: u64, tokens: usize) -> i64 {
        (sequence << 32 | tokens as u64).cast_signed()
    }
}

/// What a [`Decoder`](crate::Decoder) makes room for.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DecoderOptions {
    /// The most sequences at once.
    pub sequences: usize,
    /// The most tokens that one sequence reads. It is cut to the model's context.
    pub context: usize,
    /// Blocks in the cache. By default, enough for every sequence at its longest.
    pub blocks: Option<usize>,
    /// Tokens in a block.
    pub block_size: usize,
    /// By default that of the activations. FP8 is stored with a scale of 1.
    pub cache_dtype: Option<DType>,
    /// The most tokens of prompts that one step reads.
    pub chunk: usize,
    /// Whether steps without prompts replay a [`Graph`](xma::Graph).
    pub graphs: bool,
    /// How tokens are chosen.
    pub sampling: Sampling,
}

impl DecoderOptions {
    /// Greedy decoding of up to `sequences` sequences, of up to `context` tokens each.
    pub fn new(sequences: usize, context: usize) -> Self {
        let sampling = Sampling::default();
        Self {
            sequences,
            context,
            blocks: None,
            block_size: 16,
            cache_dtype: None,
            chunk: 1024,
            graphs: true,
            sampling,
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (name, size) in [
            ("sequences", self.sequences),
            ("context", self.context),
            ("block_size", self.block_size),
            ("chunk", self.chunk),
        ] {
            Error::unless((1..=1 << 28).contains(&size), name, size, "a number from 1 to 2^28")?;
        }
        if let Some(dtype) = self.cache_dtype {
            Error::unless(
                dtype.is_float() || dtype == DType::F8E4M3,
                "cache_dtype",
                dtype,
                "f32, f16, bf16 or f8e4m3",
            )?;
        }
        self.sampling.validate()
    }
}
