//! Tensor views, op definitions and the backend interface of XMA.
//!
//! This crate holds no kernels. Each module under [`ops`] has one op's arguments, its shape rule and the trait that
//! a backend implements for it. Programs use the `xma` crate; a backend for another chip depends on this one and
//! starts at [`backend::Backend`].

pub mod backend;
mod buffer;
mod check;
mod dispatch;
pub mod distributed;
mod dtype;
mod error;
mod fp8;
mod graph;
mod layout;
pub mod ops;
mod recording;
mod stream;
mod tensor;
mod view;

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
