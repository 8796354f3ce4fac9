//! The kernel trait of the steps that composite ops can run whole. Without it, they make them from other ops.

use super::loss::linear_loss_pass::RowSummaries;
use super::moe::up_projection::Choices;
use super::prelude::*;
use super::{Activation, GateLayout, LossOptions};

/// Matrix products with the passes around them. Each returns `false`, having written nothing, for what it does not take.
///
/// Sizes agree and are not 0, and matrices share a dtype unless a field says otherwise. Any strides may come.
pub trait FusedProductKernels {
    fn gate(&self, stream: &Stream, call: Checked<&Gate<'_>>) -> Result<bool>;

    fn gate_gradient(&self, stream: &Stream, call: Checked<&GateGradient<'_>>) -> Result<bool>;

    fn routed_sum(&self, stream: &Stream, call: Checked<&RoutedSum<'_>>) -> Result<bool>;

    fn scaled_sum(&self, stream: &Stream, call: Checked<&ScaledSum<'_>>) -> Result<bool>;

    /// The scratch that [`linear_loss`](Self::linear_loss) takes for each row, if it takes rows of these operands.
    /// Their width is then a multiple of 8.
    fn linear_loss_row_bytes(
        &self,
        x: &View<'_>,
        weight: &View<'_>,
        options: &LossOptions,
        summarizes: bool,
    ) -> Option<usize>;

    /// Called only where [`linear_loss_row_bytes`](Self::linear_loss_row_bytes) has a value.
    fn linear_loss(&self, stream: &Stream, call: Checked<LinearLoss<'_>>) -> Result<()>;
}

/// `gate, up = x weightsᵀ + biases`, and `y = activation(gate) · up`. Rows past the last offset are left alone.
#[derive(Debug)]
pub struct Gate<'a> {
    /// `[tokens, width]`.
    pub x: View<'a>,
    /// Those of gate and up: `[experts, inner, width]`, with one expert if there are no choices.
    pub weights: [View<'a>; 2],
    /// `[experts, inner]`, of any float dtype.
    pub biases: [Option<View<'a>>; 2],
    pub choices: Option<Choices<'a>>,
    pub activation: Activation,
    pub layout: GateLayout,
    /// Gate and up: `[rows, 2 · inner]`.
    pub hidden: Option<ViewMut<'a>>,
    /// `[rows, inner]`.
    pub y: ViewMut<'a>,
}

/// From the gradient of a gated MLP's result to that of gate and up. Rows past the last offset are left alone.
#[derive(Debug)]
pub struct GateGradient<'a> {
    /// `[tokens, outputs]`.
    pub dy: View<'a>,
    /// The second projection: `[experts, outputs, inner]`.
    pub weight: View<'a>,
    pub hidden: View<'a>,
    /// With the router's weights, `[tokens, top_k]` of any float dtype.
    pub choices: Option<(Choices<'a>, View<'a>)>,
    pub activation: Activation,
    pub layout: GateLayout,
    pub dhidden: ViewMut<'a>,
    /// [`Gate::y`] again, times the router's weights.
    pub activated: ViewMut<'a>,
    /// Only with choices. Any float dtype.
    pub drouter_weights: Option<ViewMut<'a>>,
    /// Only without choices: the sum of the rows of `dhidden`, in contiguous f32.
    pub dbias: Option<ViewMut<'a>>,
}

/// `y[expert] = Σ tokens[the row's token]ᵀ sorted[row]`, over the expert's rows.
#[derive(Debug)]
pub struct RoutedSum<'a> {
    pub tokens: View<'a>,
    pub sorted: View<'a>,
    pub choices: Choices<'a>,
    /// May be f32.
    pub y: ViewMut<'a>,
    pub write: Write,
}

/// `y = factor · Σ left[row]ᵀ right[row]`, over the rows that count. The sum is scaled before it is rounded.
#[derive(Debug)]
pub struct ScaledSum<'a> {
    pub left: View<'a>,
    pub right: View<'a>,
    /// Contiguous i32: 0, and the number of rows that count.
    pub offsets: View<'a>,
    /// One f32.
    pub factor: Option<View<'a>>,
    /// May be f32.
    pub y: ViewMut<'a>,
    pub write: Write,
    /// One f32, which is 1 or 0, and whether it must be 1 for the sum to be made.
    pub only_if: Option<(View<'a>, bool)>,
    /// Aligned, contiguous f32, which stands in for a sum that is not made. Without it `y` is then left alone.
    pub otherwise: Option<View<'a>>,
}

/// Each row's cross entropy of `x weightᵀ + bias`. The logits' gradients of ignored rows may be left alone.
#[derive(Debug)]
pub struct LinearLoss<'a> {
    pub x: View<'a>,
    pub weight: View<'a>,
    /// Contiguous, of any float dtype.
    pub bias: Option<View<'a>>,
    /// Contiguous, with the ignored ones last.
    pub labels: View<'a>,
    /// i32: 0, and the number of labels that count, or 0 to leave their rows to another call.
    pub offsets: View<'a>,
    /// i32: each row's entry in the summaries.
    pub order: View<'a>,
    pub summaries: Option<RowSummaries<'a>>,
    pub options: LossOptions,
    /// Contiguous f32.
    pub losses: ViewMut<'a>,
    /// The f32 gradients of the losses, and those of the logits, whose rows are aligned and padded to 8.
    pub gradients: Option<(View<'a>, ViewMut<'a>)>,
    /// Contiguous f32: the logits' gradients, as they are stored, times the weight. Ignored rows are set to 0.
    pub dx: Option<ViewMut<'a>>,
    /// Contiguous f32, by `order`, and only for bf16. With it, a row of the logits' gradients is its entry here times
    /// what is stored, which may spare a pass over them. An ignored row's entry is 0.
    pub factors: Option<ViewMut<'a>>,
    /// Contiguous: each row of `x` that counts, times its factor.
    pub scaled_x: Option<ViewMut<'a>>,
}

/// The backend's fused kernels, if it has any and no operand is empty.
pub(super) fn fused_kernels<'s>(stream: &'s Stream, operands: &[View<'_>]) -> Option<&'s dyn FusedProductKernels> {
    stream.backend().fused_products().filter(|_| operands.iter().all(|operand| !operand.is_empty()))
}

/// Asks `kernels` to take a step.
pub(super) fn offer<T>(
    kernels: Option<&dyn FusedProductKernels>,
    call: &T,
    take: impl FnOnce(&dyn FusedProductKernels, Checked<&T>) -> Result<bool>,
) -> Result<bool> {
    kernels.map_or(Ok(false), |kernels| take(kernels, Checked(call)))
}
