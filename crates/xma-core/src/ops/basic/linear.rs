use crate::ops::prelude::*;
use crate::ops::{Matmul, with_width};

const CHECK: Check = Check("linear");

/// `y = x weightᵀ + bias`.
///
/// `x`, `weight` and `dy` share a dtype, and each result has that dtype or f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 2], &[1.0f32, 2.0])?;
/// let weight = Tensor::from_slice(&stream, &[1, 2], &[3.0f32, 4.0])?;
/// let op = Linear::new(x.view(), weight.view());
/// assert_eq!(xma::linear(&stream, op)?.to_f32_vec()?, [11.0]);
///
/// let dy = Tensor::full(&stream, DType::F32, &[1, 1], 1.0)?;
/// let mut dweight = Tensor::zeros(&stream, DType::F32, &[1, 2])?;
/// op.backward(dy.view()).dweight(dweight.view_mut(), Write::Add).run(&stream)?;
/// assert_eq!(dweight.to_f32_vec()?, [1.0, 2.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Linear<'a> {
    /// `[..., inputs]`.
    pub x: View<'a>,
    /// `[outputs, inputs]`.
    pub weight: View<'a>,
    /// `[outputs]`, of any float dtype.
    pub bias: Option<View<'a>>,
    /// Whether f32 operands may be rounded to TF32 where that is faster.
    pub allow_tf32: bool,
}

/// [`Linear`] with its output.
#[derive(Debug)]
#[must_use]
pub struct LinearForward<'a> {
    op: Linear<'a>,
    y: ViewMut<'a>,
    write: Write,
}

/// [`Linear`] with its gradients. Only those that are given a buffer are computed.
#[derive(Debug)]
#[must_use]
pub struct LinearBackward<'a> {
    op: Linear<'a>,
    dy: View<'a>,
    dx: Option<ViewMut<'a>>,
    dx_write: Write,
    dweight: Option<ViewMut<'a>>,
    dweight_write: Write,
    dbias: Option<ViewMut<'a>>,
    dbias_write: Write,
}

impl<'a> Linear<'a> {
    /// Projects the rows of `x`.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self { x, weight, bias: None, allow_tf32: false }
    }

    setters! {
        /// Adds a vector to every row.
        bias: Some(View<'a>);
        /// Lets f32 operands be rounded to TF32.
        allow_tf32: bool;
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        let (leading, outputs) = check_projection(CHECK, &self.x, "weight", &self.weight)?;
        CHECK.floats("bias", self.bias, &[outputs])?;
        Ok(with_width(leading, outputs))
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> LinearForward<'a> {
        LinearForward { op: self, y, write: Write::Set }
    }

    /// Starts the backward pass.
    pub fn backward(self, dy: View<'a>) -> LinearBackward<'a> {
        let set = Write::Set;
        LinearBackward {
            op: self,
            dy,
            dx: None,
            dx_write: set,
            dweight: None,
            dweight_write: set,
            dbias: None,
            dbias_write: set,
        }
    }

    fn matmul(self) -> Result<Matmul<'a>> {
        Ok(Matmul::new(flat(self.x)?, self.weight.transpose(0, 1)?).bias(self.bias).allow_tf32(self.allow_tf32))
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        let need = need_for_flat(self.x.shape());
        visit.input("x", &mut self.x, need)?;
        visit.input("weight", &mut self.weight, Need::Any)?;
        visit.input("bias", &mut self.bias, Need::Any)
    }
}

impl LinearForward<'_> {
    setters! {
        /// Chooses between overwriting `y` and adding to it.
        write: Write;
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.product("y", &call.y, call.op.x.dtype(), &call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(call)| {
            call.op.matmul()?.forward(flat_mut(call.y)?).write(call.write).run(stream)
        })
    }
}

impl<'a> LinearBackward<'a> {
    setters! {
        /// Writes the gradient of `x`.
        dx: ViewMut<'a>, dx_write;
        /// Writes the gradient of the weight.
        dweight: ViewMut<'a>, dweight_write;
        /// Writes the gradient of the bias.
        dbias: ViewMut<'a>, dbias_write;
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let Linear { x, weight, .. } = call.op;
        CHECK.exactly("dy", call.dy, x.dtype(), &call.op.output_shape()?)?;
        CHECK.product("dx", &call.dx, x.dtype(), x.shape())?;
        CHECK.product("dweight", &call.dweight, x.dtype(), weight.shape())?;
        CHECK.floats("dbias", &call.dbias, &weight.shape()[..1])?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(call)| {
            (call.op.matmul()?.backward(flat(call.dy)?))
                .da(call.dx.map(flat_mut).transpose()?, call.dx_write)
                .db(call.dweight.map(|dweight| dweight.transpose(0, 1)).transpose()?, call.dweight_write)
                .dbias(call.dbias, call.dbias_write)
                .run(stream)
        })
    }
}

/// Checks `x` against a weight `[outputs, inputs]`, and returns the leading axes and `outputs`.
pub(crate) fn check_projection<'v>(
    check: Check,
    x: &'v View<'_>,
    name: &'static str,
    weight: &View<'_>,
) -> Result<(&'v [usize], usize)> {
    check.float("x", x)?;
    check.dtype(name, weight, x.dtype())?;
    match (x.shape(), weight.shape()) {
        ([leading @ .., inputs], [outputs, columns]) if columns == inputs => Ok((leading, *outputs)),
        ([.., inputs], shape) => Err(check.wrong_shape(name, shape, format!("[outputs, {inputs}]"))),
        (shape, _) => Err(check.wrong_shape("x", shape, "[..., inputs]")),
    }
}

/// What lets [`flat`] succeed. A matrix is flat already, whatever its strides.
pub(crate) fn need_for_flat(shape: &[usize]) -> Need {
    if shape.len() <= 2 { Need::Any } else { Need::FlatRows }
}

fn flat_shape(shape: &[usize]) -> [usize; 2] {
    let (leading, width) = shape.split_at(shape.len() - 1);
    [leading.iter().product(), width[0]]
}

/// `[..., width]` as `[rows, width]`.
pub(crate) fn flat(view: View<'_>) -> Result<View<'_>> {
    view.reshape(&flat_shape(view.shape()))
}

pub(crate) fn flat_mut(view: ViewMut<'_>) -> Result<ViewMut<'_>> {
    let shape = flat_shape(view.shape());
    view.reshape(&shape)
}

impl<'a> Call<'a> for LinearForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.written("y", &mut self.y, need_for_flat(self.op.x.shape()), self.write)
    }
}

impl<'a> Call<'a> for LinearBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        let need = need_for_flat(self.op.x.shape());
        visit.input("dy", &mut self.dy, need)?;
        visit.written("dx", &mut self.dx, need, self.dx_write)?;
        visit.output("dweight", &mut self.dweight, Need::Any)?;
        visit.output("dbias", &mut self.dbias, Need::Any)
    }
}
