use crate::backend::Fault;
use crate::ops::CopyInto;
use crate::ops::prelude::*;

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
#[op("grouped_linear")]
pub struct GroupedLinear<'a> {
    #[input([rows?, inputs], dtype = x, RowMajorMatrix)]
    x: View<'a>,
    #[input([experts, outputs, inputs], dtype = x, Matrix)]
    weight: View<'a>,
    /// They start at 0, never fall, and end within the rows.
    #[input([experts + 1], dtype = index, Contiguous)]
    offsets: View<'a>,
    #[input([experts, outputs], Contiguous)]
    bias: Option<View<'a>>,
}

#[forward(kernel = grouped_linear, own_output_shape)]
pub struct GroupedLinearForward<'a> {
    op: GroupedLinear<'a>,
    #[output([rows?, outputs], dtype = x | f32, RowMajorMatrix)]
    y: ViewMut<'a>,
}

/// Only those that are given a buffer are computed.
#[backward]
pub struct GroupedLinearBackward<'a> {
    op: GroupedLinear<'a>,
    #[gradient(dtype = x)]
    dy: View<'a>,
    #[gradient(adds, dtype = x | f32)]
    dx: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = x | f32, RowMajorMatrix)]
    dweight: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dbias: Option<ViewMut<'a>>,
}

/// Kernels for [`GroupedLinear`]. There is at least one row. `weight` has a [`MatrixLayout`](crate::backend::MatrixLayout),
/// the other matrices have one that is not transposed, and the rest are contiguous. Bad offsets raise
/// [`GroupedLinear::fault`] and leave every expert without rows.
pub trait GroupedLinearKernels {
    /// Sets `y`. It makes `dx` too, from the transposed weight.
    fn forward(&self, stream: &Stream, call: Checked<GroupedLinearForward<'_>>) -> Result<()>;
    /// Writes `dweight` and `dbias`, at least one of which is given. `dx` is never given.
    fn backward(&self, stream: &Stream, call: Checked<GroupedLinearBackward<'_>>) -> Result<()>;
}

impl GroupedLinear<'_> {
    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<[usize; 2]> {
        self.sizes().map(|sizes| [sizes.size("rows"), sizes.size("outputs")])
    }

    /// For backends: what bad offsets raise.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("offsets", "offsets that start at 0, never fall, and do not pass the number of rows")
    }
}

impl GroupedLinearBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let (stream, GroupedLinear { x, weight, offsets, .. }) = (&self.begin(stream)?, self.op);
        if let Some(dx) = self.dx.take() {
            let product = GroupedLinear::new(self.dy, weight.transpose(1, 2)?, offsets);
            if self.dx_write == Write::Set {
                product.forward(dx).run(stream)?;
            } else {
                let mut wide = Tensor::empty(stream, DType::F32, x.shape())?;
                product.forward(wide.view_mut()).run(stream)?;
                CopyInto::new(wide.view(), dx).write(self.dx_write).run(stream)?;
            }
        }
        if x.is_empty() || (self.dweight.is_none() && self.dbias.is_none()) {
            return self.write_empty_results(stream);
        }
        let kernels = stream.kernels(Backend::grouped_linear)?;
        self.dispatch(stream, &StandIns::default(), |call| kernels.backward(stream, call))
    }
}
