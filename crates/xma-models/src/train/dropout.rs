//! Dropout with no kernel of its own. Each step copies a stretch from a random place in one long random mask, and each
//! place in the model has its own window of that copy. So the masks change while their addresses do not.

use std::ops::Range;

use xma::layers::Random;
use xma::ops::{Activation, CopyInto, Swiglu};
use xma::{DType, Result, Stream, Tensor};

use crate::Settings;

const OFFSETS: usize = 1 << 17;
/// Offsets are multiples of this, so that every window is aligned for vector loads.
const ALIGNMENT: usize = 8;
/// From one place's window to the next. A prime factor keeps it from being a whole number of rows.
const PLACE_STRIDE: usize = 1031 * ALIGNMENT;

#[derive(Debug)]
pub(crate) struct Dropout {
    /// The long mask, and this step's copy.
    masks: Option<(Tensor, Tensor)>,
    /// The elements of earlier ranks' sequences.
    skipped: usize,
}

/// The masks of one step, one for each place in the model.
pub(crate) struct Masks<'a>(Option<&'a Tensor>);

impl Dropout {
    pub fn new(stream: &Stream, settings: &Settings, sequences: Range<usize>, mut random: Random) -> Result<Self> {
        const PIECE: usize = 1 << 20;
        if settings.dropout == 0.0 {
            return Ok(Self { masks: None, skipped: 0 });
        }
        let sequence = settings.context * settings.model.width;
        let used = sequences.len() * sequence + 2 * settings.model.layers * PLACE_STRIDE;
        // As long as one rank's would be, but for the end, which only later ranks read.
        let skipped = sequences.start * sequence;
        let len = skipped + used + OFFSETS * ALIGNMENT;
        let (mut mask, kept) = (Tensor::empty(stream, DType::F32, &[len])?, (1.0 - settings.dropout).recip());
        for start in (0..len).step_by(PIECE) {
            let draw = |_| if random.uniform() < settings.dropout { 0.0 } else { kept };
            let values: Vec<_> = (start..len.min(start + PIECE)).map(draw).collect();
            mask.view_mut().narrow(0, start, values.len())?.write(&values)?;
        }
        let long = xma::cast(stream, mask.view(), settings.dtype)?;
        Ok(Self { masks: Some((long, Tensor::empty(stream, settings.dtype, &[used])?)), skipped })
    }

    pub fn draw(&mut self, mut random: Random) -> Result<Masks<'_>> {
        let Some((long, current)) = &mut self.masks else { return Ok(Masks(None)) };
        let stretch = long.view().narrow(0, self.skipped + random.below(OFFSETS) * ALIGNMENT, current.shape()[0])?;
        CopyInto::new(stretch, current.view_mut()).run(long.stream())?;
        Ok(Masks(Some(current)))
    }
}

impl Masks<'_> {
    /// Multiplies by the mask of `place`. That is the backward pass too.
    pub fn apply(&self, place: usize, x: Tensor) -> Result<Tensor> {
        let Some(mask) = self.0 else { return Ok(x) };
        let mask = mask.view().narrow(0, place * PLACE_STRIDE, x.view().len())?.reshape(x.shape())?;
        xma::swiglu(x.stream(), Swiglu::new(x.view(), mask).activation(Activation::Identity))
    }
}
