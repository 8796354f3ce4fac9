//! A quantised weight as an op's argument.

use crate::ops::Embedding;
use crate::ops::prelude::*;
use crate::quantized::{Quantization, TILE, TileLayout, WeightFormat, WeightTensor};

/// A view of a [`QuantizedTensor`](crate::quantized::QuantizedTensor).
#[op(rules)]
pub struct Quantized<'a> {
    /// The codes and scales.
    #[input([matrices, tile_count, tile_bytes], dtype = u8, Aligned)]
    tiles: View<'a>,
    /// What they mean.
    format: WeightFormat,
    /// The columns of a group.
    group: usize,
    /// The rows of a matrix.
    #[option(AT_LEAST_ONE)]
    outputs: usize,
    /// Its columns.
    #[option(AT_LEAST_ONE)]
    inputs: usize,
    /// Stored column `k` multiplies input `order[k]`.
    #[input([inputs], dtype = index, Contiguous)]
    order: Option<View<'a>>,
}

impl<'a> Quantized<'a> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let (check, count) = (sizes.check(), self.outputs.div_ceil(TILE));
        let bytes = self.quantization().tile_layout_for(sizes.op(), self.inputs)?.bytes;
        check.shape("tiles", self.tiles, &[self.matrices(), count, bytes])?;
        check.fits_i32("tiles", self.matrices() * count * TILE, "rows")
    }

    /// Its format and group.
    pub fn quantization(&self) -> Quantization {
        Quantization { format: self.format, group: self.group }
    }

    /// Where a tile keeps its parts.
    pub fn layout(&self) -> Result<TileLayout> {
        self.quantization().tile_layout(self.inputs)
    }

    pub(crate) fn matrices(&self) -> usize {
        self.tiles.shape()[0]
    }

    /// Cuts the first matrix into runs of at most `rows` rows, rounded up to whole tiles. Each comes with its first row.
    pub(super) fn slabs(self, rows: usize) -> impl Iterator<Item = Result<(usize, Self)>> {
        let rows = rows.next_multiple_of(TILE);
        (0..self.outputs).step_by(rows).map(move |first| {
            let outputs = rows.min(self.outputs - first);
            let tiles = self.tiles.narrow(1, first / TILE, outputs.div_ceil(TILE))?;
            Ok((first, Self { tiles, outputs, ..self }))
        })
    }
}

/// Puts the columns of the matrix `x` in the stored order.
pub(super) fn gather_columns(stream: &Stream, x: View<'_>, order: View<'_>) -> Result<Tensor> {
    let mut stored = Tensor::empty(stream, x.dtype(), x.shape())?;
    Embedding::new(x.transpose(0, 1)?, order).forward(stored.view_mut().transpose(0, 1)?).run(stream)?;
    Ok(stored)
}

/// The inverse of [`gather_columns`].
pub(super) fn scatter_columns(
    stream: &Stream,
    stored: View<'_>,
    order: View<'_>,
    x: ViewMut<'_>,
    write: Write,
) -> Result<()> {
    let stored = stored.transpose(0, 1)?;
    Embedding::new(stored, order).backward(stored, x.transpose(0, 1)?, write).run(stream)
}

/// A layer's weight, quantised or not. A [`View`] or a [`Quantized`] converts to one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "it lives for one call, on the stack")]
pub enum Weight<'a> {
    /// In a float dtype.
    Dense(View<'a>),
    /// In one format.
    Quantized(Quantized<'a>),
    /// Matrices with the same inputs, whose outputs follow each other.
    Stacked(&'a [WeightTensor]),
}

impl<'a> From<View<'a>> for Weight<'a> {
    fn from(view: View<'a>) -> Self {
        Self::Dense(view)
    }
}

impl<'a> From<Quantized<'a>> for Weight<'a> {
    fn from(weight: Quantized<'a>) -> Self {
        Self::Quantized(weight)
    }
}

impl<'a> Weight<'a> {
    /// Its view, if it is in a float dtype.
    pub fn dense(self) -> Option<View<'a>> {
        if let Self::Dense(view) = self { Some(view) } else { None }
    }

    /// Checks that it is one matrix with `inputs` columns, and returns its rows.
    pub(crate) fn outputs(&self, op: Name, inputs: usize) -> Result<usize> {
        let check = crate::check::Check(op.usual);
        let shape = match self {
            Self::Dense(view) => check.float("weight", *view).map(|()| view.shape())?,
            Self::Quantized(weight) => {
                let matrices = weight.sizes_for(op)?.size("matrices");
                &[matrices, weight.outputs, weight.inputs][usize::from(matrices == 1)..]
            }
            Self::Stacked([]) => &[],
            Self::Stacked(parts) => return parts.iter().map(|part| part.view().outputs(op, inputs)).sum(),
        };
        match *shape {
            [outputs, columns] if outputs > 0 && columns == inputs => Ok(outputs),
            _ => Err(check.wrong_shape("weight", shape, format_args!("[outputs, {inputs}] with `outputs` at least 1"))),
        }
    }
}

impl<'a> Operands<'a> for Weight<'a> {
    /// The parts of a stack are whole tensors, so none needs a stand-in.
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        match self {
            Self::Dense(view) => visit.input(&Field::undeclared("weight", Role::Input, Need::FlatRows), view),
            Self::Quantized(weight) => weight.operands(visit),
            Self::Stacked(parts) => parts.iter().try_for_each(|part| part.view().operands(visit)),
        }
    }
}
