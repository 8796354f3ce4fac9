//! Tensor views, op definitions and the backend interface of XMA.
//!
//! This crate holds no kernels. Each module under [`ops`] has one op's arguments, its shape rule and the trait that
//! a backend implements for it. Programs use the `xma` crate; a backend for another chip depends on this one and
//! starts at [`backend::Backend`].

pub mod backend;
mod buffer;
mod check;
#[allow(missing_docs, reason = "internal")]
mod dispatch;
pub mod distributed;
mod dtype;
mod error;
mod fp8;
mod graph;
mod layout;
pub mod ops;
mod overlap;
pub mod quantized;
mod recording;
#[allow(missing_docs, reason = "internal")]
mod signature;
mod stream;
mod tensor;
mod view;

/// What the other crates of this workspace need, and users do not. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::ops::fused_products::{FusedProductKernels, Gate, GateGradient, LinearLoss, RoutedSum, ScaledSum};
    pub use crate::ops::moe::up_projection::Choices;
    pub use crate::recording::{Graphs, Replay};
    pub use crate::signature::*;
}

pub use buffer::Buffer;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use fp8::f8e4m3;
pub use graph::{Graph, GraphState};
pub use half::{bf16, f16};
pub use ops::Write;
pub use stream::Stream;
pub use tensor::Tensor;
pub use view::{View, ViewMut};
