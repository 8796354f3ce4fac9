//! XMA's fused kernels as differentiable functions on [candle](candle_core) tensors.
//!
//! Each function takes a builder from [`ops`], as the function of the same name in the `xma` crate does, and its results
//! take part in candle's [`backward`](candle_core::Tensor::backward).
//!
//! ```
//! use candle_core::{Device, Tensor, Var};
//! use xma_candle::ops::Rnn;
//!
//! # fn main() -> candle_core::Result<()> {
//! let x = Tensor::randn(0f32, 1.0, (2, 100, 4, 16), &Device::Cpu)?;
//! let weight = Var::randn(0f32, 0.2, (4, 16, 16), &Device::Cpu)?;
//!
//! let out = xma_candle::rnn(Rnn::new(&x, &weight).gradient_clipping(1.0))?;
//! let gradients = (out.y.sum_all()? + out.final_state.sum_all()?)?.backward()?;
//! assert_eq!(gradients.get(&weight).unwrap().dims(), [4, 16, 16]);
//! # Ok(())
//! # }
//! ```
//!
//! - Floats are f32, f16 or bf16, and a result has the dtype of the first input unless its function says otherwise.
//! - Labels, offsets and positions are u32, i32 or i64. A u32 is read as an i32.
//! - Tensors are read in place, at any offset and strides, if their last axis is dense.
//! - They are on the CPU, or with the `cuda` feature on a CUDA device, where work is queued on candle's stream.
//! - Gradients cannot be differentiated again.

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
mod candle_page {}

mod autograd;
#[macro_use]
mod builder;
mod call;
#[cfg(feature = "cuda")]
mod cuda;
mod declared;
mod device;
#[cfg(feature = "cuda")]
mod fence;
mod functional;
mod moe;
mod output;
mod quantized;
mod relay;

pub use functional::*;
pub use quantized::{QuantizedWeight, quantized_linear};
