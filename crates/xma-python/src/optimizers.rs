//! The optimizers, which take lists of tensors and so have no declared pass.

use pyo3::prelude::*;
use xma::Result;
use xma::ops::{AdamW, AdamWParameter, Sgd, SgdParameter};

use crate::queue::Queue;
use crate::tensor::TorchTensor;

/// The learning rate, weight decay, momentum, dampening, `nesterov` and `maximize`.
type Settings = (f64, f64, f64, f64, bool, bool);

fn with_queue(
    weights: &[Bound<'_, PyAny>],
    op: &'static str,
    work: impl FnOnce(&Queue) -> PyResult<()>,
) -> PyResult<()> {
    weights.first().map_or(Ok(()), |leader| Queue::with(leader, op, "weight", work))
}

fn read_all(
    tensors: &[Bound<'_, PyAny>],
    queue: &Queue,
    op: &'static str,
    name: &'static str,
) -> PyResult<Vec<TorchTensor>> {
    tensors.iter().map(|tensor| TorchTensor::read(tensor, queue, op, name)).collect()
}

/// The lists have one length, or there are no velocities.
#[pyfunction]
pub fn sgd(
    py: Python<'_>,
    weights: Vec<Bound<'_, PyAny>>,
    gradients: Vec<Bound<'_, PyAny>>,
    velocities: Vec<Bound<'_, PyAny>>,
    is_first_step: bool,
    settings: Settings,
) -> PyResult<()> {
    with_queue(&weights, "sgd", |queue| {
        let read = |tensors, name| read_all(tensors, queue, "sgd", name);
        let (mut weights, gradients) = (read(&weights, "weight")?, read(&gradients, "gradient")?);
        let mut velocities = read(&velocities, "velocity")?;
        let (lr, weight_decay, momentum, dampening, nesterov, maximize) = settings;
        queue.run(py, |stream| {
            let mut velocities = velocities.iter_mut().map(TorchTensor::output);
            let parameters = weights.iter_mut().zip(&gradients).map(|(weight, gradient)| {
                Ok(SgdParameter::new(weight.output()?, gradient.input()?).velocity(velocities.next().transpose()?))
            });
            let parameters = parameters.collect::<Result<Vec<_>>>()?;
            let op = Sgd::new(lr).weight_decay(weight_decay).momentum(momentum).dampening(dampening);
            op.nesterov(nesterov).maximize(maximize).step(if is_first_step { 1 } else { 2 }, parameters).run(stream)
        })
    })
}

/// The lists have one length. The settings are the learning rate, both betas, `eps` and the weight decay.
#[pyfunction]
pub fn adamw(
    py: Python<'_>,
    weights: Vec<Bound<'_, PyAny>>,
    gradients: Vec<Bound<'_, PyAny>>,
    exp_avgs: Vec<Bound<'_, PyAny>>,
    exp_avg_sqs: Vec<Bound<'_, PyAny>>,
    step: u64,
    settings: (f64, f64, f64, f64, f64),
) -> PyResult<()> {
    with_queue(&weights, "adamw", |queue| {
        let read = |tensors, name| read_all(tensors, queue, "adamw", name);
        let (mut weights, gradients) = (read(&weights, "weight")?, read(&gradients, "gradient")?);
        let (mut exp_avgs, mut exp_avg_sqs) = (read(&exp_avgs, "exp_avg")?, read(&exp_avg_sqs, "exp_avg_sq")?);
        let (lr, beta1, beta2, eps, weight_decay) = settings;
        queue.run(py, |stream| {
            let moments = exp_avgs.iter_mut().zip(&mut exp_avg_sqs);
            let parameters =
                weights.iter_mut().zip(&gradients).zip(moments).map(|((weight, gradient), (first, second))| {
                    Ok(AdamWParameter::new(weight.output()?, gradient.input()?, first.output()?, second.output()?))
                });
            let parameters = parameters.collect::<Result<Vec<_>>>()?;
            AdamW::new(lr).betas((beta1, beta2)).eps(eps).weight_decay(weight_decay).step(step, parameters).run(stream)
        })
    })
}
