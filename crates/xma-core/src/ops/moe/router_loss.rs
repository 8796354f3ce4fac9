use crate::ops::prelude::*;
use crate::ops::{ContinuousCount, SumRows};

/// The two auxiliary losses of a router, both 0 when no token has an expert.
///
/// ```text
/// losses[0] = experts · Σₑ share of the choices that are e · mean(softmax(logits)[e])
/// losses[1] = mean(logsumexp(logits)²)
/// ```
///
/// The first is the Switch Transformer's load-balancing loss, which is 1 for an even load. The second is the z-loss.
/// A choice of an expert that does not exist, such as -1, is left out of the shares. A token with only such choices, as
/// padding has, is left out of the means too: its logits may be anything, and their gradient is 0.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let logits = Tensor::full(&stream, DType::F32, &[2, 2], 0.0)?;
/// let experts = Tensor::from_slice(&stream, &[2, 1], &[0, 1])?;
/// let losses = xma::router_loss(&stream, RouterLoss::new(logits.view(), experts.view()))?;
/// assert!((losses.to_f32_vec()?[0] - 1.0).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("router_loss")]
pub struct RouterLoss<'a> {
    #[input([.., expert_count])]
    logits: View<'a>,
    /// The choices.
    #[input([.., top_k], dtype = index, Contiguous)]
    experts: View<'a>,
}

#[forward(composite)]
pub struct RouterLossForward<'a> {
    op: RouterLoss<'a>,
    #[output([2], dtype = f32, Any)]
    losses: ViewMut<'a>,
}

#[backward]
pub struct RouterLossBackward<'a> {
    op: RouterLoss<'a>,
    /// That is each one's coefficient.
    #[gradient(Contiguous)]
    dlosses: View<'a>,
    #[gradient]
    dlogits: ViewMut<'a>,
}

/// A pass that finds the routed tokens: those with a choice of an expert that exists.
#[derive(Debug)]
#[non_exhaustive]
pub struct RouterLossMarks<'a> {
    /// Contiguous `[..., top_k]`, and not empty.
    pub choices: View<'a>,
    /// The number of experts.
    pub experts: usize,
    /// Contiguous i32 `[tokens]`: 1 for a routed token, and 0 for any other.
    pub is_routed: ViewMut<'a>,
}

/// A pass over the tokens. A routed token's two terms are `experts · Σₑ counts[e] · softmax(logits)[e] / Σₑ counts[e]`
/// and `logsumexp(logits)²`, each over the number of routed tokens. Another token's terms and gradient are 0.
#[derive(Debug)]
#[non_exhaustive]
pub struct RouterLossRows<'a> {
    /// Has [`rows`](View::rows), and is not empty.
    pub logits: View<'a>,
    /// Contiguous i64 `[experts]`.
    pub counts: View<'a>,
    /// As [`RouterLossMarks`] set it.
    pub is_routed: View<'a>,
    /// Contiguous i64 `[1]`: the number of routed tokens.
    pub routed: View<'a>,
    /// Contiguous f32 `[2]`, given for the gradient.
    pub dlosses: Option<View<'a>>,
    /// The terms as contiguous f32 `[tokens, 2]`, or with `dlosses` the gradient of the logits, which has rows.
    pub out: ViewMut<'a>,
}

/// Kernels for [`RouterLoss`].
pub trait RouterLossKernels {
    /// Sets `is_routed`.
    fn mark(&self, stream: &Stream, call: Checked<RouterLossMarks<'_>>) -> Result<()>;
    /// Sets `out`.
    fn rows(&self, stream: &Stream, call: Checked<RouterLossRows<'_>>) -> Result<()>;
}

impl RouterLoss<'_> {
    /// Counts the choices and the routed tokens, and makes a pass over the tokens.
    fn pass(&self, stream: &Stream, dlosses: Option<View<'_>>, out: ViewMut<'_>) -> Result<()> {
        let (logits, experts) = (self.logits, self.logits.shape()[self.logits.shape().len() - 1]);
        let mut counts = Tensor::empty(stream, DType::I64, &[experts])?;
        ContinuousCount::new(self.experts).forward(counts.view_mut()).run(stream)?;

        let kernels = stream.kernels(Backend::router_loss)?;
        let mut marks = Tensor::empty(stream, DType::I32, &[logits.len() / experts])?;
        kernels
            .mark(stream, Checked(RouterLossMarks { choices: self.experts, experts, is_routed: marks.view_mut() }))?;
        let mut tokens_by_mark = Tensor::empty(stream, DType::I64, &[2])?;
        ContinuousCount::new(marks.view()).forward(tokens_by_mark.view_mut()).run(stream)?;

        let (is_routed, routed) = (marks.view(), tokens_by_mark.view().narrow(0, 1, 1)?);
        kernels.rows(stream, Checked(RouterLossRows { logits, counts: counts.view(), is_routed, routed, dlosses, out }))
    }
}

impl RouterLossForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let tokens = self.op.logits.rows().map_or(0, |rows| rows.count());
        let mut terms = Tensor::empty(stream, DType::F32, &[tokens, 2])?;
        if tokens > 0 {
            self.op.pass(stream, None, terms.view_mut())?;
        }
        SumRows::new(terms.view()).forward(self.losses).run(stream)
    }
}

impl RouterLossBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, Checked(call)| {
            call.op.pass(stream, Some(call.dlosses), call.dlogits)
        })
    }
}
