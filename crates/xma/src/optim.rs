//! Optimizers over the [`Parameter`]s of [`layers`](crate::layers).

use crate::layers::Parameter;
use crate::ops::{self, AdamWParameter, Clip, GlobalNorm};
use crate::{DType, Error, Result, Tensor};

/// The settings of [`AdamW`]. The defaults are those of `torch.optim.AdamW`, with no clipping.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamWConfig {
    /// The decay rates of the two averages.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// Decoupled weight decay, for the parameters that [decay](Parameter::set_decays).
    pub weight_decay: f64,
    /// The global norm that the gradients are clipped to.
    pub max_norm: Option<f32>,
}

impl Default for AdamWConfig {
    fn default() -> Self {
        let ops::AdamW { betas, eps, weight_decay, .. } = ops::AdamW::new(0.0);
        Self { betas, eps, weight_decay, max_norm: None }
    }
}

/// [`ops::AdamW`] with its averages, after clipping by the global norm. A step never waits for the device.
#[derive(Debug)]
pub struct AdamW {
    config: AdamWConfig,
    steps: u64,
    averages: Vec<Averages>,
}

#[derive(Debug)]
struct Averages {
    name: String,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
}

impl AdamW {
    /// An optimizer for these parameters, which must be on one stream.
    pub fn new(parameters: Vec<(String, &Parameter)>, config: AdamWConfig) -> Result<Self> {
        let averages = parameters.into_iter().map(|(name, parameter)| {
            let zeros = || Tensor::zeros(parameter.stream(), DType::F32, parameter.master.shape());
            Ok(Averages { name, exp_avg: zeros()?, exp_avg_sq: zeros()? })
        });
        Ok(Self { config, steps: 0, averages: averages.collect::<Result<_>>()? })
    }

    /// Updates the parameters that the optimizer was made for, each of which needs a gradient, and clears those.
    pub fn step(&mut self, mut parameters: Vec<(String, &mut Parameter)>, lr: f64) -> Result<()> {
        self.check(&parameters)?;
        let Some(stream) = &parameters.first().map(|(_, parameter)| parameter.stream().clone()) else { return Ok(()) };
        let AdamWConfig { betas, eps, weight_decay, max_norm } = self.config;
        let gradients = GlobalNorm::new(parameters.iter().map(|(_, parameter)| parameter.gradient.view()));
        let norm = max_norm.map(|_| crate::global_norm(stream, gradients)).transpose()?;
        let clip = norm.as_ref().zip(max_norm).map(|(norm, max_norm)| Clip::new(norm.view(), max_norm));
        let step = self.steps.saturating_add(1);
        // The call that checks the most settings goes first, so that a bad one changes nothing.
        for (decays, weight_decay) in [(true, weight_decay), (false, 0.0)] {
            let group = parameters.iter_mut().zip(&mut self.averages).filter(|((_, p), _)| p.decays == decays);
            let tensors = group.map(|((_, parameter), Averages { exp_avg, exp_avg_sq, .. })| {
                let Parameter { master, working_copy, gradient, .. } = parameter;
                AdamWParameter::new(master.view_mut(), gradient.view(), exp_avg.view_mut(), exp_avg_sq.view_mut())
                    .working_copy(working_copy.as_mut().map(Tensor::view_mut))
            });
            let op = ops::AdamW::new(lr).betas(betas).eps(eps).weight_decay(weight_decay).clip(clip);
            op.step(step, tensors).run(stream)?;
        }
        parameters.iter_mut().for_each(|(_, parameter)| parameter.clear_gradient());
        self.steps = step;
        Ok(())
    }

    fn check(&self, parameters: &[(String, &mut Parameter)]) -> Result<()> {
        let refuse =
            |given: String, expected: String| Err(Error::invalid_argument("adamw", "parameters", given, expected));
        if parameters.len() != self.averages.len() {
            return refuse(
                format!("{} entries", parameters.len()),
                format!("the {} given to `new`", self.averages.len()),
            );
        }
        for ((name, parameter), averages) in parameters.iter().zip(&self.averages) {
            let (shape, expected) = (parameter.master.shape(), averages.exp_avg.shape());
            if (name, shape) != (&averages.name, expected) {
                return refuse(format!("{name} {shape:?}"), format!("{} {expected:?} in that place", averages.name));
            }
            if !parameter.has_gradient {
                return refuse(format!("no gradient for {name}"), "a backward pass before each step".into());
            }
        }
        Ok(())
    }

    /// The number of steps taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The averages, named `<parameter>.exp_avg` and `<parameter>.exp_avg_sq`, for a checkpoint.
    pub fn state(&self) -> Vec<(String, &Tensor)> {
        self.averages.iter().flat_map(|a| named(&a.name, [&a.exp_avg, &a.exp_avg_sq])).collect()
    }

    /// Sets the number of steps taken, and returns the [`state`](Self::state) for a checkpoint to be written into.
    pub fn restore(&mut self, steps: u64) -> Vec<(String, crate::ViewMut<'_>)> {
        self.steps = steps;
        self.averages.iter_mut().flat_map(|a| named(&a.name, [a.exp_avg.view_mut(), a.exp_avg_sq.view_mut()])).collect()
    }
}

fn named<T>(name: &str, [first, second]: [T; 2]) -> [(String, T); 2] {
    [(format!("{name}.exp_avg"), first), (format!("{name}.exp_avg_sq"), second)]
}
