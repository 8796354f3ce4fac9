use std::collections::HashSet;

use xma::Error;
use xma::ops::SgdParameter;

use super::prelude::*;

/// The learning rate, weight decay, momentum, dampening, `nesterov` and `maximize`.
type Settings = (f64, f64, f64, f64, bool, bool);

/// The lists have one length, or there are no velocities.
#[pyfunction]
pub fn sgd(
    py: Python<'_>,
    queue: &Queue,
    mut weights: Vec<Tensor>,
    mut gradients: Vec<Tensor>,
    mut velocities: Vec<Tensor>,
    settings: Settings,
    is_first_step: bool,
) -> PyResult<()> {
    let (lr, weight_decay, momentum, dampening, nesterov, maximize) = settings;
    queue.run(py, |stream| {
        let mut velocities = velocities.iter_mut().map(|velocity| velocity.output(queue, "sgd", "velocity"));
        let parameters = weights.iter_mut().zip(&mut gradients).map(|(weight, gradient)| {
            let (weight, gradient) =
                (weight.output(queue, "sgd", "weight")?, gradient.input(queue, "sgd", "gradient")?);
            Ok(SgdParameter::new(weight, gradient).velocity(velocities.next().transpose()?))
        });
        let parameters = parameters.collect::<Result<Vec<_>>>()?;
        refuse_repeats(&parameters)?;
        let op = ops::Sgd::new(lr).weight_decay(weight_decay).momentum(momentum).dampening(dampening);
        op.nesterov(nesterov).maximize(maximize).step(if is_first_step { 1 } else { 2 }, parameters).run(stream)
    })
}

/// Tensors are updated at the same time, so a tied weight that is listed twice would race with itself.
fn refuse_repeats(parameters: &[SgdParameter<'_>]) -> Result<()> {
    let (parameters, mut seen) = (parameters.iter().filter(|p| !p.weight.is_empty()), HashSet::new());
    let mut written = parameters.clone().flat_map(|p| [&p.weight].into_iter().chain(&p.velocity));
    if written.all(|view| seen.insert(view.address()))
        && parameters.clone().all(|p| !seen.contains(&p.gradient.address()))
    {
        return Ok(());
    }
    Err(Error::invalid_argument("sgd", "params", "a tensor that is given twice", "each weight and buffer once"))
}
