//! Layers that own their weights.
//!
//! There is no autograd. A layer's `forward` returns its output and a context, and its `backward` takes that context
//! with the output's gradient, adds to the gradients of the layer's [`Parameter`]s, and returns the input's gradient.
//! A layer runs on the stream that it was made on.
//!
//! ```
//! use xma::layers::{Initializer, Linear, Module};
//! use xma::{DType, Tensor, optim};
//!
//! # fn main() -> xma::Result<()> {
//! let stream = xma::open("auto")?;
//! let mut layer = Linear::new(&mut Initializer::new(&stream, DType::F32, 0)?, 3, 2)?;
//! let mut optimizer = optim::AdamW::new(layer.parameters(), optim::AdamWConfig::default())?;
//!
//! let (y, context) = layer.forward(Tensor::full(&stream, DType::F32, &[1, 3], 1.0)?)?;
//! // `y` is its own gradient under the loss |y|² / 2.
//! layer.backward(context, y.view())?;
//! optimizer.step(layer.parameters_mut(), 0.01)?;
//!
//! let (smaller, _) = layer.forward(Tensor::full(&stream, DType::F32, &[1, 3], 1.0)?)?;
//! assert!(smaller.to_f32_vec()?[0].abs() < y.to_f32_vec()?[0].abs());
//! # Ok(())
//! # }
//! ```

/// Implements [`Module`] for a layer's own parameters, its optional ones, and the layers inside it.
macro_rules! module {
    ($layer:ty { own: [$($own:ident),*], optional: [$($optional:ident),*], inner: [$($inner:ident),*] }) => {
        impl Module for $layer {
            fn parameters(&self) -> Vec<(String, &Parameter)> {
                std::iter::empty()
                    $(.chain([(stringify!($own).to_owned(), &self.$own)]))*
                    $(.chain(self.$optional.iter().map(|parameter| (stringify!($optional).to_owned(), parameter))))*
                    $(.chain(super::prefixed(stringify!($inner), self.$inner.parameters())))*
                    .collect()
            }

            fn parameters_mut(&mut self) -> Vec<(String, &mut Parameter)> {
                std::iter::empty()
                    $(.chain([(stringify!($own).to_owned(), &mut self.$own)]))*
                    $(.chain(self.$optional.iter_mut().map(|parameter| (stringify!($optional).to_owned(), parameter))))*
                    $(.chain(super::prefixed(stringify!($inner), self.$inner.parameters_mut())))*
                    .collect()
            }
        }
    };
}

mod embedding;
mod initializer;
mod linear;
mod m2rnn;
mod parameter;
mod rmsnorm;
mod swiglu_mlp;
#[cfg(all(test, feature = "cpu"))]
mod tests;

pub use embedding::{Embedding, EmbeddingContext};
pub use initializer::{Initializer, Random};
pub use linear::{Linear, LinearContext};
pub use m2rnn::{M2Rnn, M2RnnConfig, M2RnnContext, M2RnnGradients, M2RnnInput, M2RnnOutput};
pub use parameter::Parameter;
pub use rmsnorm::{RmsNorm, RmsNormContext, RmsNormGradients};
pub use swiglu_mlp::{SwigluMlp, SwigluMlpContext};

/// Something with named parameters.
pub trait Module {
    /// Every parameter with its dotted name, such as `input_projection.weight`, always in the same order.
    fn parameters(&self) -> Vec<(String, &Parameter)>;

    /// The same, for writing.
    fn parameters_mut(&mut self) -> Vec<(String, &mut Parameter)>;
}

/// Puts `prefix` and a dot before each name, as a [`Module`] does for the modules inside it.
pub fn prefixed<P>(prefix: &str, parameters: Vec<(String, P)>) -> Vec<(String, P)> {
    parameters.into_iter().map(|(name, parameter)| (format!("{prefix}.{name}"), parameter)).collect()
}
