//! SGD, which takes lists of tensors and so has no declared pass.

use pyo3::prelude::*;
use xma::Result;
use xma::ops::{Sgd, SgdParameter};

use crate::queue::Queue;
use crate::tensor::TorchTensor;

/// The learning rate, weight decay, momentum, dampening, `nesterov` and `maximize`.
type Settings = (f64, f64, f64, f64, bool, bool);

/// The lists have one length, or there are no velocities.
#[pyfunction]
pub fn sgd(
    queue: &Bound<'_, Queue>,
    weights: Vec<Bound<'_, PyAny>>,
    gradients: Vec<Bound<'_, PyAny>>,
    velocities: Vec<Bound<'_, PyAny>>,
    is_first_step: bool,
    settings: Settings,
) -> PyResult<()> {
    let read = |tensors: &[Bound<'_, PyAny>], name| -> PyResult<Vec<_>> {
        tensors.iter().map(|tensor| TorchTensor::read(tensor, queue.get(), "sgd", name)).collect()
    };
    let (mut weights, gradients) = (read(&weights, "weight")?, read(&gradients, "gradient")?);
    let mut velocities = read(&velocities, "velocity")?;
    let (lr, weight_decay, momentum, dampening, nesterov, maximize) = settings;
    queue.get().run(queue.py(), |stream| {
        let mut velocities = velocities.iter_mut().map(TorchTensor::output);
        let parameters = weights.iter_mut().zip(&gradients).map(|(weight, gradient)| {
            Ok(SgdParameter::new(weight.output()?, gradient.input()?).velocity(velocities.next().transpose()?))
        });
        let parameters = parameters.collect::<Result<Vec<_>>>()?;
        let op = Sgd::new(lr).weight_decay(weight_decay).momentum(momentum).dampening(dampening);
        op.nesterov(nesterov).maximize(maximize).step(if is_first_step { 1 } else { 2 }, parameters).run(stream)
    })
}
