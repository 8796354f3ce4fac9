use crate::backend::Fault;
use crate::ops::prelude::*;
use crate::ops::{CopyInto, write_empty_sum};

const CHECK: Check = Check("grouped_linear");

/// `y[row] = x[row] weight[expert]ᵀ + bias[expert]`, where each expert has a run of rows that is known only on the device.
///
/// `x`, `weight` and `dy` share a dtype, and each result has that dtype or f32. Rows past the last offset get zeros, and an
/// expert with no rows gets zero gradients. Bad offsets make `y` and `dx` NaN, and are reported by a later call.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[3, 1], &[1.0f32, 2.0, 3.0])?;
/// let weight = Tensor::from_slice(&stream, &[2, 1, 1], &[10.0f32, 100.0])?;
/// let offsets = Tensor::from_slice(&stream, &[3], &[0, 2, 3])?;
/// let y = xma::grouped_linear(&stream, GroupedLinear::new(x.view(), weight.view(), offsets.view()))?;
/// assert_eq!(y.to_f32_vec()?, [10.0, 20.0, 300.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct GroupedLinear<'a> {
    /// `[rows, inputs]`.
    pub x: View<'a>,
    /// `[experts, outputs, inputs]`.
    pub weight: View<'a>,
    /// i32 or i64 `[experts + 1]`, which start at 0, never fall, and end within the rows.
    pub offsets: View<'a>,
    /// `[experts, outputs]`, of any float dtype.
    pub bias: Option<View<'a>>,
}

/// [`GroupedLinear`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct GroupedLinearForward<'a> {
    /// The inputs.
    pub op: GroupedLinear<'a>,
    /// `[rows, outputs]`.
    pub y: ViewMut<'a>,
}

/// [`GroupedLinear`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct GroupedLinearBackward<'a> {
    /// The inputs.
    pub op: GroupedLinear<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The gradient of `x`.
    pub dx: Option<ViewMut<'a>>,
    /// How `dx` is written.
    pub dx_write: Write,
    /// The gradient of the weight.
    pub dweight: Option<ViewMut<'a>>,
    /// How `dweight` is written.
    pub dweight_write: Write,
    /// The gradient of the bias.
    pub dbias: Option<ViewMut<'a>>,
    /// How `dbias` is written.
    pub dbias_write: Write,
}

/// Kernels for [`GroupedLinear`]. There is at least one row. `weight` has a [`MatrixLayout`](crate::ops::kernels::MatrixLayout),
/// the other matrices have one that is not transposed, and the rest are contiguous. Bad offsets raise
/// [`GroupedLinear::fault`] and leave every expert without rows.
pub trait GroupedLinearKernels {
    /// Sets `y`. It makes `dx` too, from the transposed weight.
    fn forward(&self, stream: &Stream, call: Checked<GroupedLinearForward<'_>>) -> Result<()>;
    /// Writes `dweight` and `dbias`, at least one of which is given. `dx` is never given.
    fn backward(&self, stream: &Stream, call: Checked<GroupedLinearBackward<'_>>) -> Result<()>;
}

impl<'a> GroupedLinear<'a> {
    /// Projects each run of rows by its own weight.
    pub fn new(x: View<'a>, weight: View<'a>, offsets: View<'a>) -> Self {
        Self { x, weight, offsets, bias: None }
    }

    setters! {
        /// Adds each expert's own vector to its rows.
        bias: Some(View<'a>);
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<[usize; 2]> {
        CHECK.float("x", self.x)?;
        CHECK.dtype("weight", self.weight, self.x.dtype())?;
        CHECK.index("offsets", self.offsets)?;
        let &[rows, inputs @ (1..)] = self.x.shape() else {
            return Err(CHECK.wrong_shape("x", self.x.shape(), "[rows, inputs] with at least one input"));
        };
        let (experts, outputs) = match *self.weight.shape() {
            [experts @ (1..), outputs @ (1..), columns] if columns == inputs => (experts, outputs),
            _ => {
                return Err(CHECK.wrong_shape(
                    "weight",
                    self.weight.shape(),
                    format!("[experts, outputs, {inputs}], all at least 1"),
                ));
            }
        };
        CHECK.shape("offsets", self.offsets, &[experts + 1])?;
        CHECK.floats("bias", self.bias, &[experts, outputs]).map(|()| [rows, outputs])
    }

    /// For backends: what bad offsets raise.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("offsets", "offsets that start at 0, never fall, and do not pass the number of rows")
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> GroupedLinearForward<'a> {
        GroupedLinearForward { op: self, y }
    }

    /// Starts the backward pass. Only the gradients that are given a buffer are computed.
    pub fn backward(self, dy: View<'a>) -> GroupedLinearBackward<'a> {
        GroupedLinearBackward {
            op: self,
            dy,
            dx: None,
            dx_write: Write::Set,
            dweight: None,
            dweight_write: Write::Set,
            dbias: None,
            dbias_write: Write::Set,
        }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::RowMajorMatrix)?;
        visit.input("weight", &mut self.weight, Need::Matrix)?;
        visit.input("offsets", &mut self.offsets, Need::Contiguous)?;
        visit.input("bias", &mut self.bias, Need::Contiguous)
    }
}

impl GroupedLinearForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        CHECK.product("y", &call.y, call.op.x.dtype(), &call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::grouped_linear)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> GroupedLinearBackward<'a> {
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
        let stand_ins = StandIns::default();
        let mut call = self;
        let GroupedLinear { x, weight, offsets, .. } = call.op;
        CHECK.exactly("dy", call.dy, x.dtype(), &call.op.output_shape()?)?;
        CHECK.product("dx", &call.dx, x.dtype(), x.shape())?;
        CHECK.product("dweight", &call.dweight, x.dtype(), weight.shape())?;
        CHECK.floats("dbias", &call.dbias, &weight.shape()[..2])?;
        let stream = &call.begin(CHECK.0, stream)?;
        if let Some(dx) = call.dx.take() {
            let product = GroupedLinear::new(call.dy, weight.transpose(1, 2)?, offsets);
            if call.dx_write == Write::Set {
                product.forward(dx).run(stream)?;
            } else {
                let mut wide = Tensor::empty(stream, DType::F32, x.shape())?;
                product.forward(wide.view_mut()).run(stream)?;
                CopyInto::new(wide.view(), dx).write(call.dx_write).run(stream)?;
            }
        }
        if x.is_empty() || (call.dweight.is_none() && call.dbias.is_none()) {
            write_empty_sum(stream, call.dweight, call.dweight_write)?;
            return write_empty_sum(stream, call.dbias, call.dbias_write);
        }
        let kernels = stream.kernels(Backend::grouped_linear)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for GroupedLinearForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::RowMajorMatrix)
    }
}

impl<'a> Call<'a> for GroupedLinearBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::RowMajorMatrix)?;
        visit.written("dx", &mut self.dx, Need::Any, self.dx_write)?;
        visit.written("dweight", &mut self.dweight, Need::RowMajorMatrix, self.dweight_write)?;
        visit.written("dbias", &mut self.dbias, Need::Contiguous, self.dbias_write)
    }
}
