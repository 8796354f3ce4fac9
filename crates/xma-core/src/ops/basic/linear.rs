use crate::ops::Matmul;
use crate::ops::prelude::*;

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
#[op("linear")]
pub struct Linear<'a> {
    #[input([.., inputs?], dtype = x, Flat)]
    x: View<'a>,
    #[input([outputs?, inputs?], dtype = x, Any)]
    weight: View<'a>,
    #[input([outputs?], Any)]
    bias: Option<View<'a>>,
    /// Lets f32 operands be rounded to TF32 where that is faster.
    #[option(default = false)]
    allow_tf32: bool,
}

#[forward(composite)]
pub struct LinearForward<'a> {
    op: Linear<'a>,
    #[output([.., outputs?], adds, dtype = x | f32, Flat)]
    y: ViewMut<'a>,
}

/// Only those that are given a buffer are computed.
#[backward(composite)]
pub struct LinearBackward<'a> {
    op: Linear<'a>,
    #[gradient(dtype = x)]
    dy: View<'a>,
    #[gradient(adds, dtype = x | f32)]
    dx: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = x | f32)]
    dweight: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dbias: Option<ViewMut<'a>>,
}

impl<'a> Linear<'a> {
    fn matmul(self) -> Result<Matmul<'a>> {
        Ok(Matmul::new(flat(self.x)?, self.weight.transpose(0, 1)?).bias(self.bias).allow_tf32(self.allow_tf32))
    }
}

impl LinearForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        self.op.matmul()?.forward(flat_mut(self.y)?).write(self.write).run(stream)
    }
}

impl LinearBackward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        (self.op.matmul()?.backward(flat(self.dy)?))
            .da(self.dx.map(flat_mut).transpose()?, self.dx_write)
            .db(self.dweight.map(|dweight| dweight.transpose(0, 1)).transpose()?, self.dweight_write)
            .dbias(self.dbias, self.dbias_write)
            .run(stream)
    }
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
