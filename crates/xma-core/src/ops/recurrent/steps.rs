//! The recurrences' steps for decoding, which keep their states in a pool.

use super::gated_kernels::Pool;
use crate::backend::Fault;
use crate::ops::prelude::*;
use crate::ops::{CausalConv1d, Gru, M2Rnn, Rnn};

/// A [`CausalConv1d`] for decoding, with the pool of an [`RnnStep`].
///
/// A slot may keep more inputs than the `width − 1` that the convolution reads, and the pool may have any strides.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 1, 1], &[3.0f32])?;
/// let weight = Tensor::from_slice(&stream, &[1, 2], &[10.0f32, 1.0])?;
/// let slots = Tensor::from_slice(&stream, &[1], &[1])?;
/// let mut states = Tensor::from_slice(&stream, &[2, 1, 1], &[7.0f32, 2.0])?;
/// let mut y = x.view().to_tensor()?;
/// let step = CausalConv1dStep::new(CausalConv1d::new(x.view(), weight.view())).slots(slots.view());
/// step.forward(states.view_mut(), y.view_mut()).run(&stream)?;
/// assert_eq!((y.to_f32_vec()?, states.to_f32_vec()?), (vec![23.0], vec![7.0, 3.0]));
/// # Ok::<(), xma::Error>(())
/// ```
#[op("causal_conv1d_step", rules)]
pub struct CausalConv1dStep<'a> {
    /// The tokens, the weights and the options.
    #[flatten]
    scan: CausalConv1d<'a>,
    /// Each entry's place in the pool. Without it the pool is the batch, in order.
    #[input([sequences?], dtype = index, Contiguous)]
    slots: Option<View<'a>>,
    /// Where this is not 0, the state starts at zero.
    #[input([sequences?], dtype = index, Contiguous)]
    is_new: Option<View<'a>>,
}

#[forward(kernel = steps.causal_conv1d, rules, own_output_shape)]
pub struct CausalConv1dStepForward<'a> {
    op: CausalConv1dStep<'a>,
    /// The pool: each channel's latest inputs, oldest first.
    #[updated([pool?, channels, history?], Any)]
    states: ViewMut<'a>,
    #[output([.., channels], dtype = x)]
    y: ViewMut<'a>,
}

/// An [`Rnn`] for decoding: a few tokens of each sequence, with the states updated in place in a pool.
///
/// The slots are read on the device, so a graph can be replayed for other sequences. The scan is `[batch, length,
/// ...]`, and has no `state` of its own. An entry whose slot is negative is padding: it changes no state, and its
/// outputs are zeros. So are those of a slot past the pool, which a later call reports. No slot may be named twice.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[2, 1, 1, 1], 0.0)?;
/// let weight = Tensor::full(&stream, DType::F32, &[1, 1, 1], 100.0)?;
/// let slots = Tensor::from_slice(&stream, &[2], &[1, -1])?;
/// let mut states = Tensor::full(&stream, DType::F32, &[2, 1, 1], 0.5)?;
/// let mut y = Tensor::empty(&stream, DType::F32, x.shape())?;
/// let step = RnnStep::new(Rnn::new(x.view(), weight.view())).slots(slots.view());
/// step.forward(states.view_mut(), y.view_mut()).run(&stream)?;
/// assert_eq!(states.to_f32_vec()?[0], 0.5);
/// assert!(states.to_f32_vec()?[1] > 0.999 && y.to_f32_vec()?[1] == 0.0);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("rnn_step", rules)]
pub struct RnnStep<'a> {
    /// The tokens and the weight.
    #[flatten]
    scan: Rnn<'a>,
    /// Each entry's place in the pool. Without it the pool is the batch, in order.
    #[input([sequences?], dtype = index, Contiguous)]
    slots: Option<View<'a>>,
    /// Where this is not 0, the entry starts a sequence: its state starts at zero, whatever its slot holds.
    #[input([sequences?], dtype = index, Contiguous)]
    is_new: Option<View<'a>>,
}

#[forward(kernel = steps.rnn, rules, own_output_shape)]
pub struct RnnStepForward<'a> {
    op: RnnStep<'a>,
    /// The pool.
    #[updated([pool?, heads, size], Contiguous)]
    states: ViewMut<'a>,
    #[output([.., heads, size], dtype = x)]
    y: ViewMut<'a>,
}

/// A [`Gru`] for decoding, with the pool of an [`RnnStep`].
#[op("gru_step", rules)]
pub struct GruStep<'a> {
    /// The tokens and the weights.
    #[flatten]
    scan: Gru<'a>,
    /// Each entry's place in the pool. Without it the pool is the batch, in order.
    #[input([sequences?], dtype = index, Contiguous)]
    slots: Option<View<'a>>,
    /// Where this is not 0, the state starts at zero.
    #[input([sequences?], dtype = index, Contiguous)]
    is_new: Option<View<'a>>,
}

#[forward(kernel = steps.gru, rules, own_output_shape)]
pub struct GruStepForward<'a> {
    op: GruStep<'a>,
    /// The pool.
    #[updated([pool?, heads, size], Contiguous)]
    states: ViewMut<'a>,
    #[output([.., heads, size], dtype = x)]
    y: ViewMut<'a>,
}

/// An [`M2Rnn`] for decoding, with the pool of an [`RnnStep`].
#[op("m2rnn_step", rules)]
pub struct M2RnnStep<'a> {
    /// The tokens and the weight.
    #[flatten]
    scan: M2Rnn<'a>,
    /// Each entry's place in the pool. Without it the pool is the batch, in order.
    #[input([sequences?], dtype = index, Contiguous)]
    slots: Option<View<'a>>,
    /// Where this is not 0, the state starts at zero.
    #[input([sequences?], dtype = index, Contiguous)]
    is_new: Option<View<'a>>,
}

#[forward(kernel = steps.m2rnn, rules, own_output_shape)]
pub struct M2RnnStepForward<'a> {
    op: M2RnnStep<'a>,
    /// The pool.
    #[updated([pool?, heads, key, value], Contiguous)]
    states: ViewMut<'a>,
    #[output([.., heads, value], dtype = q)]
    y: ViewMut<'a>,
}

/// Kernels for the steps. Each is promised at least one token and one entry, and a pool that may be empty. It sets `y`
/// and updates the named slots, and a slot past the pool raises [`slots_fault`].
pub trait StepKernels {
    /// The pool has any strides.
    fn causal_conv1d(&self, stream: &Stream, call: Checked<CausalConv1dStepForward<'_>>) -> Result<()>;
    /// The pool is contiguous.
    fn rnn(&self, stream: &Stream, call: Checked<RnnStepForward<'_>>) -> Result<()>;
    /// The pool is contiguous.
    fn gru(&self, stream: &Stream, call: Checked<GruStepForward<'_>>) -> Result<()>;
    /// The pool is contiguous.
    fn m2rnn(&self, stream: &Stream, call: Checked<M2RnnStepForward<'_>>) -> Result<()>;
}

/// For backends: what a slot past the pool raises.
pub fn slots_fault(stream: &Stream) -> Fault {
    stream.fault("slots", "different slots, each below the number of states")
}

/// What every step asks of its scan, given its first input, its `state` and its `cu_seqlens`.
pub(super) fn step_rules(
    sizes: &Sizes<'_>,
    (name, tokens): (&'static str, View<'_>),
    [state, cu_seqlens, is_new]: [Option<View<'_>>; 3],
) -> Result<()> {
    let has_tokens = is_new.is_none_or(|is_new| is_new.is_empty()) || sizes.size("tokens") > 0;
    sizes.check().shape_is(name, tokens, has_tokens, "at least one token, since `is_new` is given")?;
    sizes.check().fits_i32(name, sizes.size("tokens"), "tokens")?;
    sizes.check().fits_i32(name, sizes.size("heads"), "heads")?;
    match [("state", state), ("cu_seqlens", cu_seqlens)].into_iter().find(|(_, view)| view.is_some()) {
        Some((name, _)) => Err(crate::Error::invalid_argument(sizes.op(), name, "a value", "none in a step")),
        None => Ok(()),
    }
}

pub(super) fn pool_rules(sizes: &Sizes<'_>, states: View<'_>, slots: Option<View<'_>>) -> Result<()> {
    let entries = sizes.size("sequences");
    let expected = format_args!("a state for each of the {entries} entries of the batch, or else `slots`");
    sizes.check().shape_is("states", states, slots.is_some() || sizes.size("pool") == entries, expected)
}

fn history_rules(sizes: &Sizes<'_>, states: View<'_>) -> Result<()> {
    let read = sizes.size("width") - 1;
    let expected = format_args!("[pool, channels, history] with a history of at least {read}, the width less 1");
    sizes.check().shape_is("states", states, sizes.size("history") >= read, expected)
}

/// Takes each step with its pass, its scan, the scan's first input, and any further rules for its states.
macro_rules! steps {
    ($($step:ident, $pass:ident, $scan:ident, $first:ident $(, $states_rules:ident)?;)*) => {$(
        impl $step<'_> {
            fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
                let scan = &self.scan;
                step_rules(sizes, (stringify!($first), scan.$first), [scan.state, scan.cu_seqlens, self.is_new])
            }
        }

        impl<'a> $pass<'a> {
            /// For backends: the scan, the pool and `y`.
            pub fn into_parts(self) -> ($scan<'a>, Pool<'a>, ViewMut<'a>) {
                let $step { scan, slots, is_new } = self.op;
                (scan, Pool { states: self.states, entries: self.y.shape()[0], slots, is_new }, self.y)
            }

            fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
                $($states_rules(sizes, self.states.view())?;)?
                pool_rules(sizes, self.states.view(), self.op.slots)
            }
        }
    )*};
}

steps! {
    CausalConv1dStep, CausalConv1dStepForward, CausalConv1d, x, history_rules;
    RnnStep, RnnStepForward, Rnn, x;
    GruStep, GruStepForward, Gru, x;
    M2RnnStep, M2RnnStepForward, M2Rnn, q;
}
