//! The first half of the experts' MLP. The halves are apart so that an autograd engine can route by itself, and free
//! what the first half made before the last gradients are allocated.

use crate::ops::fused_products::{Gate, RoutedSum, fused_kernels, offer};
use crate::ops::prelude::*;
use crate::ops::{Activate, Activation, DispatchTokens, GateLayout, GroupedLinear, SwigluPacked};

/// Tokens' choices of experts, as [`SortByExpert`](crate::ops::SortByExpert) writes them. A row stands for a sorted choice.
#[op]
pub struct Choices<'a> {
    #[input([tokens * top_k], dtype = index, Any)]
    order: View<'a>,
    #[input([tokens?, top_k], dtype = index, Any)]
    places: View<'a>,
    #[input([experts + 1], dtype = index, Any)]
    offsets: View<'a>,
}

/// What lies between the halves.
#[op]
pub struct Nonlinearity {
    activation: Option<Activation>,
    /// How gate and up are packed, if there is a gate.
    glu: Option<GateLayout>,
}

/// Projects each choice's token by its expert.
#[op("up_projection", rules)]
pub struct UpProjection<'a> {
    #[input([tokens?, inputs], Any)]
    x: View<'a>,
    #[input([experts, outputs, inputs], dtype = x, Any)]
    weight: View<'a>,
    #[input([experts, outputs], Any)]
    bias: Option<View<'a>>,
    #[flatten]
    choices: Choices<'a>,
    #[flatten(default)]
    nonlinearity: Nonlinearity,
}

#[forward(composite)]
pub struct UpProjectionForward<'a> {
    op: UpProjection<'a>,
    #[output([tokens * top_k, outputs], dtype = x, Any)]
    hidden: Option<ViewMut<'a>>,
    /// `hidden` after the nonlinearity. Its gradient is never stored: the second half sends it on to `hidden`.
    #[output([tokens * top_k, outputs / (1 + glu.is_some())], dtype = x, Any)]
    activated: Option<ViewMut<'a>>,
}

#[backward(composite)]
pub struct UpProjectionBackward<'a> {
    op: UpProjection<'a>,
    #[gradient]
    dhidden: View<'a>,
    #[gradient]
    dx: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = x | f32)]
    dweight: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dbias: Option<ViewMut<'a>>,
}

impl Nonlinearity {
    pub(super) fn forward(self, stream: &Stream, hidden: View<'_>, y: ViewMut<'_>) -> Result<()> {
        let activation = self.activation.unwrap_or(Activation::Identity);
        match self.glu {
            Some(layout) => SwigluPacked { x: hidden, layout, activation }.forward(y).run(stream),
            None => Activate::new(hidden, activation).forward(y).run(stream),
        }
    }

    pub(super) fn backward(self, stream: &Stream, hidden: View<'_>, dy: View<'_>, dx: ViewMut<'_>) -> Result<()> {
        let activation = self.activation.unwrap_or(Activation::Identity);
        match self.glu {
            Some(layout) => SwigluPacked { x: hidden, layout, activation }.backward(dy, dx).run(stream),
            None => Activate::new(hidden, activation).backward(dy, dx).run(stream),
        }
    }
}

impl<'a> Choices<'a> {
    pub(super) fn dispatch(self, tokens: View<'a>) -> DispatchTokens<'a> {
        DispatchTokens::new(tokens, self.order, self.places.shape()[1])
    }

    /// Room for a row of this width for each choice.
    pub(super) fn rows(self, stream: &Stream, dtype: DType, width: usize) -> Result<Tensor> {
        Tensor::empty(stream, dtype, &[self.order.len(), width])
    }

    /// Each choice's row of `tokens`.
    pub(super) fn gathered(self, stream: &Stream, tokens: View<'a>) -> Result<Tensor> {
        let mut rows = self.rows(stream, tokens.dtype(), tokens.shape()[1])?;
        self.dispatch(tokens).forward(rows.view_mut()).run(stream).map(|()| rows)
    }
}

/// The entries of gate and of up along axis 1.
fn gate_and_up(both: View<'_>, layout: GateLayout) -> Result<[View<'_>; 2]> {
    let (mut shape, mut strides) = (both.shape().to_vec(), both.strides().to_vec());
    shape[1] /= 2;
    let apart = if layout == GateLayout::Halves { shape[1] * strides[1] } else { strides[1] };
    strides[1] *= if layout == GateLayout::Halves { 1 } else { 2 };
    Ok([both.restrided(0, &shape, &strides)?, both.restrided(apart, &shape, &strides)?])
}

impl UpProjection<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let splits = self.nonlinearity.glu.is_none() || sizes.size("outputs").is_multiple_of(2);
        sizes.check().shape_is("weight", self.weight, splits, "[experts, 2 * inner, inputs], since there is a gate")
    }
}

impl UpProjectionForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let Self { op: UpProjection { x, weight, bias, choices, nonlinearity }, mut hidden, mut activated } = self;
        if let (Some(y), Some(activation), Some(layout)) = (&mut activated, nonlinearity.activation, nonlinearity.glu) {
            let call = Gate {
                x,
                weights: gate_and_up(weight, layout)?,
                biases: bias.map_or(Ok([None; 2]), |bias| gate_and_up(bias, layout).map(|both| both.map(Some)))?,
                choices: Some(choices),
                activation,
                layout,
                hidden: hidden.as_mut().map(ViewMut::reborrow),
                y: y.reborrow(),
            };
            if offer(fused_kernels(stream, &[x]), &call, |kernels, call| kernels.gate(stream, call))? {
                return Ok(());
            }
        }
        let (rows, mut scratch) = (choices.gathered(stream, x)?, None);
        let mut hidden = match hidden {
            Some(hidden) => hidden,
            None => scratch.insert(choices.rows(stream, x.dtype(), weight.shape()[1])?).view_mut(),
        };
        GroupedLinear::new(rows.view(), weight, choices.offsets).bias(bias).forward(hidden.reborrow()).run(stream)?;
        activated.map_or(Ok(()), |y| nonlinearity.forward(stream, hidden.view(), y))
    }
}

impl UpProjectionBackward<'_> {
    fn queue(mut self, stream: &Stream) -> Result<()> {
        let (UpProjection { x, weight, choices, .. }, dhidden) = (self.op, self.dhidden);
        if let Some(dx) = self.dx {
            let mut drows = choices.rows(stream, x.dtype(), x.shape()[1])?;
            let transposed = GroupedLinear::new(dhidden, weight.transpose(1, 2)?, choices.offsets);
            transposed.forward(drows.view_mut()).run(stream)?;
            choices.dispatch(x).backward(drows.view(), choices.places, dx).run(stream)?;
        }
        if let Some(dweight) = &mut self.dweight {
            let y = dweight.reborrow().transpose(1, 2)?;
            let call = RoutedSum { tokens: x, sorted: dhidden, choices, y, write: self.dweight_write };
            if !offer(fused_kernels(stream, &[x]), &call, |kernels, call| kernels.routed_sum(stream, call))? {
                let rows = choices.gathered(stream, x)?;
                let sums = GroupedLinear::new(rows.view(), weight, choices.offsets).backward(dhidden);
                return sums.dweight(self.dweight, self.dweight_write).dbias(self.dbias, self.dbias_write).run(stream);
            }
        }
        // The sum of the rows needs no inputs, so any column stands in for them.
        let sum = GroupedLinear::new(dhidden.narrow(1, 0, 1)?, weight.narrow(2, 0, 1)?, choices.offsets);
        sum.backward(dhidden).dbias(self.dbias, self.dbias_write).run(stream)
    }
}
