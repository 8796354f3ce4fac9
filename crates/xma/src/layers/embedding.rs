use super::{Initializer, Module, Parameter};
use crate::{Result, Tensor, View, ops};

/// A table of vectors, looked up by id.
#[derive(Debug)]
pub struct Embedding {
    weight: Parameter,
}

/// What [`Embedding::backward`] needs.
#[derive(Debug)]
pub struct EmbeddingContext {
    ids: Tensor,
}

module!(Embedding { own: [weight], optional: [], inner: [] });

impl Embedding {
    /// A table whose values start with a variance of 1, as in PyTorch.
    pub fn new(initializer: &mut Initializer, entries: usize, width: usize) -> Result<Self> {
        Ok(Self::from_parameter(initializer.uniform(&[entries, width], 1.0)?))
    }

    /// A layer with the table `[entries, width]`.
    pub fn from_parameter(weight: Parameter) -> Self {
        Self { weight }
    }

    /// Turns i32 or i64 ids `[...]` into `[..., width]`.
    pub fn forward(&self, ids: Tensor) -> Result<(Tensor, EmbeddingContext)> {
        let y = crate::embedding(self.weight.stream(), ops::Embedding::new(self.weight.value(), ids.view()))?;
        Ok((y, EmbeddingContext { ids }))
    }

    /// Adds to the table's gradient.
    pub fn backward(&mut self, EmbeddingContext { ids }: EmbeddingContext, dy: View<'_>) -> Result<()> {
        let stream = &self.weight.stream().clone();
        self.weight.accumulate(|table, dtable, write| {
            ops::Embedding::new(table, ids.view()).backward(dy, dtable, write).run(stream)
        })
    }
}
