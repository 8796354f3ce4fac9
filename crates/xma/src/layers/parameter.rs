use crate::ops::CopyInto;
use crate::{DType, Error, Result, Stream, Tensor, View, ViewMut, Write};

/// An f32 master weight with its f32 gradient, and a 16-bit working copy if the layer computes in 16 bits.
#[derive(Debug)]
pub struct Parameter {
    pub(crate) master: Tensor,
    pub(crate) working_copy: Option<Tensor>,
    pub(crate) gradient: Tensor,
    /// Clearing the gradient is free: the next backward pass overwrites it.
    pub(crate) has_gradient: bool,
    pub(crate) decays: bool,
}

impl Parameter {
    /// A parameter that starts at the f32 `master` and is used in `dtype`. Weight decay applies to it if it is a
    /// matrix.
    pub fn new(master: Tensor, dtype: DType) -> Result<Self> {
        if master.dtype() != DType::F32 {
            return Err(Error::invalid_argument("parameter", "master", format!("dtype {}", master.dtype()), "f32"));
        }
        let stream = master.stream();
        let working_copy = (dtype != DType::F32).then(|| crate::cast(stream, master.view(), dtype)).transpose()?;
        let gradient = Tensor::empty(stream, DType::F32, master.shape())?;
        Ok(Self { decays: master.shape().len() == 2, master, working_copy, gradient, has_gradient: false })
    }

    /// The stream that holds it.
    pub fn stream(&self) -> &Stream {
        self.master.stream()
    }

    /// The f32 weight.
    pub fn master(&self) -> View<'_> {
        self.master.view()
    }

    /// The weight that ops compute with.
    pub fn value(&self) -> View<'_> {
        self.working_copy.as_ref().unwrap_or(&self.master).view()
    }

    /// Replaces the weight with floats of the same shape.
    pub fn set(&mut self, value: View<'_>) -> Result<()> {
        let stream = self.stream().clone();
        CopyInto::new(value, self.master.view_mut()).run(&stream)?;
        self.working_copy.as_mut().map_or(Ok(()), |copy| CopyInto::new(value, copy.view_mut()).run(&stream))
    }

    /// Chooses whether an optimizer's weight decay applies.
    pub fn set_decays(&mut self, decays: bool) {
        self.decays = decays;
    }

    /// The sum over the backward passes since the last optimizer step, if there were any.
    pub fn gradient(&self) -> Option<View<'_>> {
        self.has_gradient.then(|| self.gradient.view())
    }

    /// The same for writing, as when ranks add theirs up.
    pub fn gradient_mut(&mut self) -> Option<ViewMut<'_>> {
        self.has_gradient.then(|| self.gradient.view_mut())
    }

    /// Forgets the gradient, as an optimizer step does.
    pub fn clear_gradient(&mut self) {
        self.has_gradient = false;
    }

    /// Runs a backward pass, which is given the [`value`](Self::value), the gradient, and how to write the gradient.
    pub fn accumulate(&mut self, backward: impl FnOnce(View<'_>, ViewMut<'_>, Write) -> Result<()>) -> Result<()> {
        let write = if self.has_gradient { Write::Add } else { Write::Set };
        backward(self.working_copy.as_ref().unwrap_or(&self.master).view(), self.gradient.view_mut(), write)?;
        self.has_gradient = true;
        Ok(())
    }

    /// [`accumulate`](Self::accumulate) for a parameter that a layer may lack.
    pub(super) fn accumulate_optional(
        parameter: &mut Option<Self>,
        backward: impl FnOnce(Option<View<'_>>, Option<ViewMut<'_>>, Write) -> Result<()>,
    ) -> Result<()> {
        match parameter {
            Some(parameter) => {
                parameter.accumulate(|value, gradient, write| backward(Some(value), Some(gradient), write))
            }
            None => backward(None, None, Write::Set),
        }
    }
}
