//! The two halves of the experts' MLP, for [`Moe`](crate::ops::Moe) and for adapters that route by themselves.
//!
//! They are apart so that an autograd engine can free what the first half made before the last gradients are allocated.

use crate::ops::fusions::{Choices, Fusions, Gate, GateGradient, RoutedSum, fusions_for, offer};
use crate::ops::prelude::*;
use crate::ops::{Activate, Activation, CombineTokens, DispatchTokens, GateLayout, GroupedLinear, SwigluPacked};

/// What lies between the halves.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Nonlinearity {
    pub activation: Activation,
    pub glu: Option<GateLayout>,
}

/// A projection by each row's expert.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a> {
    /// `[experts, outputs, inputs]`.
    pub weight: View<'a>,
    pub bias: Option<View<'a>>,
    pub choices: Choices<'a>,
}

/// Where the gradients of [`Experts`] go, if anywhere.
#[doc(hidden)]
#[derive(Debug)]
pub struct ExpertGradients<'a> {
    pub dx: Option<ViewMut<'a>>,
    pub dweight: (Option<ViewMut<'a>>, Write),
    pub dbias: (Option<ViewMut<'a>>, Write),
}

/// What the backward pass of the second half reads.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct DownSaved<'a> {
    /// What the nonlinearity was applied to, or without one what was projected.
    pub hidden: View<'a>,
    pub nonlinearity: Option<Nonlinearity>,
    pub router_weights: View<'a>,
    /// The experts' outputs. They are made again if they are absent and needed.
    pub outputs: Option<View<'a>>,
}

impl Nonlinearity {
    fn width_after(self, hidden: usize) -> usize {
        if self.glu.is_some() { hidden / 2 } else { hidden }
    }

    fn forward(self, stream: &Stream, hidden: View<'_>, y: ViewMut<'_>) -> Result<()> {
        match self.glu {
            Some(layout) => SwigluPacked::new(hidden).layout(layout).activation(self.activation).forward(y).run(stream),
            None => Activate::new(hidden, self.activation).forward(y).run(stream),
        }
    }

    fn backward(self, stream: &Stream, hidden: View<'_>, dy: View<'_>, dx: ViewMut<'_>) -> Result<()> {
        match self.glu {
            Some(layout) => {
                SwigluPacked::new(hidden).layout(layout).activation(self.activation).backward(dy, dx).run(stream)
            }
            None => Activate::new(hidden, self.activation).backward(dy, dx).run(stream),
        }
    }
}

/// The entries of gate and of up along axis 1.
fn gate_and_up(both: View<'_>, layout: GateLayout) -> Result<[View<'_>; 2]> {
    let (mut shape, mut strides) = (both.shape().to_vec(), both.strides().to_vec());
    shape[1] /= 2;
    let apart = if layout == GateLayout::Halves { shape[1] * strides[1] } else { strides[1] };
    strides[1] *= if layout == GateLayout::Halves { 1 } else { 2 };
    let part = |offset| View::new(both.buffer(), both.dtype(), both.offset() + offset, &shape, &strides);
    Ok([part(0)?, part(apart)?])
}

fn is_matrix(view: View<'_>, dtype: DType, shape: [usize; 2]) -> bool {
    view.dtype() == dtype && view.shape() == shape
}

impl Experts<'_> {
    fn rows(&self) -> usize {
        self.choices.places.len()
    }

    fn top_k(&self) -> usize {
        self.choices.places.shape().last().copied().unwrap_or(1)
    }

    fn linear<'v>(&'v self, x: View<'v>) -> GroupedLinear<'v> {
        GroupedLinear::new(x, self.weight, self.choices.offsets).bias(self.bias)
    }

    fn dispatch<'v>(&'v self, tokens: View<'v>) -> DispatchTokens<'v> {
        DispatchTokens::new(tokens, self.choices.order, self.top_k())
    }

    fn dispatched(&self, stream: &Stream, x: View<'_>) -> Result<Tensor> {
        let mut rows = Tensor::empty(stream, x.dtype(), &self.dispatch(x).output_shape()?)?;
        self.dispatch(x).forward(rows.view_mut()).run(stream).map(|()| rows)
    }

    /// The backend's fusions and the weight's outputs and inputs, if all is as they are promised: `tokens` is as wide as
    /// that axis of the weight, and `others` are of the stream. Otherwise the separate ops say what is wrong.
    fn fusions<'s>(
        &self,
        stream: &'s Stream,
        (tokens, axis): (View<'_>, usize),
        others: &[Option<View<'_>>],
    ) -> Option<(&'s dyn Fusions, [usize; 2])> {
        let Choices { order, places, offsets } = self.choices;
        let fusions = fusions_for(stream, &[tokens, self.weight, places])?;
        let (&[experts, outputs, inputs], &[count, _]) = (self.weight.shape(), places.shape()) else { return None };
        let mut views =
            others.iter().flatten().chain(&self.bias).chain([&tokens, &self.weight, &order, &places, &offsets]);
        let agrees = is_matrix(tokens, self.weight.dtype(), [count, self.weight.shape()[axis]])
            && (order.shape(), offsets.shape()) == (&[places.len()], &[experts + 1])
            && [order, places, offsets].iter().all(|indices| indices.dtype().is_index())
            && self.bias.is_none_or(|bias| bias.dtype().is_float() && bias.shape() == [experts, outputs])
            && views.all(|view| view.buffer().stream().shares_queue_with(stream));
        agrees.then_some((fusions, [outputs, inputs]))
    }

    /// Sets `hidden` to the projection of each choice's token.
    pub fn up(&self, stream: &Stream, x: View<'_>, hidden: ViewMut<'_>) -> Result<()> {
        self.linear(self.dispatched(stream, x)?.view()).forward(hidden).run(stream)
    }

    /// [`up`](Self::up), and its nonlinearity into `y`.
    pub fn up_activated(
        &self,
        stream: &Stream,
        x: View<'_>,
        nonlinearity: Nonlinearity,
        mut hidden: Option<ViewMut<'_>>,
        mut y: ViewMut<'_>,
    ) -> Result<()> {
        let (rows, dtype, kept) = (self.rows(), x.dtype(), hidden.as_ref().map(ViewMut::view));
        if let Some(layout) = nonlinearity.glu
            && let Some((fusions, [both, _])) = self.fusions(stream, (x, 2), &[kept, Some(y.view())])
            && both % 2 == 0
            && is_matrix(y.view(), dtype, [rows, both / 2])
            && kept.is_none_or(|hidden| is_matrix(hidden, dtype, [rows, both]))
        {
            let call = Gate {
                x,
                weights: gate_and_up(self.weight, layout)?,
                biases: self.bias.map_or(Ok([None; 2]), |bias| gate_and_up(bias, layout).map(|both| both.map(Some)))?,
                choices: Some(self.choices),
                activation: nonlinearity.activation,
                layout,
                hidden: hidden.as_mut().map(ViewMut::reborrow),
                y: y.reborrow(),
            };
            if fusions.gate(&stream.enter("moe")?, Checked(&call))? {
                return Ok(());
            }
        }
        let (dispatched, mut scratch) = (self.dispatched(stream, x)?, None);
        let linear = self.linear(dispatched.view());
        let mut hidden = match hidden {
            Some(hidden) => hidden,
            None => scratch.insert(Tensor::empty(stream, dtype, &linear.output_shape()?)?).view_mut(),
        };
        linear.forward(hidden.reborrow()).run(stream)?;
        nonlinearity.forward(stream, hidden.view(), y)
    }

    /// The gradients of [`up`](Self::up).
    pub fn up_backward(&self, stream: &Stream, x: View<'_>, dhidden: View<'_>, to: ExpertGradients<'_>) -> Result<()> {
        let ExpertGradients { dx, dweight: (mut dweight, write), dbias } = to;
        if let Some(dx) = dx {
            let mut drows = Tensor::empty(stream, x.dtype(), &self.dispatch(x).output_shape()?)?;
            let transposed = GroupedLinear::new(dhidden, self.weight.transpose(1, 2)?, self.choices.offsets);
            transposed.forward(drows.view_mut()).run(stream)?;
            self.dispatch(x).backward(drows.view(), self.choices.places, dx).run(stream)?;
        }
        if let Some(sums) = &mut dweight
            && let Some((fusions, [outputs, _])) = self.fusions(stream, (x, 2), &[Some(dhidden), Some(sums.view())])
            && is_matrix(dhidden, x.dtype(), [self.rows(), outputs])
            && self.takes_gradient(sums)
        {
            let y = sums.reborrow().transpose(1, 2)?;
            let call = RoutedSum { tokens: x, sorted: dhidden, choices: self.choices, y, write };
            if fusions.routed_sum(&stream.enter("moe")?, Checked(&call))? {
                // The sum of the rows needs no inputs, so any column stands in for them.
                let (column, weight) = (dhidden.narrow(1, 0, 1)?, self.weight.narrow(2, 0, 1)?);
                let sum = GroupedLinear::new(column, weight, self.choices.offsets).backward(dhidden);
                return sum.dbias(dbias.0, dbias.1).run(stream);
            }
        }
        if dweight.is_none() && dbias.0.is_none() {
            return Ok(());
        }
        let rows = self.dispatched(stream, x)?;
        self.linear(rows.view()).backward(dhidden).dweight(dweight, write).dbias(dbias.0, dbias.1).run(stream)
    }

    fn takes_gradient(&self, dweight: &ViewMut<'_>) -> bool {
        dweight.shape() == self.weight.shape() && [self.weight.dtype(), DType::F32].contains(&dweight.dtype())
    }

    /// Sets `outputs` to the projection of each row, and `y` to their sums by the router's weights.
    pub fn down(
        &self,
        stream: &Stream,
        x: View<'_>,
        router_weights: View<'_>,
        mut outputs: ViewMut<'_>,
        y: ViewMut<'_>,
    ) -> Result<()> {
        self.linear(x).forward(outputs.reborrow()).run(stream)?;
        CombineTokens::new(outputs.view(), self.choices.places).weights(router_weights).forward(y).run(stream)
    }

    /// Whether [`down_backward`](Self::down_backward) is likely to need the experts' outputs.
    pub(crate) fn needs_outputs(&self, stream: &Stream, nonlinearity: Nonlinearity) -> bool {
        !self.suits_fused_gradient(nonlinearity) || stream.backend().fusions().is_none()
    }

    /// A bias would add a term of its own to the router's gradient. And the fused pass rounds the activations times the
    /// router's weights, which f16 would lose to underflow whatever the loss is scaled by.
    fn suits_fused_gradient(&self, nonlinearity: Nonlinearity) -> bool {
        nonlinearity.glu.is_some() && self.bias.is_none() && self.weight.dtype() == DType::BF16
    }

    /// The gradients of [`down`](Self::down), and of the nonlinearity before it.
    pub fn down_backward(
        &self,
        stream: &Stream,
        saved: DownSaved<'_>,
        dy: View<'_>,
        mut to: ExpertGradients<'_>,
        mut drouter_weights: Option<ViewMut<'_>>,
    ) -> Result<()> {
        if self.fused_down_backward(stream, saved, dy, &mut to, &mut drouter_weights)? {
            return Ok(());
        }
        let (hidden, mut activated, mut remade) = (saved.hidden, None, None);
        if let (Some(nonlinearity), &[rows, width]) = (saved.nonlinearity, hidden.shape()) {
            let y = activated.insert(Tensor::empty(stream, hidden.dtype(), &[rows, nonlinearity.width_after(width)])?);
            nonlinearity.forward(stream, hidden, y.view_mut())?;
        }
        let linear = self.linear(activated.as_ref().map_or(hidden, Tensor::view));
        let mut doutputs = Tensor::empty(stream, hidden.dtype(), &linear.output_shape()?)?;
        let weighed = DispatchTokens { weights: Some(saved.router_weights), ..self.dispatch(dy) };
        match drouter_weights {
            None => weighed.forward(doutputs.view_mut()).run(stream)?,
            Some(dweights) => {
                let outputs = match saved.outputs {
                    Some(outputs) => outputs,
                    None => {
                        let outputs = remade.insert(Tensor::empty(stream, doutputs.dtype(), doutputs.shape())?);
                        linear.forward(outputs.view_mut()).run(stream).map(|()| outputs.view())?
                    }
                };
                let combine = CombineTokens::new(outputs, self.choices.places).weights(saved.router_weights);
                combine.backward(dy, self.choices.order, doutputs.view_mut()).dweights(dweights).run(stream)?;
            }
        }
        drop(remade);
        let ExpertGradients { dx, dweight, dbias } = to;
        linear.backward(doutputs.view()).dweight(dweight.0, dweight.1).dbias(dbias.0, dbias.1).run(stream)?;
        let Some(dx) = dx else { return Ok(()) };
        let transposed = GroupedLinear::new(doutputs.view(), self.weight.transpose(1, 2)?, self.choices.offsets);
        let Some((mut dactivated, nonlinearity)) = activated.zip(saved.nonlinearity) else {
            return transposed.forward(dx).run(stream);
        };
        transposed.forward(dactivated.view_mut()).run(stream)?;
        nonlinearity.backward(stream, hidden, dactivated.view(), dx)
    }

    fn fused_down_backward(
        &self,
        stream: &Stream,
        DownSaved { hidden, nonlinearity, router_weights, .. }: DownSaved<'_>,
        dy: View<'_>,
        to: &mut ExpertGradients<'_>,
        drouter_weights: &mut Option<ViewMut<'_>>,
    ) -> Result<bool> {
        let nonlinearity = nonlinearity.filter(|&nonlinearity| self.suits_fused_gradient(nonlinearity));
        let (Some(Nonlinearity { activation, glu: Some(layout) }), None) = (nonlinearity, &to.dbias.0) else {
            return Ok(false);
        };
        let [dx, dweight, drouter] = [
            to.dx.as_ref().map(ViewMut::view),
            to.dweight.0.as_ref().map(ViewMut::view),
            drouter_weights.as_ref().map(ViewMut::view),
        ];
        let others = [Some(hidden), Some(router_weights), dx, dweight, drouter];
        let Some((fusions, [_, inner])) = self.fusions(stream, (dy, 1), &others) else { return Ok(false) };
        let (rows, dtype, places) = (self.rows(), dy.dtype(), self.choices.places);
        let agrees = [hidden].into_iter().chain(dx).all(|view| is_matrix(view, dtype, [rows, 2 * inner]))
            && [router_weights]
                .iter()
                .chain(&drouter)
                .all(|view| view.dtype().is_float() && view.shape() == places.shape())
            && to.dweight.0.as_ref().is_none_or(|dweight| self.takes_gradient(dweight));
        if !agrees {
            return Ok(false);
        }
        let (stream, mut unwanted) = (&stream.enter("moe")?, None);
        let mut activated = Tensor::empty(stream, dtype, &[rows, inner])?;
        let call = GateGradient {
            dy,
            weight: self.weight,
            hidden,
            choices: Some((self.choices, router_weights)),
            activation,
            layout,
            dhidden: match &mut to.dx {
                Some(dx) => dx.reborrow(),
                None => unwanted.insert(Tensor::empty(stream, dtype, hidden.shape())?).view_mut(),
            },
            activated: activated.view_mut(),
            drouter_weights: drouter_weights.as_mut().map(ViewMut::reborrow),
            dbias: None,
        };
        if !fusions.gate_gradient(stream, Checked(&call))? {
            return Ok(false);
        }
        let (Some(dweight), write) = &mut to.dweight else { return Ok(true) };
        let (sorted, y) = (activated.view(), dweight.reborrow());
        let call = RoutedSum { tokens: dy, sorted, choices: self.choices, y, write: *write };
        if !offer(Some(fusions), &call, |fusions, call| fusions.routed_sum(stream, call))? {
            let doutputs = self.dispatched(stream, dy)?;
            self.linear(sorted).backward(doutputs.view()).dweight(call.y, call.write).run(stream)?;
        }
        Ok(true)
    }
}
