//! What a gated MLP's first product leaves for its second.

use crate::ops::prelude::*;
use crate::ops::{Activation, Project, Weight};

/// The result of [`Project::gate_for`], in the form that the next product reads fastest. With
/// [`quantize_x`](Project::quantize_x), Hopper's gate writes it already rounded to bytes.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let mut x = Tensor::full(&stream, DType::F32, &[1, 4], 1.0)?;
/// let gate_and_up = Tensor::full(&stream, DType::F32, &[6, 4], 0.5)?;
/// let down = Tensor::full(&stream, DType::F32, &[4, 3], 1.0)?;
/// let hidden = Project::new(x.view(), gate_and_up.view()).gate_for(&stream, Activation::Relu, down.view())?;
/// hidden.project().add_to(x.view_mut()).run(&stream)?;
/// assert_eq!(x.to_f32_vec()?, [13.0; 4]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Debug)]
pub struct Hidden<'w> {
    /// Not written if there is `rounded`.
    values: Tensor,
    rounded: Option<Tensor>,
    down: Weight<'w>,
    dtype: DType,
    fixed_weight: bool,
    quantize_x: bool,
}

impl Project<'_> {
    /// Queues a [`gated`](Self::gated) product whose result only a product with `down` will read.
    pub fn gate_for<'w>(
        self,
        stream: &Stream,
        activation: Activation,
        down: impl Into<Weight<'w>>,
    ) -> Result<Hidden<'w>> {
        let (down, dtype, [rows, outputs]) = (down.into(), self.weight_dtype(), self.product_shape()?);
        down.outputs(Project::NAME, outputs / 2)?;
        let stored = stream.kernels(Backend::project)?.operand_dtype(dtype);
        let mut values = Tensor::empty(stream, stored, &[rows, outputs / 2])?;
        let rounded = self.gated(values.view_mut(), activation).run_for(stream, Some(down))?;
        Ok(Hidden { values, rounded, down, dtype, fixed_weight: self.fixed_weight, quantize_x: self.quantize_x })
    }
}

impl Hidden<'_> {
    /// The product with `down`, which has the first one's options. Give it any bias, and a plain output.
    pub fn project(&self) -> Project<'_> {
        Project::new(self.values.view(), self.down)
            .rounded_x(self.rounded.as_ref().map(Tensor::view))
            .quantized_dtype(Some(self.dtype))
            .fixed_weight(self.fixed_weight)
            .quantize_x(self.quantize_x)
    }
}
