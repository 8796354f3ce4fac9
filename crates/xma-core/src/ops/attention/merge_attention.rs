use crate::ops::prelude::*;

const CHECK: Check = Check("merge_attention");

/// Extends the results of [`Attention`](crate::ops::Attention) over some keys with its results over others, in place.
///
/// ```text
/// lse' = ln(exp(lse) + exp(part_lse))
/// y'   = y · exp(lse − lse') + part_y · exp(part_lse − lse')
/// ```
///
/// Start from zeros and −∞, and keep `y` in f32 to round only once. Gradients need no pass here: see
/// [`Attention::backward`](crate::ops::Attention::backward).
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let part_y = Tensor::full(&stream, DType::F32, &[1, 1, 1, 1], 4.0)?;
/// let part_lse = Tensor::full(&stream, DType::F32, &[1, 1, 1], 0.0)?;
/// let mut y = Tensor::full(&stream, DType::F32, &[1, 1, 1, 1], 2.0)?;
/// let mut lse = Tensor::zeros(&stream, DType::F32, &[1, 1, 1])?;
/// MergeAttention::new(part_y.view(), part_lse.view(), y.view_mut(), lse.view_mut()).run(&stream)?;
/// assert!((y.to_f32_vec()?[0] - 3.0).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct MergeAttention<'a> {
    /// `[..., size]`.
    pub part_y: View<'a>,
    /// f32 `[...]`.
    pub part_lse: View<'a>,
    /// Of the shape of `part_y`.
    pub y: ViewMut<'a>,
    /// f32 `[...]`.
    pub lse: ViewMut<'a>,
}

/// Kernels for [`MergeAttention`].
pub trait MergeAttentionKernels {
    /// `y` and `part_y` have [`rows`](View::rows) and are not empty. The others are contiguous.
    fn merge(&self, stream: &Stream, call: Checked<MergeAttention<'_>>) -> Result<()>;
}

impl<'a> MergeAttention<'a> {
    /// Merges a part into `y` and `lse`.
    pub fn new(part_y: View<'a>, part_lse: View<'a>, y: ViewMut<'a>, lse: ViewMut<'a>) -> Self {
        Self { part_y, part_lse, y, lse }
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let (queries, _) = CHECK.rows("part_y", &call.part_y)?;
        CHECK.exactly("part_lse", call.part_lse, DType::F32, queries)?;
        CHECK.floats("y", &call.y, call.part_y.shape())?;
        CHECK.exactly("lse", &call.lse, DType::F32, queries)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::merge_attention)?;
        call.dispatch(stream, &stand_ins, |call| kernels.merge(stream, call))
    }
}

impl<'a> Call<'a> for MergeAttention<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("part_y", &mut self.part_y, Need::Rows)?;
        visit.input("part_lse", &mut self.part_lse, Need::Contiguous)?;
        visit.written("y", &mut self.y, Need::Rows, Write::Add)?;
        visit.written("lse", &mut self.lse, Need::Contiguous, Write::Add)
    }
}
