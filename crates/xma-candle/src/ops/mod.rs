//! The inputs and options of each function, as builders. They hold candle's tensors, which are cheap to clone.
//!
//! Names, the order of arguments, defaults and formulas are those of [`xma::ops`].

/// Builder methods that set a field of the same name.
macro_rules! setters {
    () => {};
    ($(#[$doc:meta])* $name:ident: Some(&Tensor); $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name<'a>(mut self, $name: impl Into<Option<&'a Tensor>>) -> Self {
            self.$name = $name.into().cloned();
            self
        }
        setters!($($rest)*);
    };
    ($(#[$doc:meta])* $name:ident: Some($type:ty); $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: impl Into<Option<$type>>) -> Self {
            self.$name = $name.into();
            self
        }
        setters!($($rest)*);
    };
    ($(#[$doc:meta])* $name:ident: $type:ty; $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name;
            self
        }
        setters!($($rest)*);
    };
}

mod attention;
mod cross_entropy;
mod fused_linear_cross_entropy;
mod gru;
mod linear_attention;
mod m2rnn;
mod moe;
mod p_norm;
mod rmsnorm;
mod rnn;
mod rope;
mod route;
mod router_loss;
mod softmax;
mod swiglu;
mod swiglu_packed;

pub use attention::Attention;
pub use cross_entropy::CrossEntropy;
pub use fused_linear_cross_entropy::FusedLinearCrossEntropy;
pub use gru::Gru;
pub use linear_attention::LinearAttention;
pub use m2rnn::M2Rnn;
pub use moe::Moe;
pub use p_norm::PNorm;
pub use rmsnorm::RmsNorm;
pub use rnn::Rnn;
pub use rope::{Rope, Rotary};
pub use route::Route;
pub use router_loss::RouterLoss;
pub use softmax::Softmax;
pub use swiglu::Swiglu;
pub use swiglu_packed::SwigluPacked;
pub use xma::ops::{Activation, GateLayout, Reduction};

/// What every op's module uses.
mod prelude {
    pub(super) use candle_core::{DType, Tensor};
    pub(super) use xma::{Result, Write, ops};

    pub(super) use crate::autograd::{Op, Upstream};
    pub(super) use crate::call::{Argument, Call};
    pub(super) use crate::output::{Output, optional_mut};
}
