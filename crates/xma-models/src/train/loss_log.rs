use xma::ops::CopyInto;
use xma::{DType, Stream, Tensor, View};

use crate::{Error, Result};

/// The most losses that wait on the device.
const CAPACITY: usize = 256;

/// Each step's loss. They gather on the device, so that a step does not have to wait for its own.
#[derive(Debug)]
pub(crate) struct LossLog {
    fetched: Vec<f32>,
    waiting: Tensor,
    count: usize,
}

impl LossLog {
    pub fn new(stream: &Stream, fetched: Vec<f32>) -> Result<Self> {
        Ok(Self { fetched, waiting: Tensor::empty(stream, DType::F32, &[CAPACITY])?, count: 0 })
    }

    pub fn len(&self) -> usize {
        self.fetched.len() + self.count
    }

    pub fn push(&mut self, loss: View<'_>) -> Result<()> {
        if self.count == CAPACITY {
            self.fetch()?;
        }
        CopyInto::new(loss, self.waiting.view_mut().select(0, self.count)?).run(loss.buffer().stream())?;
        self.count += 1;
        Ok(())
    }

    /// Waits for the device, and fails if any loss is not finite.
    pub fn fetch(&mut self) -> Result<&[f32]> {
        let recent = self.waiting.view().narrow(0, 0, self.count)?.to_vec::<f32>()?;
        if let Some(index) = recent.iter().position(|loss| !loss.is_finite()) {
            return Err(Error::Diverged { step: self.fetched.len() + index + 1 });
        }
        self.fetched.extend(recent);
        self.count = 0;
        Ok(&self.fetched)
    }
}
