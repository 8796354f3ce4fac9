use crate::ops::basic::linear::{check_projection, flat, flat_mut, need_for_flat};
use crate::ops::fusions::{Gate, GateGradient, fusions_for, offer};
use crate::ops::prelude::*;
use crate::ops::{Activation, CopyInto, GateLayout, Linear, SumRows, SwigluPacked, with_width};

const CHECK: Check = Check("swiglu_mlp");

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct SwigluMlp<'a> {
    /// `[..., width]`.
    pub x: View<'a>,
    /// Makes the gate: `[inner, width]`.
    pub w1: View<'a>,
    /// Makes the gated values: `[inner, width]`.
    pub w2: View<'a>,
    /// `[outputs, inner]`.
    pub w3: View<'a>,
    /// `[inner]`.
    pub b1: Option<View<'a>>,
    /// `[inner]`.
    pub b2: Option<View<'a>>,
    /// `[outputs]`.
    pub b3: Option<View<'a>>,
    /// The function applied to the gate.
    pub activation: Activation,
    /// Whether f32 operands may be rounded to TF32 where that is faster.
    pub allow_tf32: bool,
}

/// [`SwigluMlp`] with its outputs.
#[derive(Debug)]
#[must_use]
pub struct SwigluMlpForward<'a> {
    op: SwigluMlp<'a>,
    y: ViewMut<'a>,
    hidden: Option<ViewMut<'a>>,
}

/// [`SwigluMlp`] with its gradients. Only those that are given a buffer are written.
#[derive(Debug)]
#[must_use]
pub struct SwigluMlpBackward<'a> {
    op: SwigluMlp<'a>,
    dy: View<'a>,
    hidden: View<'a>,
    dx: Gradient<'a>,
    dweights: [Gradient<'a>; 3],
    dbiases: [Gradient<'a>; 3],
}

type Gradient<'a> = (Option<ViewMut<'a>>, Write);

/// Both as one view, if `second` goes on where the first axis of `first` ends.
fn joined<'a>(first: View<'a>, second: View<'a>) -> Option<View<'a>> {
    let follows = std::ptr::eq(first.buffer(), second.buffer())
        && (first.dtype(), first.strides()) == (second.dtype(), second.strides())
        && second.offset() == first.offset() + first.shape()[0] * first.strides()[0];
    let shape = [&[2 * first.shape()[0]], &first.shape()[1..]].concat();
    follows.then(|| View::new(first.buffer(), first.dtype(), first.offset(), &shape, first.strides()).ok())?
}

fn of_one_expert(view: View<'_>) -> Result<View<'_>> {
    view.broadcast_to(&[&[1], view.shape()].concat())
}

impl<'a> SwigluMlp<'a> {
    /// A block with no biases.
    pub fn new(x: View<'a>, w1: View<'a>, w2: View<'a>, w3: View<'a>) -> Self {
        Self { x, w1, w2, w3, b1: None, b2: None, b3: None, activation: Activation::Silu, allow_tf32: false }
    }

    setters! {
        /// Adds a bias to the gate.
        b1: Some(View<'a>);
        /// Adds a bias to the gated values.
        b2: Some(View<'a>);
        /// Adds a bias to the result.
        b3: Some(View<'a>);
        /// Replaces SiLU.
        activation: Activation;
        /// Lets f32 operands be rounded to TF32.
        allow_tf32: bool;
    }

    /// Validates the inputs and returns the shape of `y`: `[..., outputs]`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        let (leading, inner) = check_projection(CHECK, &self.x, "w1", &self.w1)?;
        CHECK.exactly("w2", self.w2, self.x.dtype(), self.w1.shape())?;
        CHECK.dtype("w3", self.w3, self.x.dtype())?;
        let outputs = match *self.w3.shape() {
            [outputs, columns] if columns == inner => outputs,
            _ => return Err(CHECK.wrong_shape("w3", self.w3.shape(), format!("[outputs, {inner}]"))),
        };
        CHECK.floats("b1", self.b1, &[inner])?;
        CHECK.floats("b2", self.b2, &[inner])?;
        CHECK.floats("b3", self.b3, &[outputs]).map(|()| with_width(leading, outputs))
    }

    /// Validates the inputs and returns the shape of what forward keeps for backward: `[..., 2 · inner]`.
    pub fn hidden_shape(&self) -> Result<Vec<usize>> {
        self.output_shape().map(|shape| with_width(&shape[..shape.len() - 1], self.inner().saturating_mul(2)))
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> SwigluMlpForward<'a> {
        SwigluMlpForward { op: self, y, hidden: None }
    }

    /// Starts the backward pass, from the [`hidden`](SwigluMlpForward::hidden) of forward.
    pub fn backward(self, dy: View<'a>, hidden: View<'a>) -> SwigluMlpBackward<'a> {
        let (dx, dweights, dbiases) = Default::default();
        SwigluMlpBackward { op: self, dy, hidden, dx, dweights, dbiases }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        let need = need_for_flat(self.x.shape());
        visit.input("x", &mut self.x, need)?;
        visit.input("w1", &mut self.w1, Need::Any)?;
        visit.input("w2", &mut self.w2, Need::Any)?;
        visit.input("w3", &mut self.w3, Need::Any)?;
        visit.input("b1", &mut self.b1, Need::Any)?;
        visit.input("b2", &mut self.b2, Need::Any)?;
        visit.input("b3", &mut self.b3, Need::Any)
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
        if offer(fusions_for(stream, &[x, self.w1]), &call, |fusions, call| fusions.gate(stream, call))? {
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

impl<'a> SwigluMlpForward<'a> {
    setters! {
        /// Also writes what backward needs: the gate and then the gated values, in the dtype of `x`.
        hidden: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.product("y", &call.y, call.op.x.dtype(), &call.op.output_shape()?)?;
        CHECK.exactly("hidden", &call.hidden, call.op.x.dtype(), &call.op.hidden_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(SwigluMlpForward { op, y, hidden })| {
            let mut activated = op.scratch(stream, op.inner())?;
            op.gate(stream, hidden.map(flat_mut).transpose()?, activated.view_mut())?;
            op.linear(activated.view(), op.w3).bias(op.b3).forward(flat_mut(y)?).run(stream)
        })
    }
}

macro_rules! gradient_setters {
    ($($name:ident of $of:literal: $field:ident $([$index:literal])?;)*) => {$(
        #[doc = concat!("Writes the gradient of `", $of, "`.")]
        pub fn $name(mut self, $name: impl Into<Option<ViewMut<'a>>>, write: Write) -> Self {
            self.$field$([$index])? = ($name.into(), write);
            self
        }
    )*};
}

const DWEIGHTS: [&str; 3] = ["dw1", "dw2", "dw3"];
const DBIASES: [&str; 3] = ["db1", "db2", "db3"];

impl<'a> SwigluMlpBackward<'a> {
    gradient_setters! {
        dx of "x": dx;
        dw1 of "w1": dweights[0];
        dw2 of "w2": dweights[1];
        dw3 of "w3": dweights[2];
        db1 of "b1": dbiases[0];
        db2 of "b2": dbiases[1];
        db3 of "b3": dbiases[2];
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let (op, dtype) = (call.op, call.op.x.dtype());
        CHECK.exactly("dy", call.dy, dtype, &op.output_shape()?)?;
        CHECK.exactly("hidden", call.hidden, dtype, &op.hidden_shape()?)?;
        CHECK.product("dx", &call.dx.0, dtype, op.x.shape())?;
        for (index, weight) in [op.w1, op.w2, op.w3].iter().enumerate() {
            CHECK.product(DWEIGHTS[index], &call.dweights[index].0, dtype, weight.shape())?;
            CHECK.floats(DBIASES[index], &call.dbiases[index].0, &weight.shape()[..1])?;
        }
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(mut call)| {
            let dhidden = call.through_gate(stream)?;
            call.through_first_projections(stream, dhidden.view())
        })
    }

    /// Writes the gradients of `w3` and the biases, and returns that of gate and up.
    fn through_gate(&mut self, stream: &Stream) -> Result<Tensor> {
        let (op, dy, hidden, inner) = (self.op, flat(self.dy)?, flat(self.hidden)?, self.op.inner());
        let [db1, db2, db3] = std::mem::take(&mut self.dbiases);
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
        if !offer(fusions_for(stream, &[dy, op.w3]), &call, |fusions, call| fusions.gate_gradient(stream, call))? {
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
        let dw3 = std::mem::take(&mut self.dweights[2]);
        op.linear(activated.view(), op.w3).backward(dy).dweight(dw3.0, dw3.1).dbias(db3.0, db3.1).run(stream)?;
        Ok(dhidden)
    }

    fn through_first_projections(self, stream: &Stream, dhidden: View<'_>) -> Result<()> {
        let (op, x, (dgate, dup)) = (self.op, flat(self.op.x)?, dhidden.split(1, self.op.inner())?);
        if let (Some(dx), write) = self.dx {
            let mut dx = flat_mut(dx)?;
            if let Some(weight) = joined(op.w1, op.w2) {
                op.linear(x, weight).backward(dhidden).dx(dx, write).run(stream)?;
            } else {
                op.linear(x, op.w1).backward(dgate).dx(dx.reborrow(), write).run(stream)?;
                op.linear(x, op.w2).backward(dup).dx(dx, Write::Add).run(stream)?;
            }
        }
        let [(dw1, write1), (dw2, write2), _] = self.dweights;
        let sum = |d: View<'_>, dweight: ViewMut<'_>, write| {
            op.linear(d.transpose(0, 1)?, x.transpose(0, 1)?).forward(dweight).write(write).run(stream)
        };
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

impl<'a> Call<'a> for SwigluMlpForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        let need = need_for_flat(self.op.x.shape());
        visit.output("y", &mut self.y, need)?;
        visit.output("hidden", &mut self.hidden, need)
    }
}

impl<'a> Call<'a> for SwigluMlpBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        let need = need_for_flat(self.op.x.shape());
        visit.input("dy", &mut self.dy, need)?;
        visit.input("hidden", &mut self.hidden, need)?;
        visit.written("dx", &mut self.dx.0, need, self.dx.1)?;
        let mut gradients = DWEIGHTS.into_iter().chain(DBIASES).zip(self.dweights.iter_mut().chain(&mut self.dbiases));
        gradients.try_for_each(|(name, (gradient, _))| visit.output(name, gradient, Need::Any))
    }
}
