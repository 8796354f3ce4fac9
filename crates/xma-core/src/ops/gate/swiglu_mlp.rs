use crate::ops::basic::linear::{flat, flat_mut};
use crate::ops::fused_products::{Gate, GateGradient, fused_kernels, offer};
use crate::ops::prelude::*;
use crate::ops::{Activation, CopyInto, GateLayout, Linear, SumRows, SwigluPacked};

/// `y = (activation(x w1ᵀ + b1) · (x w2ᵀ + b2)) w3ᵀ + b3`, with SiLU unless another activation is set.
///
/// For a packed weight, pass its halves from [`View::split`] as `w1` and `w2`, and likewise for their gradients:
/// neighbours in memory go through one matrix product. `x`, the weights and `dy` share a dtype, and `y` and the
/// gradients of `x` and the weights have that dtype or f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 2], 1.0)?;
/// let w12 = Tensor::full(&stream, DType::F32, &[6, 2], 1.0)?;
/// let w3 = Tensor::full(&stream, DType::F32, &[1, 3], 1.0)?;
/// let (w1, w2) = w12.view().split(0, 3)?;
/// let out = xma::swiglu_mlp(&stream, SwigluMlp::new(x.view(), w1, w2, w3.view()).activation(Activation::Relu))?;
/// assert_eq!(out.y.to_f32_vec()?, [12.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("swiglu_mlp")]
pub struct SwigluMlp<'a> {
    #[input([.., width?], dtype = x, Flat)]
    x: View<'a>,
    /// Makes the gate.
    #[input([inner?, width?], dtype = x, Any)]
    w1: View<'a>,
    /// Makes the gated values.
    #[input([inner?, width?], dtype = x, Any)]
    w2: View<'a>,
    #[input([outputs?, inner?], dtype = x, Any)]
    w3: View<'a>,
    #[input([inner?], Any)]
    b1: Option<View<'a>>,
    #[input([inner?], Any)]
    b2: Option<View<'a>>,
    #[input([outputs?], Any)]
    b3: Option<View<'a>>,
    /// The function applied to the gate.
    #[option(default = Activation::Silu)]
    activation: Activation,
    /// Lets f32 operands be rounded to TF32 where that is faster.
    #[option(default = false)]
    allow_tf32: bool,
}

#[forward(composite)]
pub struct SwigluMlpForward<'a> {
    op: SwigluMlp<'a>,
    #[output([.., outputs?], dtype = x | f32, Flat)]
    y: ViewMut<'a>,
    /// What backward needs: the gate, and then the gated values.
    #[saved([.., 2 * inner], dtype = x, Flat)]
    hidden: Option<ViewMut<'a>>,
}

/// Only those that are given a buffer are written.
#[backward(composite)]
pub struct SwigluMlpBackward<'a> {
    op: SwigluMlp<'a>,
    #[gradient(dtype = x)]
    dy: View<'a>,
    #[saved]
    hidden: View<'a>,
    #[gradient(adds, dtype = x | f32)]
    dx: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = x | f32)]
    dw1: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = x | f32)]
    dw2: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = x | f32)]
    dw3: Option<ViewMut<'a>>,
    #[gradient(adds)]
    db1: Option<ViewMut<'a>>,
    #[gradient(adds)]
    db2: Option<ViewMut<'a>>,
    #[gradient(adds)]
    db3: Option<ViewMut<'a>>,
    /// `dw1` and then `dw2`, by one matrix product, for an autograd engine whose outputs may not share a buffer.
    #[output([2 * inner, width?], dtype = x | f32, Any)]
    dw12: Option<ViewMut<'a>>,
}

/// Both as one view, if `second` goes on where the first axis of `first` ends.
fn joined<'a>(first: View<'a>, second: View<'a>) -> Option<View<'a>> {
    let follows = std::ptr::eq(first.buffer(), second.buffer())
        && (first.dtype(), first.strides()) == (second.dtype(), second.strides())
        && second.offset() == first.offset() + first.shape()[0] * first.strides()[0];
    let shape = [&[2 * first.shape()[0]], &first.shape()[1..]].concat();
    follows.then(|| first.restrided(0, &shape, first.strides()).ok())?
}

fn of_one_expert(view: View<'_>) -> Result<View<'_>> {
    view.broadcast_to(&[&[1], view.shape()].concat())
}

impl SwigluMlp<'_> {
    /// Validates the inputs and returns the shape of what forward keeps for backward: `[..., 2 · inner]`.
    pub fn hidden_shape(&self) -> Result<Vec<usize>> {
        Ok(self.sizes()?.shape(&const { Field::find(SwigluMlpForward::FIELDS, "hidden") }).to_vec())
    }

    fn inner(&self) -> usize {
        self.w1.shape()[0]
    }

    fn linear<'v>(&self, x: View<'v>, weight: View<'v>) -> Linear<'v> {
        Linear::new(x, weight).allow_tf32(self.allow_tf32)
    }

    fn gated<'v>(&self, hidden: View<'v>) -> SwigluPacked<'v> {
        SwigluPacked::new(hidden).layout(GateLayout::Halves).activation(self.activation)
    }

    /// Room for this many values of each token.
    fn scratch(&self, stream: &Stream, width: usize) -> Result<Tensor> {
        Tensor::empty(stream, self.x.dtype(), &[flat(self.x)?.shape()[0], width])
    }

    /// Sets the gated values, and `hidden` if it is given.
    fn gate(&self, stream: &Stream, hidden: Option<ViewMut<'_>>, y: ViewMut<'_>) -> Result<()> {
        let (x, [b1, b2]) = (flat(self.x)?, [self.b1, self.b2].map(|bias| bias.map(of_one_expert).transpose()));
        let (weights, biases) = ([of_one_expert(self.w1)?, of_one_expert(self.w2)?], [b1?, b2?]);
        let (activation, layout) = (self.activation, GateLayout::Halves);
        let call = Gate { x, weights, biases, choices: None, activation, layout, hidden, y };
        if offer(fused_kernels(stream, &[x, self.w1]), &call, |kernels, call| kernels.gate(stream, call))? {
            return Ok(());
        }
        let mut scratch = None;
        let mut hidden = match call.hidden {
            Some(hidden) => hidden,
            None => scratch.insert(self.scratch(stream, 2 * self.inner())?).view_mut(),
        };
        let bias = match (self.b1, self.b2) {
            (None, None) => Some(None),
            (first, second) => first.zip(second).and_then(|(first, second)| joined(first, second)).map(Some),
        };
        if let Some((weight, bias)) = joined(self.w1, self.w2).zip(bias) {
            self.linear(x, weight).bias(bias).forward(hidden.reborrow()).run(stream)?;
        } else {
            let (gate, up) = hidden.reborrow().split(1, self.inner())?;
            self.linear(x, self.w1).bias(self.b1).forward(gate).run(stream)?;
            self.linear(x, self.w2).bias(self.b2).forward(up).run(stream)?;
        }
        self.gated(hidden.view()).forward(call.y).run(stream)
    }
}

impl SwigluMlpForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let Self { op, y, hidden } = self;
        let mut activated = op.scratch(stream, op.inner())?;
        op.gate(stream, hidden.map(flat_mut).transpose()?, activated.view_mut())?;
        op.linear(activated.view(), op.w3).bias(op.b3).forward(flat_mut(y)?).run(stream)
    }
}

impl SwigluMlpBackward<'_> {
    fn queue(mut self, stream: &Stream) -> Result<()> {
        let dhidden = self.through_gate(stream)?;
        self.through_first_projections(stream, dhidden.view())
    }

    /// Writes the gradients of `w3` and the biases, and returns that of gate and up.
    fn through_gate(&mut self, stream: &Stream) -> Result<Tensor> {
        let (op, dy, hidden, inner) = (self.op, flat(self.dy)?, flat(self.hidden)?, self.op.inner());
        let (db1, db2) = ((self.db1.take(), self.db1_write), (self.db2.take(), self.db2_write));
        let (mut dhidden, mut activated) = (op.scratch(stream, 2 * inner)?, op.scratch(stream, inner)?);
        let has_biases = db1.0.is_some() || db2.0.is_some();
        let mut sums = has_biases.then(|| Tensor::empty(stream, DType::F32, &[2 * inner])).transpose()?;
        let mut call = GateGradient {
            dy,
            weight: of_one_expert(op.w3)?,
            hidden,
            choices: None,
            activation: op.activation,
            layout: GateLayout::Halves,
            dhidden: dhidden.view_mut(),
            activated: activated.view_mut(),
            drouter_weights: None,
            dbias: sums.as_mut().map(Tensor::view_mut),
        };
        if !offer(fused_kernels(stream, &[dy, op.w3]), &call, |kernels, call| kernels.gate_gradient(stream, call))? {
            // The gradient of the gated values borrows their room.
            op.linear(dy, op.w3.transpose(0, 1)?).forward(call.activated.reborrow()).run(stream)?;
            op.gated(hidden).backward(call.activated.view(), call.dhidden.reborrow()).run(stream)?;
            op.gated(hidden).forward(call.activated).run(stream)?;
            call.dbias.map_or(Ok(()), |sums| SumRows::new(call.dhidden.view()).forward(sums).run(stream))?;
        }
        for (start, (dbias, write)) in [(0, db1), (inner, db2)] {
            if let Some((sums, dbias)) = sums.as_ref().zip(dbias) {
                CopyInto::new(sums.view().narrow(0, start, inner)?, dbias).write(write).run(stream)?;
            }
        }
        let sums = op.linear(activated.view(), op.w3).backward(dy);
        sums.dweight(self.dw3.take(), self.dw3_write).dbias(self.db3.take(), self.db3_write).run(stream)?;
        Ok(dhidden)
    }

    fn through_first_projections(self, stream: &Stream, dhidden: View<'_>) -> Result<()> {
        let (op, x, (dgate, dup)) = (self.op, flat(self.op.x)?, dhidden.split(1, self.op.inner())?);
        if let Some(dx) = self.dx {
            let (mut dx, write) = (flat_mut(dx)?, self.dx_write);
            if let Some(weight) = joined(op.w1, op.w2) {
                op.linear(x, weight).backward(dhidden).dx(dx, write).run(stream)?;
            } else {
                op.linear(x, op.w1).backward(dgate).dx(dx.reborrow(), write).run(stream)?;
                op.linear(x, op.w2).backward(dup).dx(dx, Write::Add).run(stream)?;
            }
        }
        let Self { dw1, dw2, dw12, dw1_write: write1, dw2_write: write2, .. } = self;
        let sum = |d: View<'_>, dweight: ViewMut<'_>, write| {
            op.linear(d.transpose(0, 1)?, x.transpose(0, 1)?).forward(dweight).write(write).run(stream)
        };
        dw12.map_or(Ok(()), |dw12| sum(dhidden, dw12, Write::Set))?;
        let both = dw1.as_ref().zip(dw2.as_ref()).and_then(|(first, second)| joined(first.alias(), second.alias()));
        match both.filter(|_| write1 == write2) {
            Some(both) => sum(dhidden, ViewMut::trusted(both), write1),
            None => {
                dw1.map_or(Ok(()), |dw1| sum(dgate, dw1, write1))?;
                dw2.map_or(Ok(()), |dw2| sum(dup, dw2, write2))
            }
        }
    }
}
