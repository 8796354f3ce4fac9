//! One step of a model: from tokens of any number of sequences to logits.

use std::collections::BTreeMap;
use std::ops::Range;

use xma::ops::{CopyInto, Dequantize, Embedding, Project, RmsNorm, Weight};
use xma::{DType, Result, Tensor, View, ViewMut, Write};

use super::LanguageModel;
use super::description::{Body, Branch, Linear, Norm};

/// The tokens of one step. Every view holds indices on the device.
pub(crate) struct Tokens<'a> {
    pub ids: View<'a>,
    pub positions: View<'a>,
    /// For the paged caches of each window.
    pub pages: BTreeMap<Option<usize>, Pages<'a>>,
    /// For the recurrent states. Together they cover the tokens.
    pub runs: Vec<Run<'a>>,
    /// Unless each sequence has one token: where each one's start, and which tokens' logits are wanted.
    pub packing: Option<[View<'a>; 2]>,
}

pub(crate) struct Pages<'a> {
    /// For each token.
    pub slots: View<'a>,
    /// For each sequence.
    pub block_table: View<'a>,
    pub lengths: View<'a>,
}

/// Tokens that a recurrence takes in one call.
#[allow(clippy::large_enum_variant, reason = "a step has a few, and they live only as long as it does")]
pub(crate) enum Run<'a> {
    /// One token of each of several sequences.
    Steps { tokens: Range<usize>, slots: View<'a>, is_new: View<'a> },
    /// A chunk of one sequence's prompt.
    Scan { tokens: Range<usize>, slot: usize, is_new: bool },
}

/// What a branch reads: the residual stream, under a norm that its first product applies.
#[derive(Clone, Copy)]
pub(super) struct Normed<'a> {
    pub x: View<'a>,
    pub norm: Norm,
}

impl LanguageModel {
    /// Adds the tokens to the caches, and writes the logits of those that follow. Each branch has the tensors of its
    /// [`Branch::caches`], and after a cache in FP8 its scales.
    pub(crate) fn forward(&self, tokens: &Tokens<'_>, caches: &mut [Vec<Tensor>], logits: ViewMut<'_>) -> Result<()> {
        let (stream, config) = (self.stream(), self.config());
        let mut x = self.embed(tokens.ids)?;
        // After the last mixer, only the tokens whose logits are wanted go on.
        let is_mixer = |branch: &Branch| matches!(branch.body, Body::Attention(_) | Body::Recurrent(_));
        let mixed = config.branches.iter().rposition(is_mixer).map_or(0, |last| last + 1);
        let mut branches = config.branches.iter().zip(caches);
        for (branch, caches) in branches.by_ref().take(mixed) {
            self.add_branch(branch, tokens, caches, &mut x)?;
        }
        if let Some([_, wanted]) = tokens.packing {
            if wanted.is_empty() {
                return Ok(());
            }
            x = xma::embedding(stream, Embedding::new(x.view(), wanted))?;
        }
        for (branch, caches) in branches {
            self.add_branch(branch, tokens, caches, &mut x)?;
        }
        let weight = if config.is_tied { config.embedding } else { config.head };
        let head = Linear { weight, bias: None, outputs: config.vocabulary };
        self.project_normed(head, Normed { x: x.view(), norm: config.norm }).forward(logits).run(stream)
    }

    fn embed(&self, ids: View<'_>) -> Result<Tensor> {
        let (stream, config) = (self.stream(), self.config());
        let new = || Tensor::empty(stream, DType::F32, &[ids.len(), config.width]);
        let mut rows = new()?;
        match self.matrix(config.embedding) {
            Weight::Quantized(table) => Dequantize::new(table).ids(ids).forward(rows.view_mut()).run(stream)?,
            _ => Embedding::new(self.weight(config.embedding), ids).forward(rows.view_mut()).run(stream)?,
        }
        if config.embedding_scale == 1.0 {
            return Ok(rows);
        }
        let mut scaled = new()?;
        CopyInto::new(rows.view(), scaled.view_mut()).scale(config.embedding_scale).run(stream)?;
        Ok(scaled)
    }

    fn add_branch(&self, branch: &Branch, tokens: &Tokens<'_>, caches: &mut [Tensor], x: &mut Tensor) -> Result<()> {
        let input = Normed { x: x.view(), norm: branch.norm };
        let (hidden, output) = match &branch.body {
            Body::Attention(mixer) => (self.attend(mixer, input, tokens, caches)?, mixer.output),
            Body::Recurrent(mixer) => (self.recur(mixer, input, &tokens.runs, caches)?, mixer.output),
            Body::Mlp(mlp) => return self.add_mlp(branch, mlp, x),
            Body::Experts(experts) => return self.add_experts(experts, branch.norm, x),
        };
        self.add_product(branch, self.project(output, hidden.view()), x.view_mut())
    }

    pub(super) fn add_product(&self, branch: &Branch, product: Project<'_>, x: ViewMut<'_>) -> Result<()> {
        let stream = self.stream();
        let Some(post_norm) = branch.post_norm else { return product.add_to(x).run(stream) };
        let mut y = Tensor::empty(stream, DType::F32, x.shape())?;
        product.forward(y.view_mut()).run(stream)?;
        let y = self.normalize(Normed { x: y.view(), norm: post_norm }, DType::F32)?;
        CopyInto::new(y.view(), x).write(Write::Add).run(stream)
    }

    pub(super) fn project_normed<'a>(&'a self, linear: Linear, Normed { x, norm }: Normed<'a>) -> Project<'a> {
        self.project(linear, x).rmsnorm(self.weight(norm.weight), norm.eps)
    }

    /// For a norm that no product applies.
    pub(super) fn normalize(&self, Normed { x, norm }: Normed<'_>, dtype: DType) -> Result<Tensor> {
        let mut y = Tensor::empty(self.stream(), dtype, x.shape())?;
        RmsNorm::new(x, norm.eps).weight(self.weight(norm.weight)).forward(y.view_mut()).run(self.stream())?;
        Ok(y)
    }
}
