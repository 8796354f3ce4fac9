use super::Memory;
use crate::layers::Parameter;
use crate::ops::{self, SgdParameter};
use crate::{Result, Tensor, ViewMut};

/// The settings of [`Sgd`]. The defaults are those of `torch.optim.SGD`, with no clipping.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SgdConfig {
    /// The decay rate of the velocity. With 0 there is none.
    pub momentum: f64,
    /// The share of each gradient that the velocity leaves out.
    pub dampening: f64,
    /// Whether to look ahead, which needs momentum and no dampening.
    pub nesterov: bool,
    /// The L2 penalty, for the parameters that [decay](Parameter::set_decays).
    pub weight_decay: f64,
    /// The global norm that the gradients are clipped to.
    pub max_norm: Option<f32>,
}

/// [`ops::Sgd`] with its velocities, after clipping by the global norm.
#[derive(Debug)]
pub struct Sgd {
    config: SgdConfig,
    memory: Memory,
    is_restored: bool,
}

impl Sgd {
    /// An optimizer for these parameters, which must be on one stream.
    pub fn new(parameters: Vec<(String, &Parameter)>, config: SgdConfig) -> Result<Self> {
        let kinds: &[_] = if config.momentum > 0.0 { &["momentum_buffer"] } else { &[] };
        Ok(Self { config, memory: Memory::new("sgd", kinds, parameters)?, is_restored: false })
    }

    /// Updates the parameters that the optimizer was made for, each of which needs a gradient, and clears those.
    pub fn step(&mut self, parameters: Vec<(String, &mut Parameter)>, lr: f64) -> Result<()> {
        let SgdConfig { momentum, dampening, nesterov, weight_decay, max_norm } = self.config;
        // The op's step 1 overwrites the velocities, and its later steps are all alike.
        let step = if self.has_momentum()? { 2 } else { 1 };
        self.memory.update(parameters, max_norm, |stream, clip, decays, group| {
            let tensors = group.into_iter().map(|(Parameter { master, working_copy, gradient, .. }, velocity)| {
                SgdParameter::new(master.view_mut(), gradient.view())
                    .velocity(velocity.first_mut().map(Tensor::view_mut))
                    .working_copy(working_copy.as_mut().map(Tensor::view_mut))
            });
            let op = ops::Sgd::new(lr).momentum(momentum).dampening(dampening).nesterov(nesterov).clip(clip);
            op.weight_decay(if decays { weight_decay } else { 0.0 }).step(step, tensors).run(stream)
        })?;
        self.memory.steps = self.memory.next_step();
        Ok(())
    }

    fn has_momentum(&self) -> Result<bool> {
        if self.memory.steps == 0 && self.is_restored {
            for (_, velocity) in self.state() {
                if velocity.to_vec::<f32>()?.iter().any(|&value| value != 0.0) {
                    return Ok(true);
                }
            }
        }
        Ok(self.memory.steps > 0)
    }

    /// The number of steps taken.
    pub fn steps(&self) -> u64 {
        self.memory.steps
    }

    /// With momentum, the velocities, named `<parameter>.momentum_buffer`, for a checkpoint.
    pub fn state(&self) -> Vec<(String, &Tensor)> {
        self.memory.state()
    }

    /// Sets the number of steps taken, and returns the [`state`](Self::state) for a checkpoint to be written into.
    ///
    /// PyTorch's SGD keeps no count. With 0 steps, the next one waits for the device to see if there is momentum.
    pub fn restore(&mut self, steps: u64) -> Vec<(String, ViewMut<'_>)> {
        self.is_restored = true;
        self.memory.restore(steps)
    }
}
