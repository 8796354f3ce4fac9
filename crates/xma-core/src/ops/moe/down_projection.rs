//! The second half of the experts' MLP. What it multiplies is made again in backward, not kept.

use super::up_projection::{Choices, Nonlinearity};
use crate::ops::fused_products::{GateGradient, RoutedSum, fused_kernels, offer};
use crate::ops::prelude::*;
use crate::ops::{CombineTokens, GroupedLinear};

/// Projects each sorted row by its expert, and sums each token's rows by the router's weights.
#[op("down_projection")]
pub struct DownProjection<'a> {
    /// What the nonlinearity is applied to, or without one what is projected.
    #[input([tokens * top_k, inputs * (1 + glu.is_some())], dtype = x, Any)]
    x: View<'a>,
    #[input([experts, width, inputs], dtype = x, Any)]
    weight: View<'a>,
    #[input([experts, width], Any)]
    bias: Option<View<'a>>,
    #[input([tokens?, top_k], Any)]
    router_weights: View<'a>,
    #[flatten]
    choices: Choices<'a>,
    #[flatten(default)]
    nonlinearity: Nonlinearity,
    /// `x` after the nonlinearity, if that is known already.
    #[input([tokens * top_k, inputs], dtype = x, Any)]
    activated: Option<View<'a>>,
}

#[forward(composite)]
pub struct DownProjectionForward<'a> {
    op: DownProjection<'a>,
    #[output([tokens?, width], Any)]
    y: ViewMut<'a>,
    /// The experts' outputs.
    #[saved([tokens * top_k, width], dtype = x, Any)]
    outputs: Option<ViewMut<'a>>,
}

#[backward(composite, activated = None)]
pub struct DownProjectionBackward<'a> {
    op: DownProjection<'a>,
    #[gradient(dtype = x)]
    dy: View<'a>,
    /// They are made again if they are absent and needed.
    #[saved]
    outputs: Option<View<'a>>,
    #[gradient]
    dx: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = x | f32)]
    dweight: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dbias: Option<ViewMut<'a>>,
    #[gradient]
    drouter_weights: Option<ViewMut<'a>>,
}

impl DownProjection<'_> {
    fn linear<'v>(&'v self, rows: View<'v>) -> GroupedLinear<'v> {
        GroupedLinear::new(rows, self.weight, self.choices.offsets).bias(self.bias)
    }

    /// Room for the rows before the projection, and after it.
    fn rows(&self, stream: &Stream, are_projected: bool) -> Result<Tensor> {
        self.choices.rows(stream, self.x.dtype(), self.weight.shape()[if are_projected { 1 } else { 2 }])
    }

    /// `x` after the nonlinearity, if there is one.
    fn activate(&self, stream: &Stream) -> Result<Option<Tensor>> {
        if self.nonlinearity.activation.is_none() && self.nonlinearity.glu.is_none() {
            return Ok(None);
        }
        let mut activated = self.rows(stream, false)?;
        self.nonlinearity.forward(stream, self.x, activated.view_mut()).map(|()| Some(activated))
    }

    /// Whether backward is likely to need the experts' outputs.
    pub(super) fn needs_outputs(&self, stream: &Stream) -> bool {
        !self.suits_fused_gradient() || stream.backend().fused_products().is_none()
    }

    /// A bias would add a term of its own to the router's gradient. And the fused pass rounds the activations times the
    /// router's weights, which f16 would lose to underflow whatever the loss is scaled by.
    fn suits_fused_gradient(&self) -> bool {
        self.nonlinearity.glu.is_some() && self.bias.is_none() && self.weight.dtype() == DType::BF16
    }
}

impl DownProjectionForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let (Self { op, y, outputs }, mut scratch) = (self, None);
        let made = if op.activated.is_none() { op.activate(stream)? } else { None };
        let mut outputs = match outputs {
            Some(outputs) => outputs,
            None => scratch.insert(op.rows(stream, true)?).view_mut(),
        };
        let rows = op.activated.or(made.as_ref().map(Tensor::view)).unwrap_or(op.x);
        op.linear(rows).forward(outputs.reborrow()).run(stream)?;
        CombineTokens::new(outputs.view(), op.choices.places).weights(op.router_weights).forward(y).run(stream)
    }
}

impl DownProjectionBackward<'_> {
    fn queue(mut self, stream: &Stream) -> Result<()> {
        if self.fused(stream)? {
            return Ok(());
        }
        let (op, activated, mut remade) = (self.op, self.op.activate(stream)?, None);
        let linear = op.linear(activated.as_ref().map_or(op.x, Tensor::view));
        let mut doutputs = op.rows(stream, true)?;
        if let Some(dweights) = self.drouter_weights {
            let outputs = match self.outputs {
                Some(outputs) => outputs,
                None => {
                    let outputs = remade.insert(op.rows(stream, true)?);
                    linear.forward(outputs.view_mut()).run(stream).map(|()| outputs.view())?
                }
            };
            let combine = CombineTokens::new(outputs, op.choices.places).weights(op.router_weights);
            combine.backward(self.dy, op.choices.order, doutputs.view_mut()).dweights(dweights).run(stream)?;
        } else {
            op.choices.dispatch(self.dy).weights(op.router_weights).forward(doutputs.view_mut()).run(stream)?;
        }
        drop(remade);
        let sums = linear.backward(doutputs.view());
        sums.dweight(self.dweight, self.dweight_write).dbias(self.dbias, self.dbias_write).run(stream)?;
        let Some(dx) = self.dx else { return Ok(()) };
        let transposed = GroupedLinear::new(doutputs.view(), op.weight.transpose(1, 2)?, op.choices.offsets);
        let Some(mut dactivated) = activated else { return transposed.forward(dx).run(stream) };
        transposed.forward(dactivated.view_mut()).run(stream)?;
        op.nonlinearity.backward(stream, op.x, dactivated.view(), dx)
    }

    /// Whether the backend took the whole pass.
    fn fused(&mut self, stream: &Stream) -> Result<bool> {
        let (op, dy, mut unwanted) = (self.op, self.dy, None);
        let kernels = fused_kernels(stream, &[dy]).filter(|_| op.suits_fused_gradient() && self.dbias.is_none());
        let (Some(_), Some(activation), Some(layout)) = (kernels, op.nonlinearity.activation, op.nonlinearity.glu)
        else {
            return Ok(false);
        };
        let mut activated = op.rows(stream, false)?;
        let call = GateGradient {
            dy,
            weight: op.weight,
            hidden: op.x,
            choices: Some((op.choices, op.router_weights)),
            activation,
            layout,
            dhidden: match &mut self.dx {
                Some(dx) => dx.reborrow(),
                None => unwanted.insert(Tensor::empty(stream, op.x.dtype(), op.x.shape())?).view_mut(),
            },
            activated: activated.view_mut(),
            drouter_weights: self.drouter_weights.as_mut().map(ViewMut::reborrow),
            dbias: None,
        };
        if !offer(kernels, &call, |kernels, call| kernels.gate_gradient(stream, call))? {
            return Ok(false);
        }
        let Some(dweight) = &mut self.dweight else { return Ok(true) };
        let (sorted, y) = (activated.view(), dweight.reborrow());
        let call = RoutedSum { tokens: dy, sorted, choices: op.choices, y, write: self.dweight_write };
        if !offer(kernels, &call, |kernels, call| kernels.routed_sum(stream, call))? {
            let doutputs = op.choices.gathered(stream, dy)?;
            op.linear(sorted).backward(doutputs.view()).dweight(call.y, call.write).run(stream)?;
        }
        Ok(true)
    }
}
