//! Dropout with no kernel of its own: every mask is a window, at a random offset, of one long random mask.

use xma::layers::Random;
use xma::ops::{Activation, Swiglu};
use xma::{DType, Stream, Tensor};

use crate::{Result, Settings};

const OFFSETS: usize = 1 << 17;
/// Offsets are multiples of this, so that every window is aligned for vector loads.
const ALIGNMENT: usize = 8;

#[derive(Debug)]
pub(crate) struct Dropout {
    mask: Option<Tensor>,
}

/// The masks of one step, one for each place in the model. The default drops nothing.
#[derive(Default)]
pub(crate) struct Masks<'a>(Option<(&'a Tensor, Random)>);

impl Dropout {
    pub fn new(stream: &Stream, settings: &Settings, mut random: Random) -> Result<Self> {
        const PIECE: usize = 1 << 20;
        if settings.dropout == 0.0 {
            return Ok(Self { mask: None });
        }
        let len = settings.batch * settings.context * settings.model.width + OFFSETS * ALIGNMENT;
        let (mut mask, kept) = (Tensor::empty(stream, DType::F32, &[len])?, (1.0 - settings.dropout).recip());
        for start in (0..len).step_by(PIECE) {
            let draw = |_| if random.uniform() < settings.dropout { 0.0 } else { kept };
            let values: Vec<_> = (start..len.min(start + PIECE)).map(draw).collect();
            mask.view_mut().narrow(0, start, values.len())?.write(&values)?;
        }
        Ok(Self { mask: Some(xma::cast(stream, mask.view(), settings.dtype)?) })
    }

    pub fn masks(&self, random: Random) -> Masks<'_> {
        Masks(self.mask.as_ref().map(|mask| (mask, random)))
    }
}

impl Masks<'_> {
    /// Multiplies by the mask of `place`. That is the backward pass too.
    pub fn apply(&self, place: usize, x: Tensor) -> Result<Tensor> {
        let Some((mask, random)) = &self.0 else { return Ok(x) };
        let offset = random.fork(place as u64).below(OFFSETS) * ALIGNMENT;
        let mask = mask.view().narrow(0, offset, x.view().len())?.reshape(x.shape())?;
        Ok(xma::swiglu(x.stream(), Swiglu::new(x.view(), mask).activation(Activation::Identity))?)
    }
}
