use crate::backend::Fault;
use crate::ops::prelude::*;

/// Chooses each token's `top_k` experts, best first, and weighs them by a softmax over the chosen logits.
///
/// Ties go to the lower index. NaN ranks above every number, and makes its token's weights NaN.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let logits = Tensor::from_slice(&stream, &[1, 4], &[0.0f32, 3.0, 1.0, 3.0])?;
/// let out = xma::route(&stream, Route::new(logits.view(), 2))?;
/// assert_eq!(out.experts.to_vec::<i32>()?, [1, 3]);
/// assert_eq!(out.weights.to_f32_vec()?, [0.5, 0.5]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("route", rules)]
pub struct Route<'a> {
    #[input([.., expert_count])]
    logits: View<'a>,
    /// From 1 to the number of experts.
    top_k: usize,
}

#[forward(kernel = route)]
pub struct RouteForward<'a> {
    op: Route<'a>,
    #[output([.., top_k?], dtype = i32, Contiguous)]
    experts: ViewMut<'a>,
    #[output([.., top_k?], dtype = f32 | float, Contiguous)]
    weights: ViewMut<'a>,
}

#[backward(kernel = route)]
pub struct RouteBackward<'a> {
    op: Route<'a>,
    #[gradient]
    dweights: View<'a>,
    #[saved]
    experts: View<'a>,
    /// It is 0 for those not chosen.
    #[gradient]
    dlogits: ViewMut<'a>,
}

/// Kernels for [`Route`]. `logits` and `dlogits` have [`rows`](View::rows) and are not empty; the rest are contiguous.
pub trait RouteKernels {
    /// Sets `experts` and `weights`.
    fn forward(&self, stream: &Stream, call: Checked<RouteForward<'_>>) -> Result<()>;
    /// Sets all of `dlogits`. A bad expert makes its token's row NaN and raises [`Route::fault`].
    fn backward(&self, stream: &Stream, call: Checked<RouteBackward<'_>>) -> Result<()>;
}

/// For an op that declares `expert_count` and `top_k`.
pub(super) fn check_top_k(sizes: &Sizes<'_>) -> Result<()> {
    let (experts, top_k) = (sizes.size("expert_count"), sizes.size("top_k"));
    sizes.check().value("top_k", top_k, (1..=experts).contains(&top_k), "a number from 1 to the number of experts")
}

impl Route<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        sizes.check().fits_i32("logits", sizes.size("expert_count"), "experts")?;
        check_top_k(sizes)
    }

    /// For backends: what a bad choice of expert raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("experts", "experts from 0 to one less than their number")
    }
}
